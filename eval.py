"""Score a model: `python eval.py --help`."""

import sys

from minibert.cli import main

if __name__ == "__main__":
    sys.exit(main(["eval", *sys.argv[1:]]))
