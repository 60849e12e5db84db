"""The metrics of a masked language model. What is masked depends on the text alone, so equal weights score equally."""

from __future__ import annotations

import heapq
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np
import regex
import torch

from minibert.data import masking
from minibert.data.batch import batch_by_token_budget, collate_packed
from minibert.data.corpus import CorpusText
from minibert.data.token_cache import TokenizedDataset
from minibert.errors import UserError
from minibert.hashing import UINT32_MASK, stable_hash
from minibert.inference.statistics import MetricKey, Scores, Statistic
from minibert.tasks.metrics import ClassCounts
from minibert.tasks.mlm.fill import MaskFiller, WordInContext
from minibert.tasks.mlm.model import MaskedLM

WORD = regex.compile(r"\p{L}[\p{L}\p{M}]*")
UNSPACED = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Line_Break=Complex_Context}]|.{41}")
# It stands for a word in a script without spaces, or in a run of over 40 letters.
UNSPACED_UNIT = regex.compile(r"\X{1,2}")
CHARACTERS_PER_WORD = 200  # bits per character masks one word in each stretch of this length
CONTEXT_LENGTH = 300  # characters on each side of that word, the same for every vocabulary
UNSPACED_CONTEXT_LENGTH = 75  # such text has about four times the tokens per character


@dataclass(frozen=True)
class MaskedPredictions:
    """T is the number of tokens in the examples, and M the number of masked ones."""

    ids: np.ndarray  # [T]
    lengths: list[int]
    masked_indices: np.ndarray  # [M]
    nll: np.ndarray  # [M]
    ranks: np.ndarray  # [M], of the true token, from 1
    predictions: np.ndarray  # [M]

    @property
    def labels(self) -> np.ndarray:
        return self.ids[self.masked_indices]

    @property
    def loss(self) -> float:
        return float(self.nll.mean())

    @property
    def accuracy(self) -> float:
        return float((self.predictions == self.labels).mean())

    def build_statistic(self, values: np.ndarray) -> Statistic:
        """Return the mean of `values` [M], for resampling whole examples."""
        example_indices = np.searchsorted(np.cumsum(self.lengths), self.masked_indices, "right")
        return Statistic.from_ratio(np.bincount(example_indices, values), np.bincount(example_indices))


@torch.no_grad()
def predict_masked_tokens(
    model: MaskedLM, dataset: TokenizedDataset, mask_rate: float, whole_word: bool
) -> MaskedPredictions:
    """Every selected token becomes the mask token. Special and unknown tokens are never selected."""
    tokenizer = dataset.builder.tokenizer
    device = model.bert.words.weight.device
    ids, lengths = dataset.get_examples(range(len(dataset))) if len(dataset) else (np.zeros(0, int), [])
    if tokenizer.is_special[ids].all():
        raise UserError("the vocabulary knows no token of the text to score; check the data, or adapt the vocabulary")
    offsets = np.cumsum([0, *lengths])
    keys = np.array([stable_hash(ids[start:end].tolist()) & UINT32_MASK for start, end in pairwise(offsets)])
    word_starts = tokenizer.find_word_starts(ids) if whole_word else None
    replacement_ids = torch.tensor([tokenizer.mask_id])
    masked_indices = masking.build_masked_batch(
        ids, lengths, ~tokenizer.is_special[ids], word_starts, keys, mask_rate, replacement_ids, 0
    ).output_indices.numpy()
    inputs = ids.copy()
    inputs[masked_indices] = tokenizer.mask_id
    mask_offsets = np.searchsorted(masked_indices, offsets)
    results = np.zeros((3, len(masked_indices)))
    for indices in batch_by_token_budget(lengths, device):
        rows_by_example = [np.arange(mask_offsets[index], mask_offsets[index + 1]) for index in indices]
        rows = np.concatenate(rows_by_example)
        if not len(rows):
            continue
        sequences = [inputs[offsets[index] : offsets[index + 1]] for index in indices]
        positions = [
            masked_indices[example_rows] - offsets[index] for index, example_rows in zip(indices, rows_by_example)
        ]
        logits = model(collate_packed(sequences, positions, device))["token"].float()
        label_logits = logits.gather(1, torch.from_numpy(ids[masked_indices[rows]]).to(device)[:, None])
        nll = logits.logsumexp(1) - label_logits[:, 0]
        ranks = (logits > label_logits).sum(1) + 1
        results[:, rows] = [column.cpu().numpy() for column in (nll, ranks, logits[:, : len(tokenizer)].argmax(1))]
    return MaskedPredictions(ids, lengths, masked_indices, results[0], results[1], results[2].astype(np.int64))


