"""CoNLL-U, read and written without loss. See https://universaldependencies.org/format.html."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from minibert.data.lines import read_blocks
from minibert.data.sources import Source
from minibert.errors import UserError

TOKEN_ID = re.compile(r"\d{1,9}([-.]\d{1,9})?")
MIN_FIELD_COUNT = 4  # omitted trailing fields are read as "_"


class ConlluToken(NamedTuple):
    """One line: a word (id 3), a multiword token (3-4) or an empty node (3.1). "_" is an unspecified field."""

    id: str
    form: str
    lemma: str = "_"
    upos: str = "_"
    xpos: str = "_"
    feats: str = "_"
    head: str = "_"
    deprel: str = "_"
    deps: str = "_"
    misc: str = "_"

    @property
    def has_space_after(self) -> bool:
        return "SpaceAfter=No" not in self.misc


class MultiwordToken(NamedTuple):
    """A surface form that stands for `words[start:end]`, such as "del" for "de" and "el"."""

    start: int
    end: int
    form: str


def parse_attributes(field: str) -> dict[str, str]:
    """Return the Key=Value pairs of a FEATS or MISC field."""
    return {key: value for key, separator, value in (item.partition("=") for item in field.split("|")) if separator}


@dataclass(frozen=True)
class ConlluSentence:
    tokens: list[ConlluToken]  # every line that is not a comment, in order
    comments: list[str]  # each with its "#"
    location: str = ""

    @cached_property
    def words(self) -> list[ConlluToken]:
        """The syntactic words: the tokens without multiword ranges and empty nodes."""
        return [token for token in self.tokens if token.id.isdecimal()]

    @cached_property
    def surface_tokens(self) -> list[tuple[int, int, ConlluToken]]:
        """The tokens as they are written in the text, each with the start and end of its range in `words`."""
        surface_tokens = []
        word_index = 0
        covered_until = 0
        for token in self.tokens:
            if token.id.isdecimal():
                if word_index >= covered_until:
                    surface_tokens.append((word_index, word_index + 1, token))
                word_index += 1
            elif "-" in token.id and covered_until <= word_index < len(self.words):
                first_id, last_id = map(int, token.id.split("-"))
                covered_until = min(word_index + max(last_id - first_id, 0) + 1, len(self.words))
                surface_tokens.append((word_index, covered_until, token))
        return surface_tokens

    @property
    def multiword_tokens(self) -> list[MultiwordToken]:
        if len(self.tokens) == len(self.words):
            return []
        return [MultiwordToken(start, end, token.form) for start, end, token in self.surface_tokens if "-" in token.id]

    @property
    def spaces_after(self) -> list[bool]:
        """For each word, whether a space follows it. It is False inside a multiword token."""
        if len(self.tokens) == len(self.words):
            return ["SpaceAfter=No" not in word.misc for word in self.words]
        spaces = [False] * len(self.words)
        for _, end, token in self.surface_tokens:
            spaces[end - 1] = token.has_space_after
        return spaces

    @property
    def text(self) -> str:
        """The `# text` comment, or else the surface tokens with their spacing."""
        parts = (token.form + " " * token.has_space_after for _, _, token in self.surface_tokens)
        return self.get_comment("text") or "".join(parts).rstrip()

    def get_comment(self, key: str) -> str | None:
        """Return the value of the comment `# key = value`, "" for a bare `# key`, and None without either."""
        for comment in reversed(self.comments):
            name, _, value = comment.removeprefix("#").partition("=")
            if name.strip() == key:
                return value.strip()
        return None

    @property
    def starts_document(self) -> bool:
        return any(comment.lstrip("# ").startswith("newdoc") for comment in self.comments)

    def serialize(self) -> str:
        """Return the sentence as CoNLL-U, with the blank line that ends it."""
        return "".join(f"{line}\n" for line in (*self.comments, *map("\t".join, self.tokens), ""))


def read_conllu(source: Source) -> Iterator[ConlluSentence]:
    """Yield each sentence that has a word. Comments in a block of their own go to the next sentence."""
    comments = []
    for first_line_number, lines in read_blocks(source):
        tokens = []
        for line_number, line in enumerate(map(str.strip, lines), first_line_number):
            if line[0] == "#":
                comments.append(line)
                continue
            fields = line.split("\t")
            if len(fields) < MIN_FIELD_COUNT or not TOKEN_ID.fullmatch(fields[0]):
                raise UserError(
                    f"{source.name}, line {line_number}: not CoNLL-U; write ID, FORM, LEMMA and UPOS with tabs "
                    "between, or pass --format conll for other columns"
                )
            tokens.append(ConlluToken._make(fields) if len(fields) == 10 else ConlluToken(*fields[:10]))
        sentence = ConlluSentence(tokens, comments, f"{source.name}, line {first_line_number}")
        if sentence.words:
            yield sentence
            comments = []
