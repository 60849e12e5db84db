"""Reads pairs of texts, and splits them so that no text is on both sides."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

from minibert.console import format_count, print_notice
from minibert.data.readers import read_rows
from minibert.data.sources import Source
from minibert.data.splits import compute_split_key
from minibert.errors import UserError
from minibert.hashing import hash_text
from minibert.tasks.supervised import ExampleDataset, ExampleSplit

Pair = tuple[str, str]
GRADE_COLUMNS = ("label", "score", "similarity_score", "is_duplicate")  # of data sets that also have false pairs


def read_pairs(sources: Sequence[Source], columns: Sequence[str] | None) -> list[Pair]:
    """Return the texts in the two `columns` of each row. A row that lacks one of them is left out."""
    if len(columns or ()) != 2 or columns is None:
        raise UserError("an embedder needs pairs of texts; name their two columns, as in --text-column query,answer")
    first, second = columns
    rows = [row for source in sources for row in read_rows(source, columns)]
    pairs = [(row.get_text(first), row.get_text(second)) for row in rows]
    for name in GRADE_COLUMNS:
        if rows and rows[0].has_column(name) and len({str(row.get(name)) for row in rows}) > 1:
            print_notice(
                f"The column {name} is not read, so every row counts as a true pair; delete those that are not."
            )
    complete_pairs = [pair for pair in pairs if all(map(str.strip, pair))]
    if len(complete_pairs) < 2:
        raise UserError(f"{sources[0].name} has {len(complete_pairs)} rows with both {first} and {second}; add more")
    if blank_count := len(pairs) - len(complete_pairs):
        print_notice(f"Left out {format_count(blank_count, 'row')} in which {first} or {second} is blank.")
    return complete_pairs


def find_components(edges: Sequence[Sequence[int]]) -> list[int]:
    """Return, for each edge of a graph, the lowest node of its connected component."""
    parents: dict[int, int] = {}

    def find_root(node: int) -> int:
        while (parent := parents.get(node, node)) != node:
            parents[node] = parents.get(parent, parent)
            node = parents[node]
        return node

    for edge in edges:
        roots = list(map(find_root, edge))
        parents[max(roots)] = min(roots)
    return [find_root(edge[0]) for edge in edges]


class PairDataset(ExampleDataset[Pair]):
    """Pairs that a chain of shared texts connects form a group, which stays on one side of a split."""

    def hash_texts(self, pair: Pair) -> list[int]:
        return list(map(hash_text, self.iter_cleaned_texts(pair)))

    def remove_overlap(self) -> bool:
        """Drop the training pairs that have either text in `--eval-data`, then give each group one key."""
        eval_keys = {
            text_hash: self.task.hash_example(pair, self.cleaner)
            for pair in self.eval_examples
            for text_hash in self.hash_texts(pair)
        }
        for index, pair in enumerate(self.examples if eval_keys else ()):
            first, second = self.hash_texts(pair)
            self.keys[index] = eval_keys.get(first, eval_keys.get(second, self.keys[index]))
        is_trained_on = super().remove_overlap()
        components = find_components(list(map(self.hash_texts, self.examples)))
        self.keys = [compute_split_key(component) for component in components]
        return is_trained_on

    def get_split(self, fold: int | None) -> ExampleSplit[Pair]:
        split = super().get_split(fold)
        if any(len(set(texts)) < 2 for texts in zip(*split.train)):
            raise UserError(
                f"the training pairs of {self.task.sources['data'][0].name} that share no text with the validation "
                "set have no negatives; add pairs with other texts, or pass --eval-share 0 and no --eval-data"
            )
        return split

    def list_strata(self) -> list[Any]:
        """A group that would fill the validation set has a stratum apart, and every stratum keeps one to train on."""
        sizes = Counter(self.keys)
        max_size = max(self.task.settings.eval_share * len(self.keys), 1)
        return [sizes[key] > max_size for key in self.keys]
