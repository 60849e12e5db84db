"""Training a parser."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from minibert.data.batch import IGNORE_INDEX, batch_by_token_budget, to_index_tensor
from minibert.data.conllu import ConlluSentence
from minibert.data.sources import Source
from minibert.data.tagged_documents import convert_conllu_sentence
from minibert.errors import UserError
from minibert.hashing import stable_hash
from minibert.model import to_device
from minibert.pretrained import Pretrained
from minibert.tasks.base import Stage
from minibert.tasks.parse import treebank
from minibert.tasks.parse.head import ParserHead, ParserMetadata
from minibert.tasks.parse.model import (
    EncodedSentence,
    ParseBatch,
    ParseEncoder,
    Parser,
    collate_sentences,
    parse_sentences,
)
from minibert.tasks.parse.spec import MAX_EPOCHS, MIN_EPOCHS, ParseSettings
from minibert.tasks.supervised import SupervisedTask
from minibert.tasks.word_splitting import WordSplitter
from minibert.training.objective import Evaluation, Objective
from minibert.training.trainer import TrainingContext


def compute_parser_loss(model: Parser, batch: ParseBatch, settings: ParseSettings) -> Tensor:
    return torch.stack([compute_head_loss(head, words, batch, settings) for head, words, _ in model(batch)]).sum()


def compute_head_loss(head: ParserHead, words: Tensor, batch: ParseBatch, settings: ParseSettings) -> Tensor:
    """Return the sum of each word's losses on its head, its relation, its part of speech and its features."""
    labels = batch.labels

    def compute_cross_entropy(logits: Tensor, name: str) -> Tensor:
        return F.cross_entropy(logits.flatten(0, 1), labels[name].flatten(), reduction="sum")

    loss = compute_cross_entropy(head.score_arcs(words, batch.word_counts), "head")
    loss = loss + compute_cross_entropy(head.score_relations(words, labels["head"].clamp(min=0)), "relation")
    loss = loss + settings.tag_weight * compute_cross_entropy(head.score_tags(words), "tag")
    if not head.features:
        return loss
    weights = settings.feature_weight * (labels["head"] != IGNORE_INDEX)[..., None]
    logits = head.features(words).float()
    return loss + F.binary_cross_entropy_with_logits(logits, labels["features"], weights, reduction="sum")


