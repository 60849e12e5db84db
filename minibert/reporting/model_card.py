"""The model card, made from the model's metadata and metrics. Those hold no local path and none of the data."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from minibert import filesystem
from minibert.console import format_count
from minibert.layout import METRICS_FILE, METRICS_PLOT_FILE, TRAINING_PLOT_FILE
from minibert.metadata import ModelMetadata, read_architectures, read_metadata
from minibert.reporting.plots import number_undrawable_labels
from minibert.reporting.tables import Table, build_metric_tables, flatten_values
from minibert.tasks.spec import TaskSpec
from minibert.tasks.table import TASKS, find_task
from minibert.tokenizer.cleaning import Cleaner

MAX_DATA_NAMES = 5
IMPORT_LINE = re.compile(r"^from .*\n", re.MULTILINE)
CLEAN_FUNCTION = """import unicodedata

import regex

STEPS = [
{steps}]


def clean(text):
    for pattern, to in STEPS:
        if isinstance(to, str):
            text = regex.sub(pattern, to, text)
        elif "form" in to:
            text = regex.sub(pattern, lambda match: unicodedata.normalize(to["form"], match[0]), text)
        else:
            text = regex.sub(pattern, lambda match: match[0].translate(str.maketrans(to["from"], to["to"])), text)
    return text
"""
IDENTITY_FUNCTION = "\n\ndef clean(text):\n    return text\n"
ENCODER_SNIPPET = '''tokenizer = AutoTokenizer.from_pretrained(MODEL)
model = AutoModel.from_pretrained(MODEL)


def predict(text):
    """Return the text's embedding. transformers loads the encoder alone; the heads need minibert."""
    return model(**tokenizer(clean(text), return_tensors="pt")).last_hidden_state[0].mean(0)
'''


def escape_markdown(text: str) -> str:
    """Keep a user's text from becoming markup, or from breaking a table."""
    return re.sub(r"([\\`*\[\]<>|$#~&!]|(?<!\w)_|_(?!\w))", r"\\\1", " ".join(text.split()))


def render_table(table: Table) -> list[str]:
    header, *rows = ("| " + " | ".join(map(escape_markdown, row)) + " |" for row in table)
    return [header, "|---" * len(table[0]) + "|", *rows, ""]


def render_section(title: str, values: Mapping[str, Any]) -> list[str]:
    rows = [[name, text] for name, text in flatten_values(values).items()]
    return [f"## {title}", "", *render_table([["", ""], *rows])] if rows else []


def render_snippet(metadata: ModelMetadata, body: str, model_name: str) -> str:
    """Return code for transformers that cleans text as minibert does."""
    steps = "".join(f"    {step!r},\n".replace("`", "\\x60") for step in Cleaner(metadata.clean).steps)
    names = ", ".join(sorted(set(re.findall(r"\bAuto\w+|\bpipeline\b", body))))
    imports = f"from transformers import {names}\n" if names else ""
    imports += "".join(IMPORT_LINE.findall(body))
    clean_function = CLEAN_FUNCTION.format(steps=steps) if steps else IDENTITY_FUNCTION
    return f"{imports}{clean_function}\n\nMODEL = {json.dumps(model_name)}\n{IMPORT_LINE.sub('', body)}"


def describe_training(metadata: ModelMetadata, task: str, spec: TaskSpec, model_name: str) -> list[str]:
    """Return the title, and the sentences that say what was trained on what, and for how long."""
    names = metadata.data_names
    data = ", ".join(names[:MAX_DATA_NAMES]) + (
        f" and {len(names) - MAX_DATA_NAMES:,} more" * (len(names) > MAX_DATA_NAMES)
    )
    base = f" from {metadata.lineage[0].rpartition('/')[2]}" if metadata.lineage else ""
    title = spec.title.capitalize() + base + (f", trained on {names[0]}" if names else "")
    sentences = [
        f"Made with `minibert train {metadata.task or task}`" + (f" on {escape_markdown(data)}." if data else ".")
    ]
    if metadata.step:
        length = format_count(metadata.step_count, "step")
        sentences.append(f"These weights are from step {metadata.step:,}; the schedule had {length}.")
    sentences.append("Lineage: " + " → ".join(map(escape_markdown, [*metadata.lineage, "this model"])) + ".")
    prefix = "" if model_name == "." else f"{model_name.rpartition('/')[2]}: "
    return [f"# {escape_markdown(prefix + title)}", "", " ".join(sentences), ""]


def render_model_card(
    directory: Path, model_name: str = ".", license: str | None = None, language: Sequence[str] | None = None
) -> str:
    """Return the card as Markdown. `model_name` is how its code finds the model."""
    metadata = read_metadata(directory)
    architectures = read_architectures(directory)
    task = find_task(metadata.task, architectures, directory)
    spec = TASKS[task]
    has_task_class = "For" in architectures
    datasets = [name.split("/", 3)[3].partition("@")[0] for name in metadata.data_names if name.startswith("hf://")]
    front_matter = {
        "library_name": (architectures and spec.library_name) or ("transformers" if has_task_class else "minibert"),
        "pipeline_tag": spec.pipeline_tag,
        "base_model": metadata.base_model,
        "datasets": datasets,
        "license": license,
        "language": language,
        "tags": ["minibert"],
    }
    lines = ["---", *(f"{key}: {json.dumps(value)}" for key, value in front_matter.items() if value), "---", ""]
    lines += describe_training(metadata, task, spec, model_name)
    lines += [
        "## Use",
        "",
        "```python",
        "import minibert",
        "",
        f"minibert.load({json.dumps(model_name)}).{spec.usage}",
        "```",
        "",
    ]
    if architectures:
        body = (
            spec.render_snippet(metadata)
            if spec.render_snippet and (has_task_class or spec.library_name)
            else ENCODER_SNIPPET
        )
        requirement = ", text must first be cleaned as it was in training" if metadata.clean else ""
        lines += [f"Without minibert{requirement}:", "", "```python"]
        lines += [render_snippet(metadata, body, model_name) + "```", ""]
    if metrics := filesystem.read_json_or_empty(directory / METRICS_FILE):
        lines += ["## Scores on training data" if metadata.validated_on_training_data else "## Validation scores", ""]
        lines += [line for table in build_metric_tables(metrics) for line in render_table(table)]
    if (directory / METRICS_PLOT_FILE).exists():
        key = [[alias, name] for name, alias in number_undrawable_labels(metrics).items()]
        lines += [f"![]({METRICS_PLOT_FILE})", "", *(render_table([["In the figure", "Name"], *key]) if key else [])]
    if (directory / TRAINING_PLOT_FILE).exists():
        lines += [f"![]({TRAINING_PLOT_FILE})", ""]
    lines += render_section("Data", metadata.counts)
    lines += render_section("Settings", metadata.settings | {"clean": metadata.clean or None})
    return "\n".join(lines)
