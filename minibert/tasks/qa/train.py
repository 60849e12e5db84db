"""Training a question answerer. An example is one window of one question."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from minibert.console import format_count, print_notice
from minibert.data.batch import Batch, to_index_tensor
from minibert.data.sources import Source
from minibert.data.splits import compute_split_key
from minibert.errors import UserError
from minibert.hashing import hash_text
from minibert.pretrained import Pretrained
from minibert.tasks.base import Stage
from minibert.tasks.qa.decoding import decode_answer
from minibert.tasks.qa.encoding import QaEncoder, Window
from minibert.tasks.qa.metrics import compute_scores
from minibert.tasks.qa.model import AnswerRules, QaModel
from minibert.tasks.qa.reading import Question, read_questions, resolve_columns
from minibert.tasks.qa.spec import QaSettings
from minibert.tasks.supervised import SupervisedTask
from minibert.tokenizer.cleaning import Cleaner
from minibert.training.objective import Evaluation, Objective
from minibert.training.trainer import TrainingContext

MIN_WHOLE_WORD_FRACTION = 0.9  # of the training answers, for predictions to be whole words too


def label_windows(question: Question, windows: Sequence[Window]) -> list[tuple[int, int]]:
    """Return the output indices of the answer's first and last token in each window, or (0, 0) where it is absent.

    An answer that no window holds whole is cut at the end of the last window that holds its start.
    """
    starts, ends = windows[0].context.offsets.T
    start, end = question.span or (0, 0)
    tokens = np.flatnonzero((ends > start) & (starts < end))
    if not len(tokens):
        return [(0, 0)] * len(windows)
    first = int(tokens[0])
    last = min(int(tokens[-1]), max(window.end for window in windows if window.start <= first) - 1)
    return [(first - w.start + 1, last - w.start + 1) if w.start <= first and last < w.end else (0, 0) for w in windows]


def infer_rules(questions: Sequence[Question], encoded: Sequence[Sequence[Window]], labels: np.ndarray) -> AnswerRules:
    """Describe the training answers. `labels` is [windows, 2]."""
    spans = [(windows[0].context, question.span) for question, windows in zip(questions, encoded) if question.span]
    whole_word_count = sum(not context.is_word_interior[list(span)].any() for context, span in spans)
    return AnswerRules(
        max_answer_tokens=max(int(np.diff(labels).max()) + 1, AnswerRules.max_answer_tokens),
        whole_words=whole_word_count >= MIN_WHOLE_WORD_FRACTION * len(spans),
        allow_empty=len(spans) < len(questions),
    )


class QaObjective(Objective):
    model: QaModel

    def __init__(self, model: QaModel, encoder: QaEncoder, stage: Stage) -> None:
        self.model = model
        self.encoder = encoder
        self.decoding = stage.settings.decoding
        questions = stage.split.train
        encoded = encoder.encode([(question.text, question.context) for question in questions])
        self.windows = [window for windows in encoded for window in windows]
        self.labels = np.array([label for labels in map(label_windows, questions, encoded) for label in labels])
        model.rules = infer_rules(questions, encoded, self.labels)
        self.validation = stage.split.validation_sample
        self.validation_windows = encoder.encode([(question.text, question.context) for question in self.validation])
        self.example_count = len(self.windows)
        self.mean_length = fmean(map(encoder.count_tokens, self.windows))
        self.has_validation_set = bool(self.validation)

    def build_batch(self, indices: np.ndarray, epoch: int) -> Batch:
        """Its one label tensor [n, 3] has each window's start index, end index and number of outputs."""
        windows = [self.windows[index] for index in indices]
        labels = np.column_stack([self.labels[indices], [window.end - window.start + 1 for window in windows]])
        return replace(self.encoder.collate(windows), labels={"span": to_index_tensor(labels, self.encoder.device)})

    def count_targets(self, batch: Batch) -> Tensor:
        return batch.labels["span"].new_full((1,), len(batch.labels["span"]))

    def compute_loss(self, batch: Batch) -> Tensor:
        """The mean of the start's and the end's cross-entropy, each over the outputs of its own window."""
        logits = self.model(batch)["span"].float()
        labels, counts = batch.labels["span"].split([2, 1], 1)
        positions = torch.arange(self.encoder.window_size, device=logits.device)
        # Indices past a window's end wrap around rather than repeat, which keeps the backward pass parallel.
        by_window = logits[(counts.cumsum(0) - counts + positions) % len(logits)]  # [n, window_size, 2]
        log_probs = by_window.masked_fill((positions >= counts)[..., None], -torch.inf).log_softmax(1)
        return -log_probs.gather(1, labels[:, None]).sum()[None] / 2

    def pad_outputs(self, batch: Batch, output_count: int) -> Batch:
        return batch.pad_output_indices(output_count)

    def evaluate(self, step: int) -> Evaluation:
        losses = []
        predictions = []
        outputs = self.encoder.compute_log_probs(self.model, self.validation_windows)
        for question, windows, log_probs in zip(self.validation, self.validation_windows, outputs):
            labels = label_windows(question, windows)
            losses += [-float(values[label, [0, 1]].mean()) for values, label in zip(log_probs, labels)]
            predictions.append(decode_answer(windows, log_probs, self.model.rules, self.decoding).text)
        metrics = compute_scores(self.validation, predictions).metrics
        return Evaluation.from_metric(
            {"loss": fmean(losses), "f1": metrics["f1"], "exact_match": metrics["exact_match"]}, "f1"
        )


class QaTask(SupervisedTask[Question]):
    model_class = QaModel
    example_name = "questions"

    def __init__(self, settings: QaSettings, sources: Mapping[str, Sequence[Source]]) -> None:
        super().__init__(settings, sources)
        self.columns = resolve_columns(settings.text_column)

    def read_examples(self, sources: Sequence[Source], training: bool) -> list[Question]:
        questions = read_questions(sources, self.columns)
        unlocated = [question for question in questions if question.answers and not question.span]
        if not training:
            return questions
        if unlocated:
            cause = f"{unlocated[0].location}: the context does not contain {unlocated[0].answers[0]!r:.60}"
            if 2 * len(unlocated) > sum(bool(question.answers) for question in questions):
                raise UserError(f"{cause}, nor most other answers; copy each answer from its context")
            print_notice(
                f"Left out {format_count(len(unlocated), 'question')} whose answer is no span, such as {cause}."
            )
        if not any(question.span for question in questions):
            raise UserError(f"{sources[0].name} has only unanswerable questions; add some with answers")
        return [question for question in questions if question.span or not question.answers]

    def get_texts(self, example: Question) -> Sequence[str]:
        return example.text, example.context

    def hash_example(self, example: Question, cleaner: Cleaner) -> int:
        """All questions on one context stay on one side of a split."""
        return compute_split_key(hash_text(cleaner(example.context)))

    def to_row(self, example: Question) -> dict[str, Any]:
        return dict(zip(self.columns, self.get_texts(example))) | {"answers": example.answers}

    def create_model(self, pretrained: Pretrained, stage: Stage) -> QaModel:
        return QaModel(pretrained)

    def create_objective(
        self, model: QaModel, pretrained: Pretrained, stage: Stage, context: TrainingContext
    ) -> QaObjective:
        return QaObjective(model, QaEncoder(pretrained, context.backend.device), stage)

    def count_data(self, objective: QaObjective, stage: Stage) -> dict[str, Any]:
        return super().count_data(objective, stage) | {"training windows": objective.example_count}
