"""Views of a text: with or without its punctuation and its paragraph breaks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from minibert.data.boundary_documents import read_boundary_documents, select_zip_member, strip_punctuation
from minibert.data.documents import PARAGRAPH, Document
from minibert.data.sources import Source
from minibert.data.words import is_punctuation
from minibert.errors import UserError
from minibert.tasks.base import DEFAULT_VIEW

VIEW_NAMES = (DEFAULT_VIEW, "second")
SECOND_VALIDATION_FILE = "held_out_second.jsonl"


@dataclass(frozen=True)
class View:
    """What a model's training text contained."""

    punctuation: bool
    paragraphs: bool
    stripped: bool  # training removed the punctuation, so it is removed from token files too

    @classmethod
    def from_documents(cls, examples: Sequence[Document], strip: bool) -> View:
        mark_count = sum(is_punctuation(word) for document in examples for word in document.words)
        is_punctuated = not strip and mark_count > sum(len(document.words) for document in examples) / 100
        return cls(is_punctuated, any(PARAGRAPH in document.words for document in examples), strip)

    def convert(self, document: Document) -> Document:
        """Return the document as a model of this view reads it."""
        needs_stripping = self.stripped or (document.from_text and not self.punctuation)
        return strip_punctuation(document) if needs_stripping else document


def read_views(
    target_sources: Sequence[Source],
    second_sources: Sequence[Source] | None,
    view: View | None,
    labelled: bool = True,
) -> list[list[Document]]:
    """Return the documents, converted to `view` if there is one yet; then the same in the second view, if given."""
    members = [select_zip_member(source, bool(view and view.punctuation)) for source in target_sources]
    is_training = view is None
    targets = read_boundary_documents(members, labelled, cut_undivided=is_training)
    targets = list(map(view.convert, targets)) if view else targets
    if not second_sources:
        return [targets]
    members = [select_zip_member(source, True) for source in second_sources]
    seconds = read_boundary_documents(members, labelled and is_training, cut_undivided=is_training)
    return [targets, match_documents(targets, seconds)]


def match_documents(targets: Sequence[Document], seconds: Sequence[Document]) -> list[Document]:
    """Return the second view's documents in the order of the target's."""
    second_by_id = {document.id: document for document in seconds}
    target_ids = {document.id for document in targets}
    if unmatched := [d for d in targets if d.id not in second_by_id] + [d for d in seconds if d.id not in target_ids]:
        raise UserError(f"{unmatched[0]} is in one view only; both views must hold the same documents")
    return [second_by_id[document.id] for document in targets]
