"""The bundled models. Each folder under `models/` holds weights, a card and an `entry.json`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).parent / "models"


def names() -> list[str]:
    return sorted(entry.parent.name for entry in FOLDER.glob("*/entry.json"))


def entry(name: str) -> dict[str, Any]:
    """A model's name, kind, family, task and summary."""
    return {"name": name} | json.loads((FOLDER / name / "entry.json").read_bytes())


def weights(name: str) -> Path:
    """The video methods share one folder, which their entries name."""
    return FOLDER / entry(name).get("weights", name)
