"""`train embed`: its gradient against a plain implementation, its splits, its metrics and the saved model."""

import json
import re
from pathlib import Path

import numpy as np
import pandas
import pytest
import torch
import torch.nn.functional as F
import transformers
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense
from sklearn.metrics import label_ranking_average_precision_score, top_k_accuracy_score

import minibert
from minibert.model import to_hf_state_dict
from minibert.runs.log import read_log
from minibert.tasks.embed import metrics, pairs
from minibert.tasks.embed.objective import ContrastiveObjective, compute_pair_losses
from minibert.training.step import StepRunner
from tests.inference.test_embedding import PROMPTS, TEXTS, assert_matches_library, save_checkpoint
from tests.kernels.support import use_cuda_ops
from tests.support import (
    SENTENCES,
    assert_same_steps,
    build_command,
    run_cli,
    run_cli_capturing_output,
    run_cli_expecting_error,
)
from tests.training.test_distributed import port, run_ranks  # noqa: F401

# Pair 3 repeats a first text, pair 4 a second, and pair 5 has another pair's second text as its first.
PAIRS = [
    ("the cat", "a cold river"),
    ("a dog sees", "the house"),
    ("bird", "green old walk"),
    ("the cat", "warm"),
    ("likes a dog", "the house"),
    ("green old walk", "near"),
    ("finds", "a warm bird"),
]
ONE_STEP = {"text_column": "a,b", "steps": 1, "eval_share": 0, "keep_vocab": True, "precision": "fp32", "clip": 1e6}


def write_pairs(rows, name="pairs.jsonl"):
    Path(name).write_text("".join(json.dumps({"a": first, "b": second}) + "\n" for first, second in rows))
    return name


