"""`embed` against sentence-transformers, on checkpoints that it wrote, and the `minibert embed` command."""

import copy
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, LayerNorm, Normalize, Pooling, Transformer

import minibert
from minibert import UserError
from minibert.inference import embedding
from minibert.inference.pooling import SentenceConfig, SentenceHead
from minibert.inference.sentence_format import POOLING_FLAGS
from minibert.model import PackedSequences
from tests.support import SENTENCES, run_cli, run_cli_expecting_error

TEXTS = [*(text.removesuffix(" кӱчык .") for text in SENTENCES[:6]), "", "The CAT [SEP] a Dog", "the old cat " * 40]
PROMPTS = {"prompts": {"query": "a cat: ", "document": "walk"}, "default_prompt_name": "query"}


def save_checkpoint(base_model_directory, directory, modes="mean", layers=(), include_prompt=True, **options):
    transformer = Transformer(str(base_model_directory), max_seq_length=20)
    modules = [transformer, Pooling(32, modes, include_prompt), *layers]
    SentenceTransformer(modules=modules, device="cpu", **options).save(str(directory), create_model_card=False)
    return Path(directory)


@pytest.fixture(scope="module")
def checkpoint(base_model_directory, tmp_path_factory):
    torch.manual_seed(0)
    layers = [Dense(192, 24, use_residual=True), Dense(24, 16, False, torch.nn.GELU()), Normalize()]
    modes = tuple(reversed(POOLING_FLAGS))
    directory = tmp_path_factory.mktemp("sentence")
    return save_checkpoint(base_model_directory, directory, modes, layers, False, truncate_dim=12, **PROMPTS)


def assert_matches_library(source, texts=TEXTS, reference=None, **options):
    expected = SentenceTransformer(str(reference or source), device="cpu").encode(texts, **options)
    np.testing.assert_allclose(minibert.load(source, "cpu").embed(texts, **options), expected, atol=1e-4, rtol=0)


def update_json(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


@pytest.mark.parametrize("include_prompt", [True, False])
def test_every_pooling_mode_matches_library(base_model_directory, include_prompt):
    assert_matches_library(
        save_checkpoint(base_model_directory, "model", tuple(POOLING_FLAGS), (), include_prompt, **PROMPTS)
    )


@pytest.mark.parametrize("options", [{}, {"prompt": ""}, {"prompt": "the "}, {"prompt_name": "document"}])
def test_layers_and_prompts_match_library(checkpoint, options):
    assert_matches_library(checkpoint, **options)


def test_old_format_matches_library(base_model_directory):
    directory = Path(shutil.copytree(base_model_directory, "model"))
    paths = {"Transformer": "", "Pooling": "1_Pooling", "Dense": "2_Dense", "Normalize": "3_Normalize"}
    modules = [
        {"name": kind, "path": path, "type": f"sentence_transformers.models.{kind}"} for kind, path in paths.items()
    ]
    files = {
        "modules.json": modules,
        "sentence_bert_config.json": {"max_seq_length": 16, "do_lower_case": True},
        "1_Pooling/config.json": {"word_embedding_dimension": 32}
        | {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True},
        "2_Dense/config.json": {"in_features": 64, "out_features": 8},
    }
    for name, value in files.items():
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_text(json.dumps(value))
    torch.save(Dense(64, 8).state_dict(), directory / "2_Dense/pytorch_model.bin")
    assert_matches_library(directory)


@pytest.mark.parametrize("mode", POOLING_FLAGS)
def test_pooling_with_gradient_ignores_padding_and_matches_prediction(mode):
    sequences = PackedSequences.from_lengths(torch.arange(16), [4, 3, 6, 3, 0])
    head = SentenceHead(SentenceConfig(5, 8, (mode,)))
    hidden = torch.randn(16, 5, requires_grad=True)
    vectors = head(hidden, sequences, 3, 1)
    torch.testing.assert_close(vectors, head(hidden.detach(), sequences, 3, 1))
    vectors.sum().backward()
    assert hidden.grad[:13].any() and not hidden.grad[13:].any() and not hidden.grad[[0, 4, 7]].any()


def test_checkpoint_survives_publish_hub_and_vocabulary_adaptation(checkpoint, sample_data, hub):
    assert run_cli("publish", checkpoint, "copy") == 0
    assert run_cli("publish", checkpoint, "hf://user/name") == 0
    assert minibert.train("vocab", model="user/name", data=sample_data.corpus, out="adapted").finished
    for source in ("copy", "user/name", "adapted"):
        assert_matches_library(source, reference=checkpoint)
    assert_matches_library("adapted")


def test_unknown_module_is_rejected_by_name(base_model_directory):
    model = minibert.load(save_checkpoint(base_model_directory, "model", layers=[]))
    with pytest.raises(UserError, match="no prompt named passage"):
        model.embed("a cat", prompt_name="passage")
    with pytest.raises(UserError, match="LayerNorm is not supported"):
        minibert.load(save_checkpoint(base_model_directory, "other", layers=[LayerNorm(32)])).embed("a cat")


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("1_Pooling/config.json", "pooling_mode", "median"),
        ("2_Dense/config.json", "activation_function", "custom.Tanh"),
        ("2_Dense/config.json", "module_input_name", "token_embeddings"),
        ("sentence_bert_config.json", "max_seq_length", "long"),
        ("sentence_bert_config.json", "processing_kwargs", {"text": {"max_length": 4}}),
    ],
)
def test_unsupported_setting_is_rejected_by_name(checkpoint, name, key, value):
    update_json(shutil.copytree(checkpoint, Path("model")) / name, **{key: value})
    with pytest.raises(UserError, match=f"{name}: {key}="):
        minibert.load("model").embed("a cat")


