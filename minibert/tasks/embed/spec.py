"""The sentence embedder's settings and its row in the table of tasks."""

from __future__ import annotations

from dataclasses import dataclass

from minibert.layout import MODULES_FILE
from minibert.settings.options import Group, define_option, override_default
from minibert.settings.parsers import make_number_parser, parse_fraction, parse_positive
from minibert.settings.schema import SupervisedSettings
from minibert.tasks.spec import TaskSpec

DEFAULT_MAX_LENGTH = 512
SNIPPET = """from sentence_transformers import SentenceTransformer
model = SentenceTransformer(MODEL)


def predict(text):
    return model.encode(clean(text))
"""


@dataclass(frozen=True)
class EmbedSettings(SupervisedSettings):
    """Train sentence embeddings on pairs of texts, such as translations or questions and answers.

    minibert train embed --model runs/mlm --data pairs.csv --text-column mari,russian
    """

    text_column: list[str] | None = override_default(
        SupervisedSettings, "text_column", None, "the two columns of a pair, such as query,answer", group=Group.MAIN
    )
    batch_size: int = override_default(
        SupervisedSettings, "batch_size", 64, "pairs per step, over all devices; each is a negative for the others"
    )
    lr: float = override_default(SupervisedSettings, "lr", 1e-4)
    eval_sample: int = override_default(SupervisedSettings, "eval_sample", 10_000)
    temperature: float = define_option(0.05, parse_positive, "the loss divides cosine similarities by this")
    margin: float = define_option(0.2, parse_fraction, "the loss subtracts this from a true pair's cosine similarity")
    max_length: int | None = define_option(
        None,
        make_number_parser(int, 3),
        f"tokens per text; the rest is truncated (default: the model's limit, or else {DEFAULT_MAX_LENGTH})",
    )


EMBED = TaskSpec(
    EmbedSettings,
    "minibert.tasks.embed.train:EmbedTask",
    "minibert.tasks.embed.predictor:EmbedPredictor",
    methods=(),  # every predictor has `embed`
    title="sentence embedder",
    usage="embed([text])",
    pipeline_tag="sentence-similarity",
    library_name="sentence-transformers",
    marker_file=MODULES_FILE,
    needs_head=False,
    render_snippet=lambda metadata: SNIPPET,
)
