"""Adapts a tokenizer to a training corpus as the settings say, and reports each change."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import chain

from minibert.console import format_count, print_notice
from minibert.errors import UserError
from minibert.settings.schema import AlphabetSettings, VocabSettings
from minibert.tokenizer import adaptation
from minibert.tokenizer.base import Tokenizer
from minibert.tokenizer.counting import MIN_CHARACTER_COUNT, CorpusStatistics, batch_by_characters
from minibert.tokenizer.wordpiece import CONTINUATION_PREFIX, MAX_WORD_LENGTH

MAX_LISTED_CHARACTERS = 40


def adapt_tokenizer(
    tokenizer: Tokenizer, statistics: CorpusStatistics, settings: AlphabetSettings, max_new_pieces: int = 0
) -> Tokenizer:
    """Return a tokenizer that reads the corpus's letters and long runs, with up to `max_new_pieces` learned pieces.

    The result is deterministic. It is `tokenizer` itself if nothing changes, as under `--keep-vocab`.
    """
    if settings.keep_vocab and settings.add_letters:
        raise UserError("--keep-vocab leaves the vocabulary as it is, and --add-letters changes it; pass one of them")
    report_normalization_losses(tokenizer, statistics)
    adapted = adaptation.split_long_runs(tokenizer, statistics)
    requested = f"{settings.add_letters or ''} {adaptation.list_unspaced_characters(adapted, statistics)}"
    if adapted is not tokenizer:
        cause = (
            f"The corpus has runs of more than {MAX_WORD_LENGTH} characters without a space, or U+200B between words"
        )
        effect = (
            "with --keep-vocab each such run is unknown" if settings.keep_vocab else "the tokenizer now splits them"
        )
        print_notice(f"{cause}; {effect}.")
    missing_tokens = adaptation.find_missing_letters(adapted, statistics.character_counts, requested)
    letters = list(dict.fromkeys(token.removeprefix(CONTINUATION_PREFIX) for token in missing_tokens))
    description = f"{format_count(len(letters), 'character')} ({format_list(letters)})"
    if settings.keep_vocab:
        if letters:
            print_notice(f"The vocabulary is kept as it is, without {description}; words with them are unknown.")
        return tokenizer
    if letters:
        print_notice(f"Added {description} to the vocabulary, each initialized from the nearest known one.")
        adapted = adapted.with_tokens(adapted.tokens + missing_tokens)
    return add_learned_pieces(adapted, statistics, max_new_pieces)


def add_learned_pieces(tokenizer: Tokenizer, statistics: CorpusStatistics, max_count: int) -> Tokenizer:
    """Return `tokenizer` with up to `max_count` more pieces, or `tokenizer` itself if the corpus supports none."""
    adapted = adaptation.learn_pieces(tokenizer, statistics, max_count)
    if len(adapted) == len(tokenizer):
        return tokenizer
    added = format_count(len(adapted) - len(tokenizer), "piece")
    print_notice(f"Added {added}, each initialized from the pieces that it replaces.")
    return adapted


def adapt_vocabulary(source: Tokenizer, read_texts: Callable[[], Iterable[str]], settings: VocabSettings) -> Tokenizer:
    """Return `source` with the corpus's letters, `--add` and `--trim` applied. `read_texts` is called twice."""
    statistics = CorpusStatistics.from_texts(read_texts())
    with_letters = adapt_tokenizer(source, statistics, settings)
    tokenizer = adaptation.learn_pieces(with_letters, statistics, settings.add)
    if (piece_count := len(tokenizer) - len(with_letters)) < settings.add:
        raise UserError(f"the corpus is too small for --add {settings.add}: it supports {piece_count}; ask for fewer")

    requested_tokens = adaptation.list_alphabet_tokens(tokenizer, {}, settings.add_letters or "")
    used_ids = {tokenizer.ids[token] for token in requested_tokens}
    source_token_count = 0
    token_count = 0
    for texts in batch_by_characters(read_texts()):
        ids = list(chain.from_iterable(tokenizer.tokenize_batch(texts)))
        used_ids.update(ids)
        token_count += len(ids)
        source_token_count += sum(map(len, source.tokenize_batch(texts)))
    if settings.trim:
        # A word's tokens may depend on a space before it, which the first word of a text lacks.
        used_ids.update(chain.from_iterable(adaptation.tokenize_chunks(tokenizer, statistics)))
        tokenizer = adaptation.trim_vocabulary(tokenizer, used_ids, statistics.character_counts)
    print_notice(
        f"The vocabulary goes from {len(source):,} to {len(tokenizer):,} entries, "
        f"and the corpus from {source_token_count:,} to {token_count:,} tokens."
    )
    return tokenizer


def report_normalization_losses(tokenizer: Tokenizer, statistics: CorpusStatistics) -> None:
    """Print the corpus's letters and marks that an uncased tokenizer does not distinguish."""
    if merged_letters := adaptation.find_merged_letters(tokenizer, statistics.character_counts):
        pairs = format_list([f"{letter}→{result}" for letter, result in merged_letters.items()])
        print_notice(f"This uncased model merges letters of the corpus: {pairs}. A cased model would keep them apart.")
    deleted_marks = adaptation.find_deleted_marks(tokenizer, statistics.character_counts)
    if marks := [format_mark(mark) for mark, count in deleted_marks.items() if count >= MIN_CHARACTER_COUNT]:
        print_notice(f"This uncased model deletes marks of the corpus: {format_list(marks)}. A cased model keeps them.")


def format_mark(mark: str) -> str:
    """Return a combining mark on a dotted circle, so that it is visible alone."""
    return "◌" + mark


def format_list(items: Sequence[str]) -> str:
    return " ".join(items[:MAX_LISTED_CHARACTERS]) + (" …" if len(items) > MAX_LISTED_CHARACTERS else "")
