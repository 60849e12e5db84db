"""A dependency parser on each word's pieces and affixes.

B is the number of sentences, and L the number of slots in each: the root, the words, then at least one of padding.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from minibert.data.batch import Batch, batch_by_token_budget, collate_packed, to_index_tensor
from minibert.data.conllu import ConlluSentence
from minibert.data.windows import EncodedDocument, WindowEncoder
from minibert.heads import TOKEN_CLASSIFICATION, TokenClassificationHead, apply_dropout, has_head
from minibert.model import to_hf_state_dict
from minibert.pretrained import Pretrained
from minibert.task_model import TaskModel, copy_shared_classes
from minibert.tasks.parse.affixes import AFFIX_COUNT, AffixNetwork, hash_affixes
from minibert.tasks.parse.head import ParserHead, ParserMetadata
from minibert.tasks.parse.spanning_tree import find_best_tree
from minibert.tasks.parse.spec import ParseSettings
from minibert.tasks.parse.treebank import get_forms
from minibert.tasks.word_pooling import average_pieces
from minibert.tokenizer.base import BoundedCache
from minibert.tokenizer.cleaning import Cleaner

HEAD_DROPOUT = 0.33
MAX_AFFIX_SIZE = 256
AFFIX_LR_FACTOR = 2.0
AFFIX_WEIGHT = 0.5
SLOT_MULTIPLE = 16  # L is rounded up, so that CUDA graphs see few shapes


@dataclass(kw_only=True)
class ParseBatch(Batch):
    word_offsets: Tensor  # [B, L]: each slot's first piece among the outputs
    word_counts: Tensor  # [B]
    affix_ids: Tensor  # [B, L, AFFIX_COUNT]


@dataclass(frozen=True)
class EncodedSentence(EncodedDocument):
    affix_ids: np.ndarray  # [words, AFFIX_COUNT]


class ParseEncoder(WindowEncoder):
    def __init__(self, pretrained: Pretrained, device: torch.device) -> None:
        cleaner = Cleaner(pretrained.metadata.clean)
        super().__init__(pretrained.tokenizer, cleaner, pretrained.config.max_length, 0, "mean", device)
        self.affix_ids_by_word = BoundedCache(lambda word: hash_affixes(cleaner(word)))

    def encode(self, words: Sequence[str]) -> EncodedSentence:
        affix_ids = np.array([self.affix_ids_by_word[word] for word in words], np.int32)
        return EncodedSentence(**vars(super().encode(words)), affix_ids=affix_ids)


def collate_sentences(encoder: ParseEncoder, sentences: Sequence[EncodedSentence]) -> ParseBatch:
    """A sentence that is too long for the encoder is cut into equal windows. Its first [CLS] stands for the root."""
    word_counts = [len(sentence.word_starts) for sentence in sentences]
    slot_count = -(-(max(word_counts) + 2) // SLOT_MULTIPLE) * SLOT_MULTIPLE
    word_offsets = np.zeros((len(sentences), slot_count), np.int64)
    affix_ids = np.zeros((len(sentences), slot_count, AFFIX_COUNT), np.int64)
    sequences = []
    output_positions = []
    offset = 0
    for offsets, affixes, sentence in zip(word_offsets, affix_ids, sentences):
        affixes[1 : len(sentence.affix_ids) + 1] = sentence.affix_ids
        for index, ids in enumerate(np.array_split(sentence.ids, -(-len(sentence.ids) // encoder.max_content_tokens))):
            sequences.append(encoder.add_special_tokens(ids))
            output_positions.append(np.arange(int(index > 0), len(ids) + 1))
        offsets[0] = offset
        offsets[1 : len(sentence.word_starts) + 1] = offset + 1 + sentence.word_starts
        offset += 1 + len(sentence.ids)
        offsets[len(sentence.word_starts) + 1 :] = offset
    batch = collate_packed(sequences, output_positions, encoder.device)
    return ParseBatch(
        batch.sequences,
        batch.output_indices,
        word_offsets=to_index_tensor(word_offsets, encoder.device),
        word_counts=to_index_tensor(word_counts, encoder.device),
        affix_ids=to_index_tensor(affix_ids, encoder.device),
    )


class HeadInput(NamedTuple):
    head: ParserHead
    words: Tensor  # [B, L, H]
    weight: float  # of the head's logits in prediction


class Parser(TaskModel):
    """Two heads that train independently: one on the encoder's pieces, and one on the words' affixes.

    With one head on both inputs, the affixes would fit the training data first, and leave the encoder undertrained.
    """

    def __init__(self, pretrained: Pretrained, metadata: ParserMetadata, settings: ParseSettings) -> None:
        super().__init__(pretrained)
        self.metadata = metadata
        self.head_lr_scale = settings.head_lr_scale
        dropout = 0.0 if settings.dropout == 0 else HEAD_DROPOUT
        affix_size = min(2 * pretrained.config.hidden_size, MAX_AFFIX_SIZE)
        self.head = ParserHead(pretrained.config.hidden_size, metadata, dropout)
        self.affixes = AffixNetwork(affix_size, dropout)
        self.affix_head = ParserHead(affix_size, metadata, dropout)

    @classmethod
    def from_pretrained(cls, pretrained: Pretrained) -> Self:
        settings = pretrained.metadata.parse_training_settings(ParseSettings, "parse")
        model = cls(pretrained, pretrained.metadata.parse_extra(ParserMetadata), settings)
        pretrained.checkpoint.load_into(model.get_saved_layers(), {}, pretrained.checkpoint.head)
        return model

    def inherit_head(self, pretrained: Pretrained) -> None:
        """Keep a parser's layers and shared classes, or a tagger's shared classes."""
        if has_head(pretrained, TOKEN_CLASSIFICATION):
            tagger = TokenClassificationHead(pretrained, pretrained.class_names, trained=True)
            copy_shared_classes(self.head.tags, self.metadata.tags, tagger, pretrained.class_names)
        if pretrained.metadata.task == "parse":
            source = Parser.from_pretrained(pretrained)
            self.head.copy_from(source.head)
            self.affixes.load_state_dict(source.affixes.state_dict())
            self.affix_head.copy_from(source.affix_head)

    def get_saved_layers(self) -> nn.Module:
        """Return the parser's own layers under the names that their tensors have in a checkpoint."""
        return nn.ModuleDict({"parser": self.head, "affixes": self.affixes, "affix_parser": self.affix_head})

    def get_extra_metadata(self) -> dict[str, Any]:
        return asdict(self.metadata)

    def get_lr_scales(self) -> dict[str, float]:
        factors = {"head": 1.0, "affixes": AFFIX_LR_FACTOR, "affix_head": AFFIX_LR_FACTOR}
        return {
            name: self.head_lr_scale * factor
            for prefix, factor in factors.items()
            for name, _ in self.get_submodule(prefix).named_parameters(prefix)
        }

    def save(self, pretrained: Pretrained, directory: Path) -> None:
        pretrained.save(directory, self.bert, "Model", to_hf_state_dict(self.get_saved_layers(), {}))

    def forward(self, batch: ParseBatch) -> list[HeadInput]:
        return [
            HeadInput(self.head, self.encode_pieces(batch), 1.0),
            HeadInput(self.affix_head, self.affixes(batch.affix_ids, batch.word_counts), AFFIX_WEIGHT),
        ]

    def encode_pieces(self, batch: ParseBatch) -> Tensor:
        pieces = self.bert.forward_packed(batch.sequences, batch.output_indices)
        words = average_pieces(pieces, batch.word_offsets.flatten()).to(self.head.tags.weight.dtype)
        return apply_dropout(self.bert, words).unflatten(0, batch.word_offsets.shape)


