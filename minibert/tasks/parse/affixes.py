"""Word vectors from prefixes and suffixes, which another language's vocabulary cuts at arbitrary points."""

from __future__ import annotations

import unicodedata
import zlib

import regex
import torch
import torch.nn.functional as F
from torch import Tensor, nn

INVISIBLE = regex.compile(r"[\p{Cf}\p{Cc}\s]")
MAX_AFFIX_LENGTH = 6
AFFIX_COUNT = 2 * MAX_AFFIX_LENGTH + 2  # of each word, with the whole word and its capitalization
BUCKET_COUNT = 2**15  # bucket 0 stands for the root
EMBEDDING_STD = 0.005  # small, so that an affix that training has not seen adds little noise
DILATIONS = (1, 2, 1, 4)


def hash_affixes(word: str) -> list[int]:
    """Return the AFFIX_COUNT buckets of `word`. Saved parsers depend on these values."""
    word = unicodedata.normalize("NFC", INVISIBLE.sub("", word))
    text = word.lower()
    lengths = range(1, MAX_AFFIX_LENGTH + 1)
    affixes = [text, word[:1].isupper(), *(text[:n] for n in lengths), *(text[-n:] for n in lengths)]
    keys = (f"{index} {affix}".encode(errors="replace") for index, affix in enumerate(affixes))
    return [1 + zlib.crc32(key) % (BUCKET_COUNT - 1) for key in keys]


def normalize_vectors(vectors: Tensor) -> Tensor:
    return F.layer_norm(vectors, vectors.shape[-1:])


class AffixNetwork(nn.Module):
    """The sum of each word's affix embeddings, then residual convolutions of width 3 over the words."""

    def __init__(self, hidden_size: int, dropout: float) -> None:
        super().__init__()
        self.dropout = dropout
        self.embeddings = nn.Embedding(BUCKET_COUNT, hidden_size // 2)
        self.input = nn.Linear(hidden_size // 2, hidden_size)
        self.convolutions = nn.ModuleList(nn.Linear(3 * hidden_size, hidden_size) for _ in DILATIONS)
        nn.init.normal_(self.embeddings.weight, std=EMBEDDING_STD)

    def forward(self, affix_ids: Tensor, word_counts: Tensor) -> Tensor:
        """Return [B, L, hidden_size] for `affix_ids` [B, L, AFFIX_COUNT]. Padding does not affect the other slots."""
        dropout = self.dropout if self.training else 0.0
        slot_count = affix_ids.shape[1]
        is_padding = torch.arange(slot_count, device=affix_ids.device)[:, None] > word_counts[:, None, None]
        embeddings = self.embeddings(affix_ids)
        if dropout:  # of whole affixes, so that no word is recognized by one alone
            embeddings = embeddings * F.dropout(embeddings.new_ones(*affix_ids.shape, 1), dropout)
        hidden = F.dropout(self.input(normalize_vectors(embeddings.sum(2))), dropout)
        for dilation, layer in zip(DILATIONS, self.convolutions):
            padded = F.pad(normalize_vectors(hidden).masked_fill(is_padding, 0), (0, 0, dilation, dilation))
            # A matrix product replaces cuDNN's convolution, whose backward pass is not deterministic.
            neighbors = torch.cat([padded.narrow(1, index * dilation, slot_count) for index in range(3)], -1)
            hidden = hidden + F.dropout(F.gelu(layer(neighbors)), dropout)
        return F.dropout(normalize_vectors(hidden), dropout)
