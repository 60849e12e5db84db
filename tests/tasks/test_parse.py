"""The parser: trees against networkx, and scores and files against the official tools of Universal Dependencies."""

import io
import json
import unicodedata
from dataclasses import replace
from itertools import permutations
from pathlib import Path

import networkx
import numpy as np
import pytest
import torch
from udtools import Validator, udeval

import minibert
from minibert.errors import UserError
from minibert.pretrained import Pretrained
from minibert.tasks.parse.affixes import hash_affixes
from minibert.tasks.parse.model import ParseEncoder, Parser, collate_sentences
from minibert.tasks.parse.spanning_tree import find_best_tree
from minibert.tasks.parse.spec import ParseSettings
from minibert.tasks.parse.train import compute_parser_loss
from tests.support import SENTENCES, make_tree, run_cli, run_cli_capturing_output, run_cli_expecting_error

CONTRACTION = """# sent_id = contraction
# text = nearthe cat.
# note = a comment
1-2\tnearthe\t_\t_\t_\t_\t_\t_\t_\t_
1\tnear\tnear\tADP\tp\t_\t3\tcase\t_\t_
2\tthe\tthe\tDET\td\tDefinite=Def\t3\tdet:art\t_\t_
3\tcat\tcat\tNOUN\tn\t_\t0\troot\t_\tSpaceAfter=No
4\t.\t.\tPUNCT\t_\t_\t3\tpunct\t_\tGloss=stop

"""


