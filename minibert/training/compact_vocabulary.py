"""Trains only the embedding rows that the data uses, which are often a few percent of a multilingual model's.

The model's per-token parameters are replaced by compact ones. The full tables come back for evaluation and saving. A
checkpoint holds the compact matrices alone, and takes the other rows from a complete model when it is opened.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from minibert.layout import TOKEN_IDS_FILE
from minibert.task_model import TaskModel

MAX_COMPACT_FRACTION = 0.75  # of the vocabulary; above it, a second table saves too little


class CompactVocabulary:
    def __init__(self, model: TaskModel, token_ids: np.ndarray, device: torch.device) -> None:
        """Replace the per-token parameters of `model` by their rows `token_ids`, which are sorted and unique."""
        self.token_ids = torch.from_numpy(token_ids.astype(np.int64)).to(device)
        self.row_by_token = torch.full((len(model.bert.words.weight),), -1, device=device)
        self.row_by_token[self.token_ids] = torch.arange(len(token_ids), device=device)
        self.full_tables: dict[tuple[nn.Module, str], Tensor] = {}
        for module, name in model.list_token_parameters():
            table = getattr(module, name).detach().to(device, copy=True)
            self.full_tables[module, name] = table
            setattr(module, name, nn.Parameter(table[self.token_ids]))

    @contextmanager
    def expand(self, matrices: bool = True) -> Iterator[None]:
        """Give the model its full biases, and its full `matrices`, with the trained rows written into them.

        A bias is a copy, so that it may be calibrated.
        """
        compact = {key: getattr(*key) for key, table in self.full_tables.items() if matrices or table.ndim == 1}
        try:
            for (module, name), parameter in compact.items():
                table = self.full_tables[module, name].index_copy_(0, self.token_ids, parameter.detach())
                setattr(module, name, nn.Parameter(table.clone() if table.ndim == 1 else table, requires_grad=False))
            yield
        finally:
            for (module, name), parameter in compact.items():
                setattr(module, name, parameter)

    def write_checkpoint(self, write_model: Callable[[Path], None], directory: Path) -> None:
        """Write the model with compact matrices, and the ids of their rows."""
        with self.expand(matrices=False):
            write_model(directory)
        np.save(directory / TOKEN_IDS_FILE, self.token_ids.cpu().numpy())