def sum_logits(inputs: Sequence[HeadInput], score: Callable[..., Tensor], *arguments: Tensor) -> Tensor:
    """Return the weighted sum of `score(head, words, *arguments)`."""
    return torch.stack([weight * score(head, words, *arguments) for head, words, weight in inputs]).sum(0)


@torch.no_grad()
def parse_sentences(
    models: Sequence[Parser], encoder: ParseEncoder, sentences: Sequence[ConlluSentence]
) -> list[ConlluSentence]:
    """Return the sentences with the UPOS, HEAD and DEPREL that the weighted sum of all heads' logits gives."""
    tags = models[0].metadata.tags
    relations = models[0].metadata.relations
    encoded = [encoder.encode(get_forms(sentence)) for sentence in sentences]
    results = list(sentences)
    for indices in batch_by_token_budget([len(sentence.ids) + 2 for sentence in encoded], encoder.device):
        batch = collate_sentences(encoder, [encoded[index] for index in indices])
        inputs = [head_input for model in models for head_input in model(batch)]
        arc_logits = sum_logits(inputs, ParserHead.score_arcs, batch.word_counts)
        heads = np.zeros(batch.word_offsets.shape, np.int64)
        for row, logits, index in zip(heads, arc_logits.cpu().numpy(), indices):
            size = len(sentences[index].words) + 1
            row[1:size] = find_best_tree(logits[:size, :size])
        head_indices = to_index_tensor(heads, encoder.device)
        relation_logits = sum_logits(inputs, ParserHead.score_relations, head_indices)
        tag_logits = sum_logits(inputs, ParserHead.score_tags)
        for index, *rows in zip(indices, tag_logits.argmax(2).tolist(), heads, relation_logits.argmax(2).tolist()):
            fields = [{"upos": tags[t], "head": str(h), "deprel": relations[r]} for t, h, r in zip(*rows)]
            tokens = [t._replace(**fields[int(t.id)]) if t.id.isdecimal() else t for t in sentences[index].tokens]
            results[index] = replace(sentences[index], tokens=tokens)
    return results
