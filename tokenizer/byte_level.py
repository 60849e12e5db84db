"""Byte-level BPE, as in RoBERTa and ModernBERT: a word's initial symbols are its UTF-8 bytes."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import regex

from minibert.errors import UserError
from minibert.tokenizer.bpe import BPE
from minibert.tokenizer.characters import RECENT, SPACE, normalize_unicode
from minibert.tokenizer.chunked import split_at
from minibert.tokenizer.config import ROBERTA_CONFIG, TokenizerConfig
from minibert.tokenizer.offsets import Span
from minibert.tokenizer.ragged import RaggedArray, classify_characters

# Vocabulary files write each byte as one printable character: itself where it is one, else the next from U+0100.
PRINTABLE_BYTES = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
BYTE_TO_CHARACTER = {byte: chr(byte) for byte in PRINTABLE_BYTES} | {
    byte: chr(0x100 + index) for index, byte in enumerate(sorted(set(range(256)) - set(PRINTABLE_BYTES)))
}
CHARACTER_TO_BYTE = {ord(character): byte for byte, character in BYTE_TO_CHARACTER.items()}
NON_UTF8_BYTES = {0xC0, 0xC1, *range(0xF5, 0x100)}  # ModernBERT's vocabulary lacks them

LETTER = rf"[\p{{L}}--[{RECENT}]]"
DIGIT = rf"[\p{{N}}--[{RECENT}]]"
CONTRACTIONS = ("s", "t", "m", "d", "re", "ve", "ll")
CHARACTER_CLASSES = [regex.compile(pattern, regex.V1) for pattern in (f"[{SPACE}]", LETTER, DIGIT, "")]
SPACE_CLASS = 0
WORD = regex.compile(
    f"'(?:{'|'.join(CONTRACTIONS)})| ?{LETTER}+| ?{DIGIT}+| ?[^{SPACE}{LETTER}{DIGIT}]+"
    f"|[{SPACE}]+(?![^{SPACE}])|[{SPACE}]+",
    regex.V1,
)
# WORD for the common chunks, in the faster `re`: letters from before U+0700, then ASCII or Arabic punctuation.
COMMON_LETTERS = "".join(filter(str.isalpha, re.sub(f"[{RECENT}]", "", "".join(map(chr, range(0x700))))))
COMMON_CHUNK = re.compile(rf"( ?[{COMMON_LETTERS}]+)([!-&(-/:-@\u060c\u061b\u061f]+)?")
CHUNK = re.compile(f"[{SPACE}]*[^{SPACE}]+|[{SPACE}]+")


def classify_character(character: str) -> int:
    """Return the index of the first of CHARACTER_CLASSES that matches."""
    return next(index for index, pattern in enumerate(CHARACTER_CLASSES) if pattern.match(character))


def find_word_starts(texts: RaggedArray) -> np.ndarray:
    """Return bool [len(texts.values)]: whether a match of WORD starts at each code point."""
    codes = texts.values
    classes = classify_characters(codes, classify_character)
    is_text_start = np.zeros(len(codes) + 1, bool)
    is_text_start[texts.offsets] = True
    is_start = is_text_start.copy()
    is_start[1:-1] |= classes[1:] != classes[:-1]
    # The last whitespace before a word leaves its run. If it is a space, it joins that word.
    is_space = classes == SPACE_CLASS
    last_spaces = np.flatnonzero(is_space[:-1] & ~is_space[1:] & ~is_text_start[1:-1])
    is_start[last_spaces] = True
    is_start[last_spaces + 1] = codes[last_spaces] != ord(" ")
    apostrophes = np.flatnonzero(is_start[:-1] & (codes == ord("'")))
    for suffix in CONTRACTIONS:
        matches = apostrophes
        for offset, letter in enumerate(suffix, 1):
            matches = matches[~is_text_start[matches + offset]]
            matches = matches[codes[matches + offset] == ord(letter)]
        is_start[matches + 1] = False
        is_start[matches + len(suffix) + 1] = True
    return is_start[:-1]


def to_utf8(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")


@dataclass(eq=False, repr=False)
class ByteLevelBPE(BPE):
    kind = "BPE"
    config: TokenizerConfig = ROBERTA_CONFIG
    add_prefix_space: bool = False
    compose: bool = False  # normalize to NFC

    def __post_init__(self) -> None:
        super().__post_init__()
        for byte, character in BYTE_TO_CHARACTER.items():
            if character not in self.ids and byte not in NON_UTF8_BYTES:
                raise UserError(f"the BPE vocabulary lacks the token {character!r}; use the model's original files")
        self._byte_ids = [self.ids.get(BYTE_TO_CHARACTER[byte], self.unk_id) for byte in range(256)]

    def normalize(self, text: str) -> str:
        return normalize_unicode("NFC", text) if self.compose else text

    def _prepare_segment(self, segment: str) -> str:
        segment = self.normalize(segment)
        return " " + segment if self.add_prefix_space and segment and segment[0] != " " else segment

    def split_chunks(self, segment: str) -> list[str]:
        return CHUNK.findall(self._prepare_segment(segment))

    def split_words(self, chunk: str) -> list[str]:
        if match := COMMON_CHUNK.fullmatch(chunk):
            return [match[1], match[2]] if match[2] else [chunk]
        return WORD.findall(chunk)

    def pack_words(self, segments: list[str]) -> tuple[RaggedArray, np.ndarray]:
        texts = RaggedArray.from_texts(list(map(self._prepare_segment, segments)))
        return split_at(texts, find_word_starts(texts))

    def _to_symbols(self, word: str) -> list[int]:
        return [self._byte_ids[byte] for byte in to_utf8(word)]

    def _token_to_symbols(self, token: str) -> list[int]:
        return [self._byte_ids[byte] for byte in self.token_to_bytes(token)]

    def _iter_normalized_spans(self, normalized: str) -> Iterator[Span]:
        """Offsets leave out a token's leading spaces, and cover each character that it has a byte of."""
        chunks = self.split_chunks(normalized)
        word_start = len(normalized) - sum(map(len, chunks))  # -1 if a prefix space was added
        for word in (word for chunk in chunks for word in self.split_words(chunk)):
            byte_offsets = [word_start + index for index, character in enumerate(word) for _ in to_utf8(character)]
            byte_index = 0
            for token_id in self._cache[word]:  # a word is also a chunk
                token = self.tokens[token_id]
                space_count = len(token) - len(token.lstrip(BYTE_TO_CHARACTER[ord(" ")]))
                start = max(byte_offsets[byte_index] + space_count, 0)
                end = byte_offsets[byte_index + len(token) - 1] + 1
                yield Span(token_id, min(start, end), end, byte_index == 0)
                byte_index += len(token)
            word_start += len(word)

    def token_to_bytes(self, token: str) -> bytes:
        if token in self.added_tokens:
            return to_utf8(token)
        return token.translate(CHARACTER_TO_BYTE).encode("latin-1", "replace")

    def _decode_bytes(self, content: bytes) -> str:
        try:
            return content.decode(errors="surrogatepass")
        except UnicodeDecodeError:  # the ids end inside a character
            return content.decode(errors="replace")

    def opens_word_after(self, before: str) -> bool:
        return before.endswith(" ") or (self.add_prefix_space and not before)

    def list_letter_tokens(self, letter: str) -> list[str]:
        return []

    def find_required_ids(self, ids: set[int]) -> set[int]:
        return super().find_required_ids(ids).union(self._byte_ids)

    def describe_pipeline(self) -> tuple[dict[str, Any], dict[str, Any]]:
        options = {"add_prefix_space": self.add_prefix_space, "trim_offsets": True}
        pipeline = {
            "normalizer": {"type": "NFC"} if self.compose else None,
            "pre_tokenizer": {"type": "ByteLevel", **options},
            "decoder": {"type": "ByteLevel", **options},
            "model": self._describe_model(),
        }
        return pipeline, options
