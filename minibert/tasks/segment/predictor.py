"""A loaded segmenter, which may be an ensemble over two views of the text."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import pairwise
from pathlib import Path

import numpy as np

from minibert.console import print_notice
from minibert.data import readers
from minibert.data.boundary_documents import select_zip_member
from minibert.data.documents import PARAGRAPH, Document
from minibert.data.lines import read_lines
from minibert.data.rows import Row
from minibert.data.sampling import sample_by_hash
from minibert.data.sources import Source, resolve_sources
from minibert.errors import UserError
from minibert.inference.predictor import Predictor
from minibert.inference.statistics import MetricKey, Scores, Statistic, nest_keys
from minibert.inference.writers import PredictionRecord
from minibert.manifest import ROOT_MODEL, read_manifest
from minibert.settings.schema import EvalSettings, LoadSettings, PredictSettings
from minibert.tasks.segment import boundaries
from minibert.tasks.segment.model import CLASS_NAMES, Segmenter
from minibert.tasks.segment.raw_text import find_sentence_start, split_passages
from minibert.tasks.segment.spec import SegmentSettings
from minibert.tasks.segment.submission import write_submission
from minibert.tasks.segment.views import SECOND_VALIDATION_FILE, VIEW_NAMES, View, read_views
from minibert.tasks.token_classification import compute_word_logits, create_window_encoder


@dataclass(frozen=True)
class ViewDecoder:
    models: list[str]
    threshold: float


@dataclass(frozen=True)
class SegmenterManifest:
    views: dict[str, ViewDecoder]
    fusion: dict[str, int] | None  # a decision for each of `boundaries.PATTERNS`


DEFAULT_MANIFEST = SegmenterManifest({VIEW_NAMES[0]: ViewDecoder([ROOT_MODEL], 0.5)}, None)


@dataclass(frozen=True)
class Segmentation:
    single: list[np.ndarray]  # the target view's decisions for each document
    fused: list[np.ndarray] | None
    probabilities: dict[str, list[np.ndarray]]  # by model, and by view for the mean over its models

    def compute_scores(self, labelled: Sequence[Document]) -> Scores:
        labels = [document.labels for document in labelled]
        statistics: dict[MetricKey, Statistic] = {}
        for prefix, decisions in (((), self.single), (("fused",), self.fused)):
            by_name = boundaries.build_boundary_statistics(labels, decisions) if decisions else {}
            statistics |= {(*prefix, name): statistic for name, statistic in by_name.items()}
        return Scores(nest_keys({key: statistic.value for key, statistic in statistics.items()}), statistics)


class SegmentPredictor(Predictor):
    model_class = Segmenter
    model: Segmenter
    reads_label_column = True
    output_columns = ("segments",)

    def __init__(self, source: str | Path, settings: LoadSettings, task_by_method: Mapping[str, str]) -> None:
        super().__init__(source, settings, task_by_method)
        self.view = self.model.view
        self.manifest = read_manifest(self.directory, SegmenterManifest) or DEFAULT_MANIFEST
        training_settings = self.metadata.parse_training_settings(SegmentSettings, "segment")
        self.encoder = create_window_encoder(self.pretrained, training_settings, "last", self.device)

    def compute_word_logits(self, model: Segmenter, texts: Sequence[Sequence[str]]) -> list[np.ndarray]:
        """Return the logits [words, 2] of each list of words."""
        return compute_word_logits(model, self.encoder, list(map(self.encoder.encode, texts)), len(CLASS_NAMES))

    def predict_view(self, view: int, texts: Sequence[Sequence[str]]) -> Segmentation:
        """Average the probabilities of one view's models, and apply its threshold."""
        view_name = VIEW_NAMES[view]
        probabilities = {  # keyed by view and seed, since one model can serve both views
            f"{view_name}-{Path(name).name.partition('-')[2] or 'model'}": list(
                map(boundaries.to_probabilities, self.compute_word_logits(model, texts))
            )
            for name, model in zip(self.members[view], self.get_models(view))
        }
        means = [np.mean(values, 0) for values in zip(*probabilities.values())]
        threshold = self.manifest.views[view_name].threshold
        decisions = [boundaries.decide_boundaries(words, values, threshold) for words, values in zip(texts, means)]
        return Segmentation(decisions, None, probabilities | {f"{view_name}-ensemble": means})

    def predict_documents(self, views: list[list[Document]], strict: bool) -> Segmentation:
        """A document that does not align with its second view falls back on the target view, unless `strict`."""
        alignments = self.align_views(views, strict)
        self.check_scored_inputs([document.words for document in views[0]])
        target = self.predict_view(0, [document.words for document in views[0]])
        if len(views) == 1 or not self.manifest.fusion:
            return target
        second = self.predict_view(1, [document.words for document in views[1]])
        rule = np.array([self.manifest.fusion[pattern] for pattern in boundaries.PATTERNS], bool)
        fused = list(target.single)
        for index, alignment in enumerate(alignments):
            if alignment is not None:
                patterns = boundaries.compute_patterns(fused[index], views[1][index], second.single[index], alignment)
                fused[index] = boundaries.apply_constraints(views[0][index].words, rule[patterns])
        return Segmentation(target.single, fused, target.probabilities | second.probabilities)

    def align_views(self, views: list[list[Document]], strict: bool) -> list[np.ndarray | None]:
        """Check that the views suit the model. Returns each document's alignment with its second view, if any."""
        if len(views) == 2 and not self.manifest.fusion:
            raise UserError(
                f"{self.source} has no fusion rule, which only a finished run on two views has; leave out --second-view"
            )
        if not self.view.punctuation and View.from_documents(views[0], False).punctuation:
            if strict:
                raise UserError(
                    f"{views[0][0]} has punctuation, and the model is for text without; give --data that view"
                )
            print_notice("These documents have punctuation, and the model's threshold is for text without it.")
        alignments = [boundaries.align_words(a.words, b.words) for a, b in zip(*views)] if len(views) == 2 else []
        unaligned = [document for document, alignment in zip(views[0], alignments) if alignment is None]
        if unaligned and (strict or len(unaligned) == len(alignments) > 1):
            raise UserError(
                f"{unaligned[0]} has words that its second view lacks; check that the views belong together"
            )
        if unaligned:
            print_notice(
                f"{len(unaligned):,} documents do not align, such as {unaligned[0].id}; they use the target view alone."
            )
        return alignments

    def segment(self, text: str) -> list[str]:
        """Return the text's sentences, each with the spaces after it, so that they join to the text exactly."""
        self.check_inputs([text])
        return self.segment_batch([text])[0]

    def segment_batch(self, texts: Sequence[str]) -> list[list[str]]:
        passages = [(index, passage) for index, text in enumerate(texts) for passage in split_passages(text, self.view)]
        decisions = self.predict_view(0, [passage.words for _, passage in passages]).single
        cuts = [{0, len(text)} for text in texts]
        for (index, passage), is_boundary in zip(passages, decisions):
            cuts[index].update(find_sentence_start(texts[index], passage.ends[i]) for i in np.flatnonzero(is_boundary))
        return [[text[start:end] for start, end in pairwise(sorted(offsets))] for text, offsets in zip(texts, cuts)]

    def predict_batch(self, texts: list[str], settings: PredictSettings) -> Iterator[PredictionRecord]:
        for segments in self.segment_batch(texts):
            lines = "\n".join(" ".join(segment.split()) for segment in segments)
            yield PredictionRecord({"segments": segments}, {"segments": lines}, lines)

    def predict(self, texts: Sequence[str], settings: PredictSettings) -> Iterator[PredictionRecord]:
        sources = resolve_sources(settings.data or [], False, settings, report=False)
        has_tokens = [s.suffix == ".zip" or readers.has_column(s, "tokens") for s in sources]
        if not (settings.submission or settings.second_view or (any(has_tokens) and not settings.text_column)):
            return super().predict(texts, settings)
        if texts or not sources or not all(has_tokens):
            raise UserError("this takes only documents with doc_id and tokens; give them with --data, and no raw text")
        return self.predict_token_files(resolve_sources(settings.data, False, settings), settings)

    def predict_token_files(self, sources: list[Source], settings: PredictSettings) -> Iterator[PredictionRecord]:
        start_time = time.monotonic()
        second_sources = self.resolve_second_view(settings, sources)
        if settings.submission and self.manifest.fusion and not second_sources:
            raise UserError(f"{self.source} fuses two views, and a submission never falls back; pass --second-view")
        # A submission has a decision for each token as it was given, so nothing is stripped from it.
        view = replace(self.view, stripped=False) if settings.submission else self.view
        views = read_views(sources, second_sources, view, labelled=False)
        result = self.predict_documents(views, strict=settings.submission)
        digits = ["".join("01"[int(value)] for value in values) for values in result.fused or result.single]
        if settings.submission:
            report = {
                "model": asdict(self.manifest),
                "seconds": time.monotonic() - start_time,
                "fused": bool(result.fused),
            }
            is_labelled = all(document.labels is not None for document in views[0])
            report["scores"] = result.compute_scores(views[0]).metrics if is_labelled else None
            directory = write_submission(
                views[0], digits, result.probabilities, [*sources, *(second_sources or [])], report
            )
            yield PredictionRecord(
                {"folder": str(directory)}, {"folder": str(directory)}, str(directory / "prediction.zip")
            )
            return
        for document, marks in zip(views[0], digits):
            lines = "".join(word + " \n"[mark == "1"] for word, mark in zip(document.words, marks) if word != PARAGRAPH)
            record = {"doc_id": document.id, "tokens": document.words, "labels": list(map(int, marks))}
            prediction = PredictionRecord(record, {"Document ID": document.id, "Prediction": marks}, lines)
            yield prediction.with_input_row(document.other_cells)

    def predict_file(self, source: Source, settings: PredictSettings) -> Iterator[PredictionRecord]:
        """A plain file is one text, however its lines are broken."""
        if readers.is_table(source):
            return super().predict_file(source, settings)
        text = (
            "".join(read_lines(source))
            if readers.detect_format(source) == "text"
            else "\n".join(line for line, _ in readers.read_text_lines(source))
        )
        return self.predict_stream([(Row({}, source.name), text)], settings)

    def resolve_second_view(
        self, settings: EvalSettings | PredictSettings, sources: list[Source]
    ) -> list[Source] | None:
        """Return the files of `--second-view`, or else `sources` if those are zip files that hold both views."""
        if settings.second_view:
            return resolve_sources(settings.second_view, False, settings)
        has_both = self.manifest.fusion and all(
            select_zip_member(source, True) != select_zip_member(source, False) for source in sources
        )
        return sources if has_both else None

    def evaluate(self, settings: EvalSettings, main: Predictor) -> Scores:
        sources, _ = main.resolve_scored_data(settings)
        second_sources = self.resolve_second_view(settings, sources)
        stored_path = main.validation_path.with_name(SECOND_VALIDATION_FILE)
        if self.manifest.fusion and not (second_sources or settings.data) and stored_path.exists():
            second_sources = [Source(stored_path, str(stored_path))]
        if self is not main and not self.manifest.fusion:
            second_sources = None
        views = read_views(sources, second_sources, self.view)
        indices = sample_by_hash(range(len(views[0])), main.get_sample_size(settings), lambda i: views[0][i].key)
        views = [[view[index] for index in indices] for view in views]
        return self.predict_documents(views, strict=False).compute_scores(views[0])
