"""Raw text is split into words as the training data was."""

import pytest

from minibert.data.conllu import MultiwordToken
from minibert.data.documents import Document
from minibert.errors import UserError
from minibert.tasks.word_splitting import WordSplitter


def make_document(text, **fields):
    """In `text`, a space or `|` ends a word, and `|` stands for no space."""
    words = text.replace("|", "| ").split()
    spaces_after = [not word.endswith("|") for word in words]
    return Document("", [word.removesuffix("|") for word in words], None, "", spaces_after=spaces_after, **fields)


def test_form_is_split_as_it_most_often_was():
    contraction = make_document("de|les amis", multiword_tokens=[MultiwordToken(0, 2, "des")])
    splitter = WordSplitter.from_documents([contraction, contraction, make_document("des amis")])
    assert splitter.split("Des amis") == [("De", 0, 3), ("les", 0, 3), ("amis", 4, 8)]
    splitter = WordSplitter.from_documents([contraction, make_document("des amis des amis")])
    assert splitter.split("des") == [("des", 0, 3)]


def test_capitalized_form_that_stayed_whole_is_not_split():
    contraction = make_document("a|el mar", multiword_tokens=[MultiwordToken(0, 2, "al")])
    splitter = WordSplitter.from_documents([make_document("Al canta"), contraction])
    assert [word.text for word in splitter.split("Al va al mar")] == ["Al", "va", "a", "el", "mar"]


@pytest.mark.parametrize(
    ("multiword_tokens", "expected"),
    [([MultiwordToken(0, 2, "Ufa's")], [("Ufa", 0, 5), ("'s", 0, 5)]), ([], [("Ufa", 0, 3), ("'s", 3, 5)])],
)
def test_form_that_is_only_cut_is_not_stored(multiword_tokens, expected):
    splitter = WordSplitter.from_documents([make_document("Ufa|'s river is wide", multiword_tokens=multiword_tokens)])
    assert splitter.split("Ufa's") == expected
    assert "Ufa" not in repr(splitter)


@pytest.mark.parametrize("fields", [{}, {"from_text": True, "multiword_tokens": [MultiwordToken(4, 6, "l'eau")]}])
def test_attached_words_get_their_own_offsets(fields):
    splitter = WordSplitter.from_documents([make_document("elle ne boit pas l'|eau du lac|.", **fields)])
    assert splitter.split("L'eau.") == [("L'", 0, 2), ("eau", 2, 5), (".", 5, 6)]
    assert splitter.split(" l'e\xadau") == [("l'", 1, 3), ("eau", 3, 7)]


@pytest.mark.parametrize(
    "document",
    [
        make_document("ฝน|ตก|หนัก"),
        make_document("今天|下雨|了"),
        make_document("rain|falls|hard"),
        Document("", ["ฝน", "ตก", "หนัก"], None, ""),
    ],
)
def test_unspaced_text_is_rejected_and_a_list_is_accepted(document):
    splitter = WordSplitter.from_documents([document, make_document("дождь идёт весь день и всю ночь")])
    with pytest.raises(UserError, match="list of words"):
        splitter.split("".join(document.words))
    assert [word.text for word in splitter.split(document.words)] == document.words
    assert len(splitter.split("идёт дождь")) == 2


def test_text_that_was_tagged_by_character_is_accepted():
    splitter = WordSplitter.from_documents([Document("", list("今天下雨了"), None, "")])
    assert [word.text for word in splitter.split("下雨")] == ["下", "雨"]
