"""The names of the files and directories in a model, a run and a mirror."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from pathlib import Path

CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
TOKEN_IDS_FILE = "token_ids.npy"  # marks a compact checkpoint, which has only these rows of its embedding table
INFERENCE_MANIFEST_FILE = "inference_manifest.json"
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "sentencepiece.bpe.model",
)
MODULES_FILE = "modules.json"  # this and the next three are sentence-transformers' files
TRANSFORMER_CONFIG_FILE = "sentence_bert_config.json"
SENTENCE_CONFIG_FILE = "config_sentence_transformers.json"
MODULE_FILE_PATTERN = re.compile(r"\d+_\w+/(config\.json|model\.safetensors|pytorch_model\.bin)")
# What loading a model reads, apart from its weights. Whatever `write_model` receives is a model file too.
MODEL_FILES = (
    CONFIG_FILE,
    INFERENCE_MANIFEST_FILE,
    *TOKENIZER_FILES,
    MODULES_FILE,
    TRANSFORMER_CONFIG_FILE,
    SENTENCE_CONFIG_FILE,
)
WEIGHTS_PATTERN = re.compile(r"(model(-\d+-of-\d+)?\.safetensors|pytorch_model(-\d+-of-\d+)?\.bin)(\.index\.json)?")

MODEL_CARD_FILE = "README.md"
METRICS_FILE = "metrics.json"
TRAINING_PLOT_FILE = "training_dynamics.png"
METRICS_PLOT_FILE = "metrics_summary.png"
REPORT_FILES = (MODEL_CARD_FILE, METRICS_FILE, TRAINING_PLOT_FILE, METRICS_PLOT_FILE)

RUN_STATE_FILE = "run.json"
LOG_FILE = "log.jsonl"
BEST_SCORE_FILE = "best.json"
STAGE_DONE_FILE = "done.json"
AUDIT_FILE = "training_audit.json"
RUN_FILES = (RUN_STATE_FILE, LOG_FILE, BEST_SCORE_FILE, STAGE_DONE_FILE, AUDIT_FILE)
LOCK_FILE = ".lock"

CACHE_DIRECTORY = "cache"  # holds the user's text, so it is never mirrored
VALIDATION_FILE = "held_out.jsonl"  # in the cache
ROWS_DIRECTORY = f"{CACHE_DIRECTORY}/rows"  # data that was passed in memory
CHECKPOINTS_DIRECTORY = "checkpoints"
PREDICTIONS_DIRECTORY = "predictions"
MODELS_DIRECTORY = "models"
FOLDS_DIRECTORY = "folds"
STAGE_DIRECTORIES = (MODELS_DIRECTORY, FOLDS_DIRECTORY)  # each holds stages with names such as target-seed-42
STAGE_PATTERN = re.compile(rf"(?:{'|'.join(STAGE_DIRECTORIES)})/(?:[\w-]*-)?\d+(?=/|$)")
STEP_PATTERN = re.compile(r"step-\d{6,}(\.npz)?")
VALIDATION_PATTERN = re.compile(r"held_out\w*\.jsonl")
CACHE_PATTERN = re.compile(rf"[0-9a-f]{{16}}|{VALIDATION_PATTERN.pattern}")
ROWS_PATTERN = re.compile(r"\w+-[0-9a-f]{16}\..+")

MIRROR_MANIFEST_FILE = "mirror.json"
MIRROR_SAVES_DIRECTORY = "minibert-saves"


def split_stage(name: str) -> tuple[str, str]:
    """Split a relative path into its stage, which is "" at the top of a run, and the path inside that stage."""
    match = STAGE_PATTERN.match(name)
    return (match[0], name[match.end() + 1 :]) if match else ("", name)


def is_model_file(name: str) -> bool:
    return name in MODEL_FILES or bool(WEIGHTS_PATTERN.fullmatch(name) or MODULE_FILE_PATTERN.fullmatch(name))


def list_children(root: Path, directory: str, pattern: re.Pattern[str]) -> list[str]:
    """Return the relative paths of the entries in `root / directory` whose names match `pattern`."""
    names = sorted(os.listdir(root / directory)) if (root / directory).is_dir() else []
    return [f"{directory}/{name}" for name in names if pattern.fullmatch(name)]


def list_stages(root: Path) -> list[str]:
    children = (name for directory in STAGE_DIRECTORIES for name in list_children(root, directory, re.compile(".+")))
    return list(filter(STAGE_PATTERN.fullmatch, children))


def list_model_files(directory: Path) -> list[str]:
    """Return the names in `directory` that loading a model reads, whoever wrote them."""
    shards = filter(WEIGHTS_PATTERN.fullmatch, sorted(os.listdir(directory)))
    module_paths = sorted(directory.glob("[0-9]*_*/*")) if (directory / MODULES_FILE).exists() else []
    module_files = filter(MODULE_FILE_PATTERN.fullmatch, (f"{path.parent.name}/{path.name}" for path in module_paths))
    return [name for name in (*MODEL_FILES, *shards, *module_files) if (directory / name).is_file()]


def is_checkpoint_file(name: str) -> bool:
    return split_stage(name)[1].startswith(CHECKPOINTS_DIRECTORY + "/")


def find_done_stages(names: Iterable[str]) -> set[str]:
    return {stage for stage, name in map(split_stage, names) if stage and name == STAGE_DONE_FILE}
