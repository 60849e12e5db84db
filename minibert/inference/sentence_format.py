"""Reads and writes sentence-transformers' files: `modules.json`, and the configuration and weights of each module.

Both its formats are read. The older one is written, since current versions load that too.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from minibert import filesystem, hub
from minibert.errors import UserError
from minibert.inference.pooling import ACTIVATIONS, Dense, Normalize, SentenceConfig, SentenceHead
from minibert.layout import (
    CONFIG_FILE,
    MODULE_FILE_PATTERN,
    MODULES_FILE,
    SENTENCE_CONFIG_FILE,
    TRANSFORMER_CONFIG_FILE,
    WEIGHTS_FILE,
)
from minibert.model import read_tensors, to_hf_state_dict, write_tensors
from minibert.pretrained import Pretrained

POOLING_FLAGS = {  # the older format has a flag for each mode, and concatenates them in this order
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
# The only supported value of each of these keys, besides an empty one.
REQUIRED_TRANSFORMER_CONFIG = {
    "transformer_task": "feature-extraction",
    "module_output_name": "token_embeddings",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
    "processing_kwargs": None,
}
REQUIRED_LAYER_CONFIG = dict.fromkeys(["module_input_name", "module_output_name"], "sentence_embedding")
REMEDY = "embed with sentence-transformers, or choose another model"


class ModuleConfig:
    """A JSON object whose values are checked as they are read. A missing file is empty."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.values = filesystem.read_json(path) if path.exists() else {}

    def get[T](self, key: str, expected_type: type[T], default: Any = None) -> T:
        """Return the value of `key`, or `default` if it is missing or null. An integer must be positive."""
        value = self.values.get(key)
        if value is None:
            return default
        is_out_of_range = type(value) is int and not 0 < value < 2**24
        if is_out_of_range or type(value) is not expected_type:
            raise self.create_error(key)
        return value

    def require_values(self, required: Mapping[str, Any]) -> None:
        for key, value in required.items():
            if (self.values.get(key) or value) != value:
                raise self.create_error(key)

    def create_error(self, key: str) -> UserError:
        return UserError(f"{self.path}: {key}={self.values.get(key)!r:.80} is not supported; {REMEDY}")


def read_sentence_head(pretrained: Pretrained) -> SentenceHead | None:
    """Return the head that the model's `modules.json` declares, or None if it declares no sentence embedding."""
    source = pretrained.checkpoint.source
    directory = hub.resolve_model_directory(source)
    if not (directory / MODULES_FILE).exists():
        return None
    model_config = ModuleConfig(directory / SENTENCE_CONFIG_FILE)
    if model_config.get("model_type", str) == "CrossEncoder":
        return None
    (_, pooling_path), *layer_modules = read_modules(directory / MODULES_FILE)
    if not Path(source).expanduser().is_dir():
        download_modules(source, directory, [pooling_path, *(path for _, path in layer_modules)])
    config = read_sentence_config(pretrained, directory, model_config, directory / pooling_path / CONFIG_FILE)
    head = SentenceHead(replace(config, truncate_dim=None))
    for kind, path in layer_modules:
        layer_config = ModuleConfig(directory / path / CONFIG_FILE)
        layer_config.require_values(REQUIRED_LAYER_CONFIG)
        head.layers.append(read_dense(pretrained, layer_config, head.dimension) if kind == "Dense" else Normalize())
    head.config = config
    return head


def read_modules(path: Path) -> list[tuple[str, str]]:
    """Return the class name and the directory of each module after the encoder. The first is the pooling."""
    try:
        entries = [(str(entry["type"]), str(entry["path"])) for entry in json.loads(path.read_bytes())]
    except (ValueError, TypeError, KeyError, RecursionError):
        entries = []
    modules = []
    for index, (class_path, module_path) in enumerate(entries):
        kind = class_path.rpartition(".")[2]
        supported_kinds = {0: ["Transformer"], 1: ["Pooling"]}.get(index, ["Dense", "Normalize", "Dropout"])
        if not class_path.startswith("sentence_transformers.") or kind not in supported_kinds:
            raise UserError(f"{path}: the module {class_path:.100} is not supported at index {index}; {REMEDY}")
        if not (MODULE_FILE_PATTERN.fullmatch(f"{module_path}/{CONFIG_FILE}") if index else module_path in ("", ".")):
            raise UserError(f"{path}: path={module_path!r:.60} of the module {kind} is not supported; {REMEDY}")
        if index and kind != "Dropout":  # which does nothing at prediction
            modules.append((kind, module_path))
    if not modules:
        raise UserError(f"{path} is corrupt (it lists no Pooling module); restore it from a copy")
    return modules


def download_modules(address: str, directory: Path, module_paths: list[str]) -> None:
    """Download the modules' files from the commit that `directory` holds, safetensors if there are any."""
    patterns = tuple(f"{path}/{name}" for path in module_paths for name in (CONFIG_FILE, WEIGHTS_FILE))
    hub.download_files(address, patterns, directory.name)
    for path in module_paths:
        if path.endswith("Dense") and not (directory / path / WEIGHTS_FILE).exists():
            hub.download_files(address, (f"{path}/pytorch_model.bin",), directory.name)