class ParseObjective(Objective):
    model: Parser

    def __init__(self, model: Parser, pretrained: Pretrained, stage: Stage, context: TrainingContext) -> None:
        self.model = model
        self.settings: ParseSettings = stage.settings
        self.encoder = ParseEncoder(pretrained, context.backend.device)
        self.sentences: list[ConlluSentence] = stage.split.train
        self.validation: list[ConlluSentence] = stage.split.validation_sample
        self.encoded = [self.encoder.encode(treebank.get_forms(sentence)) for sentence in self.sentences]
        self.example_count = len(self.sentences)
        self.mean_length = float(np.mean([len(sentence.ids) + 2 for sentence in self.encoded]))
        self.has_validation_set = bool(self.validation)
        metadata = model.metadata
        root_count = len(metadata.root_relations)
        self.relation_ids = {(index < root_count, name): index for index, name in enumerate(metadata.relations)}
        self.tag_ids = {name: index for index, name in enumerate(metadata.tags)}
        self.feature_ids = {name: index for index, name in enumerate(metadata.features)}

    def build_batch(self, indices: np.ndarray, epoch: int) -> ParseBatch:
        masked = []
        for index in indices:
            ids = self.encoded[index].ids
            draws = np.random.default_rng(stable_hash("mask", self.settings.seed, epoch, index)).random(len(ids))
            masked_ids = np.where(draws < self.settings.mask_rate, self.encoder.tokenizer.mask_id, ids)
            masked.append(replace(self.encoded[index], ids=masked_ids))
        return self.collate_labelled([self.sentences[index] for index in indices], masked)

    def collate_labelled(self, sentences: Sequence[ConlluSentence], encoded: Sequence[EncodedSentence]) -> ParseBatch:
        """Return a batch with the labels `head`, `relation` and `tag` [B, L], and `features` [B, L, features]."""
        batch = collate_sentences(self.encoder, encoded)
        labels = np.full((3, *batch.word_offsets.shape), IGNORE_INDEX)
        features = np.zeros((*batch.word_offsets.shape, len(self.feature_ids)), np.float32)
        for row, sentence in enumerate(sentences):
            for slot, word in enumerate(sentence.words, 1):
                relation_id = self.relation_ids.get((word.head == "0", word.deprel), IGNORE_INDEX)
                labels[:, row, slot] = int(word.head), relation_id, self.tag_ids.get(word.upos, IGNORE_INDEX)
                for feature in self.feature_ids.keys() & word.feats.split("|"):
                    features[row, slot, self.feature_ids[feature]] = 1
        batch.labels = dict(zip(("head", "relation", "tag"), to_index_tensor(labels, self.encoder.device)))
        if self.feature_ids:
            batch.labels["features"] = to_device(torch.from_numpy(features), self.encoder.device)
        return batch

    def compute_loss(self, batch: Any) -> Tensor:
        return compute_parser_loss(self.model, batch, self.settings)[None]

    def count_targets(self, batch: Any) -> Tensor:
        return batch.word_counts.sum()[None]

    def pad_outputs(self, batch: Any, output_count: int) -> ParseBatch:
        """The added outputs fall into the last slot, which is padding."""
        return batch.pad_output_indices(output_count)

    def list_token_ids(self) -> np.ndarray:
        return np.concatenate([sentence.ids for sentence in self.encoded])

    def evaluate(self, step: int) -> Evaluation:
        sentences = self.validation
        encoded = [self.encoder.encode(treebank.get_forms(sentence)) for sentence in sentences]
        loss = 0.0
        for indices in batch_by_token_budget([len(sentence.ids) + 2 for sentence in encoded], self.encoder.device):
            batch = self.collate_labelled([sentences[i] for i in indices], [encoded[i] for i in indices])
            loss += self.compute_loss(batch).item()
        metrics = treebank.compute_scores(sentences, parse_sentences([self.model], self.encoder, sentences)).metrics
        return Evaluation.from_metric({"loss": loss / sum(len(s.words) for s in sentences)} | metrics, "las")


class ParseTask(SupervisedTask[ConlluSentence]):
    model_class = Parser
    example_name = "sentences"

    def read_examples(self, sources: Sequence[Source], training: bool) -> list[ConlluSentence]:
        return treebank.read_treebank(sources)

    def get_texts(self, example: ConlluSentence) -> Sequence[str]:
        return treebank.get_forms(example)

    def to_row(self, example: ConlluSentence) -> dict[str, Any]:
        return treebank.to_row(example)

    def create_model(self, pretrained: Pretrained, stage: Stage) -> Parser:
        words = [word for sentence in stage.split.train for word in sentence.words]
        features = {feature for word in words for feature in word.feats.split("|")} - {"_"}
        metadata = ParserMetadata(
            tags=sorted({word.upos for word in words} - {"_"}) or ["_"],
            root_relations=sorted({word.deprel for word in words if word.head == "0"}),
            word_relations=sorted({word.deprel for word in words if word.head != "0"}),
            features=sorted(features) if stage.settings.feature_weight else [],
            word_splitter=WordSplitter.from_documents(map(convert_conllu_sentence, stage.split.train)),
        )
        if not (metadata.root_relations and metadata.word_relations):
            raise UserError(
                f"{self.sources['data'][0].name} needs words with the HEAD 0 and words with another; check it"
            )
        return Parser(pretrained, metadata, stage.settings)

    def create_objective(
        self, model: Parser, pretrained: Pretrained, stage: Stage, context: TrainingContext
    ) -> ParseObjective:
        return ParseObjective(model, pretrained, stage, context)

    def complete_settings(self, settings: ParseSettings, objective: ParseObjective) -> ParseSettings:
        """All folds get the same number of epochs, so it follows from the whole data set."""
        epochs = round(settings.min_steps * settings.batch_size / len(self.dataset.examples))
        return replace(settings, epochs=settings.epochs or min(max(epochs, MIN_EPOCHS), MAX_EPOCHS))
