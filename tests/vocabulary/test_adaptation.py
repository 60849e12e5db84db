"""Vocabulary adaptation for every kind of tokenizer: missing letters, long runs, learned pieces and trimming."""

from pathlib import Path

import pytest
import torch
import transformers

import minibert
from minibert import UserError, load_tokenizer
from minibert.settings.schema import AlphabetSettings, VocabSettings
from minibert.tokenizer.adaptation import map_to_source_ids, measure_coverage
from minibert.tokenizer.counting import CorpusStatistics
from minibert.tokenizer.serialization import save_tokenizer
from minibert.tokenizer.wordpiece import WordPiece
from minibert.vocabulary.adaptation import adapt_tokenizer, adapt_vocabulary
from tests.support import MBERT, SENTENCES, TINY, VOCABULARY, run_cli_capturing_output
from tests.tokenizer.samples import FRAGMENTS, WRITERS, get_sample_directory, load_with_reference

CORPUS = [f"{word} {ending}, at noon" for word in ("кӱчык", "ӱчык", "wander") for ending in ("чыкӱ", "dawn", "чӱчӱ")]
UNSPACED_WORDS = ["น้ำ", "ไหล", "ผ่าน", "ทุ่ง", "นา", "ตอน", "เช้า"]


def save_and_compare_with_transformers(tokenizer, texts):
    save_tokenizer(tokenizer, Path("saved"), 512)
    reference = transformers.AutoTokenizer.from_pretrained("saved")
    assert reference(texts).input_ids == load_tokenizer("saved").encode_batch(texts) == tokenizer.encode_batch(texts)
    return reference


def list_tokens(tokenizer, texts):
    return [[tokenizer.tokens[token_id] for token_id in ids] for ids in tokenizer.encode_batch(texts)]


@pytest.mark.parametrize("kind", WRITERS)
def test_learned_pieces_shorten_the_corpus_and_start_from_their_parts(tmp_path_factory, kind):
    source = load_with_reference(get_sample_directory(tmp_path_factory, kind))[0]
    with_letters = adapt_tokenizer(source, CorpusStatistics.from_texts(CORPUS), AlphabetSettings())
    adapted = adapt_vocabulary(source, lambda: CORPUS, VocabSettings(add=6))
    assert len(adapted) == len(with_letters) + 6
    assert all(adapted.unk_id not in ids for ids in adapted.encode_batch(CORPUS))
    assert sum(map(len, adapted.encode_batch(CORPUS))) <= sum(map(len, with_letters.encode_batch(CORPUS))) - 12
    save_and_compare_with_transformers(adapted, CORPUS + SENTENCES + FRAGMENTS[:-1])
    for content, source_ids in zip(adapted.token_bytes, map_to_source_ids(with_letters, adapted), strict=True):
        assert b"".join(with_letters.token_bytes[source_id] for source_id in source_ids) == content
    assert all(source_ids for source_ids in map_to_source_ids(source, adapted))
    with pytest.raises(UserError, match="too small for --add 5000"):
        adapt_vocabulary(source, lambda: CORPUS, VocabSettings(add=5000))


@pytest.mark.parametrize("kind", WRITERS)
def test_trimming_keeps_the_corpus_tokens_and_spells_other_text(tmp_path_factory, kind):
    source = load_with_reference(get_sample_directory(tmp_path_factory, kind))[0]
    corpus = ["the cold river sees a dog", "walking near a bird ."]
    trimmed = adapt_vocabulary(source, lambda: corpus, VocabSettings(trim=True, keep_vocab=True))
    assert len(trimmed) < len(source)
    assert list_tokens(trimmed, corpus) == list_tokens(source, corpus)
    assert trimmed.unk_id not in trimmed.tokenize("a green house likes cats")
    reference = save_and_compare_with_transformers(trimmed, corpus + SENTENCES + CORPUS)
    assert (reference.pad_token_id, reference.mask_token_id) == (trimmed.pad_id, trimmed.mask_id)
    assert len(reference) == len(trimmed)


