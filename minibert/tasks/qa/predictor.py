"""A loaded question answerer."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import batched, chain, filterfalse
from pathlib import Path

from minibert.data.sampling import sample_by_hash
from minibert.data.sources import Source
from minibert.errors import UserError
from minibert.inference.coverage import Coverage
from minibert.inference.predictor import CHUNK_SIZE, Predictor, TextInput, split_input
from minibert.inference.statistics import Scores
from minibert.inference.writers import PredictionRecord
from minibert.settings.schema import EvalSettings, LoadSettings, PredictSettings
from minibert.tasks.qa.decoding import Answer, decode_answer
from minibert.tasks.qa.encoding import QaEncoder
from minibert.tasks.qa.metrics import compute_scores
from minibert.tasks.qa.model import QaModel
from minibert.tasks.qa.reading import read_question_rows, read_questions, resolve_columns
from minibert.tasks.qa.spec import QaSettings


class QaPredictor(Predictor):
    model_class = QaModel
    model: QaModel
    reads_text_pairs = True

    def __init__(self, source: str | Path, settings: LoadSettings, task_by_method: Mapping[str, str]) -> None:
        super().__init__(source, settings, task_by_method)
        self.columns = resolve_columns(self.columns)
        self.encoder = QaEncoder(self.pretrained, self.device)
        self.decoding = self.pretrained.metadata.parse_training_settings(QaSettings, "qa").decoding

    @property
    def output_columns(self) -> list[str]:
        return ["answer", "start", "end", "score"]

    def tokenize_words(self, texts: Sequence[TextInput]) -> list[list[int]]:
        """A question and its context must both be readable, so a part that is not stands for the pair."""
        inputs = list(map(split_input, texts))
        encoded = iter(self.tokenize_inputs([part for parts in inputs for part in parts]))
        is_readable = Coverage(self.tokenizer).add
        rows = ([next(encoded) for _ in parts] for parts in inputs)
        return [next(filterfalse(is_readable, row), list(chain.from_iterable(row))) for row in rows]

    def answer(self, question: str, context: str, allow_empty: bool | None = None) -> Answer:
        """Return the span of `context` that answers `question`.

        With `allow_empty`, the answer may be empty. By default it may if minibert trained the model on unanswerable
        questions.
        """
        if not (isinstance(question, str) and isinstance(context, str)):
            raise UserError(f"question and context must be text, but got {question!r:.40} and {context!r:.40}")
        self.check_inputs([question, context])
        return self.answer_batch([(question, context)], allow_empty)[0]

    def answer_batch(self, pairs: Sequence[Sequence[str]], allow_empty: bool | None = None) -> list[Answer]:
        rules = self.model.rules if allow_empty is None else replace(self.model.rules, allow_empty=allow_empty)
        answers = []
        for chunk in batched(pairs, CHUNK_SIZE):
            encoded = self.encoder.encode(chunk)
            log_probs = self.encoder.compute_log_probs(self.compute_logits, encoded)
            answers += [
                decode_answer(windows, values, rules, self.decoding) for windows, values in zip(encoded, log_probs)
            ]
        return answers

    def predict_file(self, source: Source, settings: PredictSettings) -> Iterator[PredictionRecord]:
        columns = resolve_columns(settings.text_column or self.columns)
        return self.predict_rows(read_question_rows(source, columns, keep_blank=True), columns, settings)

    def predict_batch(self, texts: list[Sequence[str]], settings: PredictSettings) -> Iterator[PredictionRecord]:
        for answer in self.answer_batch(texts):
            cells = dict(zip(self.output_columns, (answer.text, answer.start, answer.end, round(answer.score, 4))))
            yield PredictionRecord({"answer": answer.to_dict()}, cells, " ".join(answer.text.split()))

    def evaluate(self, settings: EvalSettings, main: Predictor) -> Scores:
        """A checkpoint from elsewhere may give empty answers if the data has unanswerable questions."""
        sources, input_settings = main.resolve_scored_data(settings)
        questions = read_questions(sources, resolve_columns(input_settings.text_column))
        allow_empty = None if self.metadata.task else not all(question.answers for question in questions)
        questions = sample_by_hash(questions, main.get_sample_size(settings), lambda q: (q.text, q.context))
        pairs = [(question.text, question.context) for question in questions]
        self.check_scored_inputs(pairs)
        return compute_scores(questions, [answer.text for answer in self.answer_batch(pairs, allow_empty)])
