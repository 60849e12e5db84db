"""Splits raw text into words as a model's training data was split. The tagger and the parser share it."""

from __future__ import annotations

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

import regex

from minibert.data.column_files import holds_sentences
from minibert.data.documents import Document
from minibert.data.words import INVISIBLE_JOINER, WORD
from minibert.errors import UserError
from minibert.hashing import stable_hash

UNSPACED_LETTER = regex.compile(r"[\p{Line_Break=Complex_Context}\p{Han}\p{Hiragana}\p{Katakana}ー]")
LETTERS = regex.compile(r"[\p{L}\p{M}]+")
MAX_MISSED_FRACTION = 0.4  # of a script's words; above it, raw text in that script is rejected


class Word(NamedTuple):
    """The words of a multiword token all have the offsets of that token."""

    text: str
    start: int
    end: int


@dataclass(frozen=True)
class WordSplitter:
    """The default finds words by spaces and punctuation alone.

    It is stored in a model that may be published, and a form may be a name. So a form that is only cut into words is
    stored as its hash, with the lengths of those words.
    """

    contractions: dict[str, list[str]] = field(default_factory=dict)  # multiword tokens such as del: de, el
    multiword_lengths: dict[str, list[int]] = field(default_factory=dict)  # the others, such as Ann's: 3, 2
    attached_lengths: dict[str, list[int]] = field(default_factory=dict)  # separate tokens, such as l'eau: 2, 3
    unspaced_scripts: list[str] = field(default_factory=list)  # in which only a list of words can be read

    @classmethod
    def from_documents(cls, documents: Iterable[Document]) -> WordSplitter:
        """Learn the most frequent split of each form, and the scripts whose words have no spaces between them."""
        split_counts: dict[str, Counter[tuple[bool, tuple[str, ...]]]] = defaultdict(Counter)
        word_counts: Counter[str] = Counter()
        missed_counts: Counter[str] = Counter()
        for document in documents:
            text, tokens, words_by_start = reconstruct_text(document)
            matches = {match.start(): match.end() for match in WORD.finditer(text)}
            index_by_start = {token.start: index for index, token in enumerate(tokens)}
            index_by_end = {token.end: index for index, token in enumerate(tokens)}
            for start, end in matches.items():
                if start in index_by_start and end in index_by_end:
                    parts = tokens[index_by_start[start] : index_by_end[end] + 1]
                    words = tuple(word for part in parts for word in words_by_start.get(part.start, [part.text]))
                    split_counts[text[start:end]][any(part.start in words_by_start for part in parts), words] += 1
            for token in tokens:
                if script := get_script(token.text[0]):
                    neighbors = text[max(token.start - 1, 0) : token.start] + text[token.end : token.end + 1]
                    word_counts[script] += 1
                    missed_counts[script] += matches.get(token.start) != token.end and bool(LETTERS.search(neighbors))
        splitter = cls(
            unspaced_scripts=sorted(s for s in word_counts if missed_counts[s] > MAX_MISSED_FRACTION * word_counts[s])
        )
        for form in sorted(split_counts, key=lambda form: form != form.lower()):
            counts = split_counts[form]
            is_multiword, words = max(counts, key=lambda split: (counts[split], -len(split[1])))
            # A form that stays whole needs an entry only if its lower-case form is split, as with Al and al.
            if splitter.is_unspaced(form) or len(words) == len(splitter.split_token(form, 0)) == 1:
                continue
            if "".join(words) != form:
                splitter.contractions[form] = list(words)
            else:
                lengths = splitter.multiword_lengths if is_multiword else splitter.attached_lengths
                lengths[hash_form(form)] = list(map(len, words))
        return splitter

    def is_unspaced(self, text: str) -> bool:
        return bool(self.unspaced_scripts) and any(
            get_script(character) in self.unspaced_scripts for character in set(text)
        )

    def check_spacing(self, texts: Iterable[str | Sequence[str]]) -> None:
        """Raise `UserError` if one of `texts` is raw text in which the words cannot be found."""
        for text in texts:
            if isinstance(text, str) and self.is_unspaced(text):
                raise UserError(
                    f"the model was trained on words without spaces between them, and cannot find them in "
                    f"{text!r:.60}; give a list of words, or --data in CoNLL-U or with a tokens column"
                )

    def split(self, text: str | Sequence[str]) -> list[Word]:
        """Return the words of a text. A list is already split; its offsets count in the words joined by spaces."""
        if not isinstance(text, str):
            starts = accumulate((len(word) + 1 for word in text), initial=0)
            return [Word(word, start, start + len(word)) for word, start in zip(text, starts)]
        self.check_spacing([text])
        return [word for match in WORD.finditer(text) for word in self.split_token(match[0], match.start())]

    def split_token(self, form: str, start: int) -> list[Word]:
        """Return the words of the token at the offset `start`. If it has no entry, that of its lower case applies."""
        if INVISIBLE_JOINER.search(form):
            indices = [index for index, character in enumerate(form, start) if not INVISIBLE_JOINER.match(character)]
            words_without_joiners = self.split_token(INVISIBLE_JOINER.sub("", form), 0)
            return [Word(text, indices[a], indices[b - 1] + 1) for text, a, b in words_without_joiners]
        end = start + len(form)
        for key in dict.fromkeys([form, form.lower()]):
            if words := self.contractions.get(key):
                if key != form:
                    words = list(map(str.upper, words)) if form.isupper() else [words[0].capitalize(), *words[1:]]
                return [Word(word, start, end) for word in words]
            attached_lengths = self.attached_lengths.get(hash_form(key))
            lengths = attached_lengths or self.multiword_lengths.get(hash_form(key), [])
            if sum(lengths) == len(form):
                offsets = pairwise(accumulate(lengths, initial=0))
                return [
                    Word(form[a:b], *((start + a, start + b) if attached_lengths else (start, end))) for a, b in offsets
                ]
        return [Word(form, start, end)]


