"""Changes a vocabulary to suit a corpus, and maps each new token to the tokens that initialize its embedding."""

from __future__ import annotations

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from itertools import pairwise
from typing import NamedTuple

from minibert.tokenizer.base import Tokenizer
from minibert.tokenizer.counting import MIN_CHARACTER_COUNT, CorpusStatistics, batch_by_characters, count_parts
from minibert.tokenizer.wordpiece import CONTINUATION_PREFIX, ZERO_WIDTH_SPACE, WordPiece

MAX_LEARNING_CHARACTERS = 2_000_000  # of distinct chunks: about 200,000 words
MIN_SCRIPT_FRACTION = 0.001  # of a corpus's characters: a few quoted words do not make Chinese one of its scripts
MAX_RARE_LETTER_FRACTION = 0.05  # of a corpus; above it, as in a very small one, rare unknown letters are added too
MIN_SEPARATOR_FRACTION = 0.01  # of a corpus's characters, for U+200B to count as its word separator


class CoverageTotals(NamedTuple):
    """How a tokenizer reads a corpus. A word is a string between spaces, cut to 100 characters."""

    word_count: int
    token_count: int
    unknown_word_count: int


def tokenize_chunks(tokenizer: Tokenizer, statistics: CorpusStatistics) -> Iterator[list[int]]:
    """Yield the ids of each of the corpus's chunks, when a space precedes it."""
    for batch in batch_by_characters(" " + chunk for chunk in statistics.chunks.counts):
        yield from tokenizer.tokenize_batch(batch)


def learn_pieces(tokenizer: Tokenizer, statistics: CorpusStatistics, max_count: int) -> Tokenizer:
    """Return `tokenizer` with up to `max_count` more pieces, learned from the corpus's most frequent chunks."""
    if not max_count:
        return tokenizer
    return tokenizer.with_learned_pieces(statistics.chunks.select_most_frequent(MAX_LEARNING_CHARACTERS), max_count)


def measure_coverage(tokenizer: Tokenizer, statistics: CorpusStatistics) -> CoverageTotals:
    """Return the corpus's totals. If `statistics` dropped rare words, the totals are scaled up from the others."""
    chunk_counts = statistics.chunks.counts
    token_count = 0
    unknown_word_count = 0
    for ids, count in zip(tokenize_chunks(tokenizer, statistics), chunk_counts.values()):
        token_count += len(ids) * count
        unknown_word_count += (tokenizer.unk_id in ids) * count
    scale = statistics.chunk_count / max(chunk_counts.total(), 1)
    return CoverageTotals(statistics.chunk_count, round(token_count * scale), round(unknown_word_count * scale))


def get_script(character: str) -> str:
    """Return LATIN, CYRILLIC, ARABIC and so on, or "" for a character that every script uses."""
    name = unicodedata.name(character, "").partition(" ")[0]
    return name if unicodedata.category(character)[0] in "LM" and name not in ("COMBINING", "MODIFIER") else ""


def count_normalized_characters(tokenizer: Tokenizer, character_counts: Mapping[str, int]) -> Counter[str]:
    """Return the counts of the characters after the tokenizer's normalization, without whitespace."""
    return count_parts(character_counts, lambda character: "".join(tokenizer.normalize(character).split()))


def list_alphabet_tokens(tokenizer: Tokenizer, character_counts: Mapping[str, int], requested: str = "") -> list[str]:
    """Return the tokens that spell the corpus's alphabet and the `requested` letters, in both cases."""
    counts = count_normalized_characters(tokenizer, character_counts)
    caseless_counts = count_parts(counts, lambda letter: [letter.lower()])
    letters = {letter for letter in counts if caseless_counts[letter.lower()] >= MIN_CHARACTER_COUNT}
    rare_letters = [letter for letter in counts.keys() - letters if get_script(letter) and letter not in tokenizer.ids]
    if sum(counts[letter] for letter in rare_letters) > MAX_RARE_LETTER_FRACTION * counts.total():
        letters.update(rare_letters)
    letters |= set(unicodedata.normalize("NFC", requested)) - {","}
    cases = {case for letter in letters for case in (letter, letter.lower(), letter.upper()) if len(case) == 1}
    normalized = sorted(count_normalized_characters(tokenizer, dict.fromkeys(cases, 1)))
    return [token for letter in normalized for token in tokenizer.list_letter_tokens(letter)]


def find_missing_letters(tokenizer: Tokenizer, character_counts: Mapping[str, int], requested: str = "") -> list[str]:
    """Return the tokens of `list_alphabet_tokens` that the vocabulary lacks."""
    return [
        token for token in list_alphabet_tokens(tokenizer, character_counts, requested) if token not in tokenizer.ids
    ]


def list_unspaced_characters(tokenizer: Tokenizer, statistics: CorpusStatistics) -> str:
    """Return the characters that need a token however rare they are, since each would make a long run unknown.

    These are the letters of the runs. If runs are split, they are all characters of the runs and of their scripts.
    """
    if not isinstance(tokenizer, WordPiece):
        return ""
    run_characters = set().union(*statistics.long_runs)
    if not tokenizer.split_long_runs:
        return " ".join(sorted(filter(get_script, run_characters)))
    scripts = set(map(get_script, run_characters)) - {""}
    return " ".join(sorted(c for c in statistics.character_counts if c in run_characters or get_script(c) in scripts))


def strips_accents(tokenizer: Tokenizer) -> bool:
    return isinstance(tokenizer, WordPiece) and bool(tokenizer.strip_accents)


