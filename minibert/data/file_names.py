"""What a file's name says: its format, its split, and whether it is data at all."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath

from minibert.console import format_count, print_notice
from minibert.errors import UserError

COMPRESSION_SUFFIXES = (".gz", ".bz2", ".xz", ".zst")
FORMAT_BY_SUFFIX = {
    ".txt": "text",
    ".jsonl": "json",
    ".json": "json",
    ".ndjson": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".xlsx": "xlsx",
    ".conllu": "conllu",
    ".conll": "conll",
    ".iob2": "conll",
    ".iob": "conll",
    ".bio": "conll",
}
SPLIT_KEYWORDS = {
    "test": "test|testing|eval|evaluation|blind",
    "validation": "validation|valid|val|dev",
    "train": "train|training",
}
HIDDEN_PATH = re.compile(r"(^|/)(\.|~|__[^/]*/)")
METADATA_FILE = re.compile(
    r"readme([-_. ].*)?|(licen[cs]e|copying|changelog|contributing|citation)([-.].*)?|requirements\.txt"
    r"|(dataset_infos?|dataset_dict|state)\.json|cache-[0-9a-f]{16}.*\.arrow",
    re.IGNORECASE,
)
MODEL_FILE = re.compile(r"(.*/)?((vocab|merges)\.txt|(tokenizer|vocab|config|special_tokens|added_tokens)[^/]*\.json)")
WIKIEXTRACTOR_FILE = re.compile(r"wiki_\d+")
LEIPZIG_INDEX_FILE = re.compile(r"(.+)-(words|sources|co_n|co_s|inv_so|inv_w|meta|sim_w_co|words_pos_base)\.txt")
MAX_LISTED_FILES = 100


def get_suffix(name: str) -> str:
    """Return the lower-case suffix of `name`, ignoring a compression suffix."""
    path = PurePosixPath(name.lower())
    return path.with_suffix("").suffix if path.suffix in COMPRESSION_SUFFIXES else path.suffix


def infer_split(name: str) -> str | None:
    """Return the split that a keyword in the path names. The component nearest the file decides."""
    for component in reversed(name.lower().split("/")):
        for split, keywords in SPLIT_KEYWORDS.items():
            if re.search(f"(?<![a-z])({keywords})(?![a-z])", component):
                return split
    return None


def has_data_name(name: str) -> bool:
    """Return whether `name` has a supported suffix, is compressed text without one, or is WikiExtractor's output."""
    suffix = get_suffix(name)
    if suffix:
        return suffix in FORMAT_BY_SUFFIX
    return name.lower().endswith(COMPRESSION_SUFFIXES) or bool(WIKIEXTRACTOR_FILE.fullmatch(PurePosixPath(name).name))


def find_non_data_files(names: Sequence[str], any_suffix: bool = False) -> dict[str, str]:
    """Return the relative paths among `names` that are not data, each with the reason."""
    all_names = set(names)
    reasons = {}
    for name in names:
        leipzig_match = LEIPZIG_INDEX_FILE.fullmatch(name)
        if HIDDEN_PATH.search(name):
            reasons[name] = "hidden or temporary"
        elif METADATA_FILE.fullmatch(PurePosixPath(name).name) or (
            leipzig_match and f"{leipzig_match[1]}-sentences.txt" in all_names
        ):
            reasons[name] = "documentation or metadata"
        elif (model_match := MODEL_FILE.fullmatch(name)) and f"{model_match[1] or ''}config.json" in all_names:
            reasons[name] = "part of a model"
        elif not any_suffix and not has_data_name(name):
            reasons[name] = "unknown format"
    return reasons


def select_split_files(location: str, names: Sequence[str], training: bool, split: str | None = None) -> list[str]:
    """Return the sorted `names` of `split`; without one, of the train split or of one split to evaluate on."""
    names = sorted(names)
    splits = {name: infer_split(name) for name in names}
    named_splits = set(splits.values()) - {None}
    if split and split != "train":
        if canonical_split := infer_split(split):
            selected = [name for name in names if splits[name] == canonical_split]
        else:
            selected = [name for name in names if split in re.split(r"\W", name)]
    elif training or split:
        # Beside a train split, a file whose name has no split may belong to any other.
        selected = [name for name in names if splits[name] == ("train" if "train" in named_splits else None)]
    elif len(named_splits) > 1:
        evaluation_split = "validation" if "validation" in named_splits else "test"
        selected = [name for name in names if splits[name] == evaluation_split]
    else:
        selected = [name for name in names if splits[name] != "train"] or names
    if not names:
        raise UserError(f"{location} has no data files ({' '.join(FORMAT_BY_SUFFIX)}); name the files to use")
    if not selected:
        raise UserError(
            f"{location} has no data files of the {split or 'train'} split (it has {', '.join(names[:5])}); "
            "name the files to use"
        )
    return selected


def format_file_list(names: Sequence[str]) -> str:
    """List `names`, or count them by directory and suffix if there are more than MAX_LISTED_FILES."""
    if len(names) <= MAX_LISTED_FILES:
        return ", ".join(names)
    counts = Counter(str(path.parent / f"*{path.suffix}") for path in map(PurePosixPath, names))
    return ", ".join(f"{pattern} ({format_count(count, 'file')})" for pattern, count in counts.items())


def report_selection(location: str, selected: Sequence[str], skip_reasons: Mapping[str, str]) -> None:
    """Print the files of `location` that are read, and those that are skipped, grouped by reason."""
    lines = [f"{location}: reading {format_file_list(selected)}."]
    for reason in dict.fromkeys(skip_reasons.values()):
        skipped = sorted(name for name in skip_reasons if skip_reasons[name] == reason)
        lines.append(f"  Skipped ({reason}): {format_file_list(skipped)}.")
    print_notice("\n".join(lines))
