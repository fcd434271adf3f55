"""How the bundled models are trained."""

from __future__ import annotations

from importlib import import_module
from pathlib import Path

from wmaudit import zoo
from wmaudit.core.errors import require_extra, unknown
from wmaudit.core.store import Store

RECIPES = {"tdmpc2": "tdmpc2", "dreamerv3": "dreamerv3", "svd": "video"}


def train(name: str, folder: Path) -> None:
    """Rebuild a bundled model in `folder`. Running it again resumes."""
    if name not in zoo.names():
        raise unknown("bundled model", name, zoo.names())
    entry = zoo.entry(name)
    require_extra(entry["kind"])
    recipe = import_module(f"wmaudit.zoo.recipes.{RECIPES[entry['family']]}")
    with Store(folder, {"train": name}).claimed():
        recipe.train(folder, **entry["recipe"])
