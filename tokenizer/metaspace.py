"""Metaspace BPE, as in mmBERT: a word starts with ▁, and a character outside the vocabulary falls back to bytes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any, Self

import numpy as np

from minibert.errors import UserError
from minibert.tokenizer.bpe import BPE
from minibert.tokenizer.chunked import split_at
from minibert.tokenizer.config import GENERIC_CLASS, PairTemplate, TokenizerConfig
from minibert.tokenizer.counting import MIN_CHARACTER_COUNT, count_parts
from minibert.tokenizer.offsets import Span
from minibert.tokenizer.ragged import RaggedArray

METASPACE = "▁"
METASPACE_STEP = {"type": "Metaspace", "replacement": METASPACE, "prepend_scheme": "always", "split": True}
REPLACE_SPACE_STEP = {"type": "Replace", "pattern": {"String": " "}, "content": METASPACE}
BYTE_TOKENS = {f"<0x{byte:02X}>": byte for byte in range(256)}
MMBERT_CONFIG = TokenizerConfig(
    {"pad": "<pad>", "sep": "<eos>", "cls": "<bos>", "unk": "<unk>", "mask": "<mask>"},
    PairTemplate((("sep", 0),), 0, 0),
    GENERIC_CLASS,
)


@dataclass(eq=False, repr=False)
class MetaspaceBPE(BPE):
    kind = "MetaspaceBPE"
    config: TokenizerConfig = MMBERT_CONFIG
    normalizes_spaces: bool = True  # the normalizer writes ▁ too, which only normalized added tokens can tell
    byte_fallback: bool = True
    fuse_unk: bool = True  # consecutive unknown characters are one token

    def __post_init__(self) -> None:
        super().__post_init__()
        if METASPACE not in self.ids:
            raise UserError(f"the BPE vocabulary lacks the token {METASPACE}; use the model's original files")
        byte_tokens = BYTE_TOKENS if self.byte_fallback else {}
        self._byte_ids = {byte: self.ids[token] for token, byte in byte_tokens.items() if token in self.ids}

    def normalize(self, text: str) -> str:
        return text

    def _normalize_for_matching(self, text: str) -> str:
        return text.replace(" ", METASPACE) if self.normalizes_spaces else text

    def split_chunks(self, segment: str) -> list[str]:
        """Return the words of `segment`, each without its leading ▁."""
        return segment.replace(METASPACE, " ").removeprefix(" ").split(" ") if segment else []

    def split_words(self, chunk: str) -> list[str]:
        return [METASPACE + chunk]

    def pack_words(self, segments: list[str]) -> tuple[RaggedArray, np.ndarray]:
        prefixed = [" " + text if text and text[0] not in (" ", METASPACE) else text for text in segments]
        codes, offsets = RaggedArray.from_texts(prefixed)
        codes = np.where(codes == ord(" "), np.int32(ord(METASPACE)), codes)
        return split_at(RaggedArray(codes, offsets), codes == ord(METASPACE))

    def _encode_character(self, character: str) -> list[int]:
        """Return the character's own id, or else the ids of its bytes, or else the unknown id."""
        if character in self.ids:
            return [self.ids[character]]
        try:
            return [self._byte_ids[byte] for byte in character.encode(errors="surrogatepass")]
        except KeyError:
            return [self.unk_id]

    def _encode_characters(self, word: str) -> list[list[int]]:
        """Return the symbols of each character: none for an unknown one that is fused with its predecessor."""
        symbols = list(map(self._encode_character, word))
        unknown = [self.unk_id] if self.fuse_unk else None
        return [[] if previous == current == unknown else current for previous, current in zip([[], *symbols], symbols)]

    def _to_symbols(self, word: str) -> list[int]:
        try:
            return list(map(self._character_ids.__getitem__, word))
        except KeyError:
            return [symbol for symbols in self._encode_characters(word) for symbol in symbols]

    def _to_symbol_array(self, words: RaggedArray) -> RaggedArray:
        symbols = words.expand_characters(self._encode_character)
        is_unknown = symbols.values == self.unk_id
        return symbols.select(~(is_unknown & np.roll(is_unknown, 1))) if self.fuse_unk else symbols

    @cached_property
    def _character_ids(self) -> dict[str, int]:
        return {token: token_id for token, token_id in self.ids.items() if len(token) == 1}

    def _token_to_symbols(self, token: str) -> list[int]:
        return [self.ids[token]] if token in BYTE_TOKENS else self._to_symbols(token)

    def _iter_normalized_spans(self, normalized: str) -> Iterator[Span]:
        """Offsets leave out a word's leading space, and cover each character that a token has a byte of."""
        word_start = 0 if normalized.startswith((" ", METASPACE)) else -1
        for chunk in self.split_chunks(normalized):
            ids = self._cache[chunk]
            word = METASPACE + chunk
            lengths = [len(self.tokens[token_id]) for token_id in ids]
            ends = list(accumulate(lengths))
            if ends[-1] != len(word) or self.unk_id in ids:  # a token's text is not the characters that it stands for
                ends = self._find_token_ends(word)
            previous_end = 1
            for index, (token_id, end) in enumerate(zip(ids, ends)):
                start = min(previous_end, max(end - 1, 1))
                yield Span(token_id, word_start + start, word_start + end, index == 0)
                previous_end = end
            word_start += len(word)

    def _find_token_ends(self, word: str) -> list[int]:
        """Return, for each token of `word`, the offset after the last character that it covers."""
        symbols: list[int] = []
        symbol_ends: list[int] = []
        for end, character_symbols in enumerate(self._encode_characters(word), 1):
            symbols += character_symbols
            symbol_ends += [end] * len(character_symbols)
            symbol_ends[-1] = end
        merged = self._apply_merges(symbols)
        return [end for end, next_id in zip(symbol_ends, [*merged[1:], 0]) if next_id >= 0]

    def token_to_bytes(self, token: str) -> bytes:
        if token in BYTE_TOKENS:
            return bytes([BYTE_TOKENS[token]])
        return (" " + token if token == self.mask_token else token.replace(METASPACE, " ")).encode(errors="replace")

    def list_letter_tokens(self, letter: str) -> list[str]:
        has_fallback = all(byte in self._byte_ids for byte in letter.encode(errors="surrogatepass"))
        return [] if has_fallback else [letter]

    def _find_mergeable(self, ids: np.ndarray) -> np.ndarray:
        # A word keeps its punctuation here, and a piece should not.
        return ~self._find_standalone(ids) & ~np.isin(ids, list(self._byte_ids.values()))

    def with_learned_pieces(self, chunk_counts: dict[str, int], max_count: int) -> Self:
        """The first pieces are the frequent characters that fall back to bytes, since bytes never merge."""
        word_counts = self._count_chunk_words(chunk_counts)
        characters = [
            character
            for character, count in sorted(count_parts(word_counts, iter).items(), key=lambda item: (-item[1], item[0]))
            if count >= MIN_CHARACTER_COUNT and character not in self.ids and character.isprintable()
        ][:max_count]
        tokenizer = replace(self, tokens=self.tokens + characters) if characters else self
        return tokenizer.with_learned_merges(word_counts, max_count - len(characters))

    def find_required_ids(self, ids: set[int]) -> set[int]:
        return super().find_required_ids(ids).union(self._byte_ids.values(), [self.ids[METASPACE]])

    def describe_pipeline(self) -> tuple[dict[str, Any], dict[str, Any]]:
        options = {
            "unk_token": self.special_tokens["unk"],
            "fuse_unk": self.fuse_unk,
            "byte_fallback": self.byte_fallback,
        }
        restore_spaces = {"type": "Replace", "pattern": {"String": METASPACE}, "content": " "}
        pipeline = {
            "normalizer": REPLACE_SPACE_STEP if self.normalizes_spaces else None,
            "pre_tokenizer": METASPACE_STEP,
            "decoder": {"type": "Sequence", "decoders": [restore_spaces, {"type": "ByteFallback"}, {"type": "Fuse"}]},
            "model": self._describe_model() | options,
        }
        return pipeline, {}
