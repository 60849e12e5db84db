"""Retrieval from the first texts of pairs to the second."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from minibert.inference.statistics import Scores, Statistic
from minibert.tasks.embed.pairs import Pair
from minibert.tasks.metrics import number_distinct

MAX_CHUNK_SIZE = 2**24  # similarities in memory at a time


class Retrieval:
    """Each distinct first text is a query. The candidates are the distinct second texts, and its own are correct."""

    def __init__(self, pairs: Sequence[Pair]) -> None:
        firsts, seconds = zip(*pairs)
        self.queries: list[str] = list(dict.fromkeys(firsts))
        self.candidates: list[str] = list(dict.fromkeys(seconds))
        self.query_ids = torch.tensor(number_distinct(firsts))
        self.candidate_ids = torch.tensor(number_distinct(seconds))
        index_by_candidate = {text: index for index, text in enumerate(self.candidates)}
        self.identical_ids = torch.tensor([index_by_candidate.get(query, -1) for query in self.queries])

    def rank_candidates(self, vectors: Tensor, temperature: float = 1.0) -> tuple[Tensor, float]:
        """Return each query's rank [queries] of its best correct candidate by cosine, and the mean cross-entropy.

        `vectors` has the queries, then the candidates. A tie counts against the model. A query's own text is no
        candidate, unless the two are paired.
        """
        queries, candidates = F.normalize(vectors.float(), dim=1).split([len(self.queries), len(self.candidates)])
        chunk_size = max(MAX_CHUNK_SIZE // len(candidates), 1)
        ranks = []
        losses = []
        for start in range(0, len(queries), chunk_size):
            with torch.autocast(vectors.device.type, enabled=False):
                logits = queries[start : start + chunk_size] @ candidates.T / temperature
            in_chunk = (self.query_ids >= start) & (self.query_ids < start + chunk_size)
            is_correct = torch.zeros_like(logits, dtype=torch.bool)
            is_correct[self.query_ids[in_chunk] - start, self.candidate_ids[in_chunk]] = True
            is_identical = self.identical_ids[start : start + chunk_size, None] == torch.arange(len(candidates))
            logits = logits.masked_fill(is_identical.to(logits.device) & ~is_correct, -torch.inf)
            correct_logits = logits.masked_fill(~is_correct, -torch.inf)
            is_below = logits < correct_logits.amax(1, keepdim=True)  # False for NaN
            ranks.append((~is_below & ~is_correct).sum(1) + 1)
            losses.append(logits.logsumexp(1) - correct_logits.logsumexp(1))
        return torch.cat(ranks).cpu(), torch.cat(losses).mean().item()

    def compute_scores(self, ranks: Tensor) -> Scores:
        statistics = {
            "accuracy_at_1": Statistic.from_ratio((ranks == 1).numpy()),
            "mrr": Statistic.from_ratio(1 / ranks.numpy()),
        }
        metrics = {name: statistic.value for name, statistic in statistics.items()}
        counts = {"queries": len(self.queries), "candidates": len(self.candidates)}
        warnings = []
        if len(self.candidates) == 1:
            warnings.append("the scores are trivial, since there is one candidate; pass --eval-data with more")
        return Scores(metrics | counts, {(name,): statistic for name, statistic in statistics.items()}, warnings)
