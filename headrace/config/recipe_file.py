"""One YAML file: a single recipe, or many named ones joined by anchors and merges."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from headrace.config.settings import FORMAT_VERSION
from headrace.config.values import add_setting
from headrace.errors import SettingsError, some_of, suggest
from headrace.files import read_text

ABOUT_KEYS = ("base", "description", "format_version")
MAX_MERGE_DEPTH = 32
MAX_BYTES = 1_000_000


@dataclass
class Recipe:
    settings: dict[str, Any] = field(default_factory=dict)
    about: dict[str, str] = field(default_factory=dict)


def plain_name(name: str) -> str:
    return name.strip().lower().replace("-", "_")


class RecipeFile:
    """Works on YAML's nodes, which keep each value's text, its line, and any repeated key."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._root = self._compose()
        self._named: dict[str, yaml.MappingNode] = {}
        self._recipes: dict[yaml.Node, Recipe] = {}  # or nested merges would multiply the work
        for key, node in self._pairs(self._root):
            if isinstance(node, yaml.MappingNode) and key.value != "<<":
                if plain_name(key.value) in self._named:
                    raise self._error(key, f"The recipe '{key.value}' is given twice. Rename one.")
                self._named[plain_name(key.value)] = node
        if self._named and len(self._named) < len(self._root.value):
            sections = set(self._named.values())
            stray = next(k for k, n in self._root.value if n not in sections or k.value == "<<")
            raise self._error(
                stray,
                f"'{stray.value}' is on the same level as the section '{next(iter(self._named))}'. "
                "A file holds either settings or named recipes; check the indentation.",
            )

    @property
    def names(self) -> list[str]:
        """The named recipes; none if the file is a single recipe."""
        return list(self._named)

    def recipe(self, name: str | None = None) -> Recipe:
        if not self._named:
            return self._read(self._root)
        if name is None and len(self._named) == 1:
            name = self.names[0]
        if name is None:
            raise SettingsError(
                f"{self.path} holds several recipes ({some_of(self.names)}). "
                f"Choose one with --config-file {self.path} --config NAME."
            )
        if plain_name(name) not in self._named:
            hint = suggest(plain_name(name), self.names) or f" It has {some_of(self.names)}."
            raise SettingsError(f"{self.path} has no recipe '{name}'.{hint}")
        return self._read(self._named[plain_name(name)])

    def _compose(self) -> yaml.MappingNode:
        text = read_text(self.path, SettingsError, MAX_BYTES)
        # Web pages indent with no-break spaces. One inside a name may be part of a path.
        text = re.sub(r"(?<![\w)])\xa0|\xa0(?![\w(])", " ", text)
        text = re.sub(r"(?m)(?<=:)\t+|(?<!\t)\t+(?=#|$)", " ", text)  # which PyYAML alone refuses
        try:
            documents = list(yaml.compose_all(text, Loader=yaml.BaseLoader))
        except (yaml.YAMLError, RecursionError) as error:
            mark = getattr(error, "problem_mark", None)
            place = f"{self.path}, line {mark.line + 1}" if mark else self.path
            problem = getattr(error, "problem", None) or "it is not text"
            raise SettingsError(
                f"{place} is not valid YAML: {problem}. Write one `name: value` per line, "
                "indented with spaces."
            ) from None
        documents = [document for document in documents if document.value]
        if len(documents) != 1 or not isinstance(documents[0], yaml.MappingNode):
            raise SettingsError(f"{self.path} must hold one YAML document of `name: value` lines.")
        return documents[0]

    def _read(self, mapping: yaml.Node, depth: int = 0) -> Recipe:
        if not isinstance(mapping, yaml.MappingNode) or depth > MAX_MERGE_DEPTH:
            raise self._error(mapping, "`<<` must name another recipe's anchor, as in `<<: *base`.")
        if mapping in self._recipes:
            return self._recipes[mapping]
        own, merged = Recipe(), Recipe()
        for key, node in self._pairs(mapping):
            if key.value == "<<":
                parents = node.value if isinstance(node, yaml.SequenceNode) else [node]
                for parent in (self._read(each, depth + 1) for each in reversed(parents)):
                    merged.settings.update(parent.settings)
                    merged.about.update(parent.about)
            elif plain_name(key.value) in ABOUT_KEYS:
                if not isinstance(node, yaml.ScalarNode):
                    raise self._error(key, f"{key.value} takes one value, not a list or a section.")
                own.about[plain_name(key.value)] = node.value
            else:
                self._add(own, key, node)
        version = own.about.get("format_version", "1")
        if not version.isdecimal() or int(version) > FORMAT_VERSION:
            raise SettingsError(
                f"{self.path} has settings format {version}, and this Headrace reads up to "
                f"{FORMAT_VERSION}. Upgrade Headrace."
            )
        whole = Recipe({**merged.settings, **own.settings}, {**merged.about, **own.about})
        return self._recipes.setdefault(mapping, whole)

    def _pairs(self, mapping: yaml.MappingNode) -> list[tuple[yaml.ScalarNode, yaml.Node]]:
        for key, _ in mapping.value:
            if not isinstance(key, yaml.ScalarNode):
                raise self._error(key, "A name is one word, not a list or a section.")
        return mapping.value

    def _add(self, recipe: Recipe, key: yaml.Node, node: yaml.Node) -> None:
        items = node.value if isinstance(node, yaml.SequenceNode) else [node]
        if not all(isinstance(item, yaml.ScalarNode) for item in items):
            raise self._error(key, "A setting takes a value or a list of values, not a section.")
        texts = [item.value for item in items]
        try:
            add_setting(recipe.settings, key.value, texts if items is node.value else texts[0])
        except SettingsError as error:
            raise self._error(key, str(error)) from None

    def _error(self, node: yaml.Node, message: str) -> SettingsError:
        return SettingsError(f"{self.path}, line {node.start_mark.line + 1}: {message}")
