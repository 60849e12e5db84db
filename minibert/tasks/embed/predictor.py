"""A loaded sentence embedder."""

from __future__ import annotations

import json
from collections.abc import Iterator

from torch import Tensor

from minibert.data.sampling import sample_by_hash
from minibert.data.sources import Source
from minibert.inference.pooling import SentenceHead
from minibert.inference.predictor import Predictor
from minibert.inference.statistics import Scores
from minibert.inference.writers import PredictionRecord
from minibert.model import Bert
from minibert.settings.schema import EvalSettings, PredictSettings
from minibert.tasks.embed.metrics import Retrieval
from minibert.tasks.embed.model import SentenceEncoder
from minibert.tasks.embed.pairs import read_pairs


class EmbedPredictor(Predictor):
    model_class = SentenceEncoder
    model: SentenceEncoder
    reads_text_pairs = True
    output_columns = ("embedding",)

    @property
    def input_columns(self) -> list[str]:
        return ["text"]

    def list_sentence_encoders(self) -> list[tuple[Bert, SentenceHead]]:
        return [(model.bert, model.head) for model in self.get_models()]

    def predict_file(self, source: Source, settings: PredictSettings) -> Iterator[PredictionRecord]:
        return self.predict_stream(self.read_single_texts(source, settings), settings)

    def embed_batch(self, texts: list[str]) -> Tensor:
        embedder = self.create_embedder()
        vectors = embedder.embed(texts, strict=False)
        embedder.report_truncation()
        return vectors

    def predict_batch(self, texts: list[str], settings: PredictSettings) -> Iterator[PredictionRecord]:
        vectors = self.embed_batch(texts)
        for vector in vectors.double().numpy().round(8).tolist():
            yield PredictionRecord({"embedding": vector}, {"embedding": vector}, json.dumps(vector))

    def evaluate(self, settings: EvalSettings, main: Predictor) -> Scores:
        sources, input_settings = main.resolve_scored_data(settings)
        pairs = read_pairs(sources, input_settings.text_column)
        retrieval = Retrieval(sample_by_hash(pairs, main.get_sample_size(settings), tuple))
        texts = retrieval.queries + retrieval.candidates
        self.check_scored_inputs(texts)
        vectors = self.embed_batch(texts)
        return retrieval.compute_scores(retrieval.rank_candidates(vectors.to(self.device))[0])
