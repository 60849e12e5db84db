"""Tasks on labelled examples in memory. They read and describe examples; splitting without overlap is done here."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from minibert.artifacts import ArtifactDirectory
from minibert.console import format_count, print_notice
from minibert.data.sampling import sample_by_hash
from minibert.data.sources import Source
from minibert.data.splits import compute_split_key, split_folds, split_validation
from minibert.errors import UserError
from minibert.hashing import hash_text
from minibert.layout import CACHE_DIRECTORY, VALIDATION_FILE
from minibert.tasks.base import Stage, Task
from minibert.tokenizer.cleaning import Cleaner
from minibert.tokenizer.counting import CorpusStatistics


@dataclass(frozen=True)
class ExampleSplit[E]:
    train: list[E]
    validation: list[E]
    validation_sample: list[E]  # what `--eval-sample` leaves of it
    validates_on_training_data: bool
    iter_cleaned_texts: Callable[[E], Iterable[str]]

    def collect_statistics(self) -> CorpusStatistics:
        return CorpusStatistics.from_texts(text for example in self.train for text in self.iter_cleaned_texts(example))


class SupervisedTask[E](Task):
    """`E` is the type of an example. A stage's `split` is an `ExampleSplit[E]`."""

    example_name: ClassVar[str] = "rows"
    min_validation_count: ClassVar[int] = 1
    dataset: ExampleDataset[E]

    @property
    def seeds(self) -> list[int] | None:
        return self.settings.seeds

    @property
    def refits(self) -> bool:
        return bool(self.settings.folds or (self.settings.seeds and self.tunes_decoder))

    @abstractmethod
    def read_examples(self, sources: Sequence[Source], training: bool) -> list[E]:
        """Read `--data` if `training`, and then `--eval-data`."""

    @abstractmethod
    def get_texts(self, example: E) -> Sequence[str]:
        """Return the texts that the model reads, before cleaning."""

    @abstractmethod
    def to_row(self, example: E) -> dict[str, Any]:
        """Return the example as a JSON row that the task's predictor can score."""

    def hash_example(self, example: E, cleaner: Cleaner) -> int:
        """Return the key that keeps duplicates on one side of a split. The lowest keys are validated on."""
        return compute_split_key(hash_text("\t".join(map(cleaner, self.get_texts(example)))))

    def get_sample_key(self, example: E) -> object:
        """Return what decides whether `--eval-sample` takes the example. The predictor must sample by the same."""
        return tuple(self.get_texts(example))

    def get_stratum(self, example: E) -> tuple[Any, ...]:
        """Return what each side of a split gets its fraction of, such as the label."""
        return ()

    def to_validation_files(self, examples: Sequence[E]) -> dict[str, list[dict[str, Any]]]:
        return {VALIDATION_FILE: list(map(self.to_row, examples))}

    def count_data(self, objective: Any, stage: Stage) -> dict[str, Any]:
        name = self.example_name
        return {f"training {name}": len(stage.split.train), f"validation {name}": len(stage.split.validation)}

    def load_dataset(self, cleaner: Cleaner, artifacts: ArtifactDirectory) -> ExampleDataset[E]:
        self.dataset = ExampleDataset(self, cleaner)
        return self.dataset


class ExampleDataset[E]:
    """A task's examples, with no text on both sides of any split."""

    def __init__(self, task: SupervisedTask[E], cleaner: Cleaner) -> None:
        self.task = task
        self.cleaner = cleaner
        settings = task.settings
        self.examples = task.read_examples(task.sources["data"], training=True)
        self.keys = [task.hash_example(example, cleaner) for example in self.examples]
        self.eval_examples = task.read_examples(task.sources["eval_data"], training=False) if settings.eval_data else []
        self.eval_is_trained_on = self.remove_overlap()
        self.validates_on_eval_data = bool(self.eval_examples) and not (task.tunes_decoder or settings.folds)
        self.folds = [] if self.validates_on_eval_data else self.split_examples()  # example indices
        self.fold_count = len(self.folds) or int(self.validates_on_eval_data)

    def remove_overlap(self) -> bool:
        """Drop the training examples that are in `--eval-data`. Returns whether any are trained on even so."""
        eval_keys = {self.task.hash_example(example, self.cleaner) for example in self.eval_examples}
        indices = [index for index, key in enumerate(self.keys) if key not in eval_keys]
        overlap_count = len(self.keys) - len(indices)
        description = format_count(overlap_count, f"training {self.task.example_name.removesuffix('s')}")
        if overlap_count and (not indices or self.task.settings.train_on_overlap):
            print_notice(f"--eval-data repeats {description}, so its scores say little about new text.")
            return True
        if overlap_count:
            print_notice(f"Left out {description} whose text is in --eval-data.")
            self.examples = [self.examples[index] for index in indices]
            self.keys = [self.keys[index] for index in indices]
        return False

    def split_examples(self) -> list[list[int]]:
        """Return the example indices of each fold, or of the one validation set."""
        task = self.task
        settings = task.settings
        distinct_count = len(set(self.keys))
        if distinct_count < (settings.folds or (2 if settings.eval_share else 0)):
            raise UserError(
                f"{task.sources['data'][0].name} has {format_count(distinct_count, 'group')} of {task.example_name} "
                "with no text in common, too few to validate on some; add more, "
                "or pass --eval-share 0 and no --folds"
            )
        strata = self.list_strata()
        if settings.folds:
            return split_folds(self.keys, strata, settings.folds)
        min_count = task.min_validation_count if settings.eval_share else 0
        indices = split_validation(self.keys, strata, settings.eval_share, min_count)
        return [indices] if indices else []

    def list_strata(self) -> list[Any]:
        return list(map(self.task.get_stratum, self.examples))

    def get_split(self, fold: int | None) -> ExampleSplit[E]:
        uses_eval_data = fold is not None and self.validates_on_eval_data
        indices = [] if fold is None or uses_eval_data else self.folds[fold]
        excluded = set(indices)
        train = [example for index, example in enumerate(self.examples) if index not in excluded]
        validation = self.eval_examples if uses_eval_data else [self.examples[index] for index in indices]
        sample_size = 0 if self.task.tunes_decoder else self.task.settings.eval_sample
        sample = sample_by_hash(validation, sample_size, self.task.get_sample_key)
        return ExampleSplit(train, validation, sample, self.eval_is_trained_on, self.iter_cleaned_texts)

    def sample_texts(self) -> list[str]:
        return [" ".join(self.task.get_texts(example)) for example in self.examples[:: len(self.examples) // 256 + 1]]

    def iter_cleaned_texts(self, example: E) -> Iterable[str]:
        return map(self.cleaner, self.task.get_texts(example))

    def write_validation_set(self, artifacts: ArtifactDirectory) -> None:
        """The final models of a run that refits have trained on every fold, so only `--eval-data` can score them."""
        has_holdout = self.folds and not self.task.refits
        examples = self.eval_examples or (self.get_split(0).validation if has_holdout else [])
        for name, rows in self.task.to_validation_files(examples).items():
            artifacts.write_jsonl(artifacts.root / CACHE_DIRECTORY / name, rows)
