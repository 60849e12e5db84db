"""Training a masked language model."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from minibert.artifacts import ArtifactDirectory
from minibert.backend.device import Backend, resolve_device
from minibert.console import print_notice
from minibert.data import masking
from minibert.data.batch import IGNORE_INDEX, Batch, to_index_tensor
from minibert.data.corpus import Corpus, open_corpus
from minibert.data.sampling import sample_by_hash
from minibert.data.sources import Source
from minibert.data.token_cache import CorpusDataset, ExampleBuilder, TokenizedDataset
from minibert.hashing import UINT32_MASK, hash32, stable_hash
from minibert.heads import MASKED_LM, has_head
from minibert.layout import VALIDATION_FILE
from minibert.pretrained import Pretrained
from minibert.settings.options import format_flag
from minibert.tasks.base import Stage, Task
from minibert.tasks.mlm.metrics import predict_masked_tokens
from minibert.tasks.mlm.model import MaskedLM
from minibert.tasks.mlm.recipe import DENSE, STANDARD, choose_recipe, measure_base_loss
from minibert.tasks.mlm.spec import DEFAULT_MAX_LENGTH, MlmSettings
from minibert.tokenizer.adaptation import measure_coverage
from minibert.tokenizer.cleaning import Cleaner
from minibert.tokenizer.counting import CorpusStatistics
from minibert.training.objective import Evaluation, Objective
from minibert.training.trainer import TrainingContext

CALIBRATION_TOKENS = 1024


class MlmObjective(Objective):
    model: MaskedLM

    def __init__(
        self,
        model: MaskedLM,
        settings: MlmSettings,
        backend: Backend,
        train: TokenizedDataset,
        validation_texts: Sequence[str],
    ) -> None:
        self.model = model
        self.settings = settings
        self.backend = backend
        self.train = train
        self.tokenizer = train.builder.tokenizer
        self.validation = train.builder.build_dataset(validation_texts)
        self.example_count = len(train)
        self.mean_length = len(train.ids) / len(train) + 2
        self.has_validation_set = bool(validation_texts)
        is_replacement = ~self.tokenizer.is_special  # a masked position may show one of these at random
        if settings.uses_compact_vocabulary:
            is_replacement &= self.token_counts > 0
        self.replacement_ids = to_index_tensor(np.flatnonzero(is_replacement), backend.device)

    @cached_property
    def token_counts(self) -> np.ndarray:
        return self.train.count_tokens()

    def build_batch(self, indices: np.ndarray, epoch: int) -> Batch:
        tokenizer = self.tokenizer
        settings = self.settings
        ids, lengths = self.train.get_examples(indices)
        word_starts = tokenizer.find_word_starts(ids) if settings.whole_word else None
        keys = hash32(stable_hash("mask", settings.seed, epoch) & UINT32_MASK, indices)
        return masking.build_masked_batch(
            ids,
            lengths,
            ~tokenizer.is_special[ids],
            word_starts,
            keys,
            settings.mask_rate,
            self.replacement_ids,
            tokenizer.mask_id,
            self.backend.mask_tokens,
        )

    def compute_loss(self, batch: Batch) -> Tensor:
        hidden = self.model.bert.forward_packed(batch.sequences, batch.output_indices)
        return self.model.head.compute_loss(self.model.bert, hidden, batch.labels["token"])[None]

    def evaluate(self, step: int) -> Evaluation:
        predictions = predict_masked_tokens(
            self.model, self.validation, self.settings.mask_rate, self.settings.whole_word
        )
        return Evaluation({"loss": predictions.loss, "accuracy": predictions.accuracy}, -predictions.loss)

    def list_token_ids(self) -> np.ndarray:
        return np.flatnonzero(self.token_counts)

    def map_token_ids(self, batch: Batch, row_by_token: Tensor) -> Batch:
        labels = batch.labels["token"]
        rows = torch.where(labels == IGNORE_INDEX, labels, row_by_token[labels.clamp(min=0)])
        return replace(super().map_token_ids(batch, row_by_token), labels={"token": rows})

    def calibrate_frozen_tokens(self, is_trained: Tensor) -> None:
        """Shift the frozen tokens' biases together, so that they get the probability of an unseen token.

        The compact softmax never saw them, so their logits have drifted against the others. Their expected mass is
        the Good-Turing estimate: the fraction of the corpus's tokens that occur once.
        """
        expected_mass = max(int((self.token_counts == 1).sum()), 1) / (len(self.train.ids) + 1)
        sample_size = min(max(int(CALIBRATION_TOKENS / self.mean_length), 1), self.example_count)
        batch = self.build_batch(np.arange(sample_size) * (self.example_count // sample_size), 0)
        logits = self.model(batch)["token"][batch.labels["token"] != IGNORE_INDEX].float()
        if not len(logits):
            return
        log_odds = logits[:, ~is_trained].logsumexp(1) - logits[:, is_trained].logsumexp(1)
        shifts = torch.linspace(-30, 30, 3001, device=logits.device)
        masses = torch.sigmoid(log_odds + shifts[:, None]).mean(1)
        self.model.head.bias[~is_trained] += shifts[(masses - expected_mass).abs().argmin()]


class MlmTask(Task):
    model_class = MaskedLM

    def load_dataset(self, cleaner: Cleaner, artifacts: ArtifactDirectory) -> CorpusDataset:
        corpus = open_corpus(self.sources["data"], self.settings, cleaner)
        validation = (
            replace(corpus, sources=self.sources["eval_data"], counts=Counter()) if self.settings.eval_data else None
        )
        self.dataset = CorpusDataset(artifacts, corpus, validation, self.settings.eval_share)
        return self.dataset

    def choose_settings(self, pretrained: Pretrained, statistics: CorpusStatistics) -> dict[str, Any]:
        settings = self.settings
        open_names = [name for name in DENSE if getattr(settings, name) is None]
        if not (open_names and settings.auto_recipe and has_head(pretrained, MASKED_LM)):
            return {name: STANDARD[name] for name in open_names if name in STANDARD}
        coverage = measure_coverage(pretrained.tokenizer, statistics)
        recipe = choose_recipe(
            coverage.word_count,
            coverage.unknown_word_count / max(coverage.word_count, 1),
            lambda: measure_base_loss(pretrained, self.dataset.sample_texts(), resolve_device(settings.device)),
        )
        has_final_vocabulary = settings.keep_vocab or pretrained.metadata.task == "vocab"
        values = recipe.values | ({"add": 0} if has_final_vocabulary else {})
        chosen = {name: values[name] for name in open_names if name in values}
        if chosen:
            flags = " ".join(f"{format_flag(name)} {value:g}" for name, value in chosen.items())
            print_notice(f"Chose {flags}, because {recipe.reason}.")
        return chosen

    def open_base_model(self, address: str) -> Pretrained:
        size = self.settings.from_scratch
        return Pretrained.from_scratch(address, size) if size else Pretrained.open(address)

    def estimate_step_tokens(self, text_length: float) -> float:
        max_length = self.settings.max_length or DEFAULT_MAX_LENGTH
        return super().estimate_step_tokens(
            max_length if self.settings.layout == "blocks" else min(text_length, max_length)
        )

    def create_model(self, pretrained: Pretrained, stage: Stage) -> MaskedLM:
        return MaskedLM(pretrained)

    def create_objective(
        self, model: MaskedLM, pretrained: Pretrained, stage: Stage, context: TrainingContext
    ) -> MlmObjective:
        settings: MlmSettings = stage.settings
        dataset: CorpusDataset = stage.split
        max_length = pretrained.resolve_length(settings.max_length, DEFAULT_MAX_LENGTH, "--max-length")
        builder = ExampleBuilder(pretrained.tokenizer, settings.layout == "blocks", max_length)
        train = dataset.open_cache(context.world.run_on_main_rank(partial(dataset.build_cache, builder)), builder)
        validation = Corpus(
            [Source(dataset.validation_path, VALIDATION_FILE)], dataset.corpus.cleaner, chat=settings.chat
        )
        is_empty = not dataset.validation_path.stat().st_size
        sample = [] if is_empty else sample_by_hash(validation, settings.eval_sample, lambda text: text.raw)
        return MlmObjective(model, settings, context.backend, train, [text.clean for text in sample])

    def count_data(self, objective: MlmObjective, stage: Stage) -> dict[str, Any]:
        return stage.split.counts
