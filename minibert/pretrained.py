"""A model as minibert uses it: a checkpoint, its tokenizer, and the metadata in its `config.json`."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from minibert import hub, modernbert  # noqa: F401  (importing modernbert registers its family)
from minibert.errors import UserError
from minibert.layout import CHECKPOINTS_DIRECTORY, CONFIG_FILE, TOKEN_IDS_FILE, WEIGHTS_FILE
from minibert.manifest import resolve_first_member
from minibert.metadata import ModelMetadata, read_metadata
from minibert.model import FAMILIES, Bert, BertConfig, Checkpoint
from minibert.pretrained_tokenizer import load_tokenizer
from minibert.tokenizer import adaptation
from minibert.tokenizer.base import Tokenizer
from minibert.tokenizer.serialization import save_tokenizer

FROM_SCRATCH_SIZES = {"tiny": (2, 128, 2), "small": (4, 512, 8), "base": (12, 768, 12)}  # layers, hidden size, heads


@dataclass(frozen=True)
class Pretrained:
    checkpoint: Checkpoint
    tokenizer: Tokenizer
    metadata: ModelMetadata

    @property
    def config(self) -> BertConfig:
        return self.checkpoint.config

    @property
    def class_names(self) -> list[str]:
        """As transformers reads them: two classes, unless `config.json` says otherwise."""
        names = self.config.extra.get("id2label") or {}
        class_count = len(names) or self.config.extra.get("num_labels", 2)
        return [names.get(str(index), f"LABEL_{index}") for index in range(class_count)]

    @classmethod
    def open(
        cls,
        source: str | Path,
        tokenizer: Tokenizer | None = None,
        open_complete_model: Callable[[Pretrained], Pretrained] | None = None,
    ) -> Pretrained:
        """Read a Hub name or a directory; of an ensemble, the first model. Pass `tokenizer` if it is already loaded.

        A compact checkpoint takes its other rows from the model that `open_complete_model` returns for it, which is by
        default the best model of its run.
        """
        source = resolve_first_member(source)
        tokenizer = tokenizer or load_tokenizer(source)
        metadata = read_metadata(source)
        directory = hub.resolve_weights_directory(source)
        if metadata.task == "vocab" and not (directory / WEIGHTS_FILE).exists():
            raise UserError(f"{source} is a vocabulary without weights; train one with: mlm --from-scratch small")
        checkpoint = replace(Checkpoint.read(directory), source=str(source))
        if len(tokenizer) > checkpoint.config.vocab_size:
            raise UserError(
                f"{source}: the tokenizer has {len(tokenizer):,} tokens and the model only "
                f"{checkpoint.config.vocab_size:,} embeddings; use the tokenizer that it was trained with"
            )
        pretrained = cls(checkpoint, tokenizer, metadata)
        if (token_ids_path := directory / TOKEN_IDS_FILE).exists():
            complete = (open_complete_model or open_best_model)(pretrained)
            expand_tables(checkpoint, complete.checkpoint, torch.from_numpy(np.load(token_ids_path)))
        return pretrained

    @classmethod
    def from_scratch(cls, source: str | Path, size: str) -> Pretrained:
        """Return a model without weights, for the tokenizer at `source`, of the family that its config names."""
        tokenizer = load_tokenizer(source)
        config_path = hub.resolve_model_directory(resolve_first_member(source)) / CONFIG_FILE
        model_type = BertConfig.read(config_path).model_type if config_path.exists() else "bert"
        defaults = BertConfig(model_type=model_type, **FAMILIES[model_type].defaults)
        layer_count, hidden_size, head_count = FROM_SCRATCH_SIZES[size]
        config = replace(
            defaults,
            vocab_size=len(tokenizer),
            hidden_size=hidden_size,
            embedding_size=hidden_size if defaults.embedding_size else 0,
            num_hidden_layers=layer_count,
            num_attention_heads=head_count,
            intermediate_size=hidden_size * defaults.intermediate_size // defaults.hidden_size,
            pad_token_id=tokenizer.pad_id,
            extra=dict.fromkeys(["bos_token_id", "cls_token_id"], tokenizer.cls_id)
            | dict.fromkeys(["eos_token_id", "sep_token_id"], tokenizer.sep_id),
        )
        config = replace(config, max_position_embeddings=defaults.max_position_embeddings + config.first_position)
        return cls(Checkpoint(str(source), config, {}, {}), tokenizer, ModelMetadata(clean=read_metadata(source).clean))

    def with_config(self, **changes: Any) -> Pretrained:
        return replace(self, checkpoint=replace(self.checkpoint, config=replace(self.config, **changes)))

    def build_encoder(self) -> Bert:
        """Return the checkpoint's encoder, or one with random weights if it has none."""
        return Bert.from_checkpoint(self.checkpoint) if self.checkpoint.encoder else Bert(self.config, pooler=False)

    def release_tensors(self) -> None:
        """Free the checkpoint's tensors, once training has its own copies."""
        self.checkpoint.encoder.clear()
        self.checkpoint.head.clear()

    def with_tokenizer(self, tokenizer: Tokenizer) -> Pretrained:
        """Return this model over another vocabulary. A token's row is the mean of its old tokenization's rows."""
        if tokenizer is self.tokenizer:
            return self
        source_ids = adaptation.map_to_source_ids(self.tokenizer, tokenizer)
        flat_ids = torch.tensor(list(chain.from_iterable(source_ids)))
        offsets = torch.tensor([0, *map(len, source_ids[:-1])]).cumsum(0)

        def remap_rows(table: Tensor) -> Tensor:
            rows = F.embedding_bag(flat_ids, table.float().reshape(len(table), -1), offsets, mode="mean")
            return rows.view(-1, *table.shape[1:])

        checkpoint = self.checkpoint
        encoder = dict(checkpoint.encoder)
        if encoder:
            self.build_encoder()  # rejects a wrong shape while the message can still name the original one
            encoder[checkpoint.word_embeddings_key] = remap_rows(encoder[checkpoint.word_embeddings_key])
        decoder = self.config.family.decoder
        # The output bias belongs to the decoder, to the module that contains it, or to both.
        per_token_keys = (f"{decoder}.weight", f"{decoder}.bias", f"{decoder.rpartition('.')[0]}.bias")
        head = {key: remap_rows(tensor) if key in per_token_keys else tensor for key, tensor in checkpoint.head.items()}
        config = remap_token_ids(self.config, self.tokenizer, tokenizer)
        return replace(self, checkpoint=Checkpoint(checkpoint.source, config, encoder, head), tokenizer=tokenizer)

    def resolve_length(self, requested: int | None, default: int, flag: str) -> int:
        """Return the `requested` value of `flag`, or else `default` capped at the model's maximum length."""
        max_length = self.config.max_length
        if requested and requested > max_length:
            raise UserError(f"{flag} {requested} is more than the model's {max_length} positions; lower it")
        return requested or min(default, max_length)

    def save(
        self,
        directory: Path,
        bert: Bert,
        architecture: str,
        head: Mapping[str, Tensor],
        class_names: Sequence[str] = (),
        **config: Any,
    ) -> None:
        """Write a model directory: the weights of `bert` and `head`, with this config, tokenizer and metadata.

        `architecture` is the suffix of transformers' class name, and `config` is added to config.json.
        """
        extra = self.config.without_task().extra | config | {"minibert": self.metadata.to_dict()}
        if class_names:
            extra["id2label"] = dict(enumerate(class_names))
            extra["label2id"] = {name: index for index, name in enumerate(class_names)}
        saved_bert = copy.copy(bert)  # it shares the weights; `bert` may be training with another dropout
        saved_bert.config = replace(self.config, extra=extra)
        saved_bert.save_pretrained(directory, architecture, head)
        save_tokenizer(self.tokenizer, directory, self.config.max_length)


