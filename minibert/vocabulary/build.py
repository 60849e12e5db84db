"""`train vocab`: adapt a model's vocabulary to suit a corpus, or learn a new one."""

from __future__ import annotations

import shutil
from collections.abc import Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING

from minibert import filesystem, hub
from minibert.artifacts import ArtifactDirectory
from minibert.console import print_notice
from minibert.data.corpus import Corpus, open_corpus
from minibert.data.sources import Source, resolve_sources
from minibert.errors import UserError
from minibert.hashing import stable_hash
from minibert.layout import (
    CONFIG_FILE,
    INFERENCE_MANIFEST_FILE,
    MIRROR_SAVES_DIRECTORY,
    MODEL_FILES,
    RUN_STATE_FILE,
    WEIGHTS_FILE,
    list_model_files,
)
from minibert.metadata import ModelMetadata, inherit_metadata, read_architectures, read_metadata
from minibert.pretrained_tokenizer import load_tokenizer
from minibert.settings.schema import VocabSettings
from minibert.tasks.table import DEFAULT_TASK, find_task
from minibert.tokenizer import training
from minibert.tokenizer.base import Tokenizer
from minibert.tokenizer.cleaning import Cleaner
from minibert.tokenizer.serialization import save_tokenizer
from minibert.vocabulary.adaptation import adapt_vocabulary

if TYPE_CHECKING:
    from minibert.pretrained import Pretrained

# The order of the settings in the hash that existing vocabularies store.
FORMAT_1_SETTINGS = (
    "text_column",
    "encoding",
    "model",
    "clean",
    "keep_vocab",
    "add_letters",
    "chat",
    "dedupe",
    "min_words",
    "add",
    "trim",
    "new",
    "size",
)


def build_vocabulary(settings: VocabSettings) -> Path:
    """Write the vocabulary to `settings.out`, unless it was built there from the same inputs. Returns that path."""
    if not settings.data or bool(settings.new) == bool(settings.model):
        raise UserError("give --data, and either --model to adapt its vocabulary or --new bpe|wordpiece with --size")
    if bool(settings.new) != bool(settings.size) or (settings.new and (settings.add or settings.trim)):
        raise UserError("--new goes with --size, and --model with --add or --trim; pass one of these sets")
    directory = Path(settings.out).expanduser()
    if directory.is_file() or any((directory / name).exists() for name in (RUN_STATE_FILE, MIRROR_SAVES_DIRECTORY)):
        raise UserError(f"{directory} is a file, a training run or a mirror; choose another --out")
    sources = resolve_sources(settings.data, settings=settings)
    model_directory = Path(settings.model).expanduser() if settings.model else None
    if model_directory and not model_directory.is_dir():
        model_directory = None
    if model_directory and model_directory.resolve() == directory.resolve():
        raise UserError(f"--out would replace --model {settings.model}; choose another directory")
    metadata = inherit_metadata(read_metadata(settings.model) if settings.model else ModelMetadata(), "vocab", settings)
    metadata = replace(metadata, extra={"inputs": hash_inputs(settings, sources, model_directory)})

    artifacts = ArtifactDirectory(directory)
    busy_message = f"another command is writing to {directory}; wait for it, or choose another --out"
    with filesystem.lock_destination(directory, busy_message), filesystem.create_directory(directory):
        if CONFIG_FILE in artifacts.read_record() and not settings.overwrite:
            has_same_inputs = read_metadata(directory).extra.get("inputs") == metadata.extra["inputs"]
            if not has_same_inputs or artifacts.find_corrupt_model_files():
                raise UserError(f"{directory} holds another model or vocabulary; choose another --out, or --overwrite")
            print_notice(f"{directory} already holds this vocabulary.")
            return directory
        input_paths = [source.path for source in sources]
        input_paths += [model_directory / name for name in list_model_files(model_directory)] if model_directory else []
        artifacts.check_writable([*MODEL_FILES, WEIGHTS_FILE, *list_model_files(directory)])
        artifacts.check_replaceable(input_paths)
        artifacts.remove_temporary_files()
        corpus = open_corpus(sources, settings, Cleaner(metadata.clean))
        with artifacts.write_model(directory) as temporary:
            write_vocabulary = write_adapted_model if settings.model else write_new_vocabulary
            tokenizer = write_vocabulary(settings, corpus, metadata, temporary)
            artifacts.remove(directory)
    print_notice(f"Read {corpus}. Wrote a {tokenizer.kind} vocabulary of {len(tokenizer):,} entries to {directory}.")
    return directory