def test_adaptation_learns_as_many_pieces_as_the_corpus_supports():
    source = WordPiece(VOCABULARY)
    statistics = CorpusStatistics.from_texts(["the cats", "the cats once"])
    assert adapt_tokenizer(source, statistics, AlphabetSettings(), 3000).tokens == [*VOCABULARY, "cats"]
    assert adapt_tokenizer(source, statistics, AlphabetSettings()) is source
    assert adapt_tokenizer(source, statistics, AlphabetSettings(keep_vocab=True), 3000) is source


def test_coverage_counts_words_tokens_and_unknown_words():
    statistics = CorpusStatistics.from_texts(["the cats кӱчык", "the  dog"])
    assert measure_coverage(WordPiece(VOCABULARY), statistics) == (5, 6, 1)


@pytest.mark.parametrize("separator", ["", "\u200b"])
@pytest.mark.parametrize("lowercase", [False, True])
def test_long_runs_are_read_whole_also_by_transformers(separator, lowercase):
    text = separator.join([*UNSPACED_WORDS * 12, "ฉ"])  # the last letter occurs once
    source = WordPiece(VOCABULARY, lowercase=lowercase)
    adapted = adapt_tokenizer(source, CorpusStatistics.from_texts([text]), AlphabetSettings())
    assert adapted.decode(adapted.tokenize(text)).replace(" ", "") == source.normalize(text)
    if separator:
        assert adapted.encode(text).word_ids[-2] == text.count(separator)
    reference = save_and_compare_with_transformers(adapted, [text, text[3:], *SENTENCES])
    assert reference("a", "b").token_type_ids == [0, 0, 0, 1, 1]
    assert adapt_tokenizer(adapted, CorpusStatistics.from_texts([text]), AlphabetSettings()) is adapted


def test_rare_letters_of_a_run_below_the_length_limit_are_added():
    text = "".join(UNSPACED_WORDS * 2) + "ฉ"
    adapted = adapt_tokenizer(WordPiece(VOCABULARY), CorpusStatistics.from_texts([text]), AlphabetSettings())
    assert adapted.decode(adapted.tokenize(text)) == text
    assert adapted.config.transformers_class == "BertTokenizer"


def test_new_wordpiece_vocabulary_reads_long_runs():
    text = "".join(UNSPACED_WORDS * 12)
    Path("corpus.txt").write_text(text, "utf-8")
    minibert.train("vocab", new="wordpiece", size=60, data="corpus.txt", out="vocabulary")
    ids = transformers.AutoTokenizer.from_pretrained("vocabulary")(text).input_ids
    assert ids == load_tokenizer("vocabulary").encode(text).ids
    assert load_tokenizer("vocabulary").unk_id not in ids


def test_letters_are_added_in_both_forms_and_cases_near_known_ones(base_model_directory, sample_data, capsys):
    Path("corpus.txt").write_text(sample_data.corpus.read_text() + "a stray ж\n")
    minibert.train("mlm", model=base_model_directory, data="corpus.txt", steps=1, lr=1e-9, add_letters="ӧ", out="new")
    assert "ӱ" in capsys.readouterr().err
    reference = transformers.AutoTokenizer.from_pretrained("new")
    source = load_tokenizer(base_model_directory)
    assert {"ӱ", "##ӱ", "Ӱ", "##Ӱ", "ӧ", "##Ӧ"} <= set(reference.vocab)
    assert "ж" not in reference.vocab
    assert reference.decode(reference("кӱчык", add_special_tokens=False).input_ids) == "кӱчык"
    before, after = (read_embeddings(directory) for directory in (base_model_directory, "new"))
    torch.testing.assert_close(after[reference.vocab["##ӱ"]], before[source.ids["##у"]])
    minibert.train("mlm", model=base_model_directory, data="corpus.txt", steps=1, keep_vocab=True, out="kept")
    assert load_tokenizer("kept").tokens == source.tokens


def read_embeddings(directory):
    model, report = transformers.AutoModelForMaskedLM.from_pretrained(directory, output_loading_info=True)
    assert not report["missing_keys"]
    return model.get_input_embeddings().weight


