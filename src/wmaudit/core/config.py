"""The settings files that lie beside a checkpoint."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError

from wmaudit.core import files
from wmaudit.core.errors import InputError, blamed
from wmaudit.core.spec import explain

MAX_BYTES, MAX_DEPTH = 1_000_000, 100
ConfigT = TypeVar("ConfigT", bound=BaseModel)


def _once(keys: Iterable[str]) -> None:
    if twice := [key for key, count in Counter(keys).items() if count > 1 and key != "<<"]:
        raise ValueError(f"the key {twice[0]!r:.40} is given twice")


def lowered(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """For files that people type, whose keys may be in any letter case."""
    return _mapping([(key.strip().lower(), value) for key, value in pairs])


def _mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    _once(key for key, _ in pairs)
    return dict(pairs)


class Loader(yaml.SafeLoader):
    """PyYAML lets a repeated key replace the first, and lets aliases grow a file without bound.

    It also follows YAML 1.1, in which a key `on` is True, 016 is 14 and 1e-2 is text.
    """

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = [key for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
        _once(key.value for key in keys)
        for key in (each for each in keys if each.value != "<<"):
            key.tag = self.DEFAULT_SCALAR_TAG
        return super().construct_mapping(node, deep)

    def construct_document(self, node: yaml.Node) -> Any:
        waiting, size = [(node, 0)], 0
        while waiting:
            node_below, depth = waiting.pop()
            size += 1 + len(inner := node_below.value)
            if size > 2 * MAX_BYTES or depth > MAX_DEPTH:
                raise ValueError(
                    f"with its aliases written out, it is over {2 * MAX_BYTES:,} characters long "
                    f"or {MAX_DEPTH} levels deep"
                )
            for item in () if isinstance(inner, str) else inner:
                waiting += [(n, depth + 1) for n in (item if isinstance(item, tuple) else [item])]
        return super().construct_document(node)

    def construct_yaml_int(self, node: yaml.ScalarNode) -> int:
        decimal = node.value.lstrip("+-").isdigit()
        return int(node.value) if decimal else super().construct_yaml_int(node)


Loader.add_constructor("tag:yaml.org,2002:int", Loader.construct_yaml_int)
for tag, form in {"int": r"[-+]?\d+$", "float": r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$"}.items():
    Loader.add_implicit_resolver(f"tag:yaml.org,2002:{tag}", re.compile(form), "-+0123456789")


def read_settings(file: Path) -> dict[str, Any]:
    """A YAML or JSON mapping."""
    if not file.is_file():
        raise InputError(f"{file} is missing.")
    text = files.read(file, MAX_BYTES)
    with blamed(f"{file} cannot be parsed"):
        if file.suffix.lower() == ".json":
            content = json.loads(text, object_pairs_hook=_mapping)
        else:
            content = yaml.load(text, Loader)
    if not isinstance(content, dict):
        raise InputError(f"{file} does not hold named settings.")
    return content


def find_settings(
    places: Iterable[Path], keys: Collection[str]
) -> tuple[Path, dict[str, Any]] | None:
    """The first of `places` that has any of `keys`. Other files of that name are not the run's."""
    spelled = {key.lower(): key for key in keys}
    for file in filter(Path.is_file, places):
        content = read_settings(file)
        for key in content:
            if spelled.get(key.lower(), key) != key:
                raise InputError(f"{file} has {key!r}, which must be {spelled[key.lower()]!r}.")
        if content.keys() & keys:
            return file, content
    return None


def validated(config: type[ConfigT], settings: dict[str, Any], file: Path) -> ConfigT:
    try:
        return config.model_validate(settings)
    except ValidationError as error:
        raise InputError(f"In {file}: {explain(error)}") from None
