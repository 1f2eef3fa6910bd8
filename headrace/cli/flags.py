"""Settings as command-line flags."""

from __future__ import annotations

import argparse
import re
from collections.abc import Collection, Sequence
from typing import Any, NoReturn

from headrace.api.settings import load_config
from headrace.config.aliases import ALIASES, AMP_PRECISIONS, hint
from headrace.config.sections.data import DataSpec
from headrace.config.settings import FIELDS, SECTIONS, Config, flag, names_in
from headrace.config.values import add_setting, parse_settings, type_of
from headrace.errors import SettingsError, printable

EVERYDAY = (
    "data_path",
    "model",
    "pretrained",
    "weights",
    "epochs",
    "lr",
    "micro_batch_size",
    "image_size",
    "holdout",
    "class_balance",
    "freeze",
    "early_stopping",
    "run_dir",
    "device",
    "precision",
    "seed",
)
DATA_SETTINGS = tuple(name for name in names_in(DataSpec) if name != "data_path")
_NUMBER = re.compile(r"[-+]?\.?\d[\d.]*([eE][-+]?\d+)?,?")


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        words = self._with_numbers_joined([_with_hyphens(word) for word in args])
        arguments, unknown = self.parse_known_args(words, namespace)
        wrong = next((word.split("=")[0] for word in unknown if word.startswith("--")), None)
        if wrong:
            known = [option[2:].replace("-", "_") for option in self._option_string_actions]
            self.error(f"There is no flag {wrong}.{hint(wrong[2:].replace('-', '_'), known, flag)}")
        if unknown:
            self.error(f"'{unknown[0]}' follows no flag that takes it.")
        return arguments

    def error(self, message: str) -> NoReturn:
        sentence = message if message[-1] in ".?" else f"{message}."
        self.exit(2, f"error: {printable(sentence)} See `{self.prog} --help`.\n")

    def _with_numbers_joined(self, words: Sequence[str]) -> list[str]:
        """`--pixel-range 0 4095 PATH` has one value: argparse's lists would take PATH too."""
        joined: list[str] = []
        for word in words:
            option, equals, value = joined[-1].partition("=") if joined else ("", "", "")
            gathers = getattr(self._option_string_actions.get(option), "type", None) is _numbers
            if gathers and all(map(_NUMBER.fullmatch, [*value.split(), word])):
                joined[-1] += f" {word}" if equals else f"={word}"
            else:
                joined.append(word)
        return joined


def _numbers(text: str) -> str | list[str]:
    """Several numbers as a list, which is what YAML would give. Anything else as it is."""
    words = text.split()
    several = len(words) > 1 and all(map(_NUMBER.fullmatch, words))
    return [word.rstrip(",") for word in words] if several else text


def _with_hyphens(word: str) -> str:
    name, equals, value = word.partition("=")
    return name.replace("_", "-") + equals + value if word.startswith("--") else word


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, not '{text}'")
    return int(text)


def add_settings(
    parser: argparse.ArgumentParser,
    offered: Collection[str] = FIELDS,
    shown: Collection[str] | None = None,
    title: str = "Settings",
) -> None:
    """A flag for each of `offered`. Those that are not `shown` work, but are left out of --help."""
    shown = offered if shown is None else shown
    for heading, names in (_sections() if shown is FIELDS else {title: list(FIELDS)}).items():
        group = parser.add_argument_group(heading)
        for name in names:
            if name in offered:
                _add_setting(group, name, name in shown)


def _sections() -> dict[str, list[str]]:
    rest = {
        title: [name for name in names_in(spec) if name not in EVERYDAY]
        for title, spec in SECTIONS.items()
    }
    return {"Everyday settings": [name for name in EVERYDAY if name in FIELDS], **rest}


def _add_setting(group: Any, name: str, is_shown: bool) -> None:
    kind, is_list, _ = type_of(name)
    options: dict[str, Any] = {"dest": f"setting:{name}", "default": argparse.SUPPRESS}
    if kind is bool:
        off = {"action": "store_const", "const": "false", "help": argparse.SUPPRESS}
        group.add_argument(f"--no-{flag(name)[2:]}", **options, **off)
        options.update(nargs="?", const="true", metavar="false")
    elif kind is not str and (is_list or "parse" in FIELDS[name].metadata):
        empty = {"nargs": "?", "const": ""} if is_list else {}
        options.update(type=_numbers, metavar=_placeholder(name), **empty)
    else:
        options.update(nargs="*" if is_list else None, metavar=_placeholder(name))
    group.add_argument(flag(name), help=_help(name) if is_shown else argparse.SUPPRESS, **options)
    for alias, target in ALIASES.items():
        # A command that makes no run has its own meaning for --output.
        if target == name and (is_shown or alias != "output"):
            group.add_argument(flag(alias), help=argparse.SUPPRESS, **options)
    if name == "precision":
        amp = "mixed precision (AMP): --precision 16.32, or bfloat16 with --amp-dtype bfloat16"
        group.add_argument(
            "--amp", action="store_true", help=amp if is_shown else argparse.SUPPRESS
        )
        group.add_argument("--amp-dtype", choices=AMP_PRECISIONS, help=argparse.SUPPRESS)


def add_data_settings(parser: argparse.ArgumentParser) -> None:
    """For a command that takes a dataset's path itself. `stated_settings` gives their values."""
    add_settings(parser, DATA_SETTINGS, title="Data")


def add_recipe(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", metavar="RECIPE", help="a recipe's name, or a YAML file")
    parser.add_argument("--config-file", metavar="FILE", help="a YAML file of named recipes")


def stated_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    pairs = ((key.partition("setting:")[2], value) for key, value in vars(arguments).items())
    stated = parse_settings({name: value for name, value in pairs if name})
    amp_dtype = getattr(arguments, "amp_dtype", None)
    if getattr(arguments, "amp", False):
        add_setting(stated, "precision", AMP_PRECISIONS[amp_dtype or "float16"])
    elif amp_dtype:
        raise SettingsError("--amp-dtype does nothing without --amp. Add that, or remove it.")
    return stated


def config_from(arguments: argparse.Namespace) -> Config:
    return load_config(arguments.config, arguments.config_file, **stated_settings(arguments))


def _placeholder(name: str) -> str:
    if name.endswith(("_path", "_dir", "weights")):
        return "PATH"
    return {int: "N", float: "X"}.get(type_of(name)[0], "NAME")


def _help(name: str) -> str:
    field = FIELDS[name]
    choices: Sequence[str] = field.metadata.get("choices", ())
    notes = [" | ".join(choices)] if choices else []
    if field.default not in (None, ()) and field.default is not False:
        values = field.default if isinstance(field.default, tuple) else [field.default]
        notes.append(f"default {' '.join(map(str, values)).lower()}")
    text = field.metadata["help"] + (f" ({'; '.join(notes)})" if notes else "")
    return text.replace("%", "%%")
