"""WordPiece: normalize, split at whitespace and punctuation, then repeatedly take the longest known piece."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from minibert.tokenizer.characters import ACCENTS, CJK, CONTROL, PUNCTUATION, SPACE, WHITESPACE, normalize_unicode
from minibert.tokenizer.chunked import ChunkedTokenizer, split_at
from minibert.tokenizer.config import GENERIC_CLASS, PairTemplate, TokenizerConfig
from minibert.tokenizer.merges import iter_merges, select_merges
from minibert.tokenizer.offsets import Span
from minibert.tokenizer.ragged import RaggedArray, classify_characters
from minibert.tokenizer.vectorized import PieceTrie

MAX_WORD_LENGTH = 100  # a longer word is unknown, as in the original BERT
CONTINUATION_PREFIX = "##"
ZERO_WIDTH_SPACE = "\u200b"
ZERO_WIDTH_SPACE_STEP = {"type": "Replace", "pattern": {"String": ZERO_WIDTH_SPACE}, "content": " "}
LONG_RUN_STEP = {
    "type": "Split",
    "pattern": {"Regex": f".{{1,{MAX_WORD_LENGTH}}}"},
    "behavior": "Isolated",
    "invert": False,
}
BERT_CONFIG = TokenizerConfig(
    {"pad": "[PAD]", "unk": "[UNK]", "cls": "[CLS]", "sep": "[SEP]", "mask": "[MASK]"},
    PairTemplate((("sep", 0),), 1, 1),
    "BertTokenizer",
    returns_type_ids=True,
)
CONTROL_CHARACTER = re.compile(f"[{CONTROL}]")
ACCENT = re.compile(f"[{ACCENTS}]")
CJK_CHARACTER = re.compile(f"[{CJK}]")
SPACE_CLASS, STANDALONE_CLASS, INNER_CLASS, COMBINING_CLASS = range(4)  # the last two join into words
# Capitals that are newer than Python 3.12's tables, with their lower-case letters.
RECENT_CAPITALS = (
    {0xA7CB: 0x264, 0xA7DC: 0x19B}
    | {code: code + 1 for code in (0x1C89, 0xA7CC, 0xA7CE, 0xA7D2, 0xA7D4, 0xA7DA)}
    | {code: code + 0x20 for code in range(0x10D50, 0x10D66)}
    | {code: code + 0x1B for code in range(0x16EA0, 0x16EB9)}
)


class FoldingTable(dict):
    """A `str.translate` table that lower-cases and strips accents, filled on demand.

    It maps single characters, because `str.lower` treats a final sigma specially and BERT does not.
    """

    def __init__(self, lowercase: bool, strip_accents: bool) -> None:
        self.lowercase = lowercase
        self.strip_accents = strip_accents

    def __missing__(self, code: int) -> str:
        folded = chr(RECENT_CAPITALS.get(code, code)).lower() if self.lowercase else chr(code)
        self[code] = "" if self.strip_accents and ACCENT.match(chr(code)) else folded
        return self[code]


@dataclass(eq=False, repr=False)
class WordPiece(ChunkedTokenizer):
    kind = "WordPiece"
    config: TokenizerConfig = BERT_CONFIG
    lowercase: bool = False
    strip_accents: bool | None = None  # None follows `lowercase`
    split_chinese: bool = True
    split_long_runs: bool = False  # into words of MAX_WORD_LENGTH characters
    split_at_zero_width_space: bool = False  # BERT deletes it

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.strip_accents is None:
            self.strip_accents = self.lowercase
        self._folding_table = FoldingTable(self.lowercase, self.strip_accents)
        standalone = PUNCTUATION + (CJK if self.split_chinese else "")
        quantifier = f"{{1,{MAX_WORD_LENGTH}}}" if self.split_long_runs else "+"
        self._word_pattern = re.compile(f"[^{SPACE}{standalone}]{quantifier}|[^{SPACE}]")

    def normalize(self, text: str) -> str:
        if not text.isalpha():
            if self.split_at_zero_width_space:
                text = text.replace(ZERO_WIDTH_SPACE, "\t")  # not " ", which separates chunks
            text = CONTROL_CHARACTER.sub("", text)
        if self.strip_accents:
            text = normalize_unicode("NFD", text)
        return text.translate(self._folding_table) if self.lowercase or self.strip_accents else text

    def _normalize_for_matching(self, text: str) -> str:
        text = WHITESPACE.sub(" ", self.normalize(text))
        return CJK_CHARACTER.sub(r" \g<0> ", text) if self.split_chinese else text

    def _split_normalization_units(self, text: str) -> Iterable[str]:
        return text

    def split_chunks(self, segment: str) -> list[str]:
        return segment.split(" ")

    def split_words(self, chunk: str) -> list[str]:
        return self._word_pattern.findall(self.normalize(chunk))

    def pack_words(self, segments: list[str]) -> tuple[RaggedArray, np.ndarray]:
        texts = RaggedArray.from_texts(segments).expand_characters(lambda c: list(map(ord, self.normalize(c))))
        classes = classify_characters(texts.values, self._classify_character)
        if self.strip_accents and (classes == COMBINING_CLASS).any():  # NFD may reorder these
            texts = RaggedArray.from_texts(list(map(self.normalize, segments)))
            classes = classify_characters(texts.values, self._classify_character)
        is_inner = classes >= INNER_CLASS
        is_start = np.ones(len(classes) + 1, bool)
        is_start[1:-1] = ~(is_inner[1:] & is_inner[:-1])
        is_start[texts.offsets] = True
        if self.split_long_runs:
            starts = np.flatnonzero(is_start)
            for index in np.flatnonzero(np.diff(starts) > MAX_WORD_LENGTH):
                is_start[starts[index] : starts[index + 1] : MAX_WORD_LENGTH] = True
        is_kept = classes != SPACE_CLASS
        return split_at(texts.select(is_kept), is_start[:-1][is_kept])

    def _classify_character(self, character: str) -> int:
        word_count = len(self._word_pattern.findall(character * 2))
        inner_class = COMBINING_CLASS if unicodedata.combining(character) else INNER_CLASS
        return (SPACE_CLASS, inner_class, STANDALONE_CLASS)[word_count]

    def tokenize_word(self, word: str, prefix: str = "") -> list[int]:
        """Return the ids of a normalized word or, with CONTINUATION_PREFIX as `prefix`, of the rest of one."""
        if len(word) > MAX_WORD_LENGTH:
            return [self.unk_id]
        vocabulary = self.model_ids
        ids = []
        while word:
            candidate = prefix + word
            for end in range(min(len(candidate), self._max_token_length), len(prefix), -1):
                if candidate[:end] in vocabulary:
                    break
            else:
                return [self.unk_id]
            ids.append(vocabulary[candidate[:end]])
            word = candidate[end:]
            prefix = CONTINUATION_PREFIX
        return ids

    @cached_property
    def _max_token_length(self) -> int:
        return max(map(len, self.tokens))

    def _build_lookup_table(self) -> PieceTrie:
        return PieceTrie(self.model_ids, CONTINUATION_PREFIX)

    def tokenize_words(self, words: RaggedArray) -> RaggedArray:
        return self._lookup_table.match_words(words, self.unk_id, MAX_WORD_LENGTH)

    def _iter_normalized_spans(self, normalized: str) -> Iterator[Span]:
        for match in self._word_pattern.finditer(normalized):
            start, word_end = match.span()
            ids = self._cache[match[0]]  # a normalized word is also a chunk
            for index, token_id in enumerate(ids):
                length = len(self.tokens[token_id]) - (len(CONTINUATION_PREFIX) if index else 0)
                end = word_end if index == len(ids) - 1 else start + length
                yield Span(token_id, start, end, index == 0)
                start = end

    def token_to_bytes(self, token: str) -> bytes:
        is_continuation = token.startswith(CONTINUATION_PREFIX)
        return (token.removeprefix(CONTINUATION_PREFIX) if is_continuation else " " + token).encode(errors="replace")

    def _decode_bytes(self, content: bytes) -> str:
        return re.sub(r" ([.,!?])", r"\1", super()._decode_bytes(content))

    def format_token(self, token_id: int) -> str:
        return self.tokens[token_id]

    def opens_word_after(self, before: str) -> bool:
        return True

    def list_letter_tokens(self, letter: str) -> list[str]:
        continues_words = self._classify_character(letter) >= INNER_CLASS
        return [letter, CONTINUATION_PREFIX + letter] if continues_words else [letter]

    def find_unreadable_runs(self, text: str) -> list[str]:
        return [word for word in self.split_words(text) if len(word) > MAX_WORD_LENGTH]

    def with_long_runs_split(self, split_at_zero_width_space: bool) -> Self:
        split_at_zero_width_space |= self.split_at_zero_width_space
        if self.split_long_runs and split_at_zero_width_space == self.split_at_zero_width_space:
            return self
        config = replace(self.config, transformers_class=GENERIC_CLASS)
        return replace(self, config=config, split_long_runs=True, split_at_zero_width_space=split_at_zero_width_space)

    def with_learned_pieces(self, chunk_counts: dict[str, int], max_count: int) -> Self:
        word_counts = self.count_words(list(chunk_counts), list(chunk_counts.values()))
        words = self.tokenize_words(RaggedArray.from_texts(list(word_counts)))
        merges = iter_merges(words, list(word_counts.values()), self.tokens, join_pieces)
        pieces = [merge.token for merge in select_merges(merges, self.ids, max_count) if merge.token not in self.ids]
        return self.with_tokens(self.tokens + list(dict.fromkeys(pieces)))

    def decompose_token(self, token: str, replace_unknown: Callable[[str], str]) -> list[int]:
        prefix = CONTINUATION_PREFIX if token.startswith(CONTINUATION_PREFIX) else ""
        ids = self.tokenize_word("".join(map(replace_unknown, token.removeprefix(prefix))), prefix)
        return [] if ids == [self.unk_id] else ids

    def describe_pipeline(self) -> tuple[dict[str, Any], dict[str, Any]]:
        normalizer = {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": self.split_chinese,
            "strip_accents": self.strip_accents,
            "lowercase": self.lowercase,
        }
        pre_tokenizer: dict[str, Any] = {"type": "BertPreTokenizer"}
        options = {
            "do_lower_case": self.lowercase,
            "strip_accents": None if self.strip_accents == self.lowercase else self.strip_accents,
            "tokenize_chinese_chars": self.split_chinese,
        }
        if self.split_at_zero_width_space:
            normalizer = {"type": "Sequence", "normalizers": [ZERO_WIDTH_SPACE_STEP, normalizer]}
            options["split_at_zero_width_space"] = True
        if self.split_long_runs:
            pre_tokenizer = {"type": "Sequence", "pretokenizers": [pre_tokenizer, LONG_RUN_STEP]}
            options["split_long_runs"] = True
        pipeline = {
            "normalizer": normalizer,
            "pre_tokenizer": pre_tokenizer,
            "decoder": {"type": "WordPiece", "prefix": CONTINUATION_PREFIX, "cleanup": True},
            "model": {
                "type": "WordPiece",
                "unk_token": self.special_tokens["unk"],
                "continuing_subword_prefix": CONTINUATION_PREFIX,
                "max_input_chars_per_word": MAX_WORD_LENGTH,
                "vocab": self.model_ids,
            },
        }
        return pipeline, options


def join_pieces(left: str, right: str) -> str:
    return left + right.removeprefix(CONTINUATION_PREFIX)
