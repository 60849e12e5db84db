"""What tagging and segmenting share: a label for each word, trained and predicted through windows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import batched
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from minibert.data.batch import IGNORE_INDEX, Batch, batch_by_token_budget
from minibert.data.windows import EncodedDocument, PooledBatch, TrainingWindows, WindowEncoder
from minibert.heads import TOKEN_CLASSIFICATION, TokenClassificationHead, has_head
from minibert.pretrained import Pretrained
from minibert.task_model import TaskModel, copy_shared_classes
from minibert.tasks.window_settings import DEFAULT_WINDOW, WindowSettings
from minibert.tasks.word_pooling import average_pieces
from minibert.tokenizer.cleaning import Cleaner
from minibert.training.objective import Objective

WINDOWS_PER_CHUNK = 1024  # sorted by length together


class TokenClassifier(TaskModel):
    """transformers' token classifier."""

    def __init__(self, pretrained: Pretrained, class_names: list[str], trained: bool = False) -> None:
        super().__init__(pretrained)
        self.class_names = class_names
        self.head = TokenClassificationHead(pretrained, class_names, trained)

    def inherit_head(self, pretrained: Pretrained) -> None:
        if has_head(pretrained, TOKEN_CLASSIFICATION):
            source = TokenClassificationHead(pretrained, pretrained.class_names, trained=True)
            copy_shared_classes(self.head, self.class_names, source, pretrained.class_names)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Return `label`: the logits [words, classes]."""
        logits = self.head(self.bert, self.bert.forward_packed(batch.sequences, batch.output_indices))
        return {"label": average_pieces(logits, batch.word_offsets) if isinstance(batch, PooledBatch) else logits}

    def save(self, pretrained: Pretrained, directory: Path) -> None:
        self.head.save(pretrained, self.bert, directory)


def create_window_encoder(
    pretrained: Pretrained, settings: WindowSettings, pooling: str, device: torch.device
) -> WindowEncoder:
    """A model that was trained elsewhere gets the longest window that it can read."""
    default_size = DEFAULT_WINDOW if pretrained.metadata.settings else pretrained.config.max_length
    size = pretrained.resolve_length(settings.window, default_size, "--window")
    overlap = size // 4 if settings.overlap is None else settings.overlap
    return WindowEncoder(pretrained.tokenizer, Cleaner(pretrained.metadata.clean), size, overlap, pooling, device)


@torch.no_grad()
def compute_word_logits(
    forward: Callable[[Batch], dict[str, Tensor]],
    encoder: WindowEncoder,
    documents: Sequence[EncodedDocument],
    class_count: int,
) -> list[np.ndarray]:
    """Return the logits [words, classes] of each document, averaged where windows overlap."""
    sums = [np.zeros((len(document.word_starts), class_count), np.float32) for document in documents]
    counts = [np.zeros((len(document.word_starts), 1), np.float32) for document in documents]
    for chunk in batched(encoder.iter_windows(documents), WINDOWS_PER_CHUNK):
        for indices in batch_by_token_budget([window.end - window.start + 2 for window in chunk], encoder.device):
            windows = [chunk[index] for index in indices]
            batch, word_slices = encoder.collate(documents, windows)
            logits = forward(batch)["label"].float().cpu().numpy()
            offset = 0
            for window, words in zip(windows, word_slices):
                piece_counts = documents[window.document_index].count_pieces(window.start, window.end)[:, None]
                sums[window.document_index][words] += piece_counts * logits[offset : offset + len(piece_counts)]
                counts[window.document_index][words] += piece_counts
                offset += len(piece_counts)
    return [total / count for total, count in zip(sums, counts)]


@dataclass(frozen=True)
class LabelledWords:
    words: Sequence[str]
    class_ids: Sequence[int]  # IGNORE_INDEX for a word without a label


class WordObjective(Objective):
    """A subclass adds `evaluate`."""

    model: TokenClassifier

    def __init__(
        self,
        model: TokenClassifier,
        encoder: WindowEncoder,
        settings: WindowSettings,
        train: Sequence[LabelledWords],
        validation: Sequence[LabelledWords],
    ) -> None:
        self.model = model
        self.encoder = encoder
        documents = [encoder.encode(document.words) for document in train]
        labels = [np.array(document.class_ids, np.int64) for document in train]
        self.windows = TrainingWindows(encoder, documents, labels, settings.train_overlap, settings.seed)
        self.example_count = len(self.windows)
        self.mean_length = self.windows.mean_length
        self.has_validation_set = bool(validation)
        self.validation_documents = [encoder.encode(document.words) for document in validation]
        self.validation_labels = torch.tensor([class_id for document in validation for class_id in document.class_ids])

    def build_batch(self, indices: np.ndarray, epoch: int) -> Batch:
        return self.windows.build_batch(indices, epoch)

    def compute_loss(self, batch: Batch) -> Tensor:
        return F.cross_entropy(self.model(batch)["label"].float(), batch.labels["label"], reduction="sum")[None]

    def pad_outputs(self, batch: Batch, output_count: int) -> Batch | None:
        """A pooled batch is also padded to `output_count` words. The added outputs belong to the last of those."""
        if not isinstance(batch, PooledBatch):
            return super().pad_outputs(batch, output_count)
        piece_count = len(batch.output_indices)
        word_padding = 0, output_count - len(batch.word_offsets)
        return replace(
            batch.pad_output_indices(output_count),
            word_offsets=F.pad(batch.word_offsets, word_padding, value=piece_count),
            labels={"label": F.pad(batch.labels["label"], word_padding, value=IGNORE_INDEX)},
        )

    def list_token_ids(self) -> np.ndarray:
        return np.concatenate([document.ids for document in self.windows.documents])

    def predict_validation_set(self) -> tuple[list[np.ndarray], float]:
        """Return the logits [words, classes] of each validation document, and the mean loss of the labelled words."""
        logits = compute_word_logits(self.model, self.encoder, self.validation_documents, len(self.model.class_names))
        total = F.cross_entropy(torch.from_numpy(np.concatenate(logits)), self.validation_labels, reduction="sum")
        return logits, total.item() / max(int((self.validation_labels >= 0).sum()), 1)
