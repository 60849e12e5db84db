"""What every loaded model can do: embed texts, find the data to score, and predict for texts or files."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import batched
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from minibert import hub
from minibert.backend.device import resolve_backend
from minibert.console import print_notice
from minibert.data import readers
from minibert.data.batch import Batch
from minibert.data.rows import Row, fold_name
from minibert.data.sources import Source, resolve_sources
from minibert.errors import UserError
from minibert.inference.coverage import REMEDY, Coverage, require_known_words
from minibert.inference.embedding import Embedder, SentenceTokenizer, resolve_prompt, write_npy
from minibert.inference.graphs import enable_graphs
from minibert.inference.pooling import SentenceConfig, SentenceHead
from minibert.inference.sentence_format import read_sentence_head
from minibert.inference.statistics import Scores
from minibert.inference.writers import UNREADABLE, PredictionRecord
from minibert.layout import CACHE_DIRECTORY, METRICS_FILE, VALIDATION_FILE
from minibert.manifest import read_members
from minibert.metadata import DIGEST_LENGTH, read_metadata
from minibert.model import Bert
from minibert.pretrained import Pretrained
from minibert.settings.schema import EmbedFileSettings, EvalSettings, InputSettings, LoadSettings, PredictSettings
from minibert.task_model import TaskModel
from minibert.tokenizer.cleaning import Cleaner

CHUNK_SIZE = 1024  # texts: enough to sort into even batches, few enough to stream

TextInput = str | Sequence[str]  # a text; or a pair of texts, or a list of words, as the task takes them


class WrongTaskError(UserError, AttributeError):
    """A method of another task was called."""


@contextmanager
def locate_errors(row: Row) -> Iterator[None]:
    """Prefix a `UserError` of the block with the location of `row`, if it comes from a file."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{row.location}: {error}" if row.location else error) from None


