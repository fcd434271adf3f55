"""How the bundled models are trained."""

from __future__ import annotations

from pathlib import Path

from wmaudit import zoo
from wmaudit.core.errors import unknown
from wmaudit.core.store import Store


def train(name: str, folder: Path) -> None:
    """Rebuild a bundled model in `folder`. Running it again resumes."""
    if name not in zoo.names():
        raise unknown("bundled model", name, zoo.names())
    from wmaudit.zoo.recipes import tdmpc2

    entry = zoo.entry(name)
    recipes = {"tdmpc2": tdmpc2.train}
    with Store(folder, {"train": name}).claimed():
        recipes[entry["family"]](folder, **entry["recipe"])
