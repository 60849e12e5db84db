"""The words of raw text, which training and prediction find with the same patterns; and tags from character spans."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import regex

from minibert.data.conllu import MultiwordToken
from minibert.data.labels import normalize_label
from minibert.errors import UserError

INVISIBLE_JOINER = regex.compile(r"[\xad\u2060]")  # the soft hyphen and the word joiner
_LETTER = r"[[\p{L}\p{M}\p{N}\u200c\u200d]--[\p{Han}\p{Hiragana}]]"  # scripts without spaces go letter by letter
_JOINER = INVISIBLE_JOINER.pattern
_LETTERS = rf"{_LETTER}+(?:{_JOINER}+{_LETTER}+)*"
_CONNECTOR = rf"{_JOINER}*(?:[-'’_]|(?<=\d)[.,:](?=\d)){_JOINER}*"
# For segmenting, as in the AraSeg data, every mark is a token. For tagging, as in treebanks, marks can join a word.
TOKEN = regex.compile(rf"{_LETTERS}|[^\s\p{{Cf}}]", regex.V1)
WORD = regex.compile(rf"{_LETTERS}(?:{_CONNECTOR}{_LETTERS})*|\.{{2,}}|(?![\s\p{{Cf}}])\X", regex.V1)
LETTER = regex.compile(r"[\p{L}\p{N}\p{M}]")


class Span(NamedTuple):
    start: int
    end: int
    label: str


class TaggedText(NamedTuple):
    words: list[str]
    tags: list[str]
    spaces_after: list[bool]
    multiword_tokens: list[MultiwordToken]


def is_punctuation(word: str) -> bool:
    return not LETTER.search(word) and bool(word.strip())


def parse_span(item: Any, text: str, location: str) -> Span:
    """Read [start, end, label], or an object as doccano, Label Studio and Prodigy export it."""
    values = item
    if isinstance(item, dict):
        label = item.get("label", item.get("labels", item.get("type")))
        values = [
            item.get("start", item.get("start_offset")),
            item.get("end", item.get("end_offset")),
            label[0] if isinstance(label, list) and len(label) == 1 else label,
        ]
    match values:
        case [int(start), int(end), str() | int() as name] if label := normalize_label(name):
            if not 0 <= start < end <= len(text):
                raise UserError(
                    f"{location}: the span {start} to {end} is not within the text's {len(text):,} characters"
                )
            if isinstance(item, dict) and isinstance(item.get("text"), str):
                covered = text[start:end]
                if item["text"].replace("\\n", "\n").split() != covered.split():
                    raise UserError(
                        f"{location}: the span {start} to {end} covers {covered!r:.60}, not {item['text']!r:.60}; "
                        "count its offsets in Unicode characters"
                    )
            return Span(start, end, label)
    raise UserError(f'{location}: {item!r:.60} is not a span; write it like [0, 5, "LOC"]')


def tag_spans(text: str, items: Sequence[Any], location: str) -> TaggedText:
    """Split `text` as prediction does, and return BIO tags for the spans in `items`.

    A word in which a span starts or ends is split there, and is recorded as a multiword token.
    """
    spans = sorted({parse_span(item, text, location) for item in items})
    for first, second in pairwise(spans):
        if second.start < first.end:
            raise UserError(
                f"{location}: the spans {list(first)} and {list(second)} overlap, and a word takes one tag; remove one"
            )
    edges = sorted({edge for span in spans for edge in (span.start, span.end)})
    offsets: list[tuple[int, int]] = []
    multiword_tokens = []
    for match in WORD.finditer(text):
        inner_edges = edges[bisect_right(edges, match.start()) : bisect_left(edges, match.end())]
        if inner_edges:
            multiword_tokens.append(MultiwordToken(len(offsets), len(offsets) + len(inner_edges) + 1, match[0]))
        offsets += pairwise([match.start(), *inner_edges, match.end()])
    starts = [start for start, _ in offsets]
    tags = ["O"] * len(offsets)
    for span in spans:
        first_index = bisect_left(starts, span.start)
        for index in range(first_index, bisect_left(starts, span.end)):
            tags[index] = f"{'B' if index == first_index else 'I'}-{span.label}"
    spaces_after = [end != next_start for (_, end), next_start in zip(offsets, [*starts[1:], None])]
    return TaggedText([text[start:end] for start, end in offsets], tags, spaces_after, multiword_tokens)
