"""Reads a tagger's sentences, with one spelling for each span tag."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from minibert.console import print_notice
from minibert.data.documents import Document
from minibert.data.sources import Source
from minibert.data.tagged_documents import read_tagged_documents
from minibert.errors import UserError
from minibert.tasks.tag.spans import SPAN_TAG, has_span_tags


def read_sentences(sources: Sequence[Source], class_names: list[str] | None) -> list[Document]:
    """Return the labelled sentences. `class_names` are those of the model that they score, or None for training."""
    sentences = read_tagged_documents(sources, known_names=class_names)
    options = sources[0].options
    if not (options.legacy_reading or options.labels):
        spellings = choose_spellings(count_tags(sentences), class_names)
        for labels in (sentence.labels for sentence in sentences if spellings and sentence.labels):
            labels[:] = [spellings.get(tag, tag) for tag in labels]
    if class_names:
        check_known_tags(sources[0], count_tags(sentences), class_names)
    return sentences


def count_tags(sentences: Sequence[Document]) -> Counter[str]:
    return Counter(tag for sentence in sentences for tag in sentence.labels or () if tag is not None)


def choose_spellings(counts: Counter[str], class_names: list[str] | None) -> dict[str, str]:
    """Return the spelling of each span tag: the model's, or an uppercase prefix with its type's most frequent one.

    Other tags are unchanged, because the case can distinguish parts of speech.
    """
    uppercase_tags = [tag.upper() for tag in counts]
    if not (has_span_tags(uppercase_tags) and all(tag == "O" or SPAN_TAG.fullmatch(tag) for tag in uppercase_tags)):
        return {}
    if class_names:
        known = {name.casefold(): name for name in class_names}
        return {tag: known.get(tag.casefold(), tag) for tag in counts if tag not in class_names}
    types = {tag[2:].casefold(): tag[2:] for tag, _ in reversed(counts.most_common())}
    return {tag: tag[:2].upper() + types[tag[2:].casefold()] for tag in counts}


def check_known_tags(source: Source, counts: Counter[str], class_names: list[str]) -> None:
    unseen = Counter({tag: counts[tag] for tag in counts if tag not in class_names})
    if not unseen:
        return
    listed = ", ".join(f"{tag} ({count:,})" for tag, count in unseen.most_common(10))
    if unseen == counts:
        raise UserError(
            f"{source.name} has the tags {listed}, and the model has none of them; check --label-column, or name "
            "integer tags in order, as in --labels O,B-PER,I-PER"
        )
    print_notice(f"These labels were never trained on, so their words count as errors: {listed}.")