def test_vocab_command_remaps_the_embeddings(base_model_directory, sample_data):
    inputs = {"model": base_model_directory, "data": sample_data.corpus}
    minibert.train("vocab", **inputs, out="letters")
    minibert.train("vocab", **inputs, trim=True, out="trimmed")
    minibert.train("vocab", **inputs, trim=True, add=5, out="added")
    letters, trimmed, added = map(minibert.load, ("letters", "trimmed", "added"))
    assert len(trimmed.tokenizer) < len(letters.tokenizer)
    torch.testing.assert_close(trimmed.embed(SENTENCES), letters.embed(SENTENCES))
    assert trimmed.tokenizer.unk_id not in trimmed.tokenizer.encode("Quiz 42 победа").ids
    assert len(added.tokenizer.tokenize("walking кӱчык")) == 2
    expected = read_embeddings("letters")[letters.tokenizer.tokenize("walking")].mean(0)
    torch.testing.assert_close(read_embeddings("added")[added.tokenizer.ids["walking"]], expected)


@pytest.mark.parametrize(
    "name", [MBERT, "FacebookAI/xlm-roberta-base", "FacebookAI/roberta-base", "answerdotai/ModernBERT-base"]
)
def test_real_vocabularies_are_extended_and_trimmed(real_data_directory, name):
    lines = (real_data_directory / "mari/dev.txt").read_text("utf-8").splitlines()
    unseen_lines = (real_data_directory / "mari/dev_everyday.txt").read_text("utf-8").splitlines()
    source = load_tokenizer(name)
    extended = adapt_vocabulary(source, lambda: lines, VocabSettings(add=500))
    trimmed = adapt_vocabulary(source, lambda: lines, VocabSettings(add=500, trim=True))
    assert len(trimmed) < 8000
    assert list_tokens(trimmed, lines) == list_tokens(extended, lines)
    assert sum(map(len, trimmed.encode_batch(lines))) < 0.8 * sum(map(len, source.encode_batch(lines)))
    assert trimmed.unk_id not in trimmed.encode("Съешь ещё этих булок, jackdaws!").ids
    save_and_compare_with_transformers(trimmed, lines + unseen_lines)


@pytest.mark.parametrize("name", [MBERT, "FacebookAI/xlm-roberta-base", "answerdotai/ModernBERT-base"])
def test_trimmed_real_model_fills_masks_as_transformers_does(real_data_directory, name):
    minibert.train("vocab", model=name, data=real_data_directory / "mari/dev.txt", trim=True, out="trimmed")
    model = minibert.load("trimmed")
    text = f"Марий {model.tokenizer.mask_token} йылме"
    expected = transformers.pipeline("fill-mask", "trimmed")(text)[0]["score"]
    assert model.fill(text)[0].score == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    ("recipe", "corpus"), [("masribert", "arabic/tweets.txt"), ("mari", "mari/dev.txt"), ("yasalma", "tatar/train.txt")]
)
def test_mlm_recipes_run_on_real_data(real_data_directory, recipe, corpus):
    inputs = {"recipe": recipe, "data": real_data_directory / corpus}
    model_options = {"model": TINY}
    if recipe == "yasalma":
        model_options = {"model": minibert.train("vocab", size=1000, **inputs), "from_scratch": "tiny"}
    result = minibert.train("mlm", steps=2, batch_size=4, eval_sample=10, **inputs, **model_options)
    model = minibert.load(result)
    assert result.metrics["masked"] > 0
    assert len(model.fill(f"{model.tokenizer.mask_token} .")) == 5


@pytest.mark.parametrize("name", ["heads", "tag", "parse", "segment", "qa"])
def test_trimmed_task_model_predicts_as_before(train_kwargs, sample_data, capsys, name):
    minibert.train(**train_kwargs[name] | {"steps": 1}, out="full")
    for _ in range(2):  # the second call finds its own result
        minibert.train("vocab", model="full", data=sample_data.corpus, trim=True, out="trimmed")
    texts = "the cat sees a dog", "a cold river , near the old house ."
    expected = run_cli_capturing_output(capsys, "predict", "full", *texts)
    assert run_cli_capturing_output(capsys, "predict", "trimmed", *texts) == expected
    assert len(minibert.load_tokenizer("trimmed")) < len(minibert.load_tokenizer("full"))
