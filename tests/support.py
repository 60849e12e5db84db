"""Helpers for the tests. The sentences are generated."""

import gc
import json
import os
import random
import signal
import subprocess
import sys
import traceback
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from minibert import cli
from minibert.runs.log import read_log
from minibert.settings.options import format_flag
from minibert.tasks.table import TASKS

ROOT = Path(__file__).parent.parent
RUN_NAMES = [*TASKS, "heads", "ensemble"]  # a new task needs its keywords in `make_train_kwargs`
MBERT = "google-bert/bert-base-multilingual-cased"
TINY = "google/bert_uncased_L-2_H-128_A-2"
LETTERS = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789абвгдеийклмнопрстучыУО"
WORDS = "the a cat dog bird river house sees finds likes near cold warm green old walk ##s ##ed ##ing"
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *".,!?'-", *LETTERS, *("##" + c for c in LETTERS)]
VOCABULARY = list(dict.fromkeys(VOCABULARY + WORDS.split()))


def make_sentence(rng):
    def make_noun_phrase():
        return f"{rng.choice(['cold', 'warm', 'green', 'old'])} {rng.choice(['cat', 'dog', 'bird', 'river', 'house'])}"

    suffix = rng.choice(["", f" , near a {make_noun_phrase()}", " , walking", " кӱчык"])
    return f"the {make_noun_phrase()} {rng.choice(['sees', 'finds', 'likes'])} a {make_noun_phrase()}{suffix} ."


_rng = random.Random(0)
SENTENCES = list(dict.fromkeys(make_sentence(_rng) for _ in range(70)))


def make_tree(sentence):
    """Return one of `SENTENCES` in CoNLL-U, with the blank line that ends it."""
    noun_phrase = [("DET", 2, "det"), ("ADJ", 1, "amod")]  # each head is relative to its word
    rows = [*noun_phrase, ("NOUN", None, "nsubj"), ("VERB", -4, "root"), *noun_phrase, ("NOUN", None, "obj")]
    words = sentence.split()
    if "near" in words:
        rows += [("PUNCT", 4, "punct"), ("ADP", 3, "case"), *noun_phrase, ("NOUN", None, "obl")]
    rows += [("X", None, "dep") if word.isalpha() else ("PUNCT", None, "punct") for word in words[len(rows) :]]
    lines = []
    for number, (word, (tag, distance, relation)) in enumerate(zip(words, rows), 1):
        features = {"the": "Definite=Def", "a": "Definite=Ind"}.get(word, "_")
        lines.append(
            f"{number}\t{word}\t_\t{tag}\t_\t{features}\t{number + distance if distance else 4}\t{relation}\t_\t_\n"
        )
    return "".join(lines) + "\n"


