"""What DreamerV3's loaders share: taking layers from named tensors, and looking up settings."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import count, takewhile
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from wmaudit.core.config import find_settings
from wmaudit.core.errors import InputError
from wmaudit.core.weights import Weights
from wmaudit.planning.envs import EnvSettings
from wmaudit.planning.models.dreamerv3.agent import Settings
from wmaudit.planning.models.dreamerv3.network import Dreamer, Layer

T = TypeVar("T")
Names = tuple[str, str]  # of a layer and of its norm


@dataclass(frozen=True)
class Run:
    """All that a loader finds."""

    code: str  # the code base that wrote it
    file: Path
    model: Dreamer
    settings: Settings
    task: str | None
    environment: Callable[[str], EnvSettings]  # the image's size is filled in from the model
    assumed: dict[str, str] = field(default_factory=dict)


class Parts:
    """Tensors under PyTorch's names and layouts. Each must be taken, or be `unused`."""

    def __init__(self, weights: Weights, unused: str, layer_norm: bool) -> None:
        self.weights, self._layer_norm = weights, layer_norm
        self._left = {name for name in weights if not re.match(unused, name)}

    def take(self, name: str) -> Tensor:
        self._left.discard(name)
        return self.weights.finite(name)

    def layer(self, name: str, norm: str | None = None, active: bool = True) -> Layer:
        """The 2023 design has LayerNorm, and no bias in the layer before it."""
        weight = self.take(f"{name}.weight")
        if weight.ndim not in (2, 3, 4):
            raise InputError(f"In {self.weights.source}, {name} has shape {tuple(weight.shape)}.")
        if norm is None:
            return Layer(weight, self.take(f"{name}.bias"))
        scale = self.take(f"{norm}.weight")
        if self._layer_norm:
            return Layer(weight, None, scale, self.take(f"{norm}.bias"), active)
        return Layer(weight, self.take(f"{name}.bias"), scale)

    def stack(self, names: Callable[[int], Names], *last: str) -> list[Layer]:
        """Every numbered layer that is there, then the outputs named `last`, joined into one."""

        def present(pair: Names) -> bool:
            return f"{pair[0]}.weight" in self.weights and pair[0] not in last

        layers = [self.layer(*pair) for pair in takewhile(present, map(names, count()))]
        if len(last) == 1:
            layers.append(self.layer(*last))
        elif last:
            weight, bias = (
                torch.cat([self.take(f"{n}.{p}") for n in last]) for p in ("weight", "bias")
            )
            layers.append(Layer(weight, bias))
        return layers

    def finish(self) -> None:
        self.weights.refuse_unknown(self._left)


class Config:
    """A run's settings by dotted name. Hydra's plain `${name}` references are followed."""

    def __init__(self, places: Iterable[Path], *sections: str) -> None:
        """From the first of `places` with one of `sections`. With none, all is at its default."""
        found = find_settings(places, sections)
        self.file = found[0] if found else None
        self._tree = found[1] if found else {}

    def raw(self, name: str, hops: int = 8) -> Any:
        value: Any = self._tree
        for key in name.split("."):
            value = value.get(key) if isinstance(value, Mapping) else None
        if isinstance(value, str) and hops and (link := re.fullmatch(r"\$\{([\w.]+)\}", value)):
            return self.raw(link[1], hops - 1)
        return value

    def get(self, name: str, default: T) -> T:
        """Of the default's type."""
        value, kind = self.raw(name), type(default)
        try:
            if value is None:
                return default
            if kind is type(value) and kind not in (int, float):
                return value
            if kind in (int, float) and math.isfinite(float(value)):
                return kind(float(value))  # type: ignore[call-arg]
        except (OverflowError, TypeError, ValueError):
            pass
        raise InputError(f"In {self.file}, {name} is {value!r:.60}; expected a {kind.__name__}.")

    def require(self, name: str, *supported: Any) -> None:
        """Refuse a variant. The first supported value is the code base's default."""
        if (value := self.get(name, supported[0])) not in supported:
            raise InputError(
                f"{self.file} sets {name} to {value!r:.60}, a variant that wmaudit cannot run. "
                f"It supports {' or '.join(map(repr, supported))}."
            )


def task_name(name: str) -> str | None:
    """From the SUITE_TASK names that the official code and NM512's ports use."""
    suite, _, rest = name.partition("_")
    if suite == "crafter":
        return suite
    return f"{suite.removesuffix('100k')}/{rest}" if rest else None


def camera(task: str, **special: int) -> int:
    return special.get(task.removeprefix("dmc/").partition("-")[0], 0)