def read_sentence_config(
    pretrained: Pretrained, directory: Path, model_config: ModuleConfig, pooling_path: Path
) -> SentenceConfig:
    transformer = ModuleConfig(directory / TRANSFORMER_CONFIG_FILE)
    transformer.require_values(REQUIRED_TRANSFORMER_CONFIG)
    max_length = transformer.get("max_seq_length", int)
    if max_length is None:  # the current format stores it with the tokenizer, where 1e30 stands for no limit
        tokenizer_limit = ModuleConfig(directory / "tokenizer_config.json").values.get("model_max_length")
        max_length = tokenizer_limit if isinstance(tokenizer_limit, int) else pretrained.config.max_length

    pooling = ModuleConfig(pooling_path)
    if not pooling.values:
        raise UserError(f"{pooling_path} is missing or empty; copy the model with its subdirectories")
    flagged_modes = [mode for mode, flag in POOLING_FLAGS.items() if pooling.get(flag, bool)]
    modes = pooling.values.get("pooling_mode") or flagged_modes or "mean"
    modes = modes if isinstance(modes, list) else [modes]
    if not all(isinstance(mode, str) and mode in POOLING_FLAGS for mode in modes):
        raise pooling.create_error("pooling_mode")

    prompts = {name: prompt or "" for name, prompt in model_config.get("prompts", dict, {}).items()}
    if not all(isinstance(prompt, str) for prompt in prompts.values()):
        raise model_config.create_error("prompts")
    return SentenceConfig(
        hidden_size=pretrained.config.hidden_size,
        max_length=min(max(max_length, 3), pretrained.config.max_length),
        pooling_modes=tuple(modes),
        do_lower_case=transformer.get("do_lower_case", bool, False),
        prompts=prompts,
        default_prompt_name=model_config.get("default_prompt_name", str),
        include_prompt=pooling.get("include_prompt", bool, True),
        truncate_dim=model_config.get("truncate_dim", int),
        similarity_fn_name=model_config.get("similarity_fn_name", str, "cosine"),
    )


def read_dense(pretrained: Pretrained, config: ModuleConfig, in_features: int) -> Dense:
    package, _, activation = config.get("activation_function", str, "torch.nn.Tanh").rpartition(".")
    if not package.startswith("torch.nn") or activation not in ACTIVATIONS:
        raise config.create_error("activation_function")
    out_features = config.get("out_features", int)
    if not out_features:
        raise UserError(f"{config.path} is missing or lacks out_features; copy the model with its subdirectories")
    with torch.device("meta"):
        has_bias = config.get("bias", bool, True)
        dense = Dense(in_features, out_features, has_bias, activation, config.get("use_residual", bool, False))
    directory = config.path.parent
    replace(pretrained.checkpoint, source=str(directory)).load_into(dense, {}, read_tensors(directory))
    return dense


def write_sentence_head(head: SentenceHead, directory: Path) -> None:
    """Add to the model in `directory` the files with which sentence-transformers computes the vectors of `head`."""
    config = head.config
    modules = [("Transformer", ""), ("Pooling", "1_Pooling")]
    files = {
        TRANSFORMER_CONFIG_FILE: {"max_seq_length": config.max_length, "do_lower_case": config.do_lower_case},
        SENTENCE_CONFIG_FILE: {
            name: value
            for name in ("prompts", "default_prompt_name", "similarity_fn_name", "truncate_dim")
            if (value := getattr(config, name))
        },
        f"1_Pooling/{CONFIG_FILE}": describe_pooling(config),
    }
    for layer in head.layers:
        kind = type(layer).__name__
        path = f"{len(modules)}_{kind}"
        modules.append((kind, path))
        if isinstance(layer, Dense):
            files[f"{path}/{CONFIG_FILE}"] = describe_dense(layer)
            (directory / path).mkdir()
            write_tensors(to_hf_state_dict(layer, {}), directory / path / WEIGHTS_FILE)
    entries = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for index, (kind, path) in enumerate(modules)
    ]
    for name, value in (*files.items(), (MODULES_FILE, entries)):
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_bytes(filesystem.encode_json(value))


def describe_pooling(config: SentenceConfig) -> dict[str, Any]:
    values: dict[str, Any] = {"word_embedding_dimension": config.hidden_size, "include_prompt": config.include_prompt}
    modes = list(config.pooling_modes)
    if modes != [mode for mode in POOLING_FLAGS if mode in modes]:  # flags cannot express this order
        return values | {"pooling_mode": modes}
    return values | {flag: mode in modes for mode, flag in POOLING_FLAGS.items()}


def describe_dense(dense: Dense) -> dict[str, Any]:
    activation: type[nn.Module] = type(dense.activation)
    return {
        "in_features": dense.linear.in_features,
        "out_features": dense.linear.out_features,
        "bias": dense.linear.bias is not None,
        "activation_function": f"{activation.__module__}.{activation.__name__}",
    } | ({"use_residual": True} if dense.use_residual else {})