def find_merged_letters(tokenizer: Tokenizer, character_counts: Mapping[str, int]) -> dict[str, str]:
    """Return the corpus's letters that normalization turns into other letters, apart from changing their case."""
    if not strips_accents(tokenizer):
        return {}
    frequent = (character for character, count in character_counts.items() if count >= MIN_CHARACTER_COUNT)
    normalized = {
        letter: tokenizer.normalize(letter) for letter in sorted({c.lower() for c in frequent if c.isalpha()})
    }
    return {letter: result for letter, result in normalized.items() if result != unicodedata.normalize("NFD", letter)}


def find_deleted_marks(tokenizer: Tokenizer, character_counts: Mapping[str, int]) -> dict[str, int]:
    """Return the counts of the corpus's combining marks that normalization deletes, most frequent first."""
    return {
        character: count
        for character, count in Counter(character_counts).most_common()
        if unicodedata.category(character)[0] == "M"
        and not unicodedata.name(character, "").startswith("VARIATION SELECTOR")
        and not tokenizer.normalize(character)
    }


def split_long_runs[T: Tokenizer](tokenizer: T, statistics: CorpusStatistics) -> T:
    """Return a tokenizer that reads the corpus's long runs and U+200B separators: `tokenizer` itself, if it does."""
    unreadable_runs = [run for run in statistics.long_runs if tokenizer.find_unreadable_runs(run)]
    separator_count = statistics.character_counts[ZERO_WIDTH_SPACE]
    has_separators = any(ZERO_WIDTH_SPACE in run for run in unreadable_runs) or separator_count >= max(
        MIN_CHARACTER_COUNT, MIN_SEPARATOR_FRACTION * statistics.character_counts.total()
    )
    return tokenizer.with_long_runs_split(has_separators) if unreadable_runs or has_separators else tokenizer


def trim_vocabulary(tokenizer: Tokenizer, used_ids: Iterable[int], character_counts: Mapping[str, int]) -> Tokenizer:
    """Return `tokenizer` with only `used_ids`, the added tokens, and single characters for spelling other text.

    Those characters are the ones of the corpus's scripts, of Latin, and of no script. Tokens keep their order.
    """
    script_counts = count_parts(count_normalized_characters(tokenizer, character_counts), lambda c: [get_script(c)])
    min_count = MIN_SCRIPT_FRACTION * script_counts.total()
    scripts = {"", "LATIN"} | {script for script, count in script_counts.items() if count >= min_count}
    retained_ids = {*used_ids, *(tokenizer.ids[content] for content in tokenizer.added_tokens)}
    for token, token_id in tokenizer.ids.items():
        text = tokenizer.token_bytes[token_id].decode(errors="replace")
        character = text[-1:] if len(token) == 1 else text  # without the space that WordPiece implies
        if len(character) == 1 and character != "\ufffd" and get_script(character) in scripts:
            retained_ids.add(token_id)
    return tokenizer.with_tokens(
        [tokenizer.tokens[token_id] for token_id in sorted(tokenizer.find_required_ids(retained_ids))]
    )


def map_to_source_ids(source: Tokenizer, target: Tokenizer) -> list[list[int]]:
    """Return, for each id of `target`, the ids of `source` whose mean embedding initializes it."""
    characters = [token for token in source.tokens if len(token) == 1]
    characters_by_term: defaultdict[str, list[str]] = defaultdict(list)
    if any(token not in source.ids for token in target.tokens):
        for character in characters:
            for term in split_unicode_name(character):
                characters_by_term[term].append(character)
    # With no similar letter, the mean of the vocabulary's symbols is a better start than the unknown token.
    fallback_ids = [source.ids[character] for character in characters if not character.isalpha()] or [source.unk_id]

    @cache
    def find_nearest_letters(letter: str) -> list[str]:
        """Return the letter without its marks or in its other case, else the known ones with the most similar name."""
        for variant in (letter, unicodedata.normalize("NFKD", letter)[0], letter.swapcase()):
            if variant in source.ids:
                return [variant]
        terms = split_unicode_name(letter)
        overlaps = Counter(known for term in terms for known in characters_by_term[term])
        similarities = {known: overlap / len(split_unicode_name(known) | terms) for known, overlap in overlaps.items()}
        max_similarity = max(similarities.values(), default=0)
        return sorted(known for known, similarity in similarities.items() if similarity == max_similarity)

    def find_source_ids(token: str) -> list[int]:
        if not token or token in source.ids:
            return [source.ids.get(token, source.unk_id)]
        prefix = CONTINUATION_PREFIX if isinstance(source, WordPiece) and token.startswith(CONTINUATION_PREFIX) else ""
        letters = token.removeprefix(prefix)
        if len(letters) > 1 or not source.list_letter_tokens(letters):
            ids = source.decompose_token(token, lambda letter: (find_nearest_letters(letter) or [letter])[0])
            if ids:
                return ids
        nearest = [known for letter in letters for known in find_nearest_letters(letter)]
        return [source.ids.get(prefix + known, source.ids[known]) for known in nearest] or fallback_ids

    return [find_source_ids(token) for token in target.tokens]


def split_unicode_name(character: str) -> set[str]:
    """Return the words and bigrams of a Unicode name, so that `LETTER EN WITH TAIL` is nearest `LETTER EN`."""
    words = unicodedata.name(character, "").partition(" WITH ")[0].replace("LIGATURE", "LETTER").split()
    return {*words, *map(" ".join, pairwise(words))}
