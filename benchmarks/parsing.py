"""The parser's speed in training and prediction. transformers has no parser, so its encoder gets minibert's layers."""

from __future__ import annotations

from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import minibert
from benchmarks.measure import Row, run_alternately, run_in_subprocess
from benchmarks.rivals import Rival
from benchmarks.training import read_clock
from benchmarks.workloads import Files
from minibert.backend.device import DTYPES
from minibert.data.conllu import ConlluSentence, ConlluToken
from minibert.data.sources import resolve_sources
from minibert.pretrained import Pretrained
from minibert.runs.log import read_log
from minibert.tasks.parse.model import ParseBatch, ParseEncoder, Parser, parse_sentences
from minibert.tasks.parse.spec import ParseSettings
from minibert.tasks.parse.train import ParseObjective, compute_parser_loss
from minibert.tasks.parse.treebank import read_treebank
from minibert.tasks.word_pooling import average_pieces

SENTENCE_COUNT = 1024
MAX_WORD_COUNT = 60
RELATION_COUNT = 40
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
WARMUP_STEP_COUNT, TIMED_STEP_COUNT, PREDICTED_COUNT = (300, 100, 1024) if DEVICE.type == "cuda" else (2, 5, 128)


def write_treebank(text_path: Path, path: Path) -> None:
    """Give each line of `text_path` a chain as its tree. The time of a step does not depend on the labels."""
    with text_path.open(encoding="utf-8") as lines, path.open("w", encoding="utf-8") as file:
        for words in islice(filter(None, map(str.split, lines)), SENTENCE_COUNT):
            tokens = [
                ConlluToken(str(index + 1), word, upos="X", head=str(index), deprel=f"dep{index % RELATION_COUNT}")
                for index, word in enumerate(words[:MAX_WORD_COUNT])
            ]
            file.write(ConlluSentence(tokens, []).serialize())


def time_minibert_training(model: str, treebank: str, directory: str, precision: str) -> dict[str, Any]:
    """Run the real command on the whole vocabulary, and store its batches for the rival."""
    batches = []
    build_batch = ParseObjective.build_batch

    def record_batch(objective: ParseObjective, indices: np.ndarray, epoch: int) -> ParseBatch:
        batches.append(build_batch(objective, indices, epoch))
        return batches[-1]

    flags = {"steps": WARMUP_STEP_COUNT + TIMED_STEP_COUNT, "eval_share": 0, "compact": False, "overwrite": True}
    with patch.object(ParseObjective, "build_batch", record_batch):
        # A checkpoint makes the log wait for the GPU, so there is one at the end of the warm-up.
        flags["save_every"] = WARMUP_STEP_COUNT if DEVICE.type == "cuda" else None
        minibert.train("parse", model=model, data=treebank, out=directory, precision=precision, **flags)
    torch.save(batches, Path(treebank).with_suffix(".pt"))
    seconds = [entry["seconds"] for entry in read_log(Path(directory)) if "loss" in entry]
    token_count = sum(sum(batch.sequences.lengths) for batch in batches[WARMUP_STEP_COUNT:])
    return {"seconds": [seconds[-1] - seconds[WARMUP_STEP_COUNT - 1]], "count": token_count}


class TransformersParser(Parser):
    """The parser's layers on transformers' encoder, which takes padded rows."""

    @classmethod
    def load(cls, directory: str) -> TransformersParser:
        import transformers

        model = cls.from_pretrained(Pretrained.open(directory))
        model.bert = transformers.AutoModel.from_pretrained(directory, dtype=torch.float32)
        return model

    def encode_pieces(self, batch: ParseBatch) -> Tensor:
        lengths = np.array(batch.sequences.lengths)
        is_token = np.arange(lengths.max()) < lengths[:, None]
        ids = pad_sequence(list(batch.sequences.ids.split(batch.sequences.lengths)), batch_first=True)
        mask, padded_indices = (torch.tensor(x, device=ids.device) for x in (is_token, np.flatnonzero(is_token)))
        hidden = self.bert(ids, mask).last_hidden_state.flatten(0, 1)
        words = average_pieces(hidden[padded_indices[batch.output_indices]], batch.word_offsets.flatten())
        return words.to(self.head.tags.weight.dtype).unflatten(0, batch.word_offsets.shape)


def time_transformers_training(treebank: str, directory: str, precision: str) -> dict[str, Any]:
    model = TransformersParser.load(directory)
    rival = Rival(model, precision)
    batches = torch.load(Path(treebank).with_suffix(".pt"), weights_only=False)
    times = []
    for step, batch in enumerate(batches):
        if step == WARMUP_STEP_COUNT:
            times.append(read_clock())
        rival.forward = lambda batch=batch: {
            "loss": compute_parser_loss(model, batch, ParseSettings()) / batch.word_counts.sum()
        }
        rival.train_step([{}])
    return {"seconds": [read_clock() - times[0]]}


def time_prediction(treebank: str, directory: str, precision: str, side: str) -> dict[str, Any]:
    """Both sides get batches of sentences of similar length, and the same tree decoder."""
    sentences = read_treebank(resolve_sources(treebank))[:PREDICTED_COUNT]
    if side == "minibert":
        models = minibert.load(directory, precision=precision).get_models()
    else:
        models = [TransformersParser.load(directory).to(DEVICE, DTYPES[precision]).eval()]
    encoder = ParseEncoder(Pretrained.open(directory), DEVICE)
    parse_sentences(models, encoder, sentences)
    start_time = read_clock()
    parse_sentences(models, encoder, sentences)
    return {"seconds": [read_clock() - start_time], "count": sum(len(sentence.words) for sentence in sentences)}


def compare_parsing(model: str, files: Files, scratch: Path, precision: str, turn_count: int) -> list[Row]:
    shared = {"treebank": scratch / "treebank.conllu", "directory": scratch / "parser", "precision": precision}
    write_treebank(files.sentences, scratch / "treebank.conllu")
    comparisons = {
        ("Parser, 16 sentences", "tokens/s"): [
            partial(run_in_subprocess, time_minibert_training, model=model, **shared),
            partial(run_in_subprocess, time_transformers_training, **shared),
        ],
        ("Parsing", "words/s"): [
            partial(run_in_subprocess, time_prediction, side=s, **shared) for s in ("minibert", "transformers")
        ],
    }
    rows = []
    for (title, unit), sides in comparisons.items():
        result, rival = run_alternately(sides, turn_count)
        speeds = result["count"] / result["seconds"], result["count"] / rival["seconds"]
        titles = f"{title}, {precision}", f"transformers, {precision}"
        rows.append(Row(*titles, unit, *speeds, None, result["memory"], rival["memory"], "the same parser layers"))
    return rows
