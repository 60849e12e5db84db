"""The command line. Its flags come from the settings classes."""

from __future__ import annotations

import argparse
import atexit
import ctypes
import gc
import io
import json
import os
import platform
import sys
from collections.abc import Sequence
from dataclasses import Field, fields
from typing import TYPE_CHECKING, Any, NoReturn

from minibert import api
from minibert.console import format_count, is_main_process, print_notice
from minibert.data.memory import PathList
from minibert.errors import RunError, UserError
from minibert.reporting.tables import format_metrics
from minibert.settings.options import Group, build_settings, format_flag
from minibert.settings.parsers import MULTI_VALUE_PARSERS, parse_bool
from minibert.settings.schema import (
    DATA_SETTINGS,
    AuditSettings,
    EmbedFileSettings,
    EvalSettings,
    LoadSettings,
    PredictSettings,
    PublishSettings,
)

if TYPE_CHECKING:
    from minibert.inference.predictor import Predictor

M_TRIM_THRESHOLD = -1  # parameters of mallopt, from malloc.h
M_MMAP_MAX = -4
MODEL_ARGUMENT = {"help": "a name on the Hugging Face Hub, or a directory"}


class ArgumentParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}; see `{self.prog} --help`")


def add_command(subparsers: Any, name: str, settings_class: Any, **positionals: dict[str, Any]) -> None:
    """Add a command with a flag for each setting. The class's docstring has a summary, a blank line and an example."""
    summary, _, example = settings_class.__doc__.partition("\n\n")
    metavars = {argument: options.get("metavar", argument.upper()) for argument, options in positionals.items()}
    parser = subparsers.add_parser(
        name,
        help=summary,
        description=f"{summary}\n\nexample:\n{example.rstrip()}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
        usage=" ".join(["%(prog)s", *metavars.values(), "[flags]"]),
    )
    parser.set_defaults(command_parser=parser)
    for argument, options in positionals.items():
        parser.add_argument(argument, **options | {"metavar": metavars[argument]})
    sections = {group: parser.add_argument_group(group) for group in Group}
    for option in fields(settings_class):
        if option.name not in positionals and not option.metadata.get("internal"):
            sections[option.metadata["group"]].add_argument(format_flag(option.name), **describe_flag(option))


def describe_flag(option: Field[Any]) -> dict[str, Any]:
    """Return the keywords of `add_argument` for a setting. A flag that is not given parses as None."""
    parse = option.metadata["parse"]
    keywords: dict[str, Any] = {"default": None, "help": option.metadata["help"].replace("%", "%%")}
    if parse is parse_bool:
        return keywords | {
            "action": argparse.BooleanOptionalAction if option.metadata.get("negatable") else "store_true"
        }
    if option.default is not None and "(default" not in keywords["help"]:
        keywords["help"] += f" (default: {option.default})"
    if parse in MULTI_VALUE_PARSERS:
        keywords |= {"nargs": "+", "action": "extend"}
    return keywords | {"metavar": parse.__name__ if "|" in parse.__name__ else option.name.rpartition("_")[2].upper()}


def build_parser() -> ArgumentParser:
    parser = ArgumentParser("minibert", description="BERT for low-resource languages.", allow_abbrev=False)
    commands = parser.add_subparsers(dest="command", required=True, title="commands")
    train_parser = commands.add_parser("train", help="Train a model, or adapt a vocabulary.")
    tasks = train_parser.add_subparsers(dest="task", required=True, title="tasks")
    for name, settings_class in api.list_train_commands().items():
        add_command(tasks, name, settings_class)
    add_command(commands, "eval", EvalSettings, model=MODEL_ARGUMENT)
    texts = {"nargs": "*", "metavar": "TEXT", "help": "input texts"}
    add_command(commands, "predict", PredictSettings, model=MODEL_ARGUMENT, texts=texts)
    add_command(commands, "embed", EmbedFileSettings, model=MODEL_ARGUMENT)
    add_command(commands, "audit", AuditSettings, model=MODEL_ARGUMENT)
    add_command(
        commands, "publish", PublishSettings, model=MODEL_ARGUMENT, dest={"help": "a directory or hf://user/name"}
    )
    return parser


def parse_arguments(arguments: Sequence[str]) -> dict[str, Any]:
    """Return the command, its positional arguments and its flags by name."""
    namespace, unknown = build_parser().parse_known_args(arguments)
    given = vars(namespace)
    command_parser = given.pop("command_parser")
    unknown_flags = [argument for argument in unknown if argument.startswith("--")]
    if "texts" in given and not unknown_flags:  # texts may also follow the flags
        given["texts"] += unknown
    elif unknown:
        command_parser.error(f"unknown {'flag' if unknown_flags else 'argument'} {(unknown_flags or unknown)[0]}")
    return given


