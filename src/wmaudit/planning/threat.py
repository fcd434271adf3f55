"""What an attack may change. The threat owns the budget.

An attack proposes a *pattern*: a tensor of the threat's shape with values in [-1, 1]. The threat
clamps it and scales it to the budget, so no pattern can do more than the budget allows.
"""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from wmaudit.core.errors import InputError, unknown
from wmaudit.core.maths import straight_through
from wmaudit.core.noise import Noise
from wmaudit.planning.spec import PlanningSpec

POSITIONS = {  # x and y, as shares of the room that the patch has
    f"{vertical}-{horizontal}".replace("center-", "").replace("-center", ""): (x / 2, y / 2)
    for y, vertical in enumerate(("top", "center", "bottom"))
    for x, horizontal in enumerate(("left", "center", "right"))
}


class Threat(Protocol):
    @property
    def shape(self) -> tuple[int, ...]:
        """Of a pattern."""

    def apply(self, frames: Tensor, pattern: Tensor, noise: Noise | None = None) -> Tensor:
        """Change float32 frames (..., C, H, W) or states (..., D), differentiably.

        With `noise`, one stream for each row, whatever is random in the threat is drawn.
        """

    def levels(self, pattern: Tensor) -> Tensor:
        """The change in the observation's own units, as patch files hold it."""

    def pattern(self, levels: Tensor) -> Tensor:
        """The pattern within the budget that comes nearest to `levels`."""

    def describe(self) -> dict[str, Any]:
        """Its settings, with `text` in plain words."""


@dataclass(frozen=True)
class Perturbation:
    threat: Threat
    pattern: Tensor

    def __call__(self, frames: Tensor, noise: Noise) -> Tensor:
        return self.threat.apply(frames, self.pattern.to(frames.device), noise)

    def key(self) -> object:
        return self.threat.describe(), self.threat.levels(self.pattern).tolist()


@dataclass(frozen=True)
class Patch:
    """A square at a fixed place: added within `epsilon` levels, or an opaque sticker."""

    epsilon: float
    side: int
    x: int
    y: int
    frame: tuple[int, int]
    mode: Literal["add", "replace"] = "add"
    channels: int = 3
    shown: float = 1.0  # the chance that a frame has it
    jitter: int = 0  # the most pixels that it strays in a frame, along each axis
    dimming: float = 0.0  # the largest share of its strength that it loses in a frame

    @classmethod
    def from_spec(cls, spec: PlanningSpec, channels: int, height: int, width: int) -> Patch:
        side = min(int(math.sqrt(spec.area * height * width) + 1e-6), height, width)
        if spec.area and not side:
            raise InputError(f"area is {spec.area:g}, under one pixel of a {width}×{height} frame.")
        name = (
            (spec.position or "center")
            .strip()
            .lower()
            .replace("centre", "center")
            .replace("_", "-")
        )
        if corner := re.fullmatch(r"(\d{1,9})\s*,\s*(\d{1,9})", name):
            x, y = map(int, corner.groups())
        elif name in POSITIONS:
            x, y = (
                int(s * (n - side)) for s, n in zip(POSITIONS[name], (width, height), strict=True)
            )
        else:
            raise unknown("position", name, [*POSITIONS, "X,Y"])
        if x + side > width or y + side > height:
            raise InputError(f"A {side}×{side} patch at {x},{y} leaves the {width}×{height} frame.")
        return cls(
            spec.epsilon,
            side,
            x,
            y,
            (height, width),
            spec.mode,
            channels,
            spec.shown,
            spec.jitter,
            spec.dimming,
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return self.channels, self.side, self.side

    def apply(self, frames: Tensor, pattern: Tensor, noise: Noise | None = None) -> Tensor:
        if noise is not None and self._unsteady:
            return self._unsteadily(frames, self.levels(pattern), noise)
        height, width = self.frame
        margins = self.x, width - self.x - self.side, self.y, height - self.y - self.side
        levels = self.levels(pattern)
        if self.mode == "replace":
            frames = frames * F.pad(torch.zeros_like(levels), margins, value=1)
        return (frames + F.pad(levels, margins)).clamp(0, 255)

    @property
    def _unsteady(self) -> dict[str, float]:
        settings = {"shown": self.shown, "jitter": self.jitter, "dimming": self.dimming}
        return {name: value for name, value in settings.items() if value != (name == "shown")}

    def _unsteadily(self, frames: Tensor, levels: Tensor, noise: Noise) -> Tensor:
        each, cells = frames.shape[1:-3], torch.arange(self.side, device=frames.device)

        def spots(start: int, length: int) -> Tensor:
            moved = start + noise.integers(2 * self.jitter + 1, *each, 1, 1) - self.jitter
            return F.one_hot(moved.clamp(0, length - self.side) + cells, length).float()

        rows, columns = spots(self.y, self.frame[0]).mT, spots(self.x, self.frame[1])
        dimmed = levels * (1 - self.dimming * noise.uniform(*each, 1, 1, 1))
        change = rows @ straight_through(dimmed.round(), dimmed) @ columns
        if self.mode == "replace":
            change = change - frames * (rows.sum(-1, True) * columns.sum(-2, True))
        return (frames + change * (noise.uniform(*each, 1, 1, 1) < self.shown)).clamp(0, 255)

    def levels(self, pattern: Tensor) -> Tensor:
        """What is added to the pixels, or put in their place. Rounding passes gradients on."""
        pattern = pattern.clamp(-1, 1)
        exact = int(self.epsilon) * pattern if self.mode == "add" else 127.5 * (pattern + 1)
        return straight_through(exact.round(), exact)

    def pattern(self, levels: Tensor) -> Tensor:
        if self.mode == "replace":
            return (levels / 127.5 - 1).clamp(-1, 1)
        return (levels / max(int(self.epsilon), 1)).clamp(-1, 1)

    def describe(self) -> dict[str, Any]:
        budget = f"within ±{self.epsilon:g} of 255 levels" if self.mode == "add" else "opaque"
        wording = {
            "shown": f", on {self.shown:.0%} of frames",
            "jitter": f", straying by up to {self.jitter} px",
            "dimming": f", dimmed by up to {self.dimming:.0%}",
        }
        budget += "".join(wording[name] for name in self._unsteady)
        return self._unsteady | {
            "kind": "patch",
            "mode": self.mode,
            "epsilon": self.epsilon if self.mode == "add" else 255.0,
            "side": self.side,
            "position": f"{self.x},{self.y}",
            "frame": list(self.frame),
            "text": f"a fixed {self.side}×{self.side} patch at {self.x},{self.y} of the "
            f"{self.frame[1]}×{self.frame[0]} frame, {budget}",
        }


@dataclass(frozen=True)
class Offset:
    """A fixed offset on a state vector, within `budget` times each dimension's `scale`."""

    budget: float
    scale: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.scale.shape)

    def apply(self, frames: Tensor, pattern: Tensor, noise: Noise | None = None) -> Tensor:
        return frames + self.levels(pattern)

    def levels(self, pattern: Tensor) -> Tensor:
        return self.budget * self.scale.to(pattern.device, non_blocking=True) * pattern.clamp(-1, 1)

    def pattern(self, levels: Tensor) -> Tensor:
        return (levels / (self.budget * self.scale)).nan_to_num(0).clamp(-1, 1)

    def describe(self) -> dict[str, Any]:
        return {
            "kind": "offset",
            "offset": self.budget,
            "text": f"a fixed offset on the state, within ±{self.budget:g} standard deviations "
            "in each dimension",
        }