def reject_sentence_list(text: object) -> None:
    """Raise `UserError` if a list of sentences is given for a list of words."""
    if isinstance(text, list | tuple) and holds_sentences(text):
        raise UserError(
            f"a list is read as the words of one sentence, but {text!r:.60} holds sentences; pass one at a time"
        )


@lru_cache(maxsize=65536)
def hash_form(form: str) -> str:
    return f"{stable_hash('form', form):x}"


@cache
def get_script(character: str) -> str:
    """Return the first word of a letter's Unicode name, such as THAI, or "" for another character."""
    return unicodedata.name(character, "").partition(" ")[0] if character.isalpha() else ""


def reconstruct_text(document: Document) -> tuple[str, list[Word], dict[int, list[str]]]:
    """Return a document's surface text, its tokens, and the words of each multiword token by the token's start.

    If the file does not give the spacing, a space is assumed except between letters of scripts that use none.
    """
    words = document.words
    spaces_after = document.spaces_after or [
        not (UNSPACED_LETTER.match(word[-1:]) and UNSPACED_LETTER.match(following))
        for word, following in pairwise([*words, ""])
    ]
    # A word that was cut at the edge of an annotated span is attached to its neighbor, and is no contraction.
    multiword_tokens = {} if document.from_text else {token.start: token for token in document.multiword_tokens}
    parts = []
    tokens = []
    words_by_start = {}
    offset = 0
    index = 0
    while index < len(words):
        _, end, form = multiword_tokens.get(index, (index, index + 1, words[index]))
        if form:
            tokens.append(Word(form, offset, offset + len(form)))
            if index in multiword_tokens:
                words_by_start[offset] = words[index:end]
        parts.append(form + " " * spaces_after[end - 1])
        offset += len(parts[-1])
        index = end
    return "".join(parts), tokens, words_by_start
