"""Biaffine scores (Dozat and Manning, 2017) from word vectors [B, L, H], in which slot 0 is the root."""

from __future__ import annotations

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minibert.model import init_weights
from minibert.task_model import copy_shared_classes
from minibert.tasks.word_splitting import WordSplitter

ARC_SIZE = 512
RELATION_SIZE = 128
MAX_DISTANCE_BUCKET = 7
INITIAL_FEATURE_LOGIT = -3.0  # a word has few of the features


@dataclass(frozen=True)
class ParserMetadata:
    tags: list[str]
    root_relations: list[str]  # of the words that depend on the root; these are the first relation classes
    word_relations: list[str]  # of the other words
    features: list[str]  # such as Case=Gen; they are predicted only in training
    word_splitter: WordSplitter

    @property
    def relations(self) -> list[str]:
        return self.root_relations + self.word_relations


class ParserHead(nn.Module):
    """A score is `head · W · dependent`, where both vectors end in a 1 for the linear terms."""

    def __init__(self, hidden_size: int, metadata: ParserMetadata, dropout: float) -> None:
        super().__init__()
        self.metadata = metadata
        self.dropout = dropout
        self.arc_projection = nn.Linear(hidden_size, 2 * ARC_SIZE)
        self.relation_projection = nn.Linear(hidden_size, 2 * RELATION_SIZE)
        self.tags = nn.Linear(hidden_size, len(metadata.tags))
        self.features = nn.Linear(hidden_size, len(metadata.features)) if metadata.features else None
        self.arcs = nn.Linear(ARC_SIZE, ARC_SIZE)
        self.distances = nn.Linear(ARC_SIZE, 2 * MAX_DISTANCE_BUCKET + 1)
        self.relations = nn.Linear((RELATION_SIZE + 1) ** 2, len(metadata.relations))
        self.apply(init_weights)
        for layer in (self.arcs, self.distances, self.relations):
            nn.init.zeros_(layer.weight)
        if self.features:
            nn.init.constant_(self.features.bias, INITIAL_FEATURE_LOGIT)

    def copy_from(self, source: ParserHead) -> None:
        """Copy the layers of `source`; of those that have a row for each class, the rows of the shared classes."""
        for name, layer in self.named_children():
            source_layer = getattr(source, name)
            if class_names := getattr(self.metadata, name, None):
                copy_shared_classes(layer, class_names, source_layer, getattr(source.metadata, name))
            else:
                layer.load_state_dict(source_layer.state_dict())

    def project(self, projection: nn.Linear, words: Tensor) -> tuple[Tensor, ...]:
        """Return each word's vector as a dependent and as a head."""
        return F.dropout(F.gelu(projection(words)), self.dropout if self.training else 0.0).chunk(2, -1)

    def score_tags(self, words: Tensor) -> Tensor:
        return self.tags(words).float()

    def score_arcs(self, words: Tensor, word_counts: Tensor) -> Tensor:
        """Return fp32 logits [B, L, L] by dependent and head, with the dependent's score for the distance added."""
        dependents, heads = self.project(self.arc_projection, words)
        slots = torch.arange(words.shape[1], device=words.device)
        distances = (slots - slots[:, None]) * (slots > 0)  # the root takes the bucket of distance 0
        buckets = distances.sign() * ((2 * (distances.abs() + 1).log2()).round() - 1).clamp(max=MAX_DISTANCE_BUCKET)
        bucket_values = torch.arange(-MAX_DISTANCE_BUCKET, MAX_DISTANCE_BUCKET + 1, device=words.device)
        # Products with one-hot vectors replace lookups, whose backward pass is not deterministic on a GPU.
        one_hot = (buckets[..., None] == bucket_values).to(dependents.dtype)
        distance_scores = torch.einsum("bdk,dhk->bdh", self.distances(dependents), one_hot)
        logits = (self.arcs(dependents) @ heads.mT).float() + distance_scores
        return logits.masked_fill((slots > word_counts[:, None, None]) | (slots == slots[:, None]), -torch.inf)

    def score_relations(self, words: Tensor, head_indices: Tensor) -> Tensor:
        """Return fp32 logits [B, L, relations] for the arcs from `head_indices` [B, L]."""
        dependents, heads = (F.pad(x, (0, 1), value=1.0) for x in self.project(self.relation_projection, words))
        one_hot = head_indices[..., None] == torch.arange(words.shape[1], device=words.device)
        layer = self.relations
        weight = layer.weight.view(-1, RELATION_SIZE + 1)
        products = F.linear(dependents, weight).unflatten(-1, (layer.out_features, -1))
        logits = (products @ (one_hot.to(heads.dtype) @ heads)[..., None])[..., 0].float() + layer.bias
        is_root_relation = torch.arange(layer.out_features, device=words.device) < len(self.metadata.root_relations)
        return logits.masked_fill((head_indices == 0)[..., None] != is_root_relation, -torch.inf)
