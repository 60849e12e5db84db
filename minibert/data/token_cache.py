"""Tokenizes a corpus once, into memory-mapped examples of 2 or 4 bytes a token, and splits off its validation set."""

from __future__ import annotations

import json
import marshal
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import IO

import numpy as np
from tqdm import tqdm

from minibert import filesystem
from minibert.artifacts import ArtifactDirectory
from minibert.console import print_notice
from minibert.data.corpus import Corpus, CorpusText
from minibert.data.parallel import map_in_order
from minibert.data.sampling import sample_by_hash
from minibert.errors import UserError
from minibert.hashing import stable_hash
from minibert.layout import CACHE_DIRECTORY, VALIDATION_FILE
from minibert.tokenizer.base import Tokenizer
from minibert.tokenizer.counting import CorpusStatistics

CACHE_FORMAT = 1
KEY_RANGE = 2**63
IDS_FILE = "ids.bin"
OFFSETS_FILE = "bounds.bin"
COUNTS_FILE = "counts.json"
OVERLAP_COUNT = "validation texts that are also trained on"


@dataclass(frozen=True)
class ExampleBuilder:
    """How texts become examples. An example is stored without the two special tokens around it."""

    tokenizer: Tokenizer
    blocks: bool
    max_length: int

    @property
    def dtype(self) -> type[np.unsignedinteger]:
        return np.uint16 if len(self.tokenizer) <= 2**16 else np.uint32

    @property
    def max_content_tokens(self) -> int:
        return self.max_length - 2

    def tokenize(self, texts: Sequence[str]) -> tuple[np.ndarray, list[int]]:
        """Return the texts' ids end to end, and for lines each example's length. In blocks, a separator ends a text."""
        encoded = [ids for ids in self.tokenizer.tokenize_batch(texts) if ids]
        if self.blocks:
            return np.fromiter(chain.from_iterable((*ids, self.tokenizer.sep_id) for ids in encoded), self.dtype), []
        size = self.max_content_tokens
        lengths = [length for ids in encoded for length in (self.split_line(ids) if len(ids) > size else (len(ids),))]
        return np.fromiter(chain.from_iterable(encoded), self.dtype), lengths

    def split_line(self, ids: list[int]) -> Iterator[int]:
        """Yield nearly equal lengths that cover a long line, and end between words where possible."""
        size = self.max_content_tokens
        is_word_start = self.tokenizer.find_word_starts(np.array(ids))
        offset = 0
        while (remaining := len(ids) - offset) > size:
            limit = min(size, remaining // -(-remaining // size) + size // 8)
            length = next((n for n in range(limit, limit // 2, -1) if is_word_start[offset + n]), limit)
            yield length
            offset += length
        yield remaining

    def build_dataset(self, texts: Sequence[str]) -> TokenizedDataset:
        """Return the examples of `texts`, in memory."""
        ids, lengths = self.tokenize(texts)
        return TokenizedDataset(self, ids, np.cumsum([0, *lengths]))


@dataclass(frozen=True)
class TokenizedDataset:
    builder: ExampleBuilder
    ids: np.ndarray
    offsets: np.ndarray  # where each line's example starts, then the end; unused for blocks

    def __len__(self) -> int:
        if self.builder.blocks:  # the last token is a separator, which gets no block of its own
            return -(-(len(self.ids) - 1) // self.builder.max_content_tokens)
        return len(self.offsets) - 1

    def get_examples(self, indices: Iterable[int]) -> tuple[np.ndarray, list[int]]:
        """Return the examples end to end, each between its special tokens, and their lengths."""
        tokenizer = self.builder.tokenizer
        size = self.builder.max_content_tokens
        spans = [
            (i * size, min((i + 1) * size, len(self.ids) - 1)) if self.builder.blocks else self.offsets[i : i + 2]
            for i in indices
        ]
        parts = [part for start, end in spans for part in ([tokenizer.cls_id], self.ids[start:end], [tokenizer.sep_id])]
        return np.concatenate(parts).astype(np.int64), [int(end - start) + 2 for start, end in spans]

    def count_tokens(self) -> np.ndarray:
        """Return how often each token of the vocabulary occurs."""
        counts = np.zeros(len(self.builder.tokenizer), np.int64)
        for start in range(0, len(self.ids), 2**22):  # bincount copies its input to int64
            counts += np.bincount(self.ids[start : start + 2**22], minlength=len(counts))
        return counts


@dataclass(frozen=True)
class Scan:
    """The result of reading and cleaning a corpus."""

    spool: IO[bytes]  # the cleaned chunks, which wait here while the vocabulary is adapted
    chunk_sizes: list[int]
    statistics: CorpusStatistics
    max_validation_key: int
    validation_keys: set[int]
    overlap_count: int

    def is_validation(self, text: CorpusText) -> bool:
        """A text goes to validation by its key, so its duplicates do too."""
        return text.key <= self.max_validation_key or text.key in self.validation_keys


class CorpusDataset:
    """A corpus that is too large for memory, with its validation set. It is its own only split."""

    def __init__(
        self, artifacts: ArtifactDirectory, corpus: Corpus, validation: Corpus | None, fraction: float
    ) -> None:
        """Without a `validation` corpus, `fraction` of the texts are validated on."""
        self.artifacts = artifacts
        self.corpus = corpus
        self.validation = validation
        self.fraction = fraction
        self.fold_count = int(bool(validation or fraction))
        self.directory = artifacts.root  # of the cache, once `open_cache` has been called
        self.counts: dict[str, int] = {}

    @property
    def validates_on_training_data(self) -> bool:
        return bool(self.counts.get(OVERLAP_COUNT))

    @property
    def validation_path(self) -> Path:
        """The validation texts before cleaning, as JSONL."""
        return self.directory / VALIDATION_FILE

    def get_split(self, fold: int | None) -> CorpusDataset:
        return self

    def sample_texts(self) -> list[str]:
        first_texts = islice(replace(self.corpus, counts=Counter()), 4096)
        return sample_by_hash((text.clean for text in first_texts), 256, str)

    def collect_statistics(self) -> CorpusStatistics:
        return self.scan.statistics

    @cached_property
    def scan(self) -> Scan:
        validation_keys = {text.key for text in self.validation or ()}
        self.artifacts.root.mkdir(parents=True, exist_ok=True)
        spool = tempfile.TemporaryFile(dir=self.artifacts.root)  # noqa: SIM115 - `build_cache` closes it
        statistics = CorpusStatistics()
        chunk_sizes = []
        min_key = KEY_RANGE
        max_key = -1
        has_other_text = False
        for chunk in tqdm(self.corpus.iter_chunks(), "Reading", unit=" chunks", delay=3, leave=False, disable=None):
            statistics.update(text.clean for text in chunk)
            keys = [text.key for text in chunk]
            min_key = min([min_key, *keys])
            max_key = max([max_key, *keys])
            has_other_text = has_other_text or not validation_keys.issuperset(keys)
            chunk_sizes.append(spool.write(marshal.dumps([tuple(text) for text in chunk])))
        if not has_other_text:
            print_notice("--eval-data holds all the training text, so its scores say nothing about new text.")
            return Scan(spool, chunk_sizes, statistics, -1, set(), len(validation_keys))
        if self.validation or not self.fraction:
            return Scan(spool, chunk_sizes, statistics, -1, validation_keys, 0)
        if min_key == max_key:
            raise UserError(f"{self.corpus.sources[0].name} has one text, too few to validate on; pass --eval-share 0")
        max_validation_key = min(max(int(self.fraction * KEY_RANGE), min_key), max_key - 1)  # both sides get a text
        return Scan(spool, chunk_sizes, statistics, max_validation_key, set(), 0)

    def build_cache(self, builder: ExampleBuilder) -> Path:
        """Tokenize the corpus, unless an intact cache of it exists. Returns the cache's directory."""
        corpus = self.corpus
        digests = [[source.digest for source in part.sources] for part in (corpus, self.validation) if part]
        options = corpus.sources[0].options
        reading = options.encoding if options.legacy_reading else options  # a run of format 1 keeps its cache
        filters = (
            corpus.cleaner.rules,
            corpus.column,
            reading,
            corpus.chat,
            corpus.min_words,
            corpus.dedupe,
        )
        layout = builder.tokenizer.fingerprint, builder.blocks, builder.max_length
        key = stable_hash(CACHE_FORMAT, digests, filters, self.fraction, *layout)
        directory = self.artifacts.root / CACHE_DIRECTORY / f"{key:016x}"
        if not filesystem.verify_checksums(directory):
            scan = self.scan
            with self.artifacts.atomic_directory(directory) as temporary:
                counts = self.write_cache(temporary, scan, builder)
                (temporary / COUNTS_FILE).write_bytes(filesystem.encode_json(dict(corpus.counts) | counts))
        if scanned := self.__dict__.pop("scan", None):
            scanned.spool.close()
        return directory

    def write_cache(self, directory: Path, scan: Scan, builder: ExampleBuilder) -> dict[str, int]:
        """Write the ids, their offsets and the validation texts. Returns their counts."""

        def tokenize_chunk(chunk: bytes) -> tuple[np.ndarray, list[int], list[str]]:
            texts = [CorpusText(*text) for text in marshal.loads(chunk)]
            ids, lengths = builder.tokenize([text.clean for text in texts if not scan.is_validation(text)])
            return ids, lengths, [text.raw for text in texts if scan.is_validation(text)]

        def encode_row(text: str) -> str:
            return json.dumps({"text": text}, ensure_ascii=False) + "\n"

        token_count = 0
        unknown_count = 0
        excluded_count = 0
        scan.spool.seek(0)
        results = map_in_order(tokenize_chunk, map(scan.spool.read, scan.chunk_sizes))
        with (
            open(directory / IDS_FILE, "wb") as ids_file,
            open(directory / OFFSETS_FILE, "wb") as offsets_file,
            open(directory / VALIDATION_FILE, "w", encoding="utf-8") as validation_file,
        ):
            offsets_file.write(bytes(8))
            for ids, lengths, excluded in tqdm(
                results, "Tokenizing", unit=" chunks", delay=3, leave=False, disable=None
            ):
                ids_file.write(ids.tobytes())
                offsets_file.write((token_count + np.cumsum(lengths, dtype=np.int64)).tobytes())
                validation_file.writelines(() if self.validation else map(encode_row, excluded))
                token_count += len(ids)
                excluded_count += len(excluded)
                unknown_count += int((ids == builder.tokenizer.unk_id).sum())
            validation_file.writelines(encode_row(text.raw) for text in self.validation or ())
        if token_count == unknown_count:
            raise UserError("the vocabulary knows no token of the training text; leave out --keep-vocab, or add text")
        return {
            "left out as they are in --eval-data" if self.validation else "validation texts": excluded_count,
            "training tokens": token_count,
            "unknown tokens": unknown_count,
        } | ({OVERLAP_COUNT: scan.overlap_count} if scan.overlap_count else {})

    def open_cache(self, directory: Path, builder: ExampleBuilder) -> TokenizedDataset:
        """Map the training examples of the cache that `build_cache` returned."""
        self.directory = directory
        self.counts = filesystem.read_json(directory / COUNTS_FILE)
        ids = np.memmap(directory / IDS_FILE, builder.dtype, "r")
        offsets = np.memmap(directory / OFFSETS_FILE, np.int64, "r")
        return TokenizedDataset(builder, np.asarray(ids), np.asarray(offsets))

    def write_validation_set(self, artifacts: ArtifactDirectory) -> None:
        """Link the validation texts where `minibert eval` finds them, and remove the caches of earlier runs."""
        cache = self.directory.parent
        artifacts.link(self.validation_path, cache / VALIDATION_FILE)
        directories = {path.parent for path in artifacts.list_files(cache) if path.name == filesystem.CHECKSUM_FILE}
        artifacts.remove(*directories - {self.directory})
