"""From what a user typed to a setting's name and typed value.

Text is read by the setting's type, never by its look, so `1e-4`, `16.16` and `off` mean what
they seem to.
"""

from __future__ import annotations

import contextlib
import math
import operator
import os
import re
from collections.abc import Mapping
from typing import Any, Union, get_args, get_origin

from headrace.config.aliases import ALIASES, VALUE_ALIASES, hint
from headrace.config.sections.setting import FALSE, TRUE
from headrace.config.settings import FIELDS
from headrace.errors import SettingsError

NULL = ("", "~", "null", "none")
LIMITS = {
    "least": (operator.ge, "at least"),
    "above": (operator.gt, "above"),
    "most": (operator.le, "at most"),
    "below": (operator.lt, "below"),
}


def canonical_name(key: str) -> str:
    name = re.sub(r"[-\s]+", "_", key.strip().lower())
    name = ALIASES.get(name, name)
    if name not in FIELDS:
        advice = hint(name, [*FIELDS, *ALIASES]) or " `headrace train --help-all` lists them."
        raise SettingsError(f"There is no setting '{key}'.{advice}")
    return name


def type_of(name: str) -> tuple[type, bool, bool]:
    """The type of a setting's values, whether it is a list, and whether it may be unset."""
    declared: Any = FIELDS[name].type
    optional = type(None) in get_args(declared)
    if get_origin(declared) is Union:
        declared = get_args(declared)[0]
    is_list = get_origin(declared) is tuple
    return get_args(declared)[0] if is_list else declared, is_list, optional


def parse_value(name: str, given: Any) -> Any:
    kind, is_list, optional = type_of(name)
    unset = given is None or (isinstance(given, str) and given.strip().lower() in NULL)
    if unset and optional:
        return None
    if "parse" in FIELDS[name].metadata:
        return FIELDS[name].metadata["parse"](given)
    if not is_list:
        return _parse_scalar(name, kind, given)
    items = [] if unset else given if isinstance(given, (list, tuple)) else [given]
    if len(items) == 1 and isinstance(items[0], str):
        text = re.sub(r"^\[(.*)\]$", r"\1", items[0].strip())
        items = re.findall(r"(?:\[[^]]*\]|\{[^}]*\}|[^\s,])+", text)  # a pattern stays whole
    return tuple(_parse_scalar(name, kind, item) for item in items)


def parse_settings(given: Mapping[str, Any]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for key, value in given.items():
        add_setting(settings, key, value)
    return settings


def add_setting(settings: dict[str, Any], key: str, given: Any) -> None:
    name = canonical_name(key)
    value = parse_value(name, given)
    if settings.setdefault(name, value) != value:
        raise SettingsError(
            f"{name} is given twice, as {settings[name]} and as {value}. Remove one of them."
        )


def _parse_scalar(name: str, kind: type, given: Any) -> Any:
    if isinstance(given, (list, tuple, dict)):
        raise SettingsError(f"{name} takes one value, not {given}.")
    text = "" if given is None else str(given).strip()
    if "choices" in FIELDS[name].metadata:
        return _parse_choice(name, "none" if given is None else text)
    if not text:
        raise SettingsError(f"{name} has no value. Give it one, or remove it.")
    if kind is str:
        return text if FIELDS[name].metadata.get("verbatim") else os.path.expanduser(text)
    if kind is not bool:
        return _parse_number(name, kind, text)
    if text.lower() not in TRUE + FALSE:
        raise SettingsError(f"{name} must be true or false, not '{text}'.")
    return text.lower() in TRUE


def _parse_choice(name: str, text: str) -> str:
    choices = FIELDS[name].metadata["choices"]
    word = text.lower().replace("-", "_")
    word = VALUE_ALIASES.get(name, {}).get(word, word)
    if word in FALSE + NULL[1:] and "none" in choices:
        return "none"
    for choice in choices:
        if word.replace("_", "") == choice.replace("_", ""):
            return choice
    advice = " Give a folder as data_path." if name == "data" and os.path.exists(text) else ""
    raise SettingsError(
        f"{name} cannot be '{text}'; it is one of {', '.join(choices)}."
        + (advice or hint(word, choices))
    )


def _parse_number(name: str, kind: type, text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not math.isfinite(number) or (kind is int and not number.is_integer()):
        wanted = "a whole number" if kind is int else "a number, such as 0.1 or 1e-4"
        raise SettingsError(f"{name} must be {wanted}, not '{text}'.")
    if kind is int:
        number = int(number)
        with contextlib.suppress(ValueError):  # a float cannot hold every 64-bit seed
            number = int(text)
    rules = FIELDS[name].metadata
    for rule, (holds, words) in LIMITS.items():
        if rule in rules and not holds(number, rules[rule]):
            raise SettingsError(f"{name} must be {words} {rules[rule]}, not {text}.")
    return number
