"""The question answerer's settings and its row in the table of tasks."""

from __future__ import annotations

from dataclasses import dataclass

from minibert.settings.options import define_option, override_default
from minibert.settings.parsers import make_choice_parser, make_number_parser, parse_natural
from minibert.settings.schema import SupervisedSettings
from minibert.tasks.spec import TaskSpec

DEFAULT_WINDOW = 384
SNIPPET = '''tokenizer = AutoTokenizer.from_pretrained(MODEL)
model = AutoModelForQuestionAnswering.from_pretrained(MODEL)


def predict(question, context):
    """Return the most probable span in the start of `context`."""
    context = clean(context)
    inputs = tokenizer(clean(question), context, truncation="only_second", return_tensors="pt")
    outputs = model(**inputs)
    indices = [index for index, sequence in enumerate(inputs.sequence_ids()) if sequence == 1]
    scores = outputs.start_logits[0, indices].softmax(0).outer(outputs.end_logits[0, indices].softmax(0)).triu()
    first, last = (inputs.token_to_chars(indices[i]) for i in divmod(int(scores.argmax()), len(indices)))
    return context[first.start : last.end]
'''


@dataclass(frozen=True)
class QaSettings(SupervisedSettings):
    """Train a model that finds the answer to a question in a context, from SQuAD-format files.

    minibert train qa --model runs/mlm --data questions.json
    """

    batch_size: int = override_default(SupervisedSettings, "batch_size", 8, "windows per step, over all devices")
    lr: float = override_default(SupervisedSettings, "lr", 1e-4)
    layer_decay: float = override_default(SupervisedSettings, "layer_decay", 0.9)
    min_steps: int = override_default(SupervisedSettings, "min_steps", 200)
    window: int | None = define_option(
        None, make_number_parser(int, 8), f"tokens per window, with the question (default: {DEFAULT_WINDOW})"
    )
    overlap: int | None = define_option(
        None, parse_natural, "context tokens that consecutive windows share (default: a third of --window)"
    )
    # A checkpoint from elsewhere gets the `format_1_value`, and so the answers that transformers gives.
    decoding: str = define_option(
        "expected-f1",
        make_choice_parser("expected-f1", "most-probable"),
        "which span is the answer",
        format_1_value="most-probable",
    )


QA = TaskSpec(
    QaSettings,
    "minibert.tasks.qa.train:QaTask",
    "minibert.tasks.qa.predictor:QaPredictor",
    methods=("answer",),
    title="question answerer",
    usage="answer(question, context)",
    pipeline_tag="question-answering",
    architecture="ForQuestionAnswering",
    render_snippet=lambda metadata: SNIPPET,
)
