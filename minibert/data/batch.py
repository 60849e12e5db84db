"""The batch type: packed tokens, the indices of the tokens whose outputs are needed, and labels for those."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from minibert.backend.masking import IGNORE_INDEX as IGNORE_INDEX
from minibert.model import PackedSequences, to_device

CPU_TOKEN_BUDGET = 512  # the activations of so many tokens stay in the cache
GPU_TOKEN_BUDGET = 16384

Integers = Sequence[int] | np.ndarray


@dataclass
class Batch:
    """A task with further inputs subclasses it."""

    sequences: PackedSequences
    output_indices: Tensor  # [R], into the packed tokens
    labels: dict[str, Tensor] = field(default_factory=dict)  # one entry per loss term, usually [R]

    def pad_output_indices(self, output_count: int) -> Self:
        return replace(self, output_indices=F.pad(self.output_indices, (0, output_count - len(self.output_indices))))


def to_index_tensor(values: Integers, device: torch.device) -> Tensor:
    """Copy integers to the device as int64."""
    return to_device(torch.from_numpy(np.array(values, np.int64)), device)


def collate_packed(
    sequences: Sequence[Integers],
    output_positions: Sequence[Integers],
    device: torch.device,
    type_ids: Sequence[Integers] | None = None,
) -> Batch:
    """Pack token ids into a batch without labels. `output_positions` counts within each sequence."""
    lengths = [len(sequence) for sequence in sequences]
    packed_ids = torch.from_numpy(np.concatenate(sequences).astype(np.int64))
    packed_type_ids = None if type_ids is None else torch.from_numpy(np.concatenate(type_ids).astype(np.int64))
    offsets = np.cumsum([0, *lengths])
    indices = [offset + np.asarray(positions, np.int64) for offset, positions in zip(offsets, output_positions)]
    packed = PackedSequences.from_lengths(packed_ids, lengths, packed_type_ids)
    packed, (output_indices,) = packed.to_device(device, torch.from_numpy(np.concatenate(indices)))
    return Batch(packed, output_indices)


def batch_by_token_budget(lengths: Sequence[int], device: torch.device) -> Iterator[list[int]]:
    """Yield batches of indices for prediction, sorted by length, with about as many tokens as suit the device."""
    budget = CPU_TOKEN_BUDGET if device.type == "cpu" else GPU_TOKEN_BUDGET
    indices: list[int] = []
    token_count = 0
    for index in sorted(range(len(lengths)), key=lengths.__getitem__):
        if indices and token_count + lengths[index] > budget:
            yield indices
            indices = []
            token_count = 0
        indices.append(index)
        token_count += lengths[index]
    if indices:
        yield indices
