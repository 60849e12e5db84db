"""The base of WordPiece and BPE, whose words are tokenized independently of each other.

A single text is tokenized word by word, through a cache. A large batch is tokenized as arrays of code points, by numpy,
which releases the GIL, so that threads use all cores.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np

from minibert.tokenizer.base import MAX_THREADS, BoundedCache, Tokenizer
from minibert.tokenizer.counting import batch_by_characters
from minibert.tokenizer.offsets import Span, map_spans
from minibert.tokenizer.ragged import RaggedArray

MIN_VECTORIZED_CHARACTERS = 1 << 15  # for a smaller batch, the cache is faster than numpy's calls
MIN_CHARACTERS_PER_THREAD = 1 << 17
MAX_CHARACTERS_PER_THREAD = 1 << 19  # at a time, which bounds the temporary arrays


class ChunkedTokenizer(Tokenizer):
    """A segment splits cheaply into chunks, which are the cache's keys, and an uncached chunk splits into words."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._cache = BoundedCache(self._tokenize_chunk)

    def _iter_spans(self, segment: str) -> Iterable[Span]:
        normalized = self.normalize(segment)
        spans = self._iter_normalized_spans(normalized)
        return spans if normalized == segment else map_spans(spans, self._align(segment, self.normalize))

    @abstractmethod
    def _iter_normalized_spans(self, normalized: str) -> Iterator[Span]: ...

    @abstractmethod
    def split_chunks(self, segment: str) -> list[str]: ...

    @abstractmethod
    def split_words(self, chunk: str) -> list[str]:
        """Return the normalized words of `chunk`."""

    @abstractmethod
    def tokenize_word(self, word: str) -> Sequence[int]: ...

    @abstractmethod
    def pack_words(self, segments: list[str]) -> tuple[RaggedArray, np.ndarray]:
        """Return the code points of all normalized words, and the segments' offsets [len(segments) + 1] in words."""

    @abstractmethod
    def tokenize_words(self, words: RaggedArray) -> RaggedArray:
        """Return `tokenize_word` of each sequence of code points."""

    @abstractmethod
    def _build_lookup_table(self) -> Any:
        """Return the vocabulary in the form that `tokenize_words` searches."""

    @cached_property
    def _lookup_table(self) -> Any:
        return self._build_lookup_table()

    def count_words(self, segments: list[str], weights: Sequence[int] | None = None) -> dict[str, int]:
        """Return the frequency of each normalized word, where each segment counts as often as its weight."""
        words, segment_offsets = self.pack_words(segments)
        distinct_words, inverse = words.deduplicate()
        word_weights = None if weights is None else np.repeat(weights, np.diff(segment_offsets))
        counts: dict[str, int] = {}
        for word, count in zip(distinct_words.to_texts(), np.bincount(inverse, word_weights).astype(int).tolist()):
            counts[word] = counts.get(word, 0) + count
        return counts

    def _tokenize_chunk(self, chunk: str) -> tuple[int, ...]:
        # A tuple, because the garbage collector would traverse a cache of lists again and again.
        return tuple(chain.from_iterable(map(self.tokenize_word, self.split_words(chunk))))

    def _tokenize_segment(self, segment: str) -> list[int]:
        return list(chain.from_iterable(map(self._cache.__getitem__, self.split_chunks(segment))))

    def _tokenize_segments(self, segments: list[str]) -> list[list[int]]:
        character_count = sum(map(len, segments)) + len(segments)
        if character_count < MIN_VECTORIZED_CHARACTERS:
            return list(map(self._tokenize_segment, segments))
        thread_count = max(min(character_count // MIN_CHARACTERS_PER_THREAD, MAX_THREADS), 1)
        round_count = -(-character_count // (thread_count * MAX_CHARACTERS_PER_THREAD))
        batches = batch_by_characters(segments, character_count // (thread_count * round_count) + 1)
        if thread_count == 1:
            return list(chain.from_iterable(map(self._tokenize_vectorized, batches)))
        self._lookup_table  # noqa: B018 (built once here, not once by each thread)
        with ThreadPoolExecutor(thread_count) as pool:  # it ends with the call, so that a later fork is safe
            return list(chain.from_iterable(pool.map(self._tokenize_vectorized, batches)))

    def _tokenize_vectorized(self, segments: list[str]) -> list[list[int]]:
        words, segment_offsets = self.pack_words(segments)
        distinct_words, inverse = words.deduplicate()
        ids, word_offsets = self.tokenize_words(distinct_words).take(inverse)
        return RaggedArray(ids, word_offsets.take(segment_offsets)).to_lists()


def split_at(texts: RaggedArray, is_word_start: np.ndarray) -> tuple[RaggedArray, np.ndarray]:
    """Return the result of `pack_words` for words that start where `is_word_start` [len(texts.values)] is set."""
    starts = np.flatnonzero(is_word_start)
    return RaggedArray(texts.values, np.append(starts, len(texts.values))), np.searchsorted(starts, texts.offsets)