class Predictor(ABC):
    """A model, or an ensemble, ready for use. Prediction does not modify it, so threads may share it."""

    model_class: ClassVar[type[TaskModel]]
    text_suffix: ClassVar[str] = ".txt"  # of the format that the records' `text` has
    reads_text_pairs: ClassVar[bool] = False
    reads_label_column: ClassVar[bool] = False

    def __init__(self, source: str | Path, settings: LoadSettings, task_by_method: Mapping[str, str]) -> None:
        """`task_by_method` names the task that has each public method, for error messages."""
        self.source = source
        self.task_by_method = task_by_method
        self.directory = hub.resolve_model_directory(source)
        self.members = read_members(self.directory)  # by view
        self.pretrained = Pretrained.open(source)
        self.metadata = read_metadata(source)
        self.columns = self.metadata.text_column
        self.tokenizer = self.pretrained.tokenizer
        self.clean = Cleaner(self.metadata.clean)
        self.backend = resolve_backend(
            self.pretrained.config, settings.device, settings.precision, settings.kernels, False
        )
        self.device = self.backend.device
        self.model = enable_graphs(self.load_model(self.pretrained), self.backend)
        self.loaded_models = {self.members[0][0]: self.model}

    @abstractmethod
    def evaluate(self, settings: EvalSettings, main: Predictor) -> Scores:
        """Score the model on the data of `main`, which is this predictor or the one that it is the baseline of."""

    @abstractmethod
    def predict_batch(self, texts: list[Any], settings: PredictSettings) -> Iterable[PredictionRecord]:
        """Return what `minibert predict` writes for each input. None of them is blank or unreadable."""

    @property
    @abstractmethod
    def output_columns(self) -> Sequence[str]:
        """The columns that `predict_batch` adds to a table."""

    @property
    def input_columns(self) -> list[str]:
        """The columns that the texts of the command line fill."""
        return self.columns

    def __getattr__(self, name: str) -> Any:
        if task := self.__dict__.get("task_by_method", {}).get(name):
            raise WrongTaskError(f"{self.source} is no {task} model, so it cannot {name}; train {task} on it first")
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    @property
    def bert(self) -> Bert:
        return self.model.bert

    def load_model(self, pretrained: Pretrained) -> Any:
        with torch.random.fork_rng([]):  # a head is initialised at random before it is loaded
            return self.backend.prepare_for_prediction(self.model_class.from_pretrained(pretrained))

    def get_models(self, view: int = 0) -> list[Any]:
        """Return the models of a view, one per seed. They are loaded on first use."""
        for name in self.members[view]:
            if name not in self.loaded_models:
                model = self.load_model(Pretrained.open(self.directory / name, self.tokenizer))
                self.loaded_models[name] = enable_graphs(model, self.backend)
        return [self.loaded_models[name] for name in self.members[view]]

    @property
    def member_count(self) -> int:
        return len(self.members[0])

    def select_member(self, index: int) -> Self:
        """Return a predictor with only one seed's models."""
        member = copy.copy(self)
        member.members = [[names[index]] for names in self.members]
        return member

    def compute_logits(self, batch: Batch) -> dict[str, Tensor]:
        """Run the model. For an ensemble, return the mean of its members' logits."""
        outputs = [model(batch) for model in self.get_models()]
        if len(outputs) == 1:
            return outputs[0]
        return {name: torch.stack([output[name].float() for output in outputs]).mean(0) for name in outputs[0]}

    def tokenize_inputs(self, texts: Sequence[TextInput]) -> list[list[int]]:
        """Return the ids of each input's cleaned text, without special tokens."""
        return self.tokenizer.tokenize_batch([" ".join(map(self.clean, split_input(text))) for text in texts])

    def tokenize_words(self, texts: Sequence[TextInput]) -> list[list[int]]:
        """Like `tokenize_inputs`, without any markup that the task's inputs have."""
        return self.tokenize_inputs(texts)

    def check_inputs(self, texts: Sequence[TextInput]) -> None:
        """Reject an input that is not text or has no known word, and report unknown words."""
        require_known_words(self.tokenizer, texts, self.tokenize_words(texts))

    def check_scored_inputs(self, texts: Sequence[TextInput]) -> None:
        """Report the unknown words of an evaluation, and reject data of which no text is readable."""
        coverage = Coverage(self.tokenizer)
        if not sum(map(coverage.add, self.tokenize_inputs(texts))):
            raise UserError(f"the vocabulary of {self.source} knows no word of the data to score; {REMEDY}")
        coverage.report()

    @cached_property
    def sentence_head(self) -> SentenceHead | None:
        """The pooling that the checkpoint declares. It is read on first use, since the task may not need it."""
        head = read_sentence_head(self.pretrained)
        return head and head.to(self.device).requires_grad_(False)

    @cached_property
    def mean_head(self) -> SentenceHead:
        return SentenceHead(SentenceConfig(self.bert.config.hidden_size, self.bert.config.max_length))

    def list_sentence_encoders(self) -> list[tuple[Bert, SentenceHead]]:
        """Return the encoders that `embed` uses, each with its head; or none, for the mean of `bert`'s states."""
        return [(self.bert, self.sentence_head)] if self.sentence_head else []

    def create_embedder(self, prompt: str | None = None, prompt_name: str | None = None) -> Embedder:
        members = self.list_sentence_encoders()
        config = members[0][1].config if members else None
        if not members:
            members = [(self.bert, self.mean_head)]
        prompt = resolve_prompt(config, prompt, prompt_name)
        return Embedder(members, SentenceTokenizer(self.tokenizer, self.clean, config, prompt))

    def embed(self, texts: str | Iterable[str], prompt: str | None = None, prompt_name: str | None = None) -> Tensor:
        """Return a vector per text, [n, dimension] in float32 on the CPU.

        A sentence-transformers checkpoint gives that library's vectors. Any other model gives the mean over all tokens,
        and reads a long text in parts. `prompt`, or the model's prompt `prompt_name`, precedes every text.
        """
        embedder = self.create_embedder(prompt, prompt_name)
        vectors = embedder.embed((" ".join(split_input(text)) for text in as_texts(texts)), strict=True)
        embedder.report_counts()
        return vectors

    def write_embeddings(self, settings: EmbedFileSettings, path: Path) -> tuple[int, int]:
        """Stream a vector for each row of `--data` to the .npy file `path`. Returns the array's shape."""
        embedder = self.create_embedder(settings.prompt, settings.prompt_name)
        sources = resolve_sources(settings.data or [], False, settings)
        texts = (text for source in sources for _, text in self.read_single_texts(source, settings))
        row_count = write_npy(path, embedder.embed_chunks(texts, strict=False), embedder.dimension)
        embedder.report_counts()
        return row_count, embedder.dimension

    def read_single_texts(self, source: Source, settings: InputSettings) -> Iterator[tuple[Row, str]]:
        """Yield every row with one text: that of `--text-column`, or else of `text` or one of the model's columns."""
        if len(settings.text_column or ()) > 1:
            raise UserError("a vector stands for one text; name one column in --text-column")
        columns = settings.text_column or list(dict.fromkeys(["text", *self.columns]))
        for row in readers.read_rows(source, columns, keep_blank=True):
            names = [name for name in columns if row.has_column(name)] or columns[:1]
            if len(names) > 1 and names[0] != "text":
                raise UserError(f"{source.name} has both {' and '.join(names)}; choose one with --text-column")
            yield row, row.get_text(names[0])

    @property
    def validation_path(self) -> Path:
        return self.directory / CACHE_DIRECTORY / VALIDATION_FILE

    @property
    def has_validation_set(self) -> bool:
        return self.validation_path.exists() and self.validation_path.stat().st_size > 0

    def check_text_columns(self, settings: InputSettings) -> None:
        if len(settings.text_column or ()) > 1 and not self.reads_text_pairs:
            raise UserError(f"{self.source} reads one text from each row; give --text-column one name")

    def resolve_scored_data(self, settings: EvalSettings) -> tuple[list[Source], InputSettings]:
        """Return the files to score and how to read them: those of `--data`, or else the run's validation set."""
        self.check_text_columns(settings)
        if (settings.label_column or settings.labels) and not self.reads_label_column:
            raise UserError(
                f"--label-column and --labels are for taggers and segmenters, and {self.source} is neither; "
                "leave them out, and write the labels as in the training data"
            )
        if not settings.data:
            if not self.has_validation_set:
                is_refitted = self.metadata.settings.get("folds")
                cause = f" (its cross-validation scores are in {METRICS_FILE})" if is_refitted else ""
                raise UserError(f"{self.source} has no validation set here{cause}; pass --data")
            if self.metadata.validated_on_training_data:
                print_notice("These rows were also trained on, so their scores say little about new text.")
            requested = settings.text_column or []
            is_reordered = sorted(map(fold_name, requested)) == sorted(map(fold_name, self.columns))
            input_settings = InputSettings(text_column=requested if is_reordered else self.columns)
            return [Source(self.validation_path, str(self.validation_path))], input_settings
        trained = self.metadata.settings
        settings = replace(
            settings,
            text_column=settings.text_column or self.columns,
            label_column=settings.label_column or trained.get("label_column"),
            labels=settings.labels or trained.get("labels"),
        )
        sources = resolve_sources(settings.data, False, settings)
        for source in sources:
            if source.digest[:DIGEST_LENGTH] in self.metadata.trained_on:
                print_notice(f"{source.name} was trained on, so these scores say nothing about new text.")
        return sources, settings

    def get_sample_size(self, settings: EvalSettings) -> int:
        """Return how many rows to score, or 0 for all: all of `--data`, and of the validation set as in training."""
        if settings.eval_sample is not None:
            return settings.eval_sample
        return 0 if settings.data else self.metadata.settings.get("eval_sample", 0)

    def predict(self, texts: Sequence[str], settings: PredictSettings) -> Iterator[PredictionRecord]:
        """Yield a record for each text of the command line, then for each row of `--data`, in order."""
        if settings.submission or settings.second_view:
            raise UserError(f"--submission and --second-view are for segmenters, and {self.source} is not one")
        self.check_text_columns(settings)
        suffix = Path(settings.out or "").suffix.lower()
        if suffix in (".conllu", ".conll", ".iob2", ".npy") and suffix != self.text_suffix:
            remedy = (
                "use `minibert embed`" if suffix == ".npy" else "end --out in .jsonl, .csv, .xlsx, .parquet or .txt"
            )
            raise UserError(f"`predict` writes no {suffix} file for {self.source}; {remedy}")
        if suffix == ".conllu" and settings.json:
            raise UserError("--json writes JSON lines; leave it out, or end --out in .jsonl")
        columns = self.input_columns
        if len(texts) % len(columns):
            raise UserError(f"{self.source} reads pairs of texts; give an even number of them")
        inputs = list(batched(texts, len(columns)))
        self.check_inputs(list(map(" ".join, inputs)))
        rows = (Row(dict(zip(columns, parts)), "") for parts in inputs)
        yield from self.predict_rows(rows, columns, settings)
        for source in resolve_sources(settings.data or [], False, settings):
            yield from self.predict_file(source, settings)

    def predict_file(self, source: Source, settings: PredictSettings) -> Iterator[PredictionRecord]:
        columns = settings.text_column or self.columns
        return self.predict_rows(readers.read_rows(source, columns, keep_blank=True), columns, settings)

    def predict_rows(
        self, rows: Iterable[Row], columns: list[str], settings: PredictSettings
    ) -> Iterator[PredictionRecord]:
        inputs = (
            (row, row.get_text(columns[0]) if len(columns) == 1 else tuple(map(row.get_text, columns))) for row in rows
        )
        return self.predict_stream(inputs, settings)

    def predict_stream(
        self, inputs: Iterable[tuple[Row, TextInput]], settings: PredictSettings
    ) -> Iterator[PredictionRecord]:
        """Yield each row with the prediction for its input. A blank row stays blank; an unreadable one is marked."""
        coverage = Coverage(self.tokenizer)
        is_file = False
        for chunk in batched(inputs, CHUNK_SIZE):
            texts = [text for _, text in chunk]
            placeholders = []
            for (row, text), ids in zip(chunk, self.tokenize_words(texts)):
                with locate_errors(row):
                    placeholders.append(self.make_placeholder(text, coverage.add(ids)))
            records = iter(self.predict_batch([t for t, blank in zip(texts, placeholders) if blank is None], settings))
            for (row, _), placeholder in zip(chunk, placeholders):
                is_file = bool(row.location)
                with locate_errors(row):
                    yield (placeholder or next(records)).with_input_row(row.cells)
        if is_file:
            coverage.report()

    def make_placeholder(self, text: TextInput, is_readable: bool) -> PredictionRecord | None:
        """Return the record of an input that gets no prediction, or None if it gets one."""
        cells: dict[str, Any] = dict.fromkeys(self.output_columns)
        if not is_readable:
            return PredictionRecord({"error": UNREADABLE}, cells | {self.output_columns[0]: UNREADABLE}, UNREADABLE)
        return None if any(map(str.strip, as_texts(text))) else PredictionRecord({}, cells, "")


def split_input(text: TextInput) -> Sequence[str]:
    """Return the parts of an input. Raises `UserError` if one of them is not text."""
    if isinstance(text, str):
        return [text]
    if not isinstance(text, list | tuple) or not all(isinstance(part, str) for part in text):
        remedy = "give a str or a list of str, and '' for a missing value"
        raise UserError(f"an input must be text, but got {text!r:.60}; {remedy}")
    return text


def as_texts(texts: Any) -> Iterable[Any]:
    """Let a single text stand for a list of one. Raises `UserError` for a table, which iterates over its names."""
    if isinstance(texts, Mapping) or hasattr(type(texts), "columns"):
        raise UserError(
            f'texts cannot be a {type(texts).__name__}; give its column, as in table["text"], or zip two for pairs'
        )
    return [texts] if isinstance(texts, str) or not isinstance(texts, Iterable) else texts
