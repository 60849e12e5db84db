"""A loaded tagger."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from minibert.data.sampling import sample_by_hash
from minibert.data.windows import WindowEncoder
from minibert.errors import UserError
from minibert.inference.predictor import Predictor, TextInput
from minibert.inference.statistics import Scores
from minibert.inference.writers import PredictionRecord
from minibert.records import Record
from minibert.settings.schema import EvalSettings, PredictSettings
from minibert.tasks.tag.metrics import compute_scores
from minibert.tasks.tag.model import Tagger
from minibert.tasks.tag.reading import read_sentences
from minibert.tasks.tag.spans import extract_spans, has_span_tags
from minibert.tasks.tag.spec import TagSettings
from minibert.tasks.token_classification import compute_word_logits, create_window_encoder
from minibert.tasks.word_prediction import WordPredictor
from minibert.tasks.word_splitting import reject_sentence_list


@dataclass(frozen=True)
class TaggedWord(Record):
    word: str
    label: str
    start: int
    end: int


@dataclass(frozen=True)
class Entity(Record):
    text: str
    label: str
    start: int
    end: int
    score: float  # the mean probability of its words' tags


class TagPredictor(WordPredictor):
    model_class = Tagger
    model: Tagger
    reads_label_column = True

    @property
    def output_columns(self) -> Sequence[str]:
        return ("words", "tags", "entities") if self.finds_entities else ("words", "tags")

    @cached_property
    def finds_entities(self) -> bool:
        return has_span_tags(self.model.class_names)

    @cached_property
    def encoder(self) -> WindowEncoder:
        settings = self.metadata.parse_training_settings(TagSettings, "tag")
        return create_window_encoder(self.pretrained, settings, settings.word_pooling, self.device)

    def compute_word_logits(self, sentences: Sequence[Sequence[str]]) -> list[np.ndarray]:
        """Return the logits [words, classes] of each list of words."""
        encoded = list(map(self.encoder.encode, sentences))
        return compute_word_logits(self.compute_logits, self.encoder, encoded, len(self.model.class_names))

    def tag(self, text: TextInput) -> list[TaggedWord]:
        """Return each word with its label. For a list of words, offsets count in the words joined by spaces."""
        reject_sentence_list(text)
        self.check_inputs([text])
        return next(self.tag_batch([text]))[0]

    def entities(self, text: TextInput) -> list[Entity]:
        """Return the spans that the tags mark, in order. Offsets are as in `tag`."""
        if not self.finds_entities:
            listed = ", ".join(self.model.class_names[:5])
            raise UserError(f"the tags of {self.source} ({listed}) mark no spans, as B-PER and I-PER would; use tag")
        reject_sentence_list(text)
        self.check_inputs([text])
        return next(self.tag_batch([text]))[1]

    def tag_batch(self, texts: Sequence[TextInput]) -> Iterator[tuple[list[TaggedWord], list[Entity]]]:
        """Yield the words and the entities of each input."""
        sentences = list(map(self.model.metadata.word_splitter.split, texts))
        logits = self.compute_word_logits([[word.text for word in words] for words in sentences])
        for text, words, word_logits in zip(texts, sentences, logits):
            tags, probabilities = self.model.tag_decoder.decode(word_logits)
            joined = text if isinstance(text, str) else " ".join(text)
            entities = []
            for span in extract_spans(tags) if self.finds_entities else ():
                start = words[span.start].start
                end = words[span.end - 1].end
                score = float(probabilities[span.start : span.end].mean())
                entities.append(Entity(joined[start:end], span.label, start, end, score))
            yield [TaggedWord(word.text, tag, word.start, word.end) for word, tag in zip(words, tags)], entities

    def predict_batch(self, texts: list[TextInput], settings: PredictSettings) -> Iterator[PredictionRecord]:
        for words, entities in self.tag_batch(texts):
            spans = {"entities": [entity.to_dict() for entity in entities]} if self.finds_entities else {}
            cells = {"words": [word.word for word in words], "tags": [word.label for word in words]}
            line = " ".join(f"{word.word}/{word.label}" for word in words)
            yield PredictionRecord({"words": [word.to_dict() for word in words]} | spans, cells | spans, line)

    def evaluate(self, settings: EvalSettings, main: Predictor) -> Scores:
        sources, _ = main.resolve_scored_data(settings)
        sentences = read_sentences(sources, self.model.class_names)
        sentences = sample_by_hash(sentences, main.get_sample_size(settings), lambda sentence: sentence.key)
        words = [sentence.words for sentence in sentences]
        self.check_scored_inputs(words)
        return compute_scores(sentences, self.compute_word_logits(words), self.model.tag_decoder)
