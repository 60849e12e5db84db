"""The segmenter's settings and its row in the table of tasks."""

from __future__ import annotations

from dataclasses import dataclass

from minibert.settings.options import Group, define_option, override_default
from minibert.settings.parsers import parse_bool, parse_paths
from minibert.tasks.spec import TaskSpec
from minibert.tasks.window_settings import WindowSettings, render_pooling_snippet


@dataclass(frozen=True)
class SegmentSettings(WindowSettings):
    """Train a sentence segmenter.

    minibert train segment --model runs/mlm --data sentences.txt --strip-punctuation
    """

    batch_size: int = override_default(
        WindowSettings, "batch_size", None, "windows per step, over all devices (default: by the size of the data)"
    )
    eval_data: list[str] | None = override_default(
        WindowSettings, "eval_data", None, "documents to score at the end; they never select anything"
    )
    eval_every: int | None = override_default(
        WindowSettings, "eval_every", None, "steps between evaluations (default: each epoch)"
    )
    eval_share: float = override_default(
        WindowSettings, "eval_share", 0.1, "the fraction of documents to validate on, without --folds"
    )
    lr: float = override_default(WindowSettings, "lr", 1e-4)
    layer_decay: float = override_default(WindowSettings, "layer_decay", 0.9)
    strip_punctuation: bool = define_option(
        False, parse_bool, "train for text without punctuation", Group.MAIN, negatable=True
    )
    second_view: list[str] | None = define_option(None, parse_paths, "the same documents with their punctuation")
    eval_second_view: list[str] | None = define_option(None, parse_paths, "the second view of --eval-data")
    shared_model: bool = define_option(
        True,
        parse_bool,
        "with --second-view, train one model on both views instead of one on each",
        negatable=True,
        format_1_value=False,
    )

    @property
    def uses_shared_model(self) -> bool:
        return self.shared_model and bool(self.second_view)


SEGMENT = TaskSpec(
    SegmentSettings,
    "minibert.tasks.segment.train:SegmentTask",
    "minibert.tasks.segment.predictor:SegmentPredictor",
    methods=("segment",),
    title="sentence segmenter",
    usage="segment(text)",
    pipeline_tag="token-classification",
    render_snippet=lambda metadata: render_pooling_snippet("last"),
)