def hash_inputs(settings: VocabSettings, sources: Sequence[Source], model_directory: Path | None) -> int:
    """Return a hash of everything that determines the vocabulary. Settings newer than format 1 count only if set."""
    values = [getattr(settings, name) for name in FORMAT_1_SETTINGS]
    if model_directory:
        values.append([checksum for _, checksum in hub.compute_model_checksums(model_directory)])
    for option in fields(settings):
        is_new = option.name not in ("data", *FORMAT_1_SETTINGS) and not option.metadata["mutable_on_resume"]
        if is_new and getattr(settings, option.name) != option.default:
            values.append((option.name, getattr(settings, option.name)))
    return stable_hash(values, [source.digest for source in sources])


def write_new_vocabulary(
    settings: VocabSettings, corpus: Corpus, metadata: ModelMetadata, directory: Path
) -> Tokenizer:
    learn_tokenizer = training.learn_bpe if settings.new == "bpe" else training.learn_wordpiece
    tokenizer = learn_tokenizer((text.clean for text in corpus), settings.size or 0)
    save_tokenizer(tokenizer, directory, 512)
    model_type = "roberta" if settings.new == "bpe" else "bert"
    config = {"model_type": model_type, "minibert": metadata.to_dict()}
    filesystem.write_json(directory / CONFIG_FILE, config)
    return tokenizer


def write_adapted_model(settings: VocabSettings, corpus: Corpus, metadata: ModelMetadata, directory: Path) -> Tokenizer:
    source_tokenizer = load_tokenizer(settings.model or "")
    tokenizer = adapt_vocabulary(source_tokenizer, lambda: (text.clean for text in corpus), settings)

    from minibert.heads import MASKED_LM, MaskedLMHead, has_head
    from minibert.inference.sentence_format import read_sentence_head, write_sentence_head
    from minibert.pretrained import Pretrained

    pretrained = Pretrained.open(settings.model or "", source_tokenizer).with_tokenizer(tokenizer)
    source_metadata = pretrained.metadata
    pretrained = replace(pretrained, metadata=metadata)
    source = pretrained.checkpoint.source
    task = find_task(source_metadata.task, read_architectures(source), hub.resolve_model_directory(source))
    if task != DEFAULT_TASK and pretrained.checkpoint.head:
        save_task_model(pretrained, source_metadata, directory)
    elif has_head(pretrained, MASKED_LM):
        MaskedLMHead(pretrained).save(pretrained, pretrained.build_encoder(), directory)
    else:
        pretrained.save(directory, pretrained.build_encoder(), "", {})
    if sentence_head := read_sentence_head(pretrained):
        write_sentence_head(sentence_head, directory)
    return tokenizer


def save_task_model(pretrained: Pretrained, source_metadata: ModelMetadata, directory: Path) -> None:
    """Save a fine-tuned model over its new vocabulary, with its head and its task's settings."""
    inherited = pretrained.metadata
    metadata = replace(
        source_metadata,
        clean=inherited.clean,
        lineage=inherited.lineage,
        base_model=inherited.base_model,
        extra=source_metadata.extra | inherited.extra,
    )
    config = pretrained.config
    task_config = {key: value for key, value in config.extra.items() if key not in config.without_task().extra}
    _, separator, suffix = next(iter(config.extra.get("architectures") or ()), "").partition("For")
    replace(pretrained, metadata=metadata).save(
        directory, pretrained.build_encoder(), separator + suffix, pretrained.checkpoint.head, **task_config
    )
    manifest_path = hub.resolve_model_directory(pretrained.checkpoint.source) / INFERENCE_MANIFEST_FILE
    if manifest_path.exists():  # it has a segmenter's threshold
        shutil.copyfile(manifest_path, directory / INFERENCE_MANIFEST_FILE)
