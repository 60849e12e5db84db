"""Training a tagger."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from minibert.data.batch import IGNORE_INDEX
from minibert.data.documents import Document
from minibert.data.labels import sort_labels
from minibert.data.sources import Source
from minibert.errors import UserError
from minibert.heads import TOKEN_CLASSIFICATION, has_head
from minibert.pretrained import Pretrained
from minibert.tasks.base import Stage
from minibert.tasks.supervised import SupervisedTask
from minibert.tasks.tag.metrics import compute_scores
from minibert.tasks.tag.model import Tagger, TaggerMetadata
from minibert.tasks.tag.reading import count_tags, read_sentences
from minibert.tasks.tag.spans import detect_scheme
from minibert.tasks.tag.spec import DEFAULT_POOLING, get_word_pooling
from minibert.tasks.token_classification import LabelledWords, WordObjective, create_window_encoder
from minibert.tasks.word_splitting import WordSplitter
from minibert.tokenizer.cleaning import Cleaner
from minibert.tokenizer.counting import CorpusStatistics
from minibert.training.objective import Evaluation
from minibert.training.trainer import TrainingContext


class TagObjective(WordObjective):
    model: Tagger

    def __init__(self, model: Tagger, pretrained: Pretrained, stage: Stage, context: TrainingContext) -> None:
        class_ids = {name: class_id for class_id, name in enumerate(model.class_names)}

        def encode_labels(sentences: Sequence[Document]) -> list[LabelledWords]:
            return [
                LabelledWords(s.words, [class_ids.get(tag, IGNORE_INDEX) for tag in s.labels or ()]) for s in sentences
            ]

        self.validation = stage.split.validation_sample
        encoder = create_window_encoder(pretrained, stage.settings, stage.settings.word_pooling, context.backend.device)
        train = encode_labels(stage.split.train)
        super().__init__(model, encoder, stage.settings, train, encode_labels(self.validation))

    def evaluate(self, step: int) -> Evaluation:
        logits, loss = self.predict_validation_set()
        scores = compute_scores(self.validation, logits, self.model.tag_decoder)
        metrics = {name: scores.metrics[name] for (name,) in scores.statistics}
        selecting_metric = "entity_f1" if "entity_f1" in metrics else "accuracy"
        return replace(Evaluation.from_metric({"loss": loss} | metrics, selecting_metric), warnings=scores.warnings)


class TagTask(SupervisedTask[Document]):
    model_class = Tagger
    example_name = "sentences"
    class_names: list[str]

    def read_examples(self, sources: Sequence[Source], training: bool) -> list[Document]:
        sentences = read_sentences(sources, None if training else self.class_names)
        if training:
            self.class_names = (
                self.settings.labels["tags"] if self.settings.labels else sort_labels(count_tags(sentences))
            )
            if len(self.class_names) < 2:
                raise UserError(f"{sources[0].name} has fewer than the two labels that a tagger needs; check them")
        return sentences

    def get_texts(self, example: Document) -> Sequence[str]:
        return example.words

    def to_row(self, example: Document) -> dict[str, Any]:
        return example.to_row()

    def hash_example(self, example: Document, cleaner: Cleaner) -> int:
        return example.key

    def get_sample_key(self, example: Document) -> int:
        return example.key

    def choose_settings(self, pretrained: Pretrained, statistics: CorpusStatistics) -> dict[str, Any]:
        """A head that is kept also keeps the pooling that it was trained with."""
        chosen = super().choose_settings(pretrained, statistics)
        if self.settings.word_pooling:
            return chosen
        keeps_head = has_head(pretrained, TOKEN_CLASSIFICATION) and set(pretrained.class_names) & set(self.class_names)
        return chosen | {"word_pooling": get_word_pooling(pretrained.metadata) if keeps_head else DEFAULT_POOLING}

    def create_model(self, pretrained: Pretrained, stage: Stage) -> Tagger:
        sentences = stage.split.train
        scheme = detect_scheme(self.class_names, (sentence.labels for sentence in sentences))
        return Tagger(pretrained, self.class_names, TaggerMetadata(scheme, WordSplitter.from_documents(sentences)))

    def create_objective(
        self, model: Tagger, pretrained: Pretrained, stage: Stage, context: TrainingContext
    ) -> TagObjective:
        return TagObjective(model, pretrained, stage, context)

    def count_data(self, objective: TagObjective, stage: Stage) -> dict[str, Any]:
        counts = count_tags(stage.split.train)
        return super().count_data(objective, stage) | {
            "tags": {name: counts[name] for name in objective.model.class_names}
        }
