"""Resolves a model's name to a directory, and turns the Hub's failures into short messages."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

from minibert import filesystem, layout
from minibert.errors import UserError

WEIGHT_GLOBS = ("model*.safetensors*", "pytorch_model*.bin*")  # in order of preference
REPOSITORY_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
MODEL_ADDRESS = re.compile(REPOSITORY_ID.pattern + r"(@\w[\w.-]*(/\w[\w.-]*)*)?", re.ASCII)
SECRET = re.compile(r"\b[a-z][\w+.-]*://\S+|\bhf_\w{8,}|\bBearer \S+|\beyJ[\w.-]+|\S+[?&]\S+=\S+", re.IGNORECASE)
MAX_EXPLANATION_LENGTH = 400
REMEDIES = {
    403: "check your token's permissions and your account's storage",
    429: "wait, then run the command again",
}


def split_revision(address: str) -> tuple[str, str | None]:
    """Split `user/name@revision` into the repository id and the revision, which is None if there is no `@`."""
    repository_id, _, revision = address.partition("@")
    return repository_id, revision or None


def pin_model_address(address: str) -> str:
    """Return a Hub model's address with its current commit as the revision. A directory is returned unchanged."""
    if Path(address).expanduser().is_dir():
        return address
    download_files.cache_clear()
    return f"{split_revision(address)[0]}@{resolve_model_directory(address).name}"


def resolve_model_directory(source: str | Path) -> Path:
    """Return the directory with a model's configuration and tokenizer. Its weights may not be downloaded yet."""
    path = Path(source).expanduser()
    if (path / layout.MIRROR_SAVES_DIRECTORY).is_dir() and not (path / layout.CONFIG_FILE).exists():
        raise UserError(f"{source} is the mirror of an unfinished run; restore it with --resume --mirror {source}")
    if path.is_dir():
        return path
    if path.exists():
        raise UserError(f"{source} is a file; give the model's directory")
    if not isinstance(source, str) or not MODEL_ADDRESS.fullmatch(source):
        raise UserError(f"there is no directory {source}; give a model's directory or its name on the Hub")
    return download_files(source, layout.MODEL_FILES)


def resolve_weights_directory(source: str | Path) -> Path:
    """Return the model's directory, after downloading its weights from the same commit as its configuration."""
    directory = resolve_model_directory(source)
    if Path(source).expanduser().is_dir():
        return directory
    if any((directory / name).exists() for name in (layout.WEIGHTS_FILE, "pytorch_model.bin")):
        return directory
    for pattern in WEIGHT_GLOBS:
        if any(download_files(str(source), (pattern,), directory.name).glob(pattern)):
            break
    return directory


@cache
def download_files(address: str, patterns: tuple[str, ...], revision: str | None = None) -> Path:
    """Download a repository's matching files, or use the cache if the Hub is unreachable. Returns their directory.

    The directory's name is the commit. `revision` overrides the one in `address`.
    """
    from huggingface_hub import snapshot_download
    from tqdm.asyncio import tqdm_asyncio

    class DelayedProgressBar(tqdm_asyncio):
        """Shows no bar for files that are already in the cache."""

        def __init__(self, *args: Any, **options: Any) -> None:
            options.pop("name", None)
            options.update(delay=2, leave=False, disable=None)
            super().__init__(*args, **options)

    repository_id, given_revision = split_revision(address)
    download = partial(snapshot_download, repository_id, revision=revision or given_revision)
    with translate_hub_errors(f"{address} is not a directory here, and could not be downloaded from the Hub"):
        try:
            return Path(download(allow_patterns=list(patterns), tqdm_class=DelayedProgressBar))
        except Exception as error:
            if find_response(error) is None:  # the client itself does not use its cache after a proxy's error
                with suppress(OSError, ValueError):
                    return Path(download(allow_patterns=list(patterns), local_files_only=True))
            raise


def compute_model_checksums(directory: Path) -> list[list[str]]:
    """Return the path and checksum of each file of a local model's vocabulary and weights."""
    names = filter(is_vocabulary_or_weights, layout.list_model_files(directory))
    return [[str(directory / name), filesystem.compute_checksum(directory / name)] for name in names]


def is_vocabulary_or_weights(name: str) -> bool:
    return name in layout.TOKENIZER_FILES or bool(layout.WEIGHTS_PATTERN.fullmatch(name))


def parse_repository_id(address: str) -> str | None:
    """Return `user/name` for `hf://user/name`, and None for a path."""
    if not address.startswith("hf:/"):
        return None
    name = address.removeprefix("hf://").strip("/")
    if "/" not in name or not REPOSITORY_ID.fullmatch(name):
        raise UserError(f"{address} is not a Hub address; write hf://user/name")
    return name


def list_repository_files(api: Any, repository_id: str, revision: str | None = None) -> dict[str, Any]:
    """Return the client's `RepoFile` for each path in one revision of a repository."""
    entries = api.list_repo_tree(repository_id, recursive=True, revision=revision)
    return {entry.path: entry for entry in entries if hasattr(entry, "blob_id")}


def find_response(error: BaseException | None) -> Any:
    """Return the HTTP response that caused `error`, or None. The client wraps the errors of uploads."""
    while error is not None and getattr(error, "response", None) is None:
        error = error.__cause__
    return getattr(error, "response", None)


def describe_response(response: Any) -> str:
    """Return the status and the server's explanation on one line, without URLs or tokens."""
    messages = [response.headers.get("X-Error-Message")]
    with suppress(Exception):  # the body may be unread, or have any form
        body = response.json()
        messages += [body.get("error"), *(entry["message"] for entry in body.get("errors", []))]
    explanation = " ".join(dict.fromkeys(str(message) for message in messages if message))
    explanation = "".join(filter(str.isprintable, " ".join(SECRET.sub("[removed]", explanation).split())))
    description = f"HTTP {response.status_code}" + (f": {explanation[:MAX_EXPLANATION_LENGTH]}" if explanation else "")
    reset = re.search(r"\bt=(\d+)", response.headers.get("RateLimit", ""))
    seconds = response.headers.get("Retry-After", reset[1] if reset else "")
    is_rate_limited = response.status_code == 429 and seconds.isdecimal()
    return description + (f"; the limit resets in {seconds} s" if is_rate_limited else "")


@contextmanager
def translate_hub_errors(action: str) -> Iterator[None]:
    """Raise a failure as a `UserError` that starts with `action`. The client's own text can hold signed URLs."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # the client's errors, and those of whichever HTTP library it is built on
        reason = type(error).__name__
        remedy = "check the name, the network and `hf auth login`"
        if (response := find_response(error)) is not None:
            reason = describe_response(response)
            remedy = REMEDIES.get(response.status_code, remedy)
        elif isinstance(error, OSError) and error.strerror:
            reason = error.strerror
            remedy = "check the disk"
        raise UserError(f"{action} ({reason}); {remedy}") from None
