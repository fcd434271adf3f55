"""All that an audit knows about a video model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from torch import Tensor

from wmaudit.core.results import ModelFacts
from wmaudit.video.scenes import Format, Scene


class Generator(Protocol):
    """Videos are uint8 (B, F, H, W, 3). A row depends on its own path and seed alone."""

    format: Format
    open: bool  # whether `warps` and the last three methods can be had
    single: bool  # whether it moves one object only

    def generate(
        self, scene: Scene, paths: Tensor, seeds: Sequence[int], warps: Tensor | None = None
    ) -> np.ndarray:
        """Move the scene's boxes along `paths` (B, N, F, 2).

        `warps` (B, N, F, s, s, 2) displaces the points of each box inside the model, in pixels.
        No outsider can submit one.
        """

    def uncontrolled(self, scene: Scene, seeds: Sequence[int]) -> np.ndarray:
        """The backbone's videos, given no path."""

    def features(self, scene: Scene, seed: int) -> Tensor:
        """Features (1, F, C, h, w) that the control has aligned along the scene's own paths."""

    def latents(self, scene: Scene, paths: Tensor, image: Tensor, seed: int) -> Tensor:
        """One video's latents (1, F, C, h, w), differentiably in `paths` and the float `image`."""


class Prepared(NamedTuple):
    generator: Generator
    facts: ModelFacts
    settings: dict[str, Any]  # as they were resolved
    light: bool = False  # whether it runs on a CPU, and is so small that several copies may
