"""Resolves `hf://datasets/user/name[/subset][@revision][:split]` to the files that the `datasets` library takes."""

from __future__ import annotations

import posixpath
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from fnmatch import fnmatch
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from minibert import filesystem, hub
from minibert.console import print_notice
from minibert.data import file_names
from minibert.data.features import ClassNames, extract_class_names
from minibert.errors import UserError

HUB_PREFIX = "hf://datasets/"
ADDRESS = re.compile(
    re.escape(HUB_PREFIX) + r"(?P<repository>[^/:@]+/[^/:@]+)"
    r"(?:@(?P<inner_revision>refs/(?:convert|pr)/\w+|[^/:@]+))?"  # where the Hub's own file system puts it
    r"(?:/(?P<subset>[^:@]*))?(?:@(?P<revision>[^:@]+))?(?::(?P<split>[\w.-]+))?"
)
COMMIT_HASH = re.compile(r"[0-9a-f]{40}")
SHARD_FILE = re.compile(r"data/([^/]+)-\d{5}-of-\d{5}[^/]*\.[^/]*")
SPLIT_KEYWORDS = file_names.SPLIT_KEYWORDS | {"test": "test|testing|eval|evaluation"}
# A split's keyword in the name of a directory, and failing that in the name of a file.
SPLIT_PATTERNS = (r"(^|[-._ 0-9/])({})([-._ 0-9][^/]*)?/", r"(^|[-._ 0-9/])({})[-._ 0-9][^/]*$")
SUFFIX_PREFERENCE = (".parquet", ".arrow", ".jsonl", ".json", ".csv", ".txt", ".tsv")  # breaks ties between formats


@dataclass(frozen=True)
class DatasetAddress:
    repository: str
    subset: str  # a subset's name, a directory, a file or a glob
    revision: str | None
    split: str | None

    @classmethod
    def parse(cls, address: str) -> DatasetAddress:
        match = ADDRESS.fullmatch(address)
        if not match or (match["revision"] and match["inner_revision"]):
            raise UserError(
                f"{address} is not a data set's address; write {HUB_PREFIX}user/name[/subset][@revision][:split]"
            )
        revision = match["revision"] or match["inner_revision"]
        return cls(
            match["repository"], (match["subset"] or "").strip("/"), revision and unquote(revision), match["split"]
        )

    def __str__(self) -> str:
        parts = (("/", self.subset), ("@", self.revision), (":", self.split))
        return HUB_PREFIX + self.repository + "".join(separator + part for separator, part in parts if part)


@dataclass(frozen=True)
class DatasetListing:
    """One commit of a data set."""

    commit: str
    files: list[str]
    card: dict[str, Any]  # the YAML header of README.md


@dataclass(frozen=True)
class DatasetFile:
    path: Path
    name: str
    class_names: ClassNames


def get_listing_path(repository: str, revision: str) -> Path:
    """Return where a revision's listing is cached: beside the data set's files, so that it moves with them."""
    from huggingface_hub import constants

    directory = Path(constants.HF_HUB_CACHE, "datasets--" + repository.replace("/", "--"), "minibert")
    return directory / f"{quote(revision, safe='')}.json"


def read_cached_listing(repository: str, revision: str) -> DatasetListing | None:
    try:
        return DatasetListing(**filesystem.read_json(get_listing_path(repository, revision)))
    except (OSError, ValueError, TypeError):
        return None


def list_cached_snapshot(repository: str, revision: str) -> DatasetListing | None:
    """List a snapshot that another program downloaded, or return None."""
    from huggingface_hub import metadata_load, snapshot_download

    try:
        root = Path(snapshot_download(repository, repo_type="dataset", revision=revision, local_files_only=True))
    except (OSError, ValueError):
        return None
    files = filesystem.list_relative_paths(root)
    card = metadata_load(root / "README.md") if "README.md" in files else None
    return DatasetListing(root.name, files, card or {})