def make_model(directory, class_name="BertForPreTraining", hidden=32, **config):
    import transformers

    torch.manual_seed(0)
    sizes = {"num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 2 * hidden}
    sizes |= {"vocab_size": len(VOCABULARY), "max_position_embeddings": 64, "initializer_range": 0.1}
    getattr(transformers, class_name)(transformers.BertConfig(hidden_size=hidden, **sizes | config)).save_pretrained(
        directory
    )
    (directory / "vocab.txt").write_text("\n".join(VOCABULARY) + "\n", "utf-8")
    (directory / "tokenizer_config.json").write_text('{"do_lower_case": false}')
    return directory


def make_vectors(path, texts, **sizes):
    """Return a model of the official fastText tool, after saving it as `path` and beside it as .vec."""
    import fasttext

    path.with_suffix(".txt").write_text("\n".join(texts), "utf-8")
    # Each of its first ten threads draws a tenth of the vectors, and the eleventh the rest. With lr 0 they stay so.
    flags = {"minCount": 1, "epoch": 1, "lr": 0.0, "thread": 11, "verbose": 0, **sizes}
    model = fasttext.train_unsupervised(str(path.with_suffix(".txt")), **flags)
    model.save_model(str(path))
    lines = [f"{len(model.words)} {model.dim}", *(" ".join([word, *map(str, model[word])]) for word in model.words)]
    path.with_suffix(".vec").write_text("\n".join(lines) + "\n", "utf-8")
    return model


def make_data(directory):
    rng = random.Random(0)

    def write_lines(name, lines):
        (directory / name).write_text("".join(f"{line}\n" for line in lines), "utf-8")
        return directory / name

    moods = [(text, "sad" if "cold" in text else "glad", "pet" if "cat" in text else "other") for text in SENTENCES]
    views = {"plain": [], "marked": []}
    for number in range(12):
        sentences = [make_sentence(rng).removesuffix(" .").split() for _ in range(rng.randint(3, 6))]
        for name, view in views.items():
            parts = [
                [word for word in words if word != ","] if name == "plain" else [*words, "."] for words in sentences
            ]
            labels = [label for words in parts for label in [0] * (len(words) - 1) + [1]]
            view.append(json.dumps({"doc_id": f"d{number}", "tokens": [w for p in parts for w in p], "labels": labels}))
    names = {"cat": "B-PET", "dog": "B-PET", "river": "B-PLACE"}
    tagged = ({"tokens": text.split(), "labels": [names.get(word, "O") for word in text.split()]} for text in SENTENCES)
    questions = (
        {
            "question": "who ?",
            "context": " ".join(SENTENCES[n : n + 1 + n % 3]),
            "answers": text.split()[2:3] * (n % 7 > 0),
        }
        for n, text in enumerate(SENTENCES[:40])
    )
    scored = (
        {"text": " ".join(SENTENCES[n : n + 1 + n % 2]), "animals": [a for a in ("cat", "dog") if a in text]}
        | ({"length": len(text)} if n % 3 else {"mood": "cold" in text})
        for n, text in enumerate(SENTENCES)
    )
    return SimpleNamespace(
        questions=write_lines("questions.jsonl", map(json.dumps, questions)),
        pairs=write_lines("pairs.jsonl", (json.dumps({"text": s, "other": s[::-1]}) for s in SENTENCES)),
        scored=write_lines("scored.jsonl", map(json.dumps, scored)),
        corpus=write_lines("corpus.txt", SENTENCES),
        table=write_lines(
            "table.csv", ["text,mood,topic", *(f'"{text}",{mood},{topic}' for text, mood, topic in moods)]
        ),
        plain=write_lines("plain.jsonl", views["plain"]),
        marked=write_lines("marked.jsonl", views["marked"]),
        tagged=write_lines("tagged.jsonl", map(json.dumps, tagged)),
        treebank=write_lines("treebank.conllu", (make_tree(text)[:-1] for text in SENTENCES)),
    )


def make_train_kwargs(base_model_directory, sample_data):
    """Return the keywords of `minibert.train` for a short run of each name in `RUN_NAMES`."""
    common = {"model": base_model_directory, "batch_size": 8, "lr": 3e-3, "steps": 12, "eval_every": 4, "save_every": 3}
    windows = {"window": 24, "eval_share": 0.25}
    views = {"second_view": sample_data.marked, "shared_model": False}
    ensemble = {"folds": 2, "seeds": "1,2", "steps": 4, "eval_every": 2}
    heads = {"tasks": "length,animals,mood", "multi_label": "animals", "regression": "length", "max_length": 24}
    return {
        "mlm": {"task": "mlm", "data": sample_data.corpus, "eval_share": 0.1, **common},
        "classify": {"task": "classify", "data": sample_data.table, "tasks": "mood,topic", **common},
        "tag": {"task": "tag", "data": sample_data.tagged, **common},
        "parse": {"task": "parse", "data": sample_data.treebank, "head_lr_scale": 0.5, **common},
        "segment": {"task": "segment", "data": sample_data.plain, **common, **windows},
        "qa": {"task": "qa", "data": sample_data.questions, **common, **windows},
        "embed": {"task": "embed", "data": sample_data.pairs, "text_column": "text,other", **common},
        "heads": {"task": "classify", "data": sample_data.scored, **common, **heads},
        "ensemble": {"task": "segment", "data": sample_data.plain, **common, **windows, **views, **ensemble},
    }


def build_command(task, **flags):
    """Return the command line that `minibert.train(task, **flags)` stands for."""
    pairs = ((format_flag(f"no_{name}" if value is False else name), value) for name, value in flags.items())
    return [
        "train",
        task,
        *(word for name, value in pairs for word in ([name] if isinstance(value, bool) else [name, str(value)])),
    ]


def run_cli(*arguments):
    return cli.main([str(argument) for argument in arguments])


def run_cli_expecting_error(capsys, *arguments):
    """Assert that the command exits with status 2 and no traceback. Returns its error message."""
    capsys.readouterr()
    assert run_cli(*arguments) == 2
    captured = capsys.readouterr()
    assert "Traceback" not in captured.err
    return captured.err.splitlines()[-1]


def run_cli_capturing_output(capsys, *arguments):
    capsys.readouterr()
    assert run_cli(*arguments) == 0
    return (json.loads if "--json" in arguments else str)(capsys.readouterr().out)


def run_python(*arguments, env=None, check=True):
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path} | (env or {})
    process = subprocess.run([sys.executable, *map(str, arguments)], env=environment, capture_output=True, text=True)
    assert not check or process.returncode == 0, process.stderr[-4000:]
    return process


def run_forked(function, blocking=True):
    """Call `function` in a forked process, and return its exit code. If not `blocking`, return a function that does."""
    if not (pid := os.fork()):
        try:
            gc.freeze()  # finalizing the parent's garbage could wait for a thread that this process lacks
            signal.alarm(120)
            os._exit(function() or 0)
        finally:
            traceback.print_exc(file=sys.__stderr__)  # `capsys` would keep it in this process
            os._exit(99)

    def wait_for_exit():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    return wait_for_exit() if blocking else wait_for_exit


def read_outcome(directory):
    """Return the file hashes and log entries of a finished run, which must not depend on its interruptions."""
    directory = Path(directory)
    patterns = "**/model.safetensors", "inference_manifest.json", "metrics.json"
    files = {
        str(path.relative_to(directory)): path.read_bytes() for pattern in patterns for path in directory.glob(pattern)
    }
    files = {name: hash(content) for name, content in files.items() if not any(p[0] == "." for p in Path(name).parts)}
    return files, [{key: value for key, value in line.items() if key != "seconds"} for line in read_log(directory)]


def assert_same_steps(first, second, tolerance=1e-4):
    """Assert that two runs logged the same token counts, losses, gradient norms and evaluations."""
    expected, actual = ([line | {"stage": 0} for line in read_outcome(directory)[1]] for directory in (first, second))
    assert expected and expected == [pytest.approx(line, rel=tolerance, abs=tolerance) for line in actual]


def stop_after(monkeypatch, step_count):
    """Make the time limit expire after `step_count` steps."""
    calls = iter(range(10**6))
    monkeypatch.setattr(
        "minibert.training.time_budget.TimeBudget.is_exhausted",
        lambda self, evaluation_count=1: evaluation_count == 1 and next(calls) == step_count - 1,
    )
