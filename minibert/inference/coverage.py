"""Counts the words that a model's vocabulary cannot read. Texts with no known token would all get one prediction."""

from __future__ import annotations

from collections.abc import Sequence

import regex

from minibert.console import format_count, print_notice
from minibert.errors import UserError
from minibert.tokenizer.base import Tokenizer

INFORMATIVE = regex.compile(r"[^\p{P}\s]")
REMEDY = "train the model on text in this script, which adds its letters"


class Coverage:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.text_count = 0
        self.unknown_count = 0
        self.unreadable_count = 0

    def add(self, ids: Sequence[int]) -> bool:
        """Count one text. Returns False if it has unknown tokens, and no known one other than punctuation."""
        unknown_count = ids.count(self.tokenizer.unk_id)
        self.text_count += 1
        self.unknown_count += unknown_count
        is_readable = not unknown_count or any(map(self.is_informative, ids))
        self.unreadable_count += not is_readable
        return is_readable

    def is_informative(self, token_id: int) -> bool:
        tokenizer = self.tokenizer
        text = tokenizer.token_to_bytes(tokenizer.tokens[token_id]).decode(errors="replace")
        return token_id not in tokenizer.special_ids and bool(INFORMATIVE.search(text))

    def report(self) -> None:
        if self.unknown_count:
            unreadable = f"; {self.unreadable_count:,} had no known word" if self.unreadable_count else ""
            words = format_count(self.unknown_count, "word")
            print_notice(f"The vocabulary cannot read {words} in {format_count(self.text_count, 'text')}{unreadable}.")


def create_unreadable_error(text: object) -> UserError:
    return UserError(f"the model's vocabulary knows no word of {text!r:.60}; {REMEDY}")


def require_known_words(tokenizer: Tokenizer, texts: Sequence[object], encoded: Sequence[Sequence[int]]) -> None:
    """Raise `UserError` if one of `texts`, whose ids are `encoded`, has no known word. Report other unknown words."""
    coverage = Coverage(tokenizer)
    for text, ids in zip(texts, encoded):
        if not coverage.add(ids):
            raise create_unreadable_error(text)
    coverage.report()
