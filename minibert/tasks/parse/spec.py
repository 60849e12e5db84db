"""The parser's settings and its row in the table of tasks."""

from __future__ import annotations

from dataclasses import dataclass

from minibert.settings.options import Group, define_option, override_default
from minibert.settings.parsers import parse_fraction, parse_non_negative, parse_positive
from minibert.settings.schema import SupervisedSettings
from minibert.tasks.spec import TaskSpec

MIN_EPOCHS = 10
MAX_EPOCHS = 100


@dataclass(frozen=True)
class ParseSettings(SupervisedSettings):
    """Train a dependency parser, which also tags parts of speech.

    minibert train parse --model runs/mlm --data train.conllu --eval-data dev.conllu
    """

    batch_size: int = override_default(SupervisedSettings, "batch_size", 16, "sentences per step, over all devices")
    lr: float = override_default(SupervisedSettings, "lr", 1e-4, "the peak learning rate of the encoder")
    layer_decay: float = override_default(SupervisedSettings, "layer_decay", 0.95)
    epochs: int = override_default(
        SupervisedSettings,
        "epochs",
        None,
        f"passes over the data (default: {MIN_EPOCHS} to {MAX_EPOCHS}, for about --min-steps)",
    )
    min_steps: int = override_default(SupervisedSettings, "min_steps", 1500, "the step count that --epochs aims at")
    eval_share: float = override_default(SupervisedSettings, "eval_share", 0.05)
    head_lr_scale: float = define_option(
        10.0, parse_positive, "the learning rate of the parser's own layers, as a multiple of --lr", Group.OPTIMIZATION
    )
    mask_rate: float = define_option(0.15, parse_fraction, "the fraction of pieces that are masked in training")
    tag_weight: float = define_option(0.5, parse_positive, "the weight of the loss on parts of speech")
    feature_weight: float = define_option(
        0.5, parse_non_negative, "the weight of an auxiliary loss on the treebank's morphological features"
    )


PARSE = TaskSpec(
    ParseSettings,
    "minibert.tasks.parse.train:ParseTask",
    "minibert.tasks.parse.predictor:ParsePredictor",
    methods=("parse",),
    title="dependency parser",
    usage="parse(text)",
    pipeline_tag="token-classification",
)
