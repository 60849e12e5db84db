"""The contrastive loss, whose negatives are all pairs of a step, whatever its micro-batches and ranks.

A step in several parts uses gradient caching (Gao et al. 2021, arXiv 2101.06983). A first pass computes all vectors
without a graph, and the loss's gradient for them. The second repeats each part, and backpropagates its rows of that.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from minibert.backend.cuda_ops import CudaOps
from minibert.backend.device import Backend
from minibert.console import print_notice
from minibert.data.batch import Batch, collate_packed, to_index_tensor
from minibert.inference.embedding import SentenceTokenizer, embed_sequences
from minibert.tasks.embed.metrics import Retrieval
from minibert.tasks.embed.model import SentenceEncoder
from minibert.tasks.embed.pairs import Pair
from minibert.tasks.embed.spec import EmbedSettings
from minibert.tasks.metrics import number_distinct
from minibert.tasks.supervised import ExampleSplit
from minibert.training.distributed import World
from minibert.training.objective import Evaluation, Objective

KEYS = "keys"  # the label of a pair: epoch * example_count + its index, so no two steps have one in common


@dataclass(kw_only=True)
class CachedBatch(Batch):
    """A part of a step, with what the first pass computed for its n pairs."""

    vector_gradients: Tensor  # [n, 2, dimension]
    loss: Tensor


def compute_pair_losses(vectors: Tensor, text_ids: Tensor, temperature: float, margin: float) -> Tensor:
    """Return each pair's loss [n], the mean of both directions, from `vectors` [n, 2, dimension].

    Equal texts have equal `text_ids` [n, 2]. Two pairs that share a text are not each other's negatives, and
    neither are two texts that another pair joins.
    """
    with torch.autocast(vectors.device.type, enabled=False):
        firsts, seconds = F.normalize(vectors, dim=2).unbind(1)
        is_same_pair = torch.eye(len(vectors), dtype=torch.bool, device=vectors.device)
        is_equal = text_ids.T[:, None, :, None] == text_ids.T[None, :, None, :]  # [side, side, n, n]
        shares_text = is_equal.flatten(0, 1).any(0)
        matches = is_equal.float()
        is_paired = matches[0, 0] @ matches[1, 1] + matches[0, 1] @ matches[0, 1] > 0  # by a third pair, either way
        logits = (firsts @ seconds.T - margin * is_same_pair) / temperature
        logits = logits.masked_fill((shares_text | is_paired) & ~is_same_pair, -torch.inf)
        return (logits.logsumexp(0) + logits.logsumexp(1)) / 2 - logits.diagonal()


class ContrastiveObjective(Objective):
    model: SentenceEncoder

    def __init__(
        self,
        model: SentenceEncoder,
        tokenizer: SentenceTokenizer,
        split: ExampleSplit[Pair],
        settings: EmbedSettings,
        backend: Backend,
    ) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.settings = settings
        self.backend = backend
        self.example_count = len(split.train)
        texts = [text for pair in split.train for text in pair]
        self.sequences = [np.array(ids, np.int32) for ids in self.encode_texts(texts)]
        self.mean_length = sum(map(len, self.sequences)) / self.example_count
        text_ids = number_distinct(ids.tobytes() for ids in self.sequences)
        self.text_ids = to_index_tensor(text_ids, backend.device).view(-1, 2)
        self.has_validation_set = bool(split.validation_sample)
        if self.has_validation_set:
            self.retrieval = Retrieval(split.validation_sample)
            self.validation_sequences = self.encode_texts(self.retrieval.queries + self.retrieval.candidates)
        self.gathered: tuple[Tensor, Tensor] | None = None  # the latest step's keys and vectors, by rank

    def encode_texts(self, texts: list[str]) -> list[list[int]]:
        max_length = self.model.head.config.max_length
        encoded = self.tokenizer.tokenize(texts)
        if truncated_count := sum(len(ids) > max_length - 2 for ids in encoded):
            print_notice(f"{truncated_count:,} of {len(texts):,} texts are truncated to {max_length} tokens.")
        return [self.tokenizer.tokenizer.truncate_pair([ids], max_length)[0] for ids in encoded]

    def list_token_ids(self) -> np.ndarray:
        return np.concatenate(self.sequences)

    def build_batch(self, indices: np.ndarray, epoch: int) -> Batch:
        sequences = [self.sequences[2 * index + side] for index in indices for side in (0, 1)]
        batch = collate_packed(sequences, [()] * len(sequences), self.backend.device)
        return replace(batch, labels={KEYS: to_index_tensor(indices + epoch * self.example_count, self.backend.device)})

    def pad_outputs(self, batch: Batch, output_count: int) -> Batch | None:
        """Padding would change the dropout masks from those of the first pass, so only a whole step gets a graph."""
        return None if isinstance(batch, CachedBatch) else batch

    def embed_pairs(self, batch: Batch) -> Tensor:
        """Return the vectors [n, 2, dimension]."""
        pair_count = len(batch.labels[KEYS])
        return self.model(batch.sequences, 2 * pair_count, self.tokenizer.first_position).unflatten(0, (-1, 2))

    def compute_losses(self, vectors: Tensor, keys: Tensor) -> Tensor:
        text_ids = self.text_ids[keys % self.example_count]
        return compute_pair_losses(vectors, text_ids, self.settings.temperature, self.settings.margin)

    def compute_loss(self, batch: Batch) -> Tensor:
        vectors = self.embed_pairs(batch)
        if not isinstance(batch, CachedBatch):
            return self.compute_losses(vectors, batch.labels[KEYS]).sum()[None]
        # Its value is the cached loss, and its gradient for `vectors` is the cached gradient.
        return (batch.loss + ((vectors - vectors.detach()) * batch.vector_gradients).sum())[None]

    def prepare_batches(self, batches: list[Batch], world: World) -> list[Batch]:
        if len(batches) == 1 and world.size == 1:
            return batches
        keys = torch.cat([batch.labels[KEYS] for batch in batches])
        vectors = self.run_first_pass(batches)
        rows = torch.arange(len(keys), device=keys.device)
        if world.size > 1:
            keys, vectors, rows = self.gather_pairs(keys, vectors, world)
        losses = self.compute_losses(vectors.requires_grad_(), keys)
        (gradients,) = torch.autograd.grad(losses.sum(), vectors)
        return [
            CachedBatch(**vars(batch), vector_gradients=gradients[part], loss=losses.detach()[part].sum())
            for batch, part in zip(batches, rows.split([len(batch.labels[KEYS]) for batch in batches]))
        ]

    @torch.no_grad()
    def run_first_pass(self, batches: list[Batch]) -> Tensor:
        """Return the vectors of `batches`, and restore the random state so that the second pass has the same masks."""
        backend = self.backend
        vectors = []
        with torch.random.fork_rng([backend.device] if backend.device.type == "cuda" else []), backend.autocast():
            for batch in batches:
                if isinstance(backend.ops, CudaOps):  # the attention masks depend on the layout
                    batch = replace(batch, sequences=backend.ops.prepare_sequences(batch.sequences) or batch.sequences)
                vectors.append(self.embed_pairs(batch))
        return torch.cat(vectors)

    def gather_pairs(self, keys: Tensor, vectors: Tensor, world: World) -> tuple[Tensor, Tensor, Tensor]:
        """Return the keys and the vectors of all ranks' distinct pairs, and the rows of this rank's pairs in those."""
        # A rank that repeats a step after running out of memory must not exchange again, since the others do not.
        if self.gathered is None or self.gathered[0][world.rank, 0] != keys[0] + 1:
            shard_size = -(-self.settings.batch_size // world.size)
            key_table = keys.new_zeros(world.size, shard_size)  # 0 marks an empty slot
            vector_table = vectors.new_zeros(world.size, shard_size, *vectors.shape[1:])
            key_table[world.rank, : len(keys)] = keys + 1
            vector_table[world.rank, : len(keys)] = vectors
            self.gathered = world.all_reduce_sum(key_table), world.all_reduce_sum(vector_table)
        key_table, vector_table = self.gathered
        vector_table[world.rank, : len(keys)] = vectors
        # A rank without pairs of its own repeats one of the main rank's. `np.unique` finds the first of the two.
        distinct_keys, slots = np.unique(key_table.cpu().numpy(), return_index=True)
        used_slots = to_index_tensor(slots[distinct_keys > 0], keys.device)
        all_keys = key_table.flatten()[used_slots] - 1
        return all_keys, vector_table.flatten(0, 1)[used_slots], torch.searchsorted(all_keys, keys)

    def evaluate(self, step: int) -> Evaluation:
        members = [(self.model.bert, self.model.head)]
        vectors, order = embed_sequences(members, self.validation_sequences, self.tokenizer.first_position)
        ranks, loss = self.retrieval.rank_candidates(vectors[np.argsort(order)], self.settings.temperature)
        scores = self.retrieval.compute_scores(ranks)
        metrics = {name: scores.metrics[name] for (name,) in scores.statistics}
        return Evaluation.from_metric({"loss": loss} | metrics, "mrr")
