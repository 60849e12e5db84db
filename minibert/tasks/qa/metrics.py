"""SQuAD's exact match and F1, as fractions."""

from __future__ import annotations

import re
import string
from collections import Counter
from collections.abc import Sequence

import numpy as np

from minibert.inference.statistics import MetricKey, Scores, Statistic
from minibert.tasks.metrics import number_distinct
from minibert.tasks.qa.reading import Question

ARTICLE = re.compile(r"\b(a|an|the)\b")
PUNCTUATION = str.maketrans("", "", string.punctuation)


def split_words(answer: str) -> list[str]:
    """Return the words that SQuAD compares: in lower case, without ASCII punctuation and English articles."""
    return ARTICLE.sub(" ", answer.lower().translate(PUNCTUATION)).split()


def score_answer(prediction: str, answers: Sequence[str]) -> tuple[float, float]:
    """Return the exact match and the F1 against the best of `answers`. Without any, only an empty answer is right."""
    words = split_words(prediction)
    references = list(filter(None, map(split_words, answers)))
    if not references:
        return float(not words), float(not words)
    f1 = max(2 * (Counter(words) & Counter(other)).total() / (len(words) + len(other)) for other in references)
    return float(words in references), f1


def compute_scores(questions: Sequence[Question], predictions: Sequence[str]) -> Scores:
    """The bootstrap resamples contexts, because the questions on one context are not independent."""
    exact, f1 = np.array([score_answer(text, question.answers) for question, text in zip(questions, predictions)]).T
    groups = number_distinct(question.context for question in questions)
    statistics: dict[MetricKey, Statistic] = {
        (name,): Statistic.from_ratio(np.bincount(groups, values), np.bincount(groups))
        for name, values in (("f1", f1), ("exact_match", exact))
    }
    metrics = {"exact_match": float(exact.mean()), "f1": float(f1.mean())}
    is_answerable = np.array([bool(question.answers) for question in questions])
    if 0 < is_answerable.sum() < len(questions):
        metrics["answerable_f1"] = float(f1[is_answerable].mean())
        metrics["unanswerable_accuracy"] = float(exact[~is_answerable].mean())
    return Scores(metrics, statistics)