def test_prompt_does_not_hide_an_unreadable_text(checkpoint):
    with pytest.raises(UserError, match="knows no word"):
        minibert.load(checkpoint).embed("ዝናብ")


def test_plain_encoder_averages_the_parts_of_a_long_text(base_model_directory):
    model = minibert.load(base_model_directory, "cpu")
    tokenizer = model.tokenizer
    ids = tokenizer.tokenize(TEXTS[-1])
    states = [model.bert(torch.tensor([tokenizer.add_special_tokens(part)[0]]))[0] for part in (ids[:62], ids[62:])]
    torch.testing.assert_close(model.embed(TEXTS)[-1], torch.cat(states).mean(0))
    torch.testing.assert_close(copy.deepcopy(model).embed(TEXTS[0])[0], model.embed(TEXTS)[0])


def test_command_writes_one_row_per_input_row(checkpoint, monkeypatch, capsys):
    monkeypatch.setattr(embedding, "CPU_CHUNK_SIZE", 2)
    lines = ["the cat", "a dog", "", "ዝናብ", "", "a bird", "the house"]
    Path("texts.txt").write_text("\n".join(lines) + "\n", "utf-8")
    command = "embed", checkpoint, "--data", "texts.txt", "--out", "vectors.npy", "--prompt", "the "
    assert run_cli(*command) == 0
    assert "zero for 3 texts without a known word" in capsys.readouterr().err
    vectors = np.load("vectors.npy")
    assert vectors.dtype == np.float32 and vectors.shape == (7, 12) and not vectors[2:5].any()
    expected = minibert.load(checkpoint).embed(lines[:2] + lines[5:], "the ")
    np.testing.assert_allclose(vectors[[0, 1, 5, 6]], expected, atol=1e-5)
    assert "--overwrite" in run_cli_expecting_error(capsys, *command)
    assert ".npy" in run_cli_expecting_error(capsys, *command, "--out", "vectors.csv")


def test_failed_command_keeps_the_previous_output(base_model_directory, capsys):
    Path("vectors.npy").write_text("previous")
    Path("texts.jsonl").write_text('{"text": "a cat"}\n{"text": [1]}\n')
    command = "embed", base_model_directory, "--data", "texts.jsonl", "--out", "vectors.npy", "--overwrite"
    assert "texts.jsonl" in run_cli_expecting_error(capsys, *command)
    assert Path("vectors.npy").read_text() == "previous" and len(list(Path().iterdir())) == 2


@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        "intfloat/e5-small-v2",
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    ],
)
def test_real_checkpoint_matches_library(real_data_directory, name):
    lines = (real_data_directory / "mari/dev.txt").read_text("utf-8").splitlines()
    english = ["  Where is the station? ", "A title [SEP] and its text.", "It rained all day, so we stayed in. " * 90]
    assert_matches_library(name, [*lines[:20], " ".join(lines[:60]), "", *english])
