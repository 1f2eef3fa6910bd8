"""Settings as command-line flags."""

from __future__ import annotations

import argparse
import copy
import functools
import re
from collections.abc import Collection, Sequence
from typing import Any, NoReturn

from headrace.api.settings import load_config
from headrace.config.aliases import ALIASES, AMP_PRECISIONS, hint
from headrace.config.sections.data import DataSpec
from headrace.config.settings import FIELDS, SECTIONS, Config, flag, names_in
from headrace.config.values import add_setting, parse_settings, type_of
from headrace.errors import SettingsError, printable

METAVARS = {
    "FILE": "labels|corrections",
    "DIR": ".*_dir|model_cache_path",
    "PATH": "(?!drop).*_path|weights|teacher|continue_from",
    "COLUMN": ".*_column",
    "CLASS": ".*classes|class_order",
    "SEPARATOR": ".*_separator",
    "REGEX": ".*_pattern",
    "GLOB": "include",
    "LEVEL": "class_depth",
    "FRACTION": "holdout|max_damaged|crop_ratio|.*_(area|trim|proportion)",
    "PROB": "threshold|random_erasing|drop_path|.*_prob|.*dropout",
    "PIXELS": ".*image_size|max_shift",
    "LOW HIGH": "pixel_range|resizing_span",
    "COLOUR": "background",
    "BYTES": "cache_size",
    "DURATION": "time_limit",
    "SECONDS": ".*_timeout",
    "EPOCHS": "early_stopping|warmup_epochs|stem_epochs|lr_epoch_decay|validation_frequency",
    "MODULE": ".*_layer|pipeline_splits|recompute_checkpoints",
    "{none,backbone,N}": "freeze",
}
"""By a pattern for the setting's name. Any other setting shows its choices, or its type."""
DATA_SETTINGS = tuple(name for name in names_in(DataSpec) if name != "data_path")
COMMON_DATA = ("task", "labels", "label_column")
_NUMBER = re.compile(r"[-+]?\.?\d[\d.]*([eE][-+]?\d+)?,?")


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        layout = functools.partial(argparse.HelpFormatter, max_help_position=30)
        super().__init__(allow_abbrev=False, formatter_class=layout, **options)
        self.advanced_groups: list[Any] = []
        """Those that only --help-all shows."""

    def format_help(self) -> str:
        short = copy.copy(self)
        short._action_groups = [g for g in self._action_groups if g not in self.advanced_groups]
        if self.advanced_groups:
            short.epilog = f"`{self.prog} --help-all` lists the other settings."
        return argparse.ArgumentParser.format_help(short)

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        words = self._with_numbers_joined([_with_hyphens(word) for word in args])
        arguments, unknown = self.parse_known_args(words, namespace)
        wrong = next((word.split("=")[0] for word in unknown if word.startswith("--")), None)
        if wrong:
            known = [option[2:].replace("-", "_") for option in self._option_string_actions]
            self.error(f"There is no flag {wrong}.{hint(wrong[2:].replace('-', '_'), known, flag)}")
        if unknown:
            self.error(f"'{unknown[0]}' is not the value of any flag.")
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


class _HelpAll(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> NoReturn:
        print(argparse.ArgumentParser.format_help(parser), end="")
        parser.exit()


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
    parser: Any,
    common: Sequence[str],
    accepted: Collection[str] = FIELDS,
    listed: Collection[str] = FIELDS,
) -> None:
    """A flag for each of `accepted`. --help shows those in `common`; --help-all, `listed`."""
    parser.add_argument("--help-all", action=_HelpAll, nargs=0, help="show every setting and exit")
    parser.epilog = "--NAME alone sets a BOOL to true, and --no-NAME sets it to false."
    rest = {t: [n for n in names_in(spec) if n not in common] for t, spec in SECTIONS.items()}
    for title, names in {"Common settings": common, **rest}.items():
        group = parser.add_argument_group(title)
        if title in rest:
            parser.advanced_groups.append(group)
        elif "model" in common:
            group.description = "A recipe or a checkpoint overrides the defaults shown."
        for name in names:
            if name in accepted and name in FIELDS:
                _add_setting(group, name, name in listed, makes_run="run_dir" in common)


def _add_setting(group: Any, name: str, is_listed: bool, makes_run: bool) -> None:
    kind, is_list, _ = type_of(name)
    options: dict[str, Any] = {"dest": f"setting:{name}", "default": argparse.SUPPRESS}
    if kind is bool:
        off = {"action": "store_const", "const": "false", "help": argparse.SUPPRESS}
        group.add_argument(f"--no-{flag(name)[2:]}", **options, **off)
        options.update(nargs="?", const="true", metavar="MODE" if name == "compile" else "BOOL")
    elif kind is not str and (is_list or "parse" in FIELDS[name].metadata):
        options.update(type=_numbers, metavar=_metavar(name))
        if is_list:
            options.update(nargs="?", const="")
        if is_list and " " not in options["metavar"]:
            options["metavar"] += " ..."
    else:
        options.update(nargs="*" if is_list else None, metavar=_metavar(name))
    group.add_argument(flag(name), help=_help(name) if is_listed else argparse.SUPPRESS, **options)
    for alias, target in ALIASES.items():
        # A command that makes no run has its own meaning for --output.
        if target == name and (makes_run or alias != "output"):
            group.add_argument(flag(alias), help=argparse.SUPPRESS, **options)
    if name == "precision":
        amp = "same as --precision 16.32, or bfloat16 with --amp-dtype bfloat16"
        group.add_argument("--amp", action="store_true", help=amp)
        group.add_argument("--amp-dtype", choices=AMP_PRECISIONS, help=argparse.SUPPRESS)


def add_data_settings(parser: argparse.ArgumentParser) -> None:
    """For a command that takes a dataset's path itself. `stated_settings` gives their values."""
    add_settings(parser, (*COMMON_DATA, "include", "exclude_classes"), DATA_SETTINGS)


def add_recipe(parser: argparse.ArgumentParser) -> None:
    recipe = "a name from `headrace recipes`, or a YAML file; flags override its settings"
    parser.add_argument("--config", metavar="RECIPE", help=recipe)
    parser.add_argument("--config-file", metavar="FILE", help="YAML file to look up --config in")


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


def _metavar(name: str) -> str:
    choices = ",".join(FIELDS[name].metadata.get("choices", ()))
    if choices:
        return f"{{{choices}}}" if len(choices) <= 56 else "CHOICE"  # argparse cannot wrap it
    by_type = {int: "N", float: "FLOAT"}.get(type_of(name)[0], "NAME")
    return next((word for word, names in METAVARS.items() if re.fullmatch(names, name)), by_type)


def _help(name: str) -> str:
    default, rules = FIELDS[name].default, FIELDS[name].metadata
    text = rules["help"]
    if _metavar(name) == "CHOICE":
        text += f". Choices: {', '.join(rules['choices'])}"
    if default not in (None, ()) and default is not False:
        text += f" (default: {str(default).lower()})"
    return text.replace("%", "%%")
