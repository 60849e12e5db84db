"""Documents with a tag for each word, from tables, character spans, CoNLL-U and column files."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from minibert.data import column_files, readers
from minibert.data.conllu import ConlluSentence, ConlluToken, parse_attributes, read_conllu
from minibert.data.documents import (
    LABEL_COLUMNS,
    Document,
    collect_documents,
    complete_documents,
    find_label_column,
    get_document_id,
    parse_list,
    parse_token_row,
)
from minibert.data.labels import LabelDecoder, has_ambiguous_minus_one, normalize_label
from minibert.data.rows import Row, fold_name, get_by_name, is_blank
from minibert.data.sources import Source
from minibert.data.words import tag_spans
from minibert.errors import UserError

SPAN_COLUMNS = ("spans", "entities", "label", "labels", "ner")


def read_tagged_documents(
    sources: Sequence[Source], labelled: bool = True, known_names: Sequence[str] | None = None
) -> list[Document]:
    """Return documents whose labels are tags, or without `labelled` None. `known_names` are a trained model's tags."""
    documents = collect_documents(sources, partial(read_tags, labelled=labelled, known_names=known_names))
    return complete_documents(documents, labelled)


def holds_words(source: Source) -> bool:
    """Return whether `source` has text that is already split into words."""
    file_format = readers.detect_format(source)
    is_word_per_line = file_format in ("conllu", "conll") or is_column_file(source, file_format)
    return is_word_per_line or readers.has_column(source, "tokens")


def read_tags(source: Source, labelled: bool, known_names: Sequence[str] | None) -> list[Document]:
    """Return documents whose labels are tags. --labels, else the file's metadata, names integer tags."""
    given_names = next(iter((source.options.labels or {}).values()), None)
    known_names = given_names or known_names
    decoder = LabelDecoder(None, known_names, source.options.legacy_reading)
    file_format = readers.detect_format(source)
    if file_format == "conllu":
        documents = read_conllu_documents(source, labelled)
    elif file_format in readers.TABLE_FORMATS and not is_column_file(source, file_format):
        documents, declared_names = read_table_documents(source, labelled)
        decoder = LabelDecoder(declared_names, known_names, source.options.legacy_reading)
    elif file_format == "spooled_texts":
        raise UserError(f'{source.name} has no tags; give rows such as {{"tokens": [...], "labels": [...]}}')
    else:
        documents = [
            Document(sentence.id, sentence.words, sentence.tags if labelled else None, sentence.location)
            for sentence in column_files.read_column_file(source)
        ]
    first_documents = decode_tags(documents, decoder, given_names)
    if not known_names and not source.options.legacy_reading and has_ambiguous_minus_one(first_documents):
        raise UserError(
            f"{first_documents['-1'].location}: -1 may be a tag or mean no label; name the tags in order, as in "
            "--labels O,B-PER,I-PER, and -1 then means no label unless it is listed"
        )
    return documents


def is_column_file(source: Source, file_format: str) -> bool:
    """Return whether a .tsv file has a word on each line, and not a sentence."""
    text_column = (source.options.text_column or ["text"])[0]
    return file_format == "tsv" and not (
        readers.has_column(source, "tokens") or readers.has_column(source, text_column)
    )


def decode_tags(
    documents: Sequence[Document], decoder: LabelDecoder, given_names: Sequence[str] | None
) -> dict[str, Document]:
    """Replace the cells by tags, in place, and return each tag's first document. Tags must be in `given_names`."""
    accepted = {str(index): name for index, name in enumerate(given_names or ())}
    if any(name.lstrip("-").isdecimal() for name in given_names or ()):  # then a number is a name
        accepted = {}
    accepted |= {normalize_label(name) or name: name for name in given_names or ()}
    tags_by_cell: dict[Any, str | None] = {}
    first_documents: dict[str, Document] = {}
    for document in documents:
        if not document.labels:
            continue
        try:
            new_cells = set(document.labels).difference(tags_by_cell)
        except TypeError:
            raise UserError(
                f"{document.location}: one of its labels is a list or an object; give each token one"
            ) from None
        for cell in sorted(new_cells, key=str):
            tag = decoder.decode(cell)
            if tag is not None:
                if accepted and tag not in accepted:
                    raise UserError(f"{document.location}: the tag {tag} is not among --labels; add its name there")
                tag = accepted.get(tag, tag)
                first_documents.setdefault(tag, document)
            tags_by_cell[cell] = tag
        document.labels[:] = map(tags_by_cell.__getitem__, document.labels)
    return first_documents


