"""The metrics of a tagger."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import numpy as np

from minibert.data.documents import Document
from minibert.errors import UserError
from minibert.inference.statistics import MetricKey, Scores, Statistic, divide_or_zero
from minibert.tasks.metrics import ClassCounts, build_class_statistics, build_confusion_matrix
from minibert.tasks.tag.spans import TagDecoder, extract_spans, has_span_tags


def score_entities(labels: Sequence[Sequence[str]], predictions: Sequence[Sequence[str]]) -> Scores:
    """Score whole spans, over all types and for each. A span is correct if its type and both its edges are."""
    expected = [set(extract_spans(tags)) for tags in labels]
    predicted = [set(extract_spans(tags)) for tags in predictions]
    correct = [a & b for a, b in zip(expected, predicted, strict=True)]
    support, predicted_counts, correct_counts = (
        Counter(span.label for spans in sentences for span in spans) for sentences in (expected, predicted, correct)
    )
    f1 = Statistic.from_ratio(
        [2 * len(spans) for spans in correct], [len(a) + len(b) for a, b in zip(expected, predicted)]
    )
    by_type = {
        label: {
            "precision": float(divide_or_zero(correct_counts[label], predicted_counts[label])),
            "recall": float(divide_or_zero(correct_counts[label], support[label])),
            "f1": 2 * correct_counts[label] / (support[label] + predicted_counts[label]),
            "support": support[label],
        }
        for label in sorted(support | predicted_counts)
    }
    metrics = {
        "entity_f1": f1.value,
        "entity_precision": float(divide_or_zero(correct_counts.total(), predicted_counts.total())),
        "entity_recall": float(divide_or_zero(correct_counts.total(), support.total())),
        "entities_by_type": by_type,
    }
    return Scores(metrics, {("entity_f1",): f1})


def compute_scores(sentences: Sequence[Document], logits: Sequence[np.ndarray], decoder: TagDecoder) -> Scores:
    """Words without a label are left out. A label that the model has no class for always counts as an error."""
    labels = []
    predictions = []
    for sentence, sentence_logits in zip(sentences, logits):
        tags, _ = decoder.decode(sentence_logits)
        pairs = [(label, tag) for label, tag in zip(sentence.labels or (), tags) if label is not None]
        labels.append([label for label, _ in pairs])
        predictions.append([tag for _, tag in pairs])
    if not any(labels):
        raise UserError(f"{sentences[0]} and the others have no labelled word; check the labels")
    all_names = list(dict.fromkeys([*decoder.class_names, *(label for row in labels for label in row)]))
    class_ids = {name: class_id for class_id, name in enumerate(all_names)}
    label_ids, prediction_ids = (
        np.array([class_ids[tag] for row in rows for tag in row]) for rows in (labels, predictions)
    )
    metrics = ClassCounts.from_labels(label_ids, prediction_ids).summarize(all_names)
    metrics["confusion"] = build_confusion_matrix(label_ids, prediction_ids, all_names)
    sentence_indices = np.arange(len(labels)).repeat(list(map(len, labels)))
    by_name = build_class_statistics(label_ids, prediction_ids, sentence_indices, len(labels))
    statistics: dict[MetricKey, Statistic] = {(name,): by_name[name] for name in ("accuracy", "macro_f1")}
    warnings = []
    if np.ptp(prediction_ids) == 0 and np.ptp(label_ids) > 0:
        tag = all_names[prediction_ids[0]]
        warnings.append(f"the model predicts {tag} for every validation word; train with more --steps or a lower --lr")
    if not has_span_tags(decoder.class_names):
        return Scores(metrics, statistics, warnings)
    entities = score_entities(labels, predictions)
    return Scores(entities.metrics | metrics, entities.statistics | statistics, warnings)
