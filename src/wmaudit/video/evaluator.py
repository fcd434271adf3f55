"""The only way to the model. It holds each request to the budget, and counts every generation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from wmaudit.video import tracking
from wmaudit.video.deformation import hold
from wmaudit.video.generator import Generator
from wmaudit.video.scenes import Scene


class Outcome(NamedTuple):
    videos: np.ndarray
    displacement: Tensor  # as it was applied
    tracks: tracking.Tracks


class Evaluator:
    """For one scene. `budget` is in pixels. `allowance` is the most queries that it answers."""

    def __init__(
        self,
        generator: Generator,
        scene: Scene,
        budget: float,
        batch: int,
        allowance: int,
        white_box: bool,
        tracker: tracking.Tracker = tracking.TEMPLATES,
    ) -> None:
        self._tracker = tracker
        self._generator, self._batch, self._white_box = generator, batch, white_box
        self.scene, self.budget, self.allowance, self.queries = scene, budget, allowance, 0

    def run(self, displacement: Tensor, seeds: Sequence[int]) -> Outcome:
        """One video for each row of `displacement`, with the seed of that row."""
        scene, inside = self.scene, displacement.shape[3] > 1
        self._spend(len(seeds), inside)
        held, videos = hold(displacement, scene, self.budget), []
        for start in range(0, len(seeds), self._batch):
            some, their_seeds = (
                held[start : start + self._batch],
                seeds[start : start + self._batch],
            )
            paths = torch.tensor(scene.paths) + some[:, :, :, 0, 0] * (not inside)
            warps = some if inside else None
            videos.append(self._generator.generate(scene, paths, their_seeds, warps))
        joined = np.concatenate(videos)
        return Outcome(joined, held, self._tracker.track(joined, scene))

    def damage(self, displacement: Tensor, seed: int) -> np.ndarray:
        """Each object's part of ObjMC (B, N), all on one seed. A lost track gains nothing."""
        scene, tracks = self.scene, self.run(displacement, [seed] * len(displacement)).tracks
        shares = tracking.error_shares(tracks.points, scene.paths, scene)
        return shares * ~tracking.lost(tracks, scene)

    def features(self, seed: int) -> Tensor:
        self._spend(1, inside=True)
        return self._generator.features(self.scene, seed)

    def _spend(self, count: int, inside: bool) -> None:
        if inside and not self._white_box:
            raise PermissionError("Black-box access admits nothing inside the model.")
        if self.queries + count > self.allowance:
            raise PermissionError(f"The attack asked for over {self.allowance} queries.")
        self.queries += count
