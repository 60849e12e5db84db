"""A loaded parser."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import batched, groupby, pairwise

from minibert.data import readers
from minibert.data.conllu import ConlluSentence, ConlluToken
from minibert.data.sampling import sample_by_hash
from minibert.data.sources import Source
from minibert.inference.coverage import Coverage
from minibert.inference.predictor import CHUNK_SIZE, Predictor, TextInput
from minibert.inference.statistics import Scores
from minibert.inference.writers import UNREADABLE, PredictionRecord
from minibert.records import Record
from minibert.settings.schema import EvalSettings, PredictSettings
from minibert.tasks.parse import treebank
from minibert.tasks.parse.model import ParseEncoder, Parser, parse_sentences
from minibert.tasks.word_prediction import WordPredictor
from minibert.tasks.word_splitting import Word, reject_sentence_list


@dataclass(frozen=True)
class ParsedWord(Record):
    word: str
    upos: str
    head: int  # the number of a word, counted from 1; or 0 for the root
    relation: str
    start: int
    end: int


class ParsePredictor(WordPredictor):
    model_class = Parser
    model: Parser
    text_suffix = ".conllu"
    output_columns = ("words", "upos", "heads", "relations")

    @cached_property
    def encoder(self) -> ParseEncoder:
        return ParseEncoder(self.pretrained, self.device)

    def parse(self, text: TextInput) -> list[ParsedWord]:
        """Return the tree of one sentence. For a list of words, offsets count in the words joined by spaces."""
        reject_sentence_list(text)
        self.check_inputs([text])
        if not (words := self.split_words(text)):
            return []
        (sentence,) = self.parse_sentences([build_sentence(text, words)])
        return [
            ParsedWord(word.text, token.upos, int(token.head), token.deprel, word.start, word.end)
            for word, token in zip(words, sentence.words)
        ]

    def split_words(self, text: TextInput) -> list[Word]:
        words = self.model.metadata.word_splitter.split(text)
        treebank.check_word_count(len(words), "")
        return words

    def parse_sentences(self, sentences: Sequence[ConlluSentence]) -> list[ConlluSentence]:
        return parse_sentences(self.get_models(), self.encoder, sentences)

    def predict(self, texts: Sequence[str], settings: PredictSettings) -> Iterator[PredictionRecord]:
        """Number the sentences that have no id, which CoNLL-U requires."""
        for number, record in enumerate(super().predict(texts, settings), 1):
            has_id = not record.text or any(line.lstrip("# ").startswith("sent_id") for line in record.text.split("\n"))
            yield record if has_id else replace(record, text=f"# sent_id = {number}\n{record.text}")

    def predict_batch(self, texts: list[TextInput], settings: PredictSettings) -> Iterator[PredictionRecord]:
        return map(to_record, self.parse_sentences([build_sentence(text, self.split_words(text)) for text in texts]))

    def make_placeholder(self, text: TextInput, is_readable: bool) -> PredictionRecord | None:
        """CoNLL-U has no form for an input without words, so it is left out there."""
        if not (words := self.split_words(text)):
            return PredictionRecord({}, dict.fromkeys(self.output_columns), None)
        return None if is_readable else self.mark_unreadable(self.parse_sentences([build_sentence(text, words)])[0])

    def mark_unreadable(self, parsed: ConlluSentence) -> PredictionRecord:
        """In CoNLL-U the mark is a comment, and the sentence keeps its tree so that the file stays valid."""
        comment = f"# error = {UNREADABLE}"
        marked = replace(parsed, comments=[*(line for line in parsed.comments if line != comment), comment])
        cells = dict.fromkeys(self.output_columns) | {self.output_columns[0]: UNREADABLE}
        return PredictionRecord({"error": UNREADABLE}, cells, to_text(marked))

    def predict_file(self, source: Source, settings: PredictSettings) -> Iterator[PredictionRecord]:
        if readers.detect_format(source) == "conllu":
            return self.predict_conllu(source)
        return super().predict_file(source, settings)

    def predict_conllu(self, source: Source) -> Iterator[PredictionRecord]:
        """Yield each sentence with all its comments, lines and fields, of which UPOS, HEAD and DEPREL are replaced."""
        coverage = Coverage(self.tokenizer)
        for chunk in batched(treebank.iter_sentences(source), CHUNK_SIZE):
            token_ids = self.tokenize_words(list(map(treebank.get_forms, chunk)))
            for sentence, ids in zip(self.parse_sentences(chunk), token_ids):
                record = to_record(sentence) if coverage.add(ids) else self.mark_unreadable(sentence)
                yield record.with_input_row({"doc_id": sentence.get_comment("sent_id")})
        coverage.report()

    def evaluate(self, settings: EvalSettings, main: Predictor) -> Scores:
        sentences = treebank.read_treebank(main.resolve_scored_data(settings)[0])
        sentences = sample_by_hash(sentences, main.get_sample_size(settings), lambda s: tuple(treebank.get_forms(s)))
        self.check_scored_inputs(list(map(treebank.get_forms, sentences)))
        return treebank.compute_scores(sentences, self.parse_sentences(sentences))


def build_sentence(text: TextInput, words: Sequence[Word]) -> ConlluSentence:
    """Return the unannotated CoNLL-U of `words`, with the multiword tokens and the spacing of `text`."""
    text = text if isinstance(text, str) else " ".join(text)
    groups = [list(group) for _, group in groupby(enumerate(words, 1), lambda item: item[1].start)]
    tokens = []
    for group, next_group in pairwise([*groups, []]):
        first_number, (_, start, end) = group[0]
        has_space = not next_group or any(map(str.isspace, text[end : next_group[0][1].start]))
        misc = "_" if has_space else "SpaceAfter=No"
        if len(group) > 1:
            tokens.append(ConlluToken(f"{first_number}-{group[-1][0]}", text[start:end], misc=misc))
            misc = "_"
        tokens += [ConlluToken(str(number), " ".join(word.text.split()) or "_", misc=misc) for number, word in group]
    return ConlluSentence(tokens, [])


def to_text(sentence: ConlluSentence) -> str:
    """Return the sentence's lines, with `# text` and no empty field. The writer adds the blank line."""
    text_comments = [] if sentence.get_comment("text") else [f"# text = {sentence.text}"]
    tokens = [ConlluToken._make(field or "_" for field in token) for token in sentence.tokens]
    return (
        replace(sentence, tokens=tokens, comments=[*sentence.comments, *text_comments]).serialize().removesuffix("\n")
    )


def to_record(sentence: ConlluSentence) -> PredictionRecord:
    rows = [(word.form, word.upos, int(word.head), word.deprel) for word in sentence.words]
    words = [dict(zip(("word", "upos", "head", "relation"), row)) for row in rows]
    cells = dict(zip(ParsePredictor.output_columns, map(list, zip(*rows))))
    return PredictionRecord({"words": words}, cells, to_text(sentence))
