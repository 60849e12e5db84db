"""Question-answering F1 beside transformers' usual recipe, which is that of its `run_qa.py` example.

    python -m benchmarks.qa TRAIN.json TEST.json
    python -m benchmarks.qa TRAIN.json --minibert "" "epochs=10 lr=3e-5" --rival "" "epochs=5"

Without a test file, a fifth of the training contexts is scored instead. Use that to compare settings.
"""

from __future__ import annotations

import argparse
import contextlib
import io
import json
import math
import random
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import batched
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
import transformers

import minibert
from benchmarks.measure import MBERT, choose_precision, describe_hardware
from benchmarks.rivals import Inputs, Rival
from minibert.data.sources import resolve_sources
from minibert.tasks.qa.metrics import compute_scores
from minibert.tasks.qa.reading import DEFAULT_COLUMNS, Question, read_questions

Pair = tuple[str, str]  # a question and its context
PREDICTION_BATCH_SIZE = 32
CPU_MICRO_BATCH = 3


@dataclass(frozen=True)
class Recipe:
    """The defaults are those of the example's command for SQuAD."""

    lr: float = 3e-5
    epochs: int = 2
    batch_size: int = 12
    window: int = 384
    overlap: int = 128
    max_answer_tokens: int = 30


def encode_windows(tokenizer: Any, pairs: Sequence[Pair], recipe: Recipe) -> list[tuple[int, Any]]:
    """Return each window's pair index and its `tokenizers.Encoding`."""
    encoded = tokenizer(
        [question.lstrip() for question, _ in pairs],
        [context for _, context in pairs],
        truncation="only_second",
        max_length=recipe.window,
        stride=recipe.overlap,
        return_overflowing_tokens=True,
    )
    return list(zip(encoded["overflow_to_sample_mapping"], encoded.encodings))


def collate_windows(tokenizer: Any, encodings: Sequence[Any]) -> Inputs:
    columns = {"input_ids": [e.ids for e in encodings], "token_type_ids": [e.type_ids for e in encodings]}
    columns = {name: rows for name, rows in columns.items() if name in tokenizer.model_input_names}
    return dict(tokenizer.pad(columns, return_tensors="pt"))


def find_label(encoding: Any, span: tuple[int, int] | None) -> tuple[int, int]:
    """Return the answer's first and last token, or (0, 0) if the window does not hold all of it."""
    offsets = {i: pair for i, (pair, side) in enumerate(zip(encoding.offsets, encoding.sequence_ids)) if side == 1}
    if not (span and offsets[min(offsets)][0] <= span[0] and span[1] <= offsets[max(offsets)][1]):
        return 0, 0
    indices = [index for index, (start, end) in offsets.items() if end > span[0] and start < span[1]] or [0]
    return indices[0], indices[-1]


@torch.inference_mode()
def answer_with_transformers(model: Any, tokenizer: Any, pairs: Sequence[Pair], recipe: Recipe) -> list[str]:
    """Return for each pair the span with the highest sum of start and end logits, over all its windows."""
    windows = sorted(encode_windows(tokenizer, pairs, recipe), key=lambda window: len(window[1].ids))
    best = [(-torch.inf, "")] * len(pairs)
    for batch in batched(windows, PREDICTION_BATCH_SIZE):
        inputs = collate_windows(tokenizer, [encoding for _, encoding in batch])
        outputs = model(**{name: value.to(model.device) for name, value in inputs.items()})
        length = inputs["input_ids"].shape[1]
        is_context = [[side == 1 for side in e.sequence_ids] + [False] * (length - len(e.ids)) for _, e in batch]
        logits = torch.stack([outputs.start_logits, outputs.end_logits]).float()
        starts, ends = logits.masked_fill(~torch.tensor(is_context, device=model.device), -torch.inf)
        limit = recipe.max_answer_tokens
        ends = torch.nn.functional.pad(ends, (0, limit - 1), value=-torch.inf).unfold(1, limit, 1)
        scores, positions = (starts[..., None] + ends).flatten(1).max(1)
        for (index, encoding), score, position in zip(batch, scores.tolist(), positions.tolist()):
            first, distance = divmod(position, limit)
            text = pairs[index][1][encoding.offsets[first][0] : encoding.offsets[first + distance][1]]
            best[index] = max(best[index], (score, text))
    return [text for _, text in best]