def run_command(given: dict[str, Any]) -> None:
    command = given.pop("command")
    given |= {name: PathList(given[name]) for name in DATA_SETTINGS if given.get(name)}
    if command == "train":
        metrics = api.train(given.pop("task"), **given).metrics
        if metrics and is_main_process():
            print(format_metrics(metrics))
    elif command == "eval":
        metrics = api.evaluate(given.pop("model"), **given)
        print(json.dumps(metrics, ensure_ascii=False) if given["json"] else format_metrics(metrics))
    elif command == "predict":
        run_predict(given.pop("model"), given.pop("texts"), build_settings(PredictSettings, given))
    elif command == "embed":
        run_embed(given.pop("model"), build_settings(EmbedFileSettings, given))
    elif command == "audit":
        from minibert.vocabulary.audit import audit_vocabulary, format_audit

        report = audit_vocabulary(build_settings(AuditSettings, given))
        print(json.dumps(report, ensure_ascii=False) if given["json"] else format_audit(report))
    else:
        from minibert.reporting.publish import publish_model

        publish_model(given.pop("model"), given.pop("dest"), build_settings(PublishSettings, given))


def run_predict(model: str, texts: list[str], settings: PredictSettings) -> None:
    from minibert.inference import writers

    if not texts and not settings.data:
        raise UserError("there is nothing to predict; give some texts, or --data")
    output_format = writers.resolve_output_format(settings)
    with writers.reserve_output(model, settings) as output_path:
        predictor = load_predictor(model, settings)
        writers.write_predictions(predictor.predict(texts, settings), output_format, output_path, settings.overwrite)


def run_embed(model: str, settings: EmbedFileSettings) -> None:
    from minibert.inference import writers

    if not settings.data or not (settings.out or "").lower().endswith(".npy"):
        raise UserError("give the texts in --data, and in --out a file that ends in .npy; `predict` writes tables")
    with writers.reserve_output(model, settings) as output_path:
        assert output_path
        predictor = load_predictor(model, settings)
        with writers.write_output(output_path, settings.overwrite) as path:
            row_count, dimension = predictor.write_embeddings(settings, path)
    print_notice(f"Wrote {format_count(row_count, 'vector')} of {dimension:,} values to {output_path}.")


def load_predictor(model: str, settings: LoadSettings) -> Predictor:
    gc.disable()  # importing torch makes many objects and little garbage
    try:
        predictor = api.load(model, settings.device, settings.precision, settings.kernels, settings.fasttext)
    finally:
        gc.enable()
    print_notice(f"Using {predictor.backend}.")
    return predictor


def keep_freed_memory() -> None:
    """Keep glibc from returning large blocks to the system, after which each step would fault them in again.

    The setting holds for the whole process, so the command line makes it and the library does not.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(M_MMAP_MAX, 0)
        ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, -1)  # never


def skip_final_collection() -> None:
    """Keep Python from searching all of torch's objects for garbage on exit. Triton would report them as leaks."""
    if "triton" not in sys.modules:
        gc.freeze()


def is_checkpoint_error(error: Exception) -> bool:
    from minibert.model import CheckpointError  # model.py works alone, so its error is no `UserError`

    return isinstance(error, CheckpointError)


def main(arguments: Sequence[str] | None = None) -> int:
    keep_freed_memory()
    atexit.register(skip_final_collection)
    if isinstance(sys.stdout, io.TextIOWrapper):  # the system's own encoding may lack the user's alphabet
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        run_command(parse_arguments(sys.argv[1:] if arguments is None else arguments))
        return 0
    except KeyboardInterrupt as interrupt:
        return 128 + getattr(interrupt, "signal", 2)
    except BrokenPipeError:  # the reader, such as `head`, has closed its end
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except ValueError as error:
        if not isinstance(error, UserError) and not is_checkpoint_error(error):
            raise
        print_notice(f"error: {error}")
        return 2
    except RunError as error:
        print_notice(f"error: {error}")
        return 1
    except OSError as error:
        print_notice(f"error: {error}; check the path, its permissions and the free space on its disk")
        return (
            2 if isinstance(error, FileNotFoundError | PermissionError | IsADirectoryError | NotADirectoryError) else 1
        )
