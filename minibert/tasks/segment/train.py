"""Training a segmenter.

The length of training, the thresholds and the fusion rule are all selected on validation documents from the training
file. `--eval-data` is scored at the end, and nowhere else.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np

from minibert import filesystem
from minibert.console import print_notice
from minibert.data.documents import Document
from minibert.data.sources import Source
from minibert.errors import UserError
from minibert.hashing import stable_hash
from minibert.layout import AUDIT_FILE, BEST_SCORE_FILE, VALIDATION_FILE
from minibert.manifest import MANIFEST_FORMAT, write_manifest
from minibert.metadata import read_metadata
from minibert.pretrained import Pretrained
from minibert.runs.log import read_evaluations
from minibert.runs.run import Run
from minibert.tasks.base import Selection, Stage
from minibert.tasks.segment import boundaries
from minibert.tasks.segment.model import Segmenter
from minibert.tasks.segment.spec import SegmentSettings
from minibert.tasks.segment.views import SECOND_VALIDATION_FILE, VIEW_NAMES, View, read_views
from minibert.tasks.supervised import SupervisedTask
from minibert.tasks.token_classification import LabelledWords, WordObjective, create_window_encoder
from minibert.tasks.validation_arrays import read_arrays, write_arrays
from minibert.tokenizer.cleaning import Cleaner
from minibert.training.objective import Evaluation
from minibert.training.trainer import TrainingContext

TARGET_STEPS_PER_EPOCH = 300  # the default batch size aims at this, within the limits below
MIN_BATCH_TOKENS = 512
MAX_BATCH_TOKENS = 16384
PROBABILITY_KEYS = ("probabilities", "second_probabilities")  # of a stage's views, in its stored arrays

Views = tuple[Document, ...]  # one document in each view


@dataclass(frozen=True)
class TunedThreshold:
    threshold: float
    f1: float
    decisions: list[np.ndarray]  # for the validation documents of all folds


@dataclass(frozen=True)
class ThresholdSelection(Selection):
    thresholds: list[TunedThreshold]  # for each view of the stages


def list_view_indices(stage: Stage) -> list[int]:
    """Return the views that `stage` trains on. The first one selects its evaluation."""
    return [0, 1] if stage.settings.uses_shared_model else [stage.view]


def tune_threshold(documents: Sequence[Document], probabilities: np.ndarray) -> TunedThreshold:
    """`probabilities` has a value for each word of all `documents`."""
    by_document = np.split(probabilities, np.cumsum([len(document.words) for document in documents])[:-1])
    threshold, f1 = boundaries.find_best_threshold(documents, by_document)
    decisions = [boundaries.decide_boundaries(d.words, p, threshold) for d, p in zip(documents, by_document)]
    return TunedThreshold(threshold, f1, decisions)


class SegmentObjective(WordObjective):
    """Each evaluation stores its probabilities, on which the thresholds and the fusion rule are selected."""

    def __init__(self, model: Segmenter, pretrained: Pretrained, stage: Stage, context: TrainingContext) -> None:
        def select_views(examples: Sequence[Views]) -> list[LabelledWords]:
            documents = (views[index] for index in list_view_indices(stage) for views in examples)
            return [LabelledWords(document.words, document.labels or ()) for document in documents]

        encoder = create_window_encoder(pretrained, stage.settings, "last", context.backend.device)
        train = select_views(stage.split.train)
        super().__init__(model, encoder, stage.settings, train, select_views(stage.split.validation))
        self.validation = [views[stage.view] for views in stage.split.validation]
        self.artifacts = context.run.artifacts
        self.directory = stage.directory
        batch_tokens = self.example_count * self.mean_length / TARGET_STEPS_PER_EPOCH
        batch_tokens = min(max(batch_tokens, MIN_BATCH_TOKENS), MAX_BATCH_TOKENS)
        self.batch_size = stage.settings.batch_size or math.ceil(batch_tokens / self.mean_length)

    def evaluate(self, step: int) -> Evaluation:
        logits, loss = self.predict_validation_set()
        by_view = list(map(np.concatenate, batched(map(boundaries.to_probabilities, logits), len(self.validation))))
        epochs = step / math.ceil(self.example_count / self.batch_size)
        write_arrays(self.artifacts, self.directory, step, dict(zip(PROBABILITY_KEYS, by_view), epochs=epochs))
        f1 = tune_threshold(self.validation, by_view[0]).f1
        return Evaluation.from_metric({"loss": loss, "f1": f1}, "f1")


class SegmentTask(SupervisedTask[Views]):
    model_class = Segmenter
    example_name = "documents"
    tunes_decoder = True
    views: list[View]

    def __init__(self, settings: SegmentSettings, sources: Mapping[str, Sequence[Source]]) -> None:
        super().__init__(settings, sources)
        if settings.eval_second_view and not (settings.eval_data and settings.second_view):
            raise UserError("--eval-second-view needs --eval-data and --second-view; add them, or leave it out")
        self.view_names = list(VIEW_NAMES[: 2 if settings.second_view and not settings.shared_model else 1])

    def read_examples(self, sources: Sequence[Source], training: bool) -> list[Views]:
        settings = self.settings
        if not training:
            return list(zip(*read_views(sources, self.sources.get("eval_second_view"), self.views[0])))
        targets, *others = read_views(sources, self.sources.get("second_view"), None)
        self.views = [View.from_documents(targets, settings.strip_punctuation)]
        self.views += [View.from_documents(seconds, False) for seconds in others]
        if settings.strip_punctuation:
            targets = list(map(self.views[0].convert, targets))
        for seconds in others:
            check_alignment(targets, seconds)
        if sum(sum(document.labels or ()) for document in targets) <= len(targets):
            raise UserError(
                f"no document of {sources[0].name} has two sentences; put blank lines between documents only"
            )
        return list(zip(targets, *others))

    def get_texts(self, example: Views) -> Sequence[str]:
        return [word for document in example for word in document.words]

    def hash_example(self, example: Views, cleaner: Cleaner) -> int:
        return example[0].key

    def to_row(self, example: Views) -> dict[str, Any]:
        return example[0].to_row()

    def to_validation_files(self, examples: Sequence[Views]) -> dict[str, list[dict[str, Any]]]:
        names = VALIDATION_FILE, SECOND_VALIDATION_FILE
        return {name: [document.to_row() for document in view] for name, view in zip(names, zip(*examples))}

    def create_model(self, pretrained: Pretrained, stage: Stage) -> Segmenter:
        return Segmenter(pretrained, self.views[stage.view])

    def create_objective(
        self, model: Segmenter, pretrained: Pretrained, stage: Stage, context: TrainingContext
    ) -> SegmentObjective:
        return SegmentObjective(model, pretrained, stage, context)

    def complete_settings(self, settings: SegmentSettings, objective: SegmentObjective) -> SegmentSettings:
        return replace(settings, batch_size=objective.batch_size, shared_model=settings.uses_shared_model)

    def count_data(self, objective: SegmentObjective, stage: Stage) -> dict[str, Any]:
        targets = [views[0] for views in self.dataset.examples]
        return {
            "documents": len(targets),
            "words": sum(len(document.words) for document in targets),
            "sentences": sum(sum(document.labels or ()) for document in targets),
            "validation documents": len(stage.split.validation),
        }

    def select_evaluation(self, stages: Sequence[Stage]) -> ThresholdSelection:
        """Pool the folds' probabilities at each evaluation, and take the best. A kept model has its step already."""
        validation = [
            [views[index] for stage in stages for views in stage.split.validation]
            for index in list_view_indices(stages[0])
        ]
        candidates = list(zip(*([step for step in read_evaluations(stage.directory) if step] for stage in stages)))
        if stages[0].keep_best:
            best_step = filesystem.read_json(stages[0].directory / BEST_SCORE_FILE)["step"]
            candidates = [steps for steps in candidates if steps[0] == best_step] or candidates
        keys = ["epochs", *PROBABILITY_KEYS[: len(validation)]]
        selections = []
        for steps in candidates:
            epochs, *by_view = zip(*(read_arrays(stage.directory, step, keys) for stage, step in zip(stages, steps)))
            thresholds = list(map(tune_threshold, validation, map(np.concatenate, by_view)))
            selections.append(ThresholdSelection(list(steps), float(np.mean(epochs)), thresholds))
        return max(selections, key=lambda selection: selection.thresholds[0].f1)

    def select_fusion_rule(self, thresholds: Sequence[TunedThreshold]) -> dict[str, int]:
        validation = [self.dataset.examples[index] for fold in self.dataset.folds for index in fold]
        aligned = []
        patterns = []
        for (target, second), *decisions in zip(validation, *(tuned.decisions for tuned in thresholds)):
            if (alignment := boundaries.align_words(target.words, second.words)) is not None:
                aligned.append(target)
                patterns.append(boundaries.compute_patterns(decisions[0], second, decisions[1], alignment))
        return dict(zip(boundaries.PATTERNS, boundaries.find_best_rule(aligned, patterns)))

    def write_results(
        self, run: Run, members: Sequence[Sequence[Path]], selections: Sequence[ThresholdSelection | None]
    ) -> None:
        """Write the manifest with the thresholds and the fusion rule, and the record of what was trained on."""
        names = VIEW_NAMES[: len(self.views)]
        selected = [(s.epochs, tuned) for s in selections if s for tuned in s.thresholds]
        details = {name: {"threshold": 0.5} for name in names} | {
            name: {"threshold": tuned.threshold, "epochs": epochs, "held_out_f1": tuned.f1}
            for name, (epochs, tuned) in zip(names, selected)
        }
        fusion = self.select_fusion_rule([tuned for _, tuned in selected]) if len(names) == 2 else None
        members_by_view = dict(zip(names, (members[0], members[-1])))  # the same models, if they are shared
        views = write_manifest(run.artifacts, members_by_view, details, fusion=fusion)
        examples = self.dataset.examples
        audit = {
            "format": MANIFEST_FORMAT,
            "training_ids": [target.id for target, *_ in examples],
            "held_out_ids": [[examples[index][0].id for index in fold] for fold in self.dataset.folds],
            "fingerprints": {
                name: f"{stable_hash([(d.id, d.words, d.labels) for d in view]):016x}"
                for name, view in zip(names, zip(*examples))
            },
            "files": {name: [digest for _, digest in files] for name, files in run.state.inputs.items()},
            "settings": read_metadata(members[0][0]).settings,
            "chosen": views,
        }
        run.artifacts.write_json(run.directory / AUDIT_FILE, audit)


def check_alignment(targets: Sequence[Document], seconds: Sequence[Document]) -> None:
    unaligned = [a for a, b in zip(targets, seconds) if boundaries.align_words(a.words, b.words) is None]
    if len(unaligned) > len(targets) / 2:
        raise UserError(
            f"{unaligned[0]} has words that its second view lacks; --second-view is the one with punctuation"
        )
    if unaligned:
        print_notice(f"{len(unaligned):,} documents do not align, such as {unaligned[0].id}; fusion skips them.")
