"""Turns the hidden states of packed sequences into one vector per text, as sentence-transformers defines it."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minibert.model import Linear, PackedSequences

ACTIVATIONS = {cls.__name__: cls for cls in (nn.Identity, nn.Tanh, nn.ReLU, nn.GELU, nn.SiLU, nn.Sigmoid)}


@dataclass(frozen=True)
class SentenceConfig:
    """How a sentence-embedding model reads and pools a text."""

    hidden_size: int
    max_length: int  # tokens, special ones included; a longer text is truncated
    pooling_modes: tuple[str, ...] = ("mean",)  # their results are concatenated
    do_lower_case: bool = False
    prompts: dict[str, str] = field(default_factory=dict)  # prefixes of a text, by name
    default_prompt_name: str | None = None
    include_prompt: bool = True  # whether the prompt's tokens are pooled
    truncate_dim: int | None = None
    similarity_fn_name: str = "cosine"


def reduce_sequences(values: Tensor, offsets: Tensor, reduction: str = "sum") -> Tensor:
    """Reduce `values` [T, H] between the `offsets` [n + 1] to [n, H]. Unlike `index_add`, this is deterministic."""
    if values.is_cpu and not values.requires_grad:  # several times faster there
        indices = torch.arange(int(offsets[-1]), dtype=offsets.dtype)
        return F.embedding_bag(indices, values, offsets, mode=reduction, include_last_offset=True)
    return torch.segment_reduce(values, reduction, offsets=offsets, unsafe=True)


def pool_tokens(hidden: Tensor, positions: Tensor, offsets: Tensor, mode: str, first_position: int) -> Tensor:
    """Pool `hidden` [T, H] to [n, H], over each sequence's tokens from `first_position` on.

    `positions` is [T] and `offsets` [n + 1]. Tokens after the last offset are padding.
    """
    if mode == "lasttoken":
        return hidden.index_select(0, offsets[1:] - 1)
    if mode == "cls":
        return hidden.index_select(0, torch.minimum(offsets[:-1] + first_position, offsets[1:] - 1))
    if first_position:
        hidden = hidden.masked_fill(positions[:, None] < first_position, -torch.inf if mode == "max" else 0)
    if mode == "max":
        return reduce_sequences(hidden, offsets, "max")
    counts = offsets.diff()[:, None]
    if first_position:
        counts = (counts - first_position).clamp(min=1)
    if mode == "weightedmean":  # a token's weight is its position, counted from 1
        weight_sums = counts * (counts + 2 * first_position + 1) / 2
        return reduce_sequences(hidden * (positions[:, None] + 1), offsets) / weight_sums
    return reduce_sequences(hidden, offsets) / (counts if mode == "mean" else counts.sqrt())


class Dense(nn.Module):
    def __init__(self, in_features: int, out_features: int, bias: bool, activation: str, use_residual: bool) -> None:
        super().__init__()
        self.linear = Linear(in_features, out_features, bias)
        self.activation = ACTIVATIONS[activation]()
        self.use_residual = use_residual
        needs_projection = use_residual and in_features != out_features
        self.residual = Linear(in_features, out_features, False) if needs_projection else None

    def forward(self, x: Tensor) -> Tensor:
        """Map the fp32 `x` [n, in_features] to fp32 [n, out_features], whatever the dtype of the weights."""
        bias = None if self.linear.bias is None else self.linear.bias.float()
        out = self.activation(F.linear(x, self.linear.weight.float(), bias))
        if not self.use_residual:
            return out
        return out + (x if self.residual is None else F.linear(x, self.residual.weight.float()))


class Normalize(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return F.normalize(x, dim=1)


class SentenceHead(nn.Module):
    """Pooling, then any `Dense` and `Normalize` layers, in fp32."""

    def __init__(self, config: SentenceConfig) -> None:
        super().__init__()
        self.config = config
        self.layers = nn.Sequential()

    @property
    def dimension(self) -> int:
        """The length of a vector."""
        config = self.config
        sizes = [layer.linear.out_features for layer in self.layers if isinstance(layer, Dense)]
        size = sizes[-1] if sizes else config.hidden_size * len(config.pooling_modes)
        return min(size, config.truncate_dim or size)

    def forward(self, hidden: Tensor, sequences: PackedSequences, text_count: int, first_position: int = 0) -> Tensor:
        """Map `hidden` [T, H] to the vectors [text_count, dimension] of the first `text_count` of `sequences`."""
        with torch.autocast(hidden.device.type, enabled=False):
            hidden = hidden.float()
            offsets = sequences.cu_seqlens[: text_count + 1]
            modes = self.config.pooling_modes
            pooled = [pool_tokens(hidden, sequences.positions, offsets, mode, first_position) for mode in modes]
            return self.layers(torch.cat(pooled, 1))[:, : self.config.truncate_dim]
