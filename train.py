"""Train a model: `python train.py --help`."""

import sys

from minibert.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