@pytest.fixture(scope="module")
def result(tmp_path_factory, train_kwargs):
    directory = tmp_path_factory.mktemp("parser")
    (directory / "contraction.conllu").write_text(CONTRACTION)
    changes = {"steps": 60, "eval_every": 60, "save_every": 60, "out": directory / "run"}
    changes["data"] = [train_kwargs["parse"]["data"], directory / "contraction.conllu"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("matplotlib.figure.Figure.savefig", lambda figure, path, **options: Path(path).touch())
        return minibert.train(**train_kwargs["parse"] | changes)


@pytest.fixture(scope="module")
def parser(result):
    return minibert.load(result)


def assert_single_root_tree(heads):
    assert list(heads).count(0) == 1
    assert networkx.is_arborescence(networkx.DiGraph([(head, number) for number, head in enumerate(heads, 1)]))


def assert_valid_conllu(path):
    report = io.StringIO()
    assert Validator(lang="ud", level=2, output=report).validate_files([str(path)]).passed(), report.getvalue()


@pytest.mark.parametrize("word_count", [1, 2, 3, 5, 12])
def test_best_tree_matches_networkx(word_count):
    rng = np.random.default_rng(word_count)
    for trial in range(20):
        scores = rng.normal(size=(word_count + 1, word_count + 1)).round(trial % 3)  # with ties
        scores[:, 0] += trial % 4
        # A large cost on the root's arcs leaves only one of them in the best arborescence.
        graph = networkx.DiGraph()
        graph.add_weighted_edges_from(
            (head, word, 1000 + score - 100 * (head == 0))
            for (word, head), score in np.ndenumerate(scores)
            if word not in (0, head)
        )
        expected = sum(scores[word, head] for head, word in networkx.maximum_spanning_arborescence(graph).edges)
        heads = find_best_tree(scores)
        assert_single_root_tree(heads)
        assert scores[np.arange(1, word_count + 1), heads].sum() == pytest.approx(expected)


@pytest.mark.parametrize("score", [0.0, np.nan, np.inf, -np.inf])
def test_degenerate_scores_give_a_tree(score):
    assert_single_root_tree(find_best_tree(np.full((6, 6), score)))


def test_parser_learns(result, parser):
    assert min(result.metrics[name] for name in ("uas", "las", "upos")) > 0.9
    words = parser.parse("the cold cat sees a warm dog.")
    assert [word.head for word in words] == [3, 3, 4, 0, 7, 7, 4, 4]
    assert words[2].to_dict() == {"word": "cat", "upos": "NOUN", "head": 4, "relation": "nsubj", "start": 9, "end": 12}


@pytest.mark.parametrize("words", [["cat"], ["", "\u200f", "cat", "\n"], ["x" * 90, "cat"], ["walking", "cats"] * 150])
def test_any_words_give_a_tree_with_one_root_relation(parser, words):
    parsed = parser.parse(words)
    assert [word.word for word in parsed] == words
    assert_single_root_tree([word.head for word in parsed])
    assert all((word.head == 0) == (word.relation == "root") for word in parsed)


def test_empty_and_oversized_inputs(parser):
    assert parser.parse(" ") == []
    with pytest.raises(UserError, match="at most 2,000"):
        parser.parse("cat " * 2001)


def test_unusable_input_is_located_and_unused_flags_are_rejected(parser, capsys):
    Path("long.txt").write_text("a dog\n" + "cat " * 2001)
    Path("pairs.csv").write_text("a,b\nthe cat,a dog\n")
    assert "long.txt, line 2" in run_cli_expecting_error(capsys, "predict", parser.source, "--data", "long.txt")
    flags = ["--data", "pairs.csv", "--text-column", "a,b"]
    for command in ("predict", "eval"):
        assert "one name" in run_cli_expecting_error(capsys, command, parser.source, *flags)
    assert "for taggers" in run_cli_expecting_error(capsys, "eval", parser.source, "--label-column", "xpos")


def test_affix_buckets_depend_on_the_visible_word_alone():
    word = "Чойнесэ"
    assert hash_affixes(word) == hash_affixes(unicodedata.normalize("NFD", word)) == hash_affixes("\u200fЧой\xadнесэ")
    shared_buckets = set(hash_affixes(word)) & set(hash_affixes("велесэ"))
    assert len(shared_buckets) == 3  # э, сэ and есэ


@pytest.mark.parametrize(("dropout", "expected"), [(None, True), (0.0, False)])
def test_only_the_dropout_flag_disables_the_heads_dropout(parser, dropout, expected):
    pretrained = Pretrained.open(parser.source)
    model = Parser(pretrained, parser.model.metadata, ParseSettings(dropout=dropout)).train()
    model.bert.config = replace(model.bert.config, hidden_dropout_prob=0.0)  # as in ModernBERT
    batch = collate_sentences(parser.encoder, [parser.encoder.encode(["the", "cat"])])
    assert (not torch.equal(model(batch)[1].words, model(batch)[1].words)) == expected


def test_word_vectors_do_not_depend_on_the_batch(parser):
    encoded = [parser.encoder.encode(words) for words in (["the", "cat", "sees"], ["dog"] * 40)]
    with torch.no_grad():
        alone, padded = (parser.model(collate_sentences(parser.encoder, encoded[:count])) for count in (1, 2))
    for expected, actual in zip(alone, padded, strict=True):
        torch.testing.assert_close(actual.words[0, :4], expected.words[0, :4], atol=1e-4, rtol=1e-4)


def test_affixes_tell_apart_words_that_the_vocabulary_cannot(train_kwargs):
    tags_by_suffix = {"აბ": "NOUN", "ილ": "VERB"}
    rows = [
        {"tokens": ["the", stem + suffix], "upos": ["DET", tag], "head": [2, 0], "deprel": ["det", "root"]}
        for stem in map("".join, permutations("გდვზ", 3))
        for suffix, tag in tags_by_suffix.items()
    ]
    flags = {"data": rows, "steps": 15, "eval_share": 0, "keep_vocab": True}
    parser = minibert.load(minibert.train(**train_kwargs["parse"] | flags))
    for suffix, tag in tags_by_suffix.items():
        assert parser.encoder.tokenize_word("ოოო" + suffix) == [parser.tokenizer.unk_id]
        assert parser.parse(["the", "ოოო" + suffix])[1].upos == tag


def test_sentence_longer_than_the_positions_is_trained_on(train_kwargs):
    lines = [f"{number}\twalking\t_\tVERB\t_\t_\t{number - 1}\tdep\t_\t_\n" for number in range(1, 81)]
    Path("long.conllu").write_text("".join(lines))
    result = minibert.train(**train_kwargs["parse"] | {"data": "long.conllu", "steps": 25, "eval_share": 0})
    assert minibert.evaluate(result, data="long.conllu")["uas"] > 0.9


def test_scores_match_the_conll_2018_scorer(parser, capsys):
    sentences = [make_tree(text) for text in SENTENCES[:20]]
    for index, text in enumerate(sentences):  # references that the parser gets partly wrong
        if index % 2:
            text = text.replace("\tamod\t", "\tamod:att\t").replace("\tobj\t", "\tiobj\t").replace("\tDET\t", "\tX\t")
        sentences[index] = text.replace("\t3\tdet", "\t4\tdet") if index % 3 else text
    Path("gold.conllu").write_text("".join(sentences) + CONTRACTION, "utf-8")
    assert run_cli("predict", parser.source, "--data", "gold.conllu", "--out", "system.conllu") == 0
    expected = udeval.evaluate(udeval.load_conllu_file("gold.conllu"), udeval.load_conllu_file("system.conllu"))
    actual = run_cli_capturing_output(capsys, "eval", parser.source, "--data", "gold.conllu", "--json")
    assert actual["las"] < actual["uas"] < 1
    for name in ("uas", "las", "upos"):
        assert actual[name] == pytest.approx(expected[name.upper()].f1)


def test_predict_keeps_the_other_fields_of_conllu(parser, capsys):
    Path("input.conllu").write_text(CONTRACTION.replace("\t3\tcase", "\t_\t_").replace("ADP", "_"))
    output = run_cli_capturing_output(capsys, "predict", parser.source, "--data", "input.conllu")

    def drop_predicted_fields(text):
        return [[cell for i, cell in enumerate(line.split("\t")) if i not in (3, 6, 7)] for line in text.split("\n")]

    assert drop_predicted_fields(output) == drop_predicted_fields(CONTRACTION)
    Path("output.conllu").write_text(output)
    assert_valid_conllu("output.conllu")


def test_predict_writes_valid_conllu_from_text_and_from_words(parser):
    Path("raw.txt").write_text("the  cat, nearthe\triver.\n\n\u200f\nمرحبا\n#\n", "utf-8")
    Path("words.jsonl").write_text("\n".join(json.dumps({"tokens": words}) for words in (["old\tcat", "", "sees"], [])))
    assert run_cli("predict", parser.source, "a dog", "--data", "raw.txt", "words.jsonl", "--out", "out.conllu") == 0
    assert_valid_conllu("out.conllu")
    blocks = Path("out.conllu").read_text("utf-8").split("\n\n")
    assert len(blocks) == 6
    assert "# text = the cat, nearthe river.\n" in blocks[1]
    assert "\n4-5\tnearthe\t" in blocks[1]
    assert "# error = [no known word]" in blocks[2]


def test_continued_parser_keeps_its_head(result, parser, train_kwargs):
    Path("new.conllu").write_text(CONTRACTION.replace("\tcase\t", "\taux\t").replace("ADP", "ADV"))
    changes = {"model": result.folder, "data": [train_kwargs["parse"]["data"], "new.conllu"], "steps": 1, "lr": 1e-9}
    continued = minibert.load(minibert.train(**train_kwargs["parse"] | changes, seed=7, eval_share=0))
    assert "aux" in continued.model.metadata.relations
    assert continued.parse(SENTENCES[0]) == parser.parse(SENTENCES[0])


def test_head_learns_faster_than_the_encoder(train_kwargs):
    flags = {"steps": 1, "lr": 1e-4, "head_lr_scale": 30, "warmup": 0}
    head = minibert.load(minibert.train(**train_kwargs["parse"] | flags), precision="fp32").model.head
    torch.testing.assert_close(head.arcs.weight.abs().max(), torch.tensor(3e-3), rtol=1e-2, atol=0)


@pytest.mark.parametrize("precision", ["bf16", "fp16", "int8"])
def test_low_precision_gives_the_same_tree(parser, precision):
    assert minibert.load(parser.source, "cpu", precision).parse(SENTENCES[0]) == parser.parse(SENTENCES[0])


def test_loss_reads_no_value_on_the_host(result):
    pretrained = Pretrained.open(result.folder)
    encoder = ParseEncoder(pretrained, torch.device("meta"))
    batch = collate_sentences(encoder, [encoder.encode(text.split()) for text in SENTENCES[:3]])
    model = Parser.from_pretrained(pretrained).to("meta").train()
    batch.labels = dict.fromkeys(["head", "relation", "tag"], batch.word_offsets)
    batch.labels["features"] = torch.empty(*batch.word_offsets.shape, len(model.metadata.features), device="meta")
    compute_parser_loss(model, batch, ParseSettings()).backward()
    assert all(parameter.grad is not None for parameter in model.get_saved_layers().parameters())


def test_ensemble_parses(train_kwargs):
    result = minibert.train(**train_kwargs["parse"] | {"steps": 1}, seeds="1,2", feature_weight=0)
    assert set(result.metrics["seeds"]) == {"uas", "las", "upos"}
    assert_single_root_tree([word.head for word in minibert.load(result).parse(SENTENCES[0])])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("\t3\tcase", "\t_\t_", "word 1 has the HEAD _"),
        ("\t3\tcase", "\t9\tcase", "word 1 has the HEAD 9"),
        ("\t3\tcase", "\t1\tcase", "word 1 has the HEAD 1"),
        ("\n4\t.", "\n1\t.", "word 4 has the ID 1"),
    ],
)
def test_invalid_tree_is_named(base_model_directory, capsys, old, new, message):
    Path("bad.conllu").write_text(CONTRACTION + CONTRACTION.replace(old, new))
    error = run_cli_expecting_error(capsys, "train", "parse", "--model", base_model_directory, "--data", "bad.conllu")
    assert f"bad.conllu, line 10: {message}" in error


def test_predict_completes_conllu_that_has_only_words(parser, capsys):
    Path("words.conllu").write_text("1\tthe\t\t\t\t\t\t\t\t_\n2\tcat\t\t\t\t\t\t\t\t_\n")
    arguments = "predict", parser.source, "--data", "words.conllu", "--out", "parsed.conllu"
    assert "--json" in run_cli_expecting_error(capsys, *arguments, "--json")
    assert run_cli(*arguments) == 0
    assert_valid_conllu("parsed.conllu")
