"""The settings files that lie beside a checkpoint."""

from __future__ import annotations

import json
from collections import Counter
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError

from wmaudit.core.errors import InputError
from wmaudit.core.spec import explain

MAX_BYTES = 1_000_000
ConfigT = TypeVar("ConfigT", bound=BaseModel)


class Loader(yaml.SafeLoader):
    """PyYAML lets a repeated key replace the first, and lets aliases grow a file without bound."""

    nodes = 0

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = [key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
        if twice := [key for key, count in Counter(keys).items() if count > 1 and key != "<<"]:
            raise ValueError(f"{twice[0]!r:.40} is given twice")
        return super().construct_mapping(node, deep)

    def construct_document(self, node: yaml.Node) -> Any:
        waiting = [node]
        while waiting:
            if (inner := waiting.pop().value) and not isinstance(inner, str):
                waiting += [
                    n for item in inner for n in (item if isinstance(item, tuple) else [item])
                ]
            self.nodes += 1
            if self.nodes + len(waiting) > MAX_BYTES:
                raise ValueError(f"with its aliases written out, it has over {MAX_BYTES:,} values")
        return super().construct_document(node)


def read_settings(file: Path) -> dict[str, Any]:
    """A YAML or JSON mapping."""
    if not file.is_file():
        raise InputError(f"{file} is missing.")
    if file.stat().st_size > MAX_BYTES:
        raise InputError(f"{file} is over {MAX_BYTES:,} bytes, too large for settings.")
    text = file.read_bytes()
    try:
        content = json.loads(text) if file.suffix.lower() == ".json" else yaml.load(text, Loader)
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
