"""Bits per character after the default `train mlm`, and after a multiple of its time in transformers.

python -m benchmarks.quality TRAIN DEV [DEV ...] [--steps N] [--time-factor 10]
"""

from __future__ import annotations

import argparse
import random
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import minibert
from benchmarks.measure import MBERT, choose_precision, describe_hardware, run_in_subprocess
from benchmarks.rivals import Rival
from minibert import cli
from minibert.runs.log import read_log
from minibert.tokenizer.adaptation import find_missing_letters

RIVAL_BATCH_SIZE = 16
RIVAL_LR = 1e-4
RIVAL_WARMUP = 0.06
RIVAL_MAX_LENGTH = 128


def train_minibert(model: str, data: str, directory: str, steps: int | None) -> dict[str, Any]:
    """Run the command with no other flag than `steps`. Its time includes loading, tokenizing, validation and saving."""
    flags = ["--steps", str(steps)] if steps else []
    start_time = time.perf_counter()
    assert cli.main(["train", "mlm", "--model", model, "--data", data, "--out", directory, *flags]) == 0
    seconds = time.perf_counter() - start_time
    last_step = [entry for entry in read_log(Path(directory)) if "seconds" in entry][-1]
    return {"steps": last_step["step"], "step_seconds": last_step["seconds"], "seconds": seconds}


def train_transformers(model: str, data: str, directory: str, seconds: float, precision: str) -> dict[str, Any]:
    """The published recipe: `add_tokens` for the missing letters, then `seconds` of training steps alone.

    The learning rate's schedule is a function of the elapsed time.
    """
    import transformers

    transformers.set_seed(42)
    lines = Path(data).read_text("utf-8").splitlines()
    missing_tokens = find_missing_letters(minibert.load_tokenizer(model), Counter("".join(lines)))
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokenizer.add_tokens([token for token in missing_tokens if not token.startswith("##")])
    network = transformers.AutoModelForMaskedLM.from_pretrained(model)
    network.resize_token_embeddings(len(tokenizer))
    rival = Rival(network, precision)
    collate = transformers.DataCollatorForLanguageModeling(tokenizer)
    examples = tokenizer(lines, truncation=True, max_length=RIVAL_MAX_LENGTH)["input_ids"]
    pending: list[list[int]] = []
    step_count = 0
    start_time = time.perf_counter()
    while (progress := (time.perf_counter() - start_time) / seconds) < 1:
        pending = pending or random.sample(examples, len(examples))
        batch = collate([{"input_ids": ids} for ids in pending[:RIVAL_BATCH_SIZE]])
        del pending[:RIVAL_BATCH_SIZE]
        rival.train_step([batch], RIVAL_LR * min(progress / RIVAL_WARMUP, (1 - progress) / (1 - RIVAL_WARMUP)))
        step_count += 1
    elapsed_seconds = time.perf_counter() - start_time
    network.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return {"steps": step_count, "step_seconds": elapsed_seconds, "seconds": elapsed_seconds}


def report_side(name: str, result: dict[str, Any], directory: Path, dev_paths: list[Path]) -> None:
    """Print a side's steps, its time, and its bits per character on all of each file."""
    scores = {path.name: minibert.evaluate(directory, data=path, eval_sample=0)["bits_per_char"] for path in dev_paths}
    listed = ", ".join(f"{file_name} {value:.3f}" for file_name, value in scores.items())
    times = f"{result['step_seconds']:.1f} s, {result['seconds']:.0f} s in all"
    print(f"{name}: {result['steps']:,} steps in {times}; bits per character: {listed}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path)
    parser.add_argument("dev", type=Path, nargs="+")
    parser.add_argument("--model", default=MBERT)
    parser.add_argument("--steps", type=int, help="the length of minibert's run; by default that of its command")
    parser.add_argument("--time-factor", type=float, default=10, help="transformers' time over minibert's; 0 skips it")
    arguments = parser.parse_args()
    precision = choose_precision()
    print(f"{describe_hardware()}; {precision}")
    inputs = {"model": arguments.model, "data": arguments.train.resolve()}
    with tempfile.TemporaryDirectory() as scratch:
        directory = Path(scratch, "minibert")
        result = run_in_subprocess(train_minibert, **inputs, directory=directory, steps=arguments.steps)
        report_side("minibert", result, directory, arguments.dev)
        if arguments.time_factor:
            directory = Path(scratch, "transformers")
            seconds = arguments.time_factor * result["seconds"]
            result = run_in_subprocess(
                train_transformers, **inputs, directory=directory, seconds=seconds, precision=precision
            )
            report_side("transformers", result, directory, arguments.dev)


if __name__ == "__main__":
    main()