def select_words(texts: Iterable[CorpusText]) -> list[WordInContext]:
    """Return the words for bits per character. The choice does not depend on any tokenizer."""
    selected = []
    for text in texts:
        spans = []
        for word in WORD.finditer(text.clean):
            if UNSPACED.search(word[0]):
                units = UNSPACED_UNIT.finditer(text.clean, *word.span())
                spans += [(*unit.span(), UNSPACED_CONTEXT_LENGTH) for unit in units]
            else:
                spans.append((*word.span(), CONTEXT_LENGTH))
        count = -(-len(text.clean) // CHARACTERS_PER_WORD)
        for index in heapq.nsmallest(count, range(len(spans)), partial(stable_hash, "word", text.raw)):
            start, end, context_length = spans[index]
            first = max(start - context_length, 0)
            selected.append(WordInContext(text.clean[first : end + context_length], start - first, end - first))
    return selected


def build_bits_per_char(filler: MaskFiller, texts: Iterable[CorpusText]) -> Statistic | None:
    """Return None if the texts have no word."""
    words = select_words(texts)
    lengths = [word.end - word.start for word in words]
    return Statistic.from_ratio(filler.compute_word_nll(words) / math.log(2), lengths) if words else None


def compute_edit_distance(first: str, second: str) -> int:
    row = list(range(len(second) + 1))
    for i, first_character in enumerate(first, 1):
        previous_row = row
        row = [i]
        for j, second_character in enumerate(second):
            row.append(
                min(previous_row[j + 1] + 1, row[j] + 1, previous_row[j] + (first_character != second_character))
            )
    return row[-1]


def compute_bleu(hypotheses: Sequence[str], references: Sequence[str]) -> float:
    """Return corpus BLEU-4 over words between spaces, with one reference and no smoothing."""
    match_counts = [0] * 4
    totals = [0] * 4
    reference_length = 0
    for hypothesis, reference in zip(map(str.split, hypotheses), map(str.split, references)):
        reference_length += len(reference)
        for n in range(4):
            actual, expected = (Counter(zip(*(words[k:] for k in range(n + 1)))) for words in (hypothesis, reference))
            match_counts[n] += (actual & expected).total()
            totals[n] += actual.total()
    if not all(match_counts):
        return 0.0
    log_precision = sum(math.log(count / total) for count, total in zip(match_counts, totals)) / 4
    return math.exp(min(0, 1 - reference_length / totals[0]) + log_precision)


def compute_scores(
    filler: MaskFiller, dataset: TokenizedDataset, texts: Sequence[CorpusText], mask_rate: float, whole_word: bool
) -> Scores:
    tokenizer = filler.tokenizer
    result = predict_masked_tokens(filler.model, dataset, mask_rate, whole_word)
    restored_ids = result.ids.copy()
    restored_ids[result.masked_indices] = result.predictions
    offsets = np.cumsum(result.lengths[:-1], dtype=int)
    originals, restored = (
        [tokenizer.decode(part) for part in np.split(ids, offsets)] for ids in (result.ids, restored_ids)
    )
    token_pairs = [
        [tokenizer.token_to_bytes(tokenizer.tokens[token_id]).decode(errors="replace").strip() for token_id in pair]
        for pair in zip(result.labels, result.predictions)
    ]
    by_token = ClassCounts.from_labels(result.labels, result.predictions)
    bits_per_char = build_bits_per_char(filler, texts)
    metrics = {
        "loss": result.loss,
        "perplexity": math.exp(min(result.loss, 700)),
        "accuracy": result.accuracy,
        "precision": float(np.average(by_token.precision, weights=by_token.support)),
        "f1": float(np.average(by_token.f1, weights=by_token.support)),
        "mrr": float((1 / result.ranks).mean()),
        "hit_at_10": float((result.ranks <= 10).mean()),
        "cer": float(np.mean([compute_edit_distance(a, b) / max(len(a), len(b), 1) for a, b in token_pairs])),
        "bleu": compute_bleu(restored, originals),
        "bits_per_char": bits_per_char.value if bits_per_char else None,
        "masked": len(result.labels),
    }
    statistics: dict[MetricKey, Statistic] = {("bits_per_char",): bits_per_char} if bits_per_char else {}
    statistics["loss",] = result.build_statistic(result.nll)
    statistics["accuracy",] = result.build_statistic(result.predictions == result.labels)
    return Scores(metrics, statistics)