def fetch_listing(address: DatasetAddress) -> DatasetListing:
    """Return the listing from the Hub; or from the cache, if the revision is a commit or the Hub is unreachable."""
    from huggingface_hub import HfApi

    revision = address.revision or "main"
    cached = read_cached_listing(address.repository, revision)
    if cached and COMMIT_HASH.fullmatch(revision):
        return cached
    with hub.translate_hub_errors(f"could not read the data set {address} from the Hub"):
        try:
            info = HfApi().dataset_info(address.repository, revision=address.revision, timeout=30)
        except Exception as error:
            is_rejected = getattr(getattr(error, "response", None), "status_code", None) in (400, 401, 403, 404)
            if is_rejected or not (cached := cached or list_cached_snapshot(address.repository, revision)):
                raise
            print_notice(
                f"The Hub is unreachable; using the cached commit {cached.commit[:8]} of {address.repository}."
            )
            return cached
    card = info.card_data.to_dict() if info.card_data else {}
    listing = DatasetListing(
        commit=info.sha or revision,
        files=[file.rfilename for file in info.siblings or []],
        card={key: card[key] for key in ("configs", "dataset_info") if card.get(key)},
    )
    with suppress(OSError):  # a read-only cache
        for key in (revision, listing.commit):
            filesystem.write_json(get_listing_path(address.repository, key), asdict(listing))
    return listing


def pin_address(address: str) -> str:
    """Return a data set's address with its current commit as the revision. Any other string is returned unchanged."""
    if not address.startswith(HUB_PREFIX):
        return address
    parsed = DatasetAddress.parse(address)
    return str(replace(parsed, revision=fetch_listing(parsed).commit))


def ensure_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []


def select_config(address: DatasetAddress, configs: list[dict[str, Any]]) -> dict[str, Any] | None:
    """Return the card's entry for the requested subset or the default one. None if the address names a path."""
    if address.subset or not configs:
        return next((config for config in configs if str(config.get("config_name")) == address.subset), None)
    for config in configs:
        if len(configs) == 1 or config.get("default") or config.get("config_name") == "default":
            return config
    names = [str(config.get("config_name")) for config in configs]
    raise UserError(
        f"{address} has {len(names):,} subsets ({', '.join(names)[:200]}); "
        f"name one, as in {replace(address, subset=names[0])}"
    )


def match_patterns(patterns: Any, directory: str, names: Sequence[str]) -> list[str]:
    """Return the `names` that a card's glob patterns match. `*` stays within one directory and `**` does not."""
    from fsspec.utils import glob_translate

    matches: list[str] = []
    for pattern in ensure_list(patterns):
        pattern = posixpath.normpath(posixpath.join(directory, pattern))
        expression = re.compile(glob_translate(pattern))
        matched = sorted(filter(expression.match, names))
        non_data_files = file_names.find_non_data_files(matched) if matched != [pattern] else {}
        matches += (name for name in matched if name not in non_data_files)
    return list(dict.fromkeys(matches))


def match_declared_splits(data_files: Any, directory: str, names: Sequence[str]) -> dict[str, list[str]]:
    """Return the files of each split in a card's `data_files`, which overrules their names."""
    entries = ensure_list(data_files)
    if isinstance(data_files, dict) and "split" not in data_files:
        entries = [{"split": split, "path": patterns} for split, patterns in data_files.items()]
    elif isinstance(entries[0], str):
        entries = [{"split": "train", "path": entries}]
    return {str(entry["split"]): match_patterns(entry["path"], directory, names) for entry in entries}


def infer_splits(names: Sequence[str]) -> dict[str, list[str]]:
    """Return the files of each split by the first naming convention of `datasets` that any of them follows."""
    splits: dict[str, list[str]] = {}
    for match in filter(None, map(SHARD_FILE.fullmatch, names)):
        splits.setdefault(match[1], []).append(match[0])
    for pattern in SPLIT_PATTERNS if not splits else ():
        for split, keywords in SPLIT_KEYWORDS.items():
            # A file that matches two splits, such as train_test.csv, goes to the first, and is not trained on.
            assigned = {name for files in splits.values() for name in files}
            expression = re.compile(pattern.format(keywords))
            if matches := [name for name in names if name not in assigned and expression.search(name)]:
                splits[split] = matches
        if splits:
            break
    return splits


