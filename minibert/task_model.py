"""The base of every task's model: an encoder and a head."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn

from minibert.pretrained import Pretrained


class TaskModel(nn.Module):
    """The encoder alone. A subclass adds a head and a `forward`."""

    def __init__(self, pretrained: Pretrained) -> None:
        super().__init__()
        self.bert = pretrained.build_encoder()
        if self.bert.pooler:  # it is saved unchanged, unless the head uses it
            self.bert.pooler.requires_grad_(False)

    @classmethod
    def from_pretrained(cls, pretrained: Pretrained) -> Self:
        """Load a model that `save` wrote, with its head."""
        return cls(pretrained)

    def inherit_head(self, pretrained: Pretrained) -> None:
        """Before training, copy what the head of the base model `pretrained` has in common with this new head."""

    def get_extra_metadata(self) -> dict[str, Any]:
        """Return the task's keys of the model's metadata."""
        return {}

    def get_lr_scales(self) -> dict[str, float]:
        """Return, by parameter name, the factors of the learning rate that are not 1."""
        return {}

    def list_token_parameters(self) -> list[tuple[nn.Module, str]]:
        """Return the module and name of each parameter that has a row per token."""
        return [(self.bert.words, "weight")]

    def save(self, pretrained: Pretrained, directory: Path) -> None:
        """Write a complete model directory, with the tokenizer and the metadata of `pretrained`."""
        pretrained.save(directory, self.bert, "", {})


@torch.no_grad()
def copy_shared_classes(target: Any, target_names: Sequence[str], source: Any, source_names: Sequence[str]) -> int:
    """Copy the rows of `weight` and `bias` of the classes that two linear layers share. Returns their number."""
    source_rows = {name.casefold(): row for row, name in enumerate(source_names)}
    source_rows |= {name: row for row, name in enumerate(source_names)}  # an exact match wins
    shared_count = 0
    for row, name in enumerate(target_names):
        source_row = source_rows.get(name, source_rows.get(name.casefold()))
        if source_row is not None:
            target.weight[row] = source.weight[source_row]
            target.bias[row] = source.bias[source_row]
            shared_count += 1
    return shared_count
