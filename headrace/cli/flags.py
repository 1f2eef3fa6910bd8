"""Settings as command-line flags."""

from __future__ import annotations

import argparse
from collections.abc import Collection, Sequence
from typing import Any, NoReturn

from headrace.api.settings import load_config
from headrace.config.settings import ALIASES, FIELDS, SECTIONS, Config, flag, names_in
from headrace.config.values import parse_settings, type_of
from headrace.errors import suggest


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        arguments, unknown = self.parse_known_args([_with_hyphens(a) for a in args], namespace)
        wrong = next((word.split("=")[0] for word in unknown if word.startswith("--")), None)
        if wrong:
            known = [option[2:] for option in self._option_string_actions]
            self.error(f"There is no flag {wrong}.{suggest(wrong[2:], known, '--')}")
        if unknown:
            self.error(f"'{unknown[0]}' follows no flag that takes it.")
        return arguments

    def error(self, message: str) -> NoReturn:
        sentence = message if message[-1] in ".?" else f"{message}."
        self.exit(2, f"error: {sentence} See `{self.prog} --help`.\n")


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
) -> None:
    """A flag for each of `offered`. Those that are not `shown` work, but are left out of --help."""
    shown = offered if shown is None else shown
    group = parser.add_argument_group("Settings")
    openers = {names_in(spec)[0]: title for title, spec in SECTIONS.items()}
    for name in FIELDS:
        kind, is_list, _ = type_of(name)
        if name in openers and shown is FIELDS:
            group = parser.add_argument_group(openers[name])
        if name not in offered:
            continue
        options: dict[str, Any] = {"dest": f"setting:{name}", "default": argparse.SUPPRESS}
        if kind is bool:
            negative = f"--no-{flag(name)[2:]}"
            off = {"action": "store_const", "const": "false", "help": argparse.SUPPRESS}
            group.add_argument(negative, **options, **off)  # type: ignore[arg-type]
            options.update(nargs="?", const="true", metavar="false")
        else:
            options.update(nargs="*" if is_list else None, metavar=_placeholder(name))
        group.add_argument(
            flag(name), help=_help(name) if name in shown else argparse.SUPPRESS, **options
        )
        for alias in (alias for alias, target in ALIASES.items() if target == name):
            group.add_argument(flag(alias), help=argparse.SUPPRESS, **options)


def add_recipe(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", metavar="RECIPE", help="a recipe's name, or a YAML file")
    parser.add_argument("--config-file", metavar="FILE", help="a YAML file of named recipes")


def stated_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    pairs = ((key.partition("setting:")[2], value) for key, value in vars(arguments).items())
    return parse_settings({name: value for name, value in pairs if name})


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
        notes.append(f"default {str(field.default).lower()}")
    text = field.metadata["help"] + (f" ({'; '.join(notes)})" if notes else "")
    return text.replace("%", "%%")
