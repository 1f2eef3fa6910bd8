"""List the recipes, with a line on each."""

from __future__ import annotations

import argparse
from typing import Any

from headrace.cli.console import print_table
from headrace.config.recipe_file import RecipeFile
from headrace.config.recipes import shipped_recipes
from headrace.files import user_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    text = "list the recipes in this YAML file instead of the built-in ones"
    parser.add_argument("--config-file", type=user_path, metavar="FILE", help=text)


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    if arguments.config_file:
        file = RecipeFile(arguments.config_file)
        recipes = {name: file.recipe(name) for name in file.names or [file.path.stem]}
    else:
        recipes = {name: RecipeFile(path).recipe() for name, path in shipped_recipes().items()}
    lines = {
        name: recipe.about.get("description") or recipe.settings.get("model", "")
        for name, recipe in recipes.items()
    }
    if not arguments.json:
        print_table(list(lines.items()))
    return {"recipes": lines}
