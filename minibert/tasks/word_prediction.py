"""What a loaded tagger and a loaded parser share: an input is raw text, or is already split into words."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from minibert.data import readers
from minibert.data.rows import Row
from minibert.data.sources import Source
from minibert.data.tagged_documents import holds_words, read_tagged_documents
from minibert.inference.predictor import Predictor, TextInput
from minibert.inference.writers import PredictionRecord
from minibert.settings.schema import PredictSettings


class WordPredictor(Predictor):
    """Its model has a `WordSplitter` in `metadata.word_splitter`."""

    def check_inputs(self, texts: Sequence[TextInput]) -> None:
        """Reject unspaced text before its vocabulary is checked, since a list of words is the remedy."""
        self.model.metadata.word_splitter.check_spacing(texts)
        super().check_inputs(texts)

    def make_placeholder(self, text: TextInput, is_readable: bool) -> PredictionRecord | None:
        self.model.metadata.word_splitter.check_spacing([text])
        return super().make_placeholder(text, is_readable)

    def predict_file(self, source: Source, settings: PredictSettings) -> Iterator[PredictionRecord]:
        """Read the file's own words if it has them, unless `--text-column` names a column of raw text."""
        if not holds_words(source) or (settings.text_column and readers.is_table(source)):
            return super().predict_file(source, settings)
        sentences = read_tagged_documents([source], labelled=False)
        return self.predict_stream(((Row(s.input_cells, s.location), s.words) for s in sentences), settings)
