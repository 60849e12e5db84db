"""A corpus as a stream of cleaned texts: chat rows flattened, then short texts and duplicates dropped and counted."""

from __future__ import annotations

import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from minibert.data import readers
from minibert.data.documents import parse_token_row
from minibert.data.lines import read_lines
from minibert.data.parallel import map_in_order
from minibert.data.rows import Row
from minibert.data.sources import CHAT_COLUMNS, Source
from minibert.errors import UserError
from minibert.hashing import hash_text, stable_hash
from minibert.settings.schema import CorpusSettings
from minibert.tokenizer.cleaning import Cleaner
from minibert.tokenizer.counting import batch_by_characters

MAX_PASSAGE_LENGTH = 10_000  # characters; a longer row is cut at spaces, so that even a file of one line can be split
CHUNK_LENGTH = 500_000  # characters sent to a worker at a time
CHAT_MARKUP = re.compile(
    r"<\|(?:im_start|start_header_id)\|> ?\w*|<\|\w+\|>|<start_of_turn>\w*|<end_of_turn>|\[/?INST\]|<</?SYS>>|</?s>"
    r"|(?:^|### ?)(?:user|human|assistant|system|gpt|instruction|input|response) ?:",
    re.IGNORECASE | re.MULTILINE,
)


class CorpusText(NamedTuple):
    raw: str
    clean: str
    key: int  # `hash_text` of the cleaned text


@dataclass
class Corpus:
    sources: Sequence[Source]
    cleaner: Cleaner = field(default_factory=Cleaner)
    column: str = "text"
    chat: bool = False
    min_words: int = 0
    dedupe: bool = False
    counts: Counter[str] = field(default_factory=Counter)  # of the last pass

    def iter_raw_texts(self) -> Iterator[str]:
        for source in self.sources:
            file_format = readers.detect_format(source)
            texts: Iterable[str]
            if file_format == "text" or (source.options.legacy_reading and file_format not in readers.TABLE_FORMATS):
                texts = read_lines(source)
            else:
                texts = map(self.extract_text, readers.read_rows(source, [self.column]))
            previous_row_count = self.counts["rows"]
            for text in filter(None, map(str.strip, texts)):
                self.counts["rows"] += 1
                yield from split_passages(text) if len(text) > MAX_PASSAGE_LENGTH else (text,)
            if self.counts["rows"] == previous_row_count:
                raise UserError(f"{source.name} has no text; fill it, or leave it out")

    def extract_text(self, row: Row) -> str:
        """Return the row's text; else its tokens, or a chat's turns without the system prompt, joined by spaces."""
        default_columns = (*CHAT_COLUMNS, "tokens") if self.column == "text" else CHAT_COLUMNS
        column = next(filter(row.has_column, (self.column, *default_columns)), self.column)
        if column == "tokens":
            return " ".join(parse_token_row(row, None, False).words)
        turns = row.get(column)
        if not isinstance(turns, list):
            return row.get_text(column)
        self.counts["chat rows made plain"] += 1
        messages = (Row(turn if isinstance(turn, dict) else {"content": turn}, row.location) for turn in turns)
        return " ".join(
            message.get_text(next(filter(message.has_column, ("value", "text")), "content"))
            for message in messages
            if "system" not in (message.get("role"), message.get("from"))  # it is not in the corpus's language
        )

    def clean_chunk(self, texts: list[str]) -> list[tuple[str | None, int, int]]:
        """Return for each text its cleaned form, or None if that is the same; its key; and its exact hash."""
        cleaned_texts = [
            self.cleaner(" ".join(CHAT_MARKUP.sub(" ", text).split()) if self.chat else text) for text in texts
        ]
        return [
            (None if cleaned == raw else cleaned, hash_text(cleaned), stable_hash(cleaned) if self.dedupe else 0)
            for raw, cleaned in zip(texts, cleaned_texts)
        ]

    def iter_chunks(self) -> Iterator[list[CorpusText]]:
        """Yield the texts that pass the filters, about CHUNK_LENGTH characters at a time."""
        self.counts.clear()
        exact_hashes: set[int] = set()
        pending_chunks: deque[list[str]] = deque()

        def submit_chunks() -> Iterator[list[str]]:
            for chunk in batch_by_characters(self.iter_raw_texts(), CHUNK_LENGTH):
                pending_chunks.append(chunk)
                yield chunk

        for results in map_in_order(self.clean_chunk, submit_chunks()):
            texts = []
            for raw, (changed, key, exact_hash) in zip(pending_chunks.popleft(), results):
                cleaned = raw if changed is None else changed
                if not cleaned.strip():
                    self.counts["dropped as empty after cleaning"] += 1
                elif self.min_words and len(cleaned.split(None, self.min_words)) < self.min_words:
                    self.counts[f"dropped as under {self.min_words} words"] += 1
                elif exact_hash in exact_hashes:
                    self.counts["dropped as duplicates"] += 1
                else:
                    if self.dedupe:
                        exact_hashes.add(exact_hash)
                    texts.append(CorpusText(raw, cleaned, key))
            self.counts["texts"] += len(texts)
            yield texts
        if not self.counts["texts"]:
            raise UserError(f"no text is left of {self.sources[0].name} ({self}); check --clean and --min-words")

    def __iter__(self) -> Iterator[CorpusText]:
        return (text for chunk in self.iter_chunks() for text in chunk)

    def __str__(self) -> str:
        return describe_counts(self.counts)


def open_corpus(sources: Sequence[Source], settings: CorpusSettings, cleaner: Cleaner) -> Corpus:
    column, *other_columns = settings.text_column or ["text"]
    if other_columns:
        raise UserError("this command reads one text from each row; give --text-column one name")
    return Corpus(sources, cleaner, column, settings.chat, settings.min_words, settings.dedupe)


def describe_counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {description}" for description, count in counts.items() if count)


def split_passages(text: str) -> Iterator[str]:
    """Yield parts of at most MAX_PASSAGE_LENGTH characters, cut at line breaks, sentence ends or spaces if possible."""
    start = 0
    while len(text) - start > MAX_PASSAGE_LENGTH:
        limit = start + min(MAX_PASSAGE_LENGTH, (len(text) - start) // 2)  # so that the last part is not short
        positions = (text.rfind(separator, (start + limit) // 2, limit) for separator in ("\n", ". ", " "))
        end = next((position + 1 for position in positions if position > 0), limit)
        yield text[start:end].strip()
        start = end
    yield text[start:].strip()