def run_transformers(
    model_name: str, train: Sequence[Question], pairs: Sequence[Pair], seed: int, flags: dict[str, str]
) -> list[str]:
    recipe = Recipe(**{name: json.loads(value) for name, value in flags.items()})
    transformers.set_seed(seed)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_name)
    rival = Rival(transformers.AutoModelForQuestionAnswering.from_pretrained(model_name), choose_precision())
    for group in rival.optimizer.param_groups:
        group["weight_decay"] = 0.0
    windows = encode_windows(tokenizer, [(question.text, question.context) for question in train], recipe)
    examples = [(encoding, find_label(encoding, train[index].span)) for index, encoding in windows]
    epochs = (random.sample(examples, len(examples)) for _ in range(recipe.epochs))
    batches = [batch for epoch in epochs for batch in batched(epoch, recipe.batch_size)]

    def collate_labelled(batch: Sequence[Any]) -> Inputs:
        starts, ends = torch.tensor([label for _, label in batch]).T
        inputs = collate_windows(tokenizer, [encoding for encoding, _ in batch])
        return inputs | {"start_positions": starts, "end_positions": ends}

    for step, batch in enumerate(batches):
        # On a CPU, equal parts of similar lengths need less padding, and so less time.
        size = math.gcd(len(batch), CPU_MICRO_BATCH) if rival.device == "cpu" else len(batch)
        parts = batched(sorted(batch, key=lambda example: len(example[0].ids)), size)
        rival.train_step(list(map(collate_labelled, parts)), recipe.lr * (1 - step / len(batches)))
    return answer_with_transformers(rival.model.eval(), tokenizer, pairs, recipe)


def run_minibert(
    model_name: str, train: Sequence[Question], pairs: Sequence[Pair], seed: int, flags: dict[str, str]
) -> list[str]:
    rows = [
        {"question": q.text, "context": q.context, "answer": q.context[slice(*q.span)], "answer_start": q.span[0]}
        for q in train
        if q.span
    ]
    with tempfile.TemporaryDirectory() as directory, contextlib.redirect_stderr(io.StringIO()):
        result = minibert.train("qa", model=model_name, data=rows, seed=seed, out=Path(directory, "run"), **flags)
        return [answer.text for answer in minibert.load(result).answer_batch(pairs)]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("train", help="questions that all have answers")
    parser.add_argument("test", nargs="?")
    parser.add_argument("--model", default=MBERT)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--minibert", nargs="*", default=[""], help="keywords of minibert.train for each variant")
    parser.add_argument("--rival", nargs="*", default=[""], help="fields of Recipe for each variant")
    arguments = parser.parse_args(argv)
    train = read_questions(resolve_sources(arguments.train), DEFAULT_COLUMNS)
    if arguments.test:
        test = read_questions(resolve_sources(arguments.test), DEFAULT_COLUMNS)
    else:  # neighbouring contexts are from one article, so the last fifth shares at most one with the rest
        contexts = list(dict.fromkeys(question.context for question in train))
        validation_contexts = set(contexts[len(contexts) * 4 // 5 :])
        test = [question for question in train if question.context in validation_contexts]
        train = [question for question in train if question.context not in validation_contexts]
    train = [question for question in train if question.span]
    pairs = [(question.text, question.context) for question in test]
    print(f"{describe_hardware()}\n{len(train)} training questions, {len(test)} scored\n")
    print("| Side | F1 | F1 of each seed | Exact match | Seconds a seed |\n|---|---|---|---|---|")
    sides: dict[str, tuple[Callable[..., list[str]], list[str]]] = {
        "transformers": (run_transformers, arguments.rival),
        "minibert": (run_minibert, arguments.minibert),
    }
    for name, (run_side, variants) in sides.items():
        for variant in variants:
            flags = dict(word.split("=") for word in variant.split())
            predict = partial(run_side, arguments.model, train, pairs, flags=flags)
            start_time = time.perf_counter()
            results = [compute_scores(test, predict(seed)).metrics for seed in arguments.seeds]
            seconds = (time.perf_counter() - start_time) / len(results)
            f1, exact_match = (fmean(result[key] for result in results) for key in ("f1", "exact_match"))
            by_seed = ", ".join(f"{result['f1']:.3f}" for result in results)
            print(f"| {name} {variant} | {f1:.3f} | {by_seed} | {exact_match:.3f} | {seconds:.0f} |", flush=True)


if __name__ == "__main__":
    main()