def compute_reference_gradient(directory, temperature=0.05, margin=0.2):
    """Return the loss of `PAIRS`, and its gradient by checkpoint key, with transformers and explicit loops."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    model = transformers.AutoModel.from_pretrained(directory)
    vectors = [[model(**tokenizer(text, return_tensors="pt"))[0][0].mean(0) for text in pair] for pair in PAIRS]
    losses = []
    for index, pair in enumerate(PAIRS):
        negatives = [other for other, texts in zip(vectors, PAIRS) if not set(texts) & set(pair)]
        for side in (0, 1):
            similarities = [
                F.cosine_similarity(vectors[index][side], v[1 - side], 0) for v in (vectors[index], *negatives)
            ]
            logits = torch.stack([similarities[0] - margin, *similarities[1:]]) / temperature
            losses.append(-logits.log_softmax(0)[0])
    loss = torch.stack(losses).mean()
    loss.backward()
    return loss.item(), {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


@pytest.mark.parametrize("micro_batch", [7, 3, 1])
def test_gradient_matches_reference_for_any_micro_batch(base_model_directory, micro_batch, monkeypatch):
    gradients = {}
    run_optimizer_step = StepRunner.run_optimizer_step

    def record_gradients(runner, *arguments):
        def step(lr):
            bert = runner.objective.model.bert
            for parameter in bert.parameters():
                parameter.data = parameter.grad.to_dense() if parameter.requires_grad else parameter.data
            gradients.update(to_hf_state_dict(bert, bert.config.family.key_map))
            return torch.tensor(1.0)

        runner.optimizer.step = step
        return run_optimizer_step(runner, *arguments)

    monkeypatch.setattr(StepRunner, "run_optimizer_step", record_gradients)
    flags = {"model": base_model_directory, "data": write_pairs(PAIRS), "dropout": 0, "micro_batch": micro_batch}
    result = minibert.train("embed", **flags, **ONE_STEP)
    expected_loss, expected = compute_reference_gradient(base_model_directory)
    assert read_log(result.folder)[0]["loss"] == pytest.approx(expected_loss, abs=1e-4)
    torch.testing.assert_close({name: gradients[name] for name in expected}, expected, atol=2e-4, rtol=1e-3)


def test_two_processes_match_one(base_model_directory, port, monkeypatch):  # noqa: F811
    """Rank 1 runs out of memory after the first exchange, and has no pair in the second step."""
    flags = {"model": base_model_directory, "data": write_pairs(PAIRS), "dropout": 0, "batch_size": 6, "lr": 3e-3}
    flags |= ONE_STEP | {"steps": 4, "device": "cpu"}
    expected = minibert.train("embed", **flags, out="one")
    forward_backward = StepRunner.forward_backward

    def limit_memory(runner, batch, *arguments):
        if runner.world.rank == 1 and len(batch.sequences.lengths) > 2:
            raise torch.OutOfMemoryError
        return forward_backward(runner, batch, *arguments)

    monkeypatch.setattr(StepRunner, "forward_backward", limit_memory)
    assert run_ranks(2, port, build_command("embed", **flags, out="two")) == [0, 0]
    assert_same_steps(expected, "two")


@pytest.mark.parametrize("uses_cuda_ops", [False, True])
def test_both_passes_have_the_same_dropout_masks(train_kwargs, uses_cuda_ops, monkeypatch):
    vectors = {False: [], True: []}
    embed_pairs = ContrastiveObjective.embed_pairs

    def record_vectors(objective, batch):
        result = embed_pairs(objective, batch)
        vectors[result.requires_grad].append(result.detach())
        return result

    monkeypatch.setattr(ContrastiveObjective, "embed_pairs", record_vectors)
    if uses_cuda_ops:
        use_cuda_ops(monkeypatch)
    flags = train_kwargs["embed"] | {"steps": 2, "dropout": 0.3, "precision": "fp32", "eval_share": 0}
    minibert.train(**flags, micro_batch=3)
    assert len(vectors[True]) == 6
    torch.testing.assert_close(vectors[False], vectors[True])
    minibert.train(**flags, out="whole")
    assert (len(vectors[False]), len(vectors[True])) == (6, 8)


def test_no_text_is_on_both_sides_of_the_split(base_model_directory, monkeypatch, capsys):
    splits = []
    get_split = pairs.PairDataset.get_split
    monkeypatch.setattr(pairs.PairDataset, "get_split", lambda *args: splits.append(get_split(*args)) or splits[-1])
    chains = [(SENTENCES[n], SENTENCES[n + 1].upper()) for n in range(45) if n % 3 < 2]
    hub_pairs = [(f"a cat {n}", "dog") for n in range(30)]
    flags = ONE_STEP | {"model": base_model_directory, "data": write_pairs(chains + hub_pairs), "eval_share": 0.3}
    minibert.train("embed", **flags)
    minibert.train(
        "embed", **flags, out="other", eval_data=write_pairs([("Dog", "x"), ("y", SENTENCES[0])], "dev.jsonl")
    )
    assert "Left out 31 training pairs" in capsys.readouterr().err
    assert set(hub_pairs) <= set(splits[0].train)
    for split in splits:
        train, validation = (
            {text.lower() for pair in rows for text in pair} for rows in (split.train, split.validation)
        )
        assert train and validation and not train & validation


@given(st.lists(st.tuples(st.integers(0, 11), st.integers(0, 11)), min_size=1))
def test_components_match_scipy(edges):
    labels = connected_components(coo_array((np.ones(len(edges)), tuple(zip(*edges))), (12, 12)), directed=False)[1]
    assert pairs.find_components(edges) == [np.flatnonzero(labels == labels[node]).min() for node, _ in edges]


def test_metrics_match_scikit_learn(monkeypatch):
    monkeypatch.setattr(metrics, "MAX_CHUNK_SIZE", 70)
    queries, noise = torch.randn(2, 20, 4, generator=torch.Generator().manual_seed(0))
    retrieval = metrics.Retrieval([(f"q{n}", f"c{n}") for n in range(20)])
    scores = retrieval.compute_scores(retrieval.rank_candidates(torch.cat([queries, queries + noise]))[0]).metrics
    similarities = F.cosine_similarity(queries[:, None], queries + noise, 2)
    assert scores["accuracy_at_1"] == pytest.approx(top_k_accuracy_score(range(20), similarities, k=1))
    assert scores["mrr"] == pytest.approx(label_ranking_average_precision_score(np.eye(20), similarities))


def test_any_paired_candidate_is_correct_and_a_tie_is_wrong():
    retrieval = metrics.Retrieval([("q", "x"), ("q", "y"), ("r", "z"), ("s", "y")])
    vectors = torch.tensor([[1.0, 0], [0, 1], [1, 0], [0, 1], [1, 0], [0, 1]])  # q, r, s, x, y, z
    assert retrieval.rank_candidates(vectors)[0].tolist() == [1, 2, 1]


@pytest.fixture(scope="module")
def trained(train_kwargs, tmp_path_factory):
    flags = {"steps": 40, "batch_size": 32, "eval_every": 20, "save_every": 40, "eval_share": 0.25, "clean": "cyrillic"}
    return minibert.train(**train_kwargs["embed"] | flags, out=tmp_path_factory.mktemp("embed"), max_length=48)


def test_training_improves_retrieval_and_eval_repeats_it(trained, capsys):
    evaluations = [entry for entry in read_log(trained.folder) if "eval_mrr" in entry]
    assert trained.metrics["mrr"] == pytest.approx(max(entry["eval_mrr"] for entry in evaluations[1:]), abs=0.05)
    assert trained.metrics["mrr"] > evaluations[0]["eval_mrr"] + 0.1
    assert run_cli_capturing_output(capsys, "eval", trained.folder, "--json") == trained.metrics
    assert set(trained.metrics["intervals"]) == {"accuracy_at_1", "mrr"}


def test_library_and_card_code_give_the_same_vectors(trained, monkeypatch):
    assert run_cli("publish", trained.folder, "copy") == 0
    assert_matches_library("copy", [*TEXTS, "кӱчык"])
    monkeypatch.chdir("copy")
    namespace = {}
    exec(re.findall(r"```python\n(.*?)```", Path("README.md").read_text("utf-8"), re.DOTALL)[1], namespace)
    text = "the  c\u200bold cat sees a к\u00fcчык"
    np.testing.assert_allclose(namespace["predict"](text), minibert.load(trained).embed(text)[0], atol=1e-4)


def test_predict_gives_a_vector_per_text(trained, sample_data, capsys):
    model = minibert.load(trained)
    record = run_cli_capturing_output(capsys, "predict", trained.folder, "a cat", "--json")
    assert record == {"text": "a cat", "embedding": pytest.approx(model.embed("a cat")[0].tolist(), abs=1e-6)}
    assert (
        run_cli("predict", trained.folder, "--data", sample_data.pairs, "--text-column", "other", "--out", "v.jsonl")
        == 0
    )
    vectors = [json.loads(line)["embedding"] for line in Path("v.jsonl").read_text("utf-8").splitlines()]
    np.testing.assert_allclose(vectors, model.embed(text[::-1] for text in SENTENCES), atol=1e-5)


def test_training_continues_from_a_library_checkpoint(base_model_directory, train_kwargs, capsys):
    save_checkpoint(base_model_directory, "base", ("cls", "max"), [Dense(64, 16)], False, **PROMPTS)
    flags = train_kwargs["embed"] | {"model": "base", "steps": 2, "lr": 1e-4}
    model = minibert.load(result := minibert.train(**flags))
    assert_matches_library(result.folder)
    before = SentenceTransformer("base", device="cpu").encode(TEXTS, convert_to_tensor=True)
    assert 0.99 < F.cosine_similarity(before, model.embed(TEXTS)).min() < 1
    dense_weights = [minibert.load(source).model.head.layers[0].linear.weight for source in ("base", result)]
    assert not torch.equal(*dense_weights)
    assert "p_value" in run_cli_capturing_output(capsys, "eval", result.folder, "--baseline", "base", "--json")


def test_ensemble_similarity_is_the_mean_of_its_members(train_kwargs):
    result = minibert.train(**train_kwargs["embed"] | {"steps": 2}, seeds="1,2")
    members = [minibert.load(path).embed(TEXTS) for path in result.folder.glob("models/*")]
    vectors = minibert.load(result).embed(TEXTS)
    torch.testing.assert_close(vectors @ vectors.T, sum(member @ member.T for member in members) / 2)
    assert not torch.equal(*members) and set(result.metrics["seeds"]) == {"accuracy_at_1", "mrr"}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "two columns"),
        (["--text-column", "a,c"], "no column c"),
        (["--text-column", "a,b", "--batch-size", 1], "negatives"),
    ],
)
def test_bad_input_is_rejected(base_model_directory, flags, message, capsys):
    command = "train", "embed", "--model", base_model_directory, "--data", write_pairs(PAIRS)
    assert message in run_cli_expecting_error(capsys, *command, *flags)


def test_plain_encoder_is_a_baseline(train_kwargs, base_model_directory):
    result = minibert.train(**train_kwargs["embed"] | {"steps": 1}, keep_vocab=True)
    metrics = minibert.evaluate(result, baseline=base_model_directory)
    assert metrics["baseline"]["mrr"] == pytest.approx(read_log(result.folder)[0]["eval_mrr"])


def test_table_is_not_embedded_as_its_column_names(base_model_directory):
    table = {"text": SENTENCES[:2]}
    for texts in table, pandas.DataFrame(table):
        with pytest.raises(minibert.UserError, match="give its column"):
            minibert.load(base_model_directory).embed(texts)


def test_graded_pairs_and_a_single_candidate_are_reported(base_model_directory, capsys):
    rows = [{"a": text, "b": "cat" if index % 2 else "dog", "label": index % 3} for index, text in enumerate(SENTENCES)]
    eval_rows = [{"a": text, "b": "bird"} for text in ("river", "house")]
    minibert.train("embed", model=base_model_directory, data=rows, eval_data=eval_rows, text_column="a,b", steps=1)
    notices = capsys.readouterr().err
    assert "every row counts as a true pair" in notices and "there is one candidate" in notices


def test_texts_that_another_pair_joins_are_not_negatives():
    for text_ids in ([[0, 1], [2, 3], [0, 3], [2, 1]], [[0, 1], [2, 3], [3, 0], [1, 2]]):
        losses = compute_pair_losses(torch.ones(4, 2, 4), torch.tensor(text_ids), 0.05, 0.2)
        assert losses[:2].tolist() == [0, 0]


def test_query_is_not_its_own_wrong_candidate():
    retrieval = metrics.Retrieval([("a", "b"), ("b", "a"), ("c", "c")])
    vectors = {"a": [1, 0.1], "b": [1, 0.2], "c": [0, 1]}
    ranks, _ = retrieval.rank_candidates(torch.tensor([vectors[t] for t in retrieval.queries + retrieval.candidates]))
    assert ranks.tolist() == [1, 1, 1]


def test_validation_set_is_scored_in_the_reverse_direction(trained):
    columns = minibert.load(trained).columns[::-1]
    expected = minibert.evaluate(trained, data=trained.folder / "cache/held_out.jsonl", text_column=columns)
    assert minibert.evaluate(trained, text_column=columns) == expected != minibert.evaluate(trained)


def test_training_without_negatives_is_rejected(base_model_directory):
    data = write_pairs([("a cat", "river"), ("a dog", "house"), ("bird", "walk")])
    eval_data = write_pairs([("the cat", "river"), ("the dog", "house")], "dev.jsonl")
    with pytest.raises(minibert.UserError, match="have no negatives"):
        minibert.train("embed", **ONE_STEP, model=base_model_directory, data=data, eval_data=eval_data)
