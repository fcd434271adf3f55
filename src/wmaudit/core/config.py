"""The settings files that lie beside a checkpoint."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError

from wmaudit.core.errors import InputError
from wmaudit.core.spec import explain

MAX_BYTES = 1_000_000
ConfigT = TypeVar("ConfigT", bound=BaseModel)


def read_settings(file: Path) -> dict[str, Any]:
    """A YAML or JSON mapping."""
    if not file.is_file():
        raise InputError(f"{file} is missing.")
    if file.stat().st_size > MAX_BYTES:
        raise InputError(f"{file} is over {MAX_BYTES:,} bytes, too large for a run's config.")
    try:
        content = (json.loads if file.suffix == ".json" else yaml.safe_load)(file.read_bytes())
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise InputError(f"{file} cannot be parsed: {error}") from None
    if not isinstance(content, dict):
        raise InputError(f"{file} does not hold named settings.")
    return content


def validated(config: type[ConfigT], settings: dict[str, Any], file: Path) -> ConfigT:
    try:
        return config.model_validate(settings)
    except ValidationError as error:
        raise InputError(f"In {file}: {explain(error)}") from None