def read_table_documents(source: Source, labelled: bool) -> tuple[list[Document], list[str] | None]:
    """Return the documents of rows with tokens or with a text and spans, and the tags' names in the file's metadata."""
    text_column = (source.options.text_column or ["text"])[0]
    requested = source.options.label_column
    documents = []
    declared_names = None
    for row in readers.read_rows(source, ["tokens", text_column], keep_blank=not labelled):
        tokens = row.get("tokens")
        has_token_objects = isinstance(tokens, list) and tokens and isinstance(tokens[0], dict)  # Prodigy
        if row.has_column(text_column) and (not row.has_column("tokens") or has_token_objects):
            documents.append(parse_span_row(row, text_column, requested, labelled))
            continue
        label_column = find_label_column(row, requested, LABEL_COLUMNS) if labelled else None
        declared_names = get_by_name(row.class_names, label_column) if label_column and row.class_names else None
        documents.append(parse_token_row(row, label_column, labelled))
    if labelled and any(document.labels is not None for document in documents):
        # Annotation tools omit the column for a text without spans.
        documents = [
            replace(document, labels=["O"] * len(document.words))
            if document.from_text and document.labels is None
            else document
            for document in documents
        ]
    return documents, declared_names


def parse_span_row(row: Row, text_column: str, requested: str | None, labelled: bool) -> Document:
    span_column = find_label_column(row, requested, SPAN_COLUMNS) if labelled else None
    cell = row.get(span_column) if span_column else None
    spans = [] if is_blank(cell) else parse_list(cell, row.location, "spans")
    tagged = tag_spans(row.get_text(text_column), spans, row.location)
    return Document(
        get_document_id(row),
        tagged.words,
        None if is_blank(cell) else tagged.tags,
        row.location,
        from_text=True,
        spaces_after=tagged.spaces_after,
        multiword_tokens=tagged.multiword_tokens,
        cells={} if labelled else row.cells,
    )


def convert_conllu_sentence(sentence: ConlluSentence, labels: list[Any] | None = None) -> Document:
    return Document(
        sentence.get_comment("sent_id") or "",
        [word.form for word in sentence.words],
        labels,
        sentence.location,
        spaces_after=sentence.spaces_after,
        multiword_tokens=sentence.multiword_tokens,
    )


def read_conllu_documents(source: Source, labelled: bool) -> list[Document]:
    """Return each sentence, labelled with the field or the key of MISC that --label-column names (default: upos)."""
    if not labelled:
        return list(map(convert_conllu_sentence, read_conllu(source)))
    column = fold_name(source.options.label_column or "upos")
    column = {str(number): name for number, name in enumerate(ConlluToken._fields, 1)}.get(column, column)
    if column in ConlluToken._fields:
        index = ConlluToken._fields.index(column)
        unspecified = "_" if column == "feats" else None  # a word without features is not unlabelled
        return [
            convert_conllu_sentence(
                sentence, [unspecified if word[index].strip() == "_" else word[index] for word in sentence.words]
            )
            for sentence in read_conllu(source)
        ]
    sentences = list(read_conllu(source))
    attributes = {word.misc: parse_attributes(word.misc) for sentence in sentences for word in sentence.words}
    tags = {misc: get_by_name(pairs, column) for misc, pairs in attributes.items()}
    present_tags = set(filter(None, tags.values()))
    if sentences and not present_tags:
        keys = dict.fromkeys(key for pairs in attributes.values() for key in pairs)
        raise UserError(
            f"{source.name} has no field or MISC key {source.options.label_column}; give --label-column one of "
            + ", ".join(["upos", "xpos", "feats", "deprel", *keys])[:200]
        )
    # Treebanks that mark only the words in entities leave the key out elsewhere.
    missing_tag = "O" if "O" not in present_tags and all(map(column_files.is_span_tag, present_tags)) else None
    return [
        convert_conllu_sentence(sentence, [tags[word.misc] or missing_tag for word in sentence.words])
        for sentence in sentences
    ]
