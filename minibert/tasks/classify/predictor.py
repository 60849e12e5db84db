"""A loaded classifier."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import batched
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from minibert import filesystem
from minibert.console import print_notice
from minibert.data.sampling import sample_by_hash
from minibert.data.word_vectors import WordVectors, is_hub_name
from minibert.errors import UserError
from minibert.inference.predictor import CHUNK_SIZE, Predictor, TextInput, as_texts
from minibert.inference.statistics import Scores
from minibert.inference.writers import PredictionRecord
from minibert.layout import RUN_STATE_FILE
from minibert.pretrained import Pretrained
from minibert.records import Record
from minibert.settings.schema import EvalSettings, LoadSettings, PredictSettings
from minibert.tasks.classify.encoding import RowEncoder
from minibert.tasks.classify.model import CascadeClassifier, WordVectorInfo
from minibert.tasks.classify.reading import read_task_rows
from minibert.tasks.classify.targets import MultiLabelTarget, Target, compute_scores, create_target


class ClassifyPredictor(Predictor):
    model_class = CascadeClassifier
    model: CascadeClassifier
    reads_text_pairs = True

    def __init__(self, source: str | Path, settings: LoadSettings, task_by_method: Mapping[str, str]) -> None:
        super().__init__(source, settings, task_by_method)
        vector_info = self.model.vector_info
        vectors = find_word_vectors(Path(source).expanduser(), vector_info, settings.fasttext) if vector_info else None
        self.encoder = RowEncoder(self.pretrained, vectors, self.device)

    def load_model(self, pretrained: Pretrained) -> CascadeClassifier:
        with torch.random.fork_rng([]):  # a head is initialised at random before it is loaded
            model = CascadeClassifier.from_pretrained(pretrained)
        for head in model.heads:
            head.fold_offset()
        return self.backend.prepare_for_prediction(model)

    def get_targets(self) -> list[Target]:
        """Return the heads' targets. An ensemble averages its members' thresholds, as it does their logits."""
        models = self.get_models()
        targets = [create_target(target.metadata) for target in models[0].targets]
        for index, target in enumerate(targets):
            if isinstance(target, MultiLabelTarget):
                thresholds = torch.stack([model.targets[index].thresholds for model in models])
                target.set_thresholds(thresholds.mean(0).tolist())
        return targets

    @property
    def output_columns(self) -> list[str]:
        return [target.task + suffix for target in self.model.targets for suffix in target.column_suffixes]

    def classify(self, texts: str | Iterable[TextInput]) -> list[dict[str, Any]]:
        """Return, for each text or pair of texts, a prediction for each task.

        It has `.label` and `.probabilities`; for a multi-label task `.labels` and `.probabilities`; for a regression
        task `.value`.
        """
        results = []
        for chunk in batched(as_texts(texts), CHUNK_SIZE):
            self.check_inputs(chunk)
            results += self.classify_batch(chunk)
        return results

    def classify_batch(self, texts: Sequence[TextInput]) -> list[dict[str, Record]]:
        if not texts:
            return []
        targets = self.get_targets()
        logits = self.compute_row_logits(texts)
        predictions = zip(*(target.decode(logits[target.task]) for target in targets))
        return [dict(zip(logits, row)) for row in predictions]

    def compute_row_logits(self, texts: Sequence[TextInput]) -> dict[str, Tensor]:
        """Return each task's logits [texts, C], from all windows and all members of an ensemble."""
        rows = [tuple(as_texts(text)) for text in texts]
        if self.metadata.task and any(len(row) != len(self.columns) for row in rows):
            raise UserError(f"{self.source} was trained on {' and '.join(self.columns)}; give that many texts per row")
        if any(len(row) not in (1, 2) for row in rows):
            raise UserError("a classifier reads one text or a pair; give one or two texts per row")
        return self.encoder.compute_logits(self.compute_logits, self.model.targets, self.encoder.encode(rows))

    def predict_batch(self, texts: list[TextInput], settings: PredictSettings) -> Iterator[PredictionRecord]:
        columns = self.output_columns
        for result in self.classify_batch(texts):
            formatted = [target.format_prediction(result[target.task]) for target in self.model.targets]
            yield PredictionRecord(
                {task: prediction.to_dict() for task, prediction in result.items()},
                dict(zip(columns, (cell for cells, _ in formatted for cell in cells))),
                "  ".join(f"{task}: {text}" for task, (_, text) in zip(result, formatted)),
            )

    def evaluate(self, settings: EvalSettings, main: Predictor) -> Scores:
        sources, input_settings = main.resolve_scored_data(settings)
        targets = self.get_targets()
        is_tuned = any(target.metadata.thresholds for target in self.model.targets)
        if is_tuned and self is main and not settings.data and not self.metadata.settings.get("folds"):
            print_notice("These rows chose the thresholds, so their F1 is optimistic; score a test file with --data.")
        problem_types = {target.task: target.metadata.problem_type for target in targets}
        names = {target.task: target.names for target in targets}
        rows = read_task_rows(sources, input_settings.text_column or [], problem_types, names)
        for target in targets:
            target.encode_labels(rows)  # a wrong label is an error also outside the sample
        rows = sample_by_hash(rows, main.get_sample_size(settings), lambda row: row.texts)
        texts = [row.texts for row in rows]
        self.check_scored_inputs(texts)
        labels = {target.task: target.encode_labels(rows) for target in targets}
        return compute_scores(targets, labels, self.compute_row_logits(texts))


def find_word_vectors(directory: Path, info: WordVectorInfo, address: str | None) -> WordVectors:
    """Open `address`; or look where training read them, in and beside the model, here, and on the Hub."""
    training_path = filesystem.read_json_or_empty(directory / RUN_STATE_FILE).get("settings", {}).get("fasttext")
    paths = [Path(training_path)] if training_path else []
    paths += [parent / info.name for parent in (directory, directory.parent, Path())]
    candidates = (
        [address] if address else [path for path in paths if path.exists()] + [info.name] * is_hub_name(info.name)
    )
    for candidate in candidates:
        vectors = WordVectors(candidate)
        if vectors.fingerprint == info.fingerprint:
            return vectors
    cause = f"{candidates[0]} holds other vectors" if candidates else "they are not there"
    raise UserError(
        f"{directory} was trained with the word vectors {info.name}, and {cause}; "
        "put that file in the model's directory, or give its path with --fasttext"
    )
