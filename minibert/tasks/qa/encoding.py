"""Turns a question and its context into windows, and windows into log-probabilities.

A window's outputs are its first token, which stands for "no answer here", and then its context tokens.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
import regex
import torch
from torch import Tensor

from minibert.console import format_count, print_notice
from minibert.data.batch import Batch, batch_by_token_budget, collate_packed
from minibert.errors import UserError
from minibert.pretrained import Pretrained
from minibert.tasks.qa.cleaning import clean_with_offsets
from minibert.tasks.qa.spec import DEFAULT_WINDOW, QaSettings
from minibert.tokenizer.cleaning import Cleaner
from minibert.tokenizer.offsets import map_spans

WORD = regex.compile(r"[\p{L}\p{M}\p{N}]+")
MARKS = regex.compile(r"\p{M}*")


@dataclass(frozen=True)
class Context:
    text: str  # before cleaning
    ids: np.ndarray  # [tokens]
    offsets: np.ndarray  # [tokens, 2], into `text`

    @cached_property
    def word_starts(self) -> np.ndarray:
        """The offsets of the words that spaces separate."""
        return np.array([word.start() for word in regex.finditer(r"\S+", self.text)])

    @cached_property
    def is_word_interior(self) -> np.ndarray:
        """bool [len(text) + 1]: whether each offset lies between two letters, marks or digits."""
        is_interior = np.zeros(len(self.text) + 1, bool)
        for word in WORD.finditer(self.text):
            is_interior[word.start() + 1 : word.end()] = True
        return is_interior

    @cached_property
    def is_inside_word(self) -> np.ndarray:
        """bool [tokens, 2]: whether each token starts, and whether it ends, inside a word."""
        ends = np.fromiter(map(self.skip_marks, self.offsets[:, 1].tolist()), int)
        return self.is_word_interior[np.stack([self.offsets[:, 0], ends], 1)]

    def skip_marks(self, offset: int) -> int:
        """Return the offset after the combining marks at `offset`, which cleaning may have removed."""
        marks = MARKS.match(self.text, offset)
        return marks.end() if marks else offset


@dataclass(frozen=True)
class Window:
    question_ids: list[int]
    context: Context
    start: int  # in the context's tokens
    end: int


class QaEncoder:
    def __init__(self, pretrained: Pretrained, device: torch.device) -> None:
        settings = pretrained.metadata.parse_training_settings(QaSettings, "qa")
        self.tokenizer = pretrained.tokenizer
        self.clean = Cleaner(pretrained.metadata.clean)
        self.device = device
        self.window_size = pretrained.resolve_length(settings.window, DEFAULT_WINDOW, "--window")
        self.special_count = self.tokenizer.count_special_tokens(2)
        self.max_content_tokens = self.window_size - self.special_count
        self.overlap = self.window_size // 3 if settings.overlap is None else settings.overlap
        if self.overlap > self.max_content_tokens // 2:
            raise UserError(
                f"--overlap {self.overlap} is too large for --window {self.window_size}; "
                f"use at most {self.max_content_tokens // 2}"
            )

    def encode_context(self, text: str) -> Context:
        cleaned, source_offsets = clean_with_offsets(self.clean, text)
        spans = self.tokenizer.tokenize_with_offsets(cleaned) if cleaned else []
        table = np.array(list(map_spans(spans, source_offsets)), np.int32).reshape(-1, 4)
        return Context(text, table[:, 0], table[:, 1:3])

    def encode(self, pairs: Sequence[Sequence[str]]) -> list[list[Window]]:
        """Return the windows of each pair of a question and a context. A question may fill half a window."""
        encode_context = cache(self.encode_context)
        questions = self.tokenizer.tokenize_batch(self.clean(question.strip()) for question, _ in pairs)
        max_question_tokens = self.max_content_tokens // 2
        if long_count := sum(len(ids) > max_question_tokens for ids in questions):
            count = format_count(long_count, "question")
            print_notice(f"Truncated {count} to {max_question_tokens} tokens, half of --window.")
        encoded = []
        for ids, (_, text) in zip(questions, pairs):
            ids = ids[:max_question_tokens]
            context = encode_context(text)
            length = len(context.ids)
            size = self.max_content_tokens - len(ids)
            stride = max(size - self.overlap, size // 4, 1)
            starts = range(0, max(length - size, 0) + stride, stride)
            encoded.append([Window(ids, context, start, min(start + size, length)) for start in starts])
        return encoded

    def count_tokens(self, window: Window) -> int:
        return len(window.question_ids) + window.end - window.start + self.special_count

    def collate(self, windows: Sequence[Window]) -> Batch:
        parts = (window.context.ids[window.start : window.end].tolist() for window in windows)
        pairs = (self.tokenizer.add_special_tokens(window.question_ids, part) for window, part in zip(windows, parts))
        sequences, type_ids = zip(*pairs)
        positions = [np.r_[0, len(ids) - 1 - (w.end - w.start) : len(ids) - 1] for w, ids in zip(windows, sequences)]
        return collate_packed(sequences, positions, self.device, type_ids)

    @torch.no_grad()
    def compute_log_probs(
        self, forward: Callable[[Batch], dict[str, Tensor]], encoded: Sequence[Sequence[Window]]
    ) -> list[list[np.ndarray]]:
        """Return, for each window of each question, the log-probabilities [outputs, 2] of the start and the end."""
        windows = [window for question in encoded for window in question]
        batches = list(batch_by_token_budget(list(map(self.count_tokens, windows)), self.device))
        outputs = [forward(self.collate([windows[index] for index in indices]))["span"] for indices in batches]
        order = [index for indices in batches for index in indices]
        counts = [windows[index].end - windows[index].start + 1 for index in order]
        by_index = dict(zip(order, torch.cat(outputs).float().cpu().split(counts) if outputs else ()))
        log_probs = (by_index[index].log_softmax(0).numpy() for index in range(len(windows)))
        return [[next(log_probs) for _ in question] for question in encoded]