def open_best_model(compact: Pretrained) -> Pretrained:
    """Return the model of the run or stage that has the `compact` checkpoint in its checkpoints directory."""
    directory = Path(compact.checkpoint.source).expanduser().absolute().parent
    if directory.name != CHECKPOINTS_DIRECTORY or not (directory.parent / WEIGHTS_FILE).exists():
        raise UserError(
            f"{compact.checkpoint.source} is a checkpoint with only the trained embeddings, and needs the "
            f"{WEIGHTS_FILE} of its run; give the run's directory"
        )
    return Pretrained.open(directory.parent, compact.tokenizer)


def expand_tables(compact: Checkpoint, complete: Checkpoint, token_ids: Tensor) -> None:
    """Replace each matrix of `compact` that has only the rows `token_ids` by one with the other rows of `complete`."""
    complete_tensors = complete.encoder | complete.head
    for tensors in (compact.encoder, compact.head):
        for name, rows in tensors.items():
            table = complete_tensors.get(name, rows)
            if rows.ndim == 2 and len(rows) == len(token_ids) and len(table) == compact.config.vocab_size:
                tensors[name] = table.float().index_copy(0, token_ids, rows)


def remap_token_ids(config: BertConfig, source: Tokenizer, target: Tokenizer) -> BertConfig:
    """Return `config` for the vocabulary of `target`: every `*_token_id` still names the token it named in `source`."""

    def remap(value: Any) -> Any:
        if isinstance(value, list):
            return [new_id for new_id in map(remap, value) if new_id is not None]
        is_token = isinstance(value, int) and 0 <= value < len(source)
        return target.ids.get(source.tokens[value]) if is_token else None

    extra = {key: remap(value) if key.endswith("_token_id") else value for key, value in config.extra.items()}
    # Where positions are counted from the padding id, changing that id would shift the position table.
    pad_token_id = config.pad_token_id if config.family.positions_follow_pad_id else target.pad_id
    return replace(config, vocab_size=len(target), pad_token_id=pad_token_id, extra=extra)