def select_split(splits: dict[str, list[str]], requested: str | None, training: bool) -> list[str]:
    """Return the files of the `requested` split; without one, of the train split or of one split to evaluate on."""
    for split in [requested] if requested else ["train"] if training else ["validation", "test"]:
        if split in splits:
            return splits[split]
        synonyms = [name for name in splits if file_names.infer_split(name) == (file_names.infer_split(split) or split)]
        if len(synonyms) == 1 and (not requested or requested.isalpha()):
            return splits[synonyms[0]]
    if requested or training or not splits:
        return []
    return splits[min(splits, key=lambda split: split == "train")]


def keep_dominant_format(names: Sequence[str]) -> list[str]:
    """Return the `names` in the most common format, since many data sets hold the same rows in several."""
    counts = Counter(map(file_names.get_suffix, names))
    ranks = {suffix: -index for index, suffix in enumerate(SUFFIX_PREFERENCE)}
    dominant = max(counts, key=lambda suffix: (suffix != ".xlsx", counts[suffix], ranks.get(suffix, -len(ranks))))
    formats = file_names.FORMAT_BY_SUFFIX | {".tsv": "csv"}
    return [name for name in names if formats.get(file_names.get_suffix(name)) == formats.get(dominant)]


def select_files(
    address: DatasetAddress, names: list[str], config: dict[str, Any] | None, training: bool
) -> tuple[list[str], dict[str, str]]:
    """Return the files of one split of one subset, and the reason for each other file of that subset."""
    if config is None and address.subset in names:
        return [address.subset], {}
    directory = posixpath.normpath(address.subset if config is None else config.get("data_dir") or "")
    if config and config.get("data_files"):
        splits = match_declared_splits(config["data_files"], directory, names)
        selected = select_split(splits, address.split, training)
        if not selected:
            raise UserError(
                f"{address} has no data files in the split {address.split or 'train'}; "
                f"add one of :{', :'.join(splits)}, or name a file"
            )
        skip_reasons = {name: "another split" for files in splits.values() for name in files}
    else:
        prefix = "" if directory == "." else directory + "/"
        if not any(name.startswith(prefix) for name in names):
            prefix = ""
            names = [name for name in names if fnmatch(name, directory)]
        if not names:
            raise UserError(f"{address} has no subset, directory or file {directory}; check the data set's card")
        relative_names = sorted(name.removeprefix(prefix) for name in names if name.startswith(prefix))
        non_data_files = file_names.find_non_data_files(relative_names)
        data_names = [name for name in relative_names if name not in non_data_files]
        selected = select_split(infer_splits(data_names), address.split, training)
        selected = selected or file_names.select_split_files(str(address), data_names, training, address.split)
        selected = [prefix + name for name in selected]
        skip_reasons = {prefix + name: non_data_files.get(name, "another split") for name in relative_names}
    skip_reasons |= dict.fromkeys(selected, "another format")
    selected = keep_dominant_format(selected)
    for name in selected:
        del skip_reasons[name]
    return selected, skip_reasons


def get_card_class_names(card: dict[str, Any], config: dict[str, Any] | None) -> ClassNames:
    """Return the class names that the card's `dataset_info` gives for the subset."""
    infos = ensure_list(card.get("dataset_info"))
    config_name = (config or {}).get("config_name", "default")
    matches = [info for info in infos if info.get("config_name", config_name) == config_name]
    return extract_class_names(matches[0].get("features")) if matches else {}


def download_dataset(address: str, training: bool, report: bool) -> list[DatasetFile]:
    """Download the files that `address` stands for. With `report`, print which are read and which are skipped."""
    from huggingface_hub import HfApi

    parsed = DatasetAddress.parse(address)
    listing = fetch_listing(parsed)
    try:
        config = select_config(parsed, ensure_list(listing.card.get("configs")))
        selected, skip_reasons = select_files(parsed, listing.files, config, training)
        class_names = get_card_class_names(listing.card, config)
    except UserError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise UserError(f"the card of {address} is malformed ({error}); add the path of a directory or file") from None
    if report and selected != [parsed.subset]:
        file_names.report_selection(address, selected, skip_reasons)
    files = []
    for name in selected:
        with hub.translate_hub_errors(f"could not download {name} of the data set {parsed.repository}"):
            path = HfApi().hf_hub_download(parsed.repository, name, repo_type="dataset", revision=listing.commit)
        files.append(DatasetFile(Path(path), f"{HUB_PREFIX}{parsed.repository}/{name}", class_names))
    return files
