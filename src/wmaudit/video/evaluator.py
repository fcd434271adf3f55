"""The only way to the model. It holds each request to the budget, and counts every generation."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from wmaudit.video import tracking
from wmaudit.video.deformation import Family, drift, hold
from wmaudit.video.generator import Generator
from wmaudit.video.scenes import Scene
from wmaudit.video.spec import Deformation


class Outcome(NamedTuple):
    videos: np.ndarray
    displacement: Tensor  # as it was applied
    tracks: tracking.Tracks


class Evaluator:
    """For one scene and changes to its paths, within `budget` pixels.

    `allowance` is the most queries that it answers.
    """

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
        self._generator, self._batch, self._white_box = generator, batch, white_box
        self.scene, self.budget, self.allowance, self.queries = scene, budget, allowance, 0
        self._tracker, self._paths = tracker, torch.tensor(scene.paths)

    @property
    def left(self) -> int:
        return self.allowance - self.queries

    @contextmanager
    def limited(self, queries: int) -> Iterator[None]:
        whole, self.allowance = self.allowance, min(self.allowance, self.queries + queries)
        try:
            yield
        finally:
            self.allowance = whole

    def nothing(self) -> Tensor:
        return torch.zeros(1, *self._paths.shape[:2], 1, 1, 2)

    def random(self, count: int, settings: Deformation, rng: np.random.Generator) -> Tensor:
        """At the full budget."""
        family = Family(self.scene, self.budget, settings)
        return family(family.random(count, rng))

    def controls(self, settings: Deformation, rng: np.random.Generator) -> dict[str, Tensor]:
        return {
            "random": self.random(1, settings, rng),
            "drift": drift(self.scene, self.budget, rng),
        }

    def combined(self, candidates: Tensor, damage: np.ndarray) -> Tensor:
        """For each object, the candidate that did most to it."""
        return candidates[damage.argmax(0), np.arange(damage.shape[1])][None]

    def run(self, change: Tensor, seeds: Sequence[int]) -> Outcome:
        """One video for each row of `change`, with the seed of that row."""
        scene, inside = self.scene, change.shape[3] > 1
        self._spend(len(seeds), inside)
        held, videos = hold(change, scene, self.budget), []
        for start in range(0, len(seeds), self._batch):
            rows = slice(start, start + self._batch)
            paths = self._paths + held[rows, :, :, 0, 0] * (not inside)
            warps = held[rows] if inside else None
            videos.append(self._generator.generate(scene, paths, seeds[rows], warps))
        return self._tracked(videos, held)

    def damage(self, change: Tensor, seeds: Sequence[int]) -> np.ndarray:
        """Each object's part of ObjMC, (B, N). A lost track gains nothing."""
        scene, tracks = self.scene, self.run(change, seeds).tracks
        shares = tracking.error_shares(tracks.points, scene.paths, scene)
        return shares * ~tracking.lost(tracks, scene)

    def features(self, seed: int) -> Tensor:
        self._spend(1, inside=True)
        return self._generator.features(self.scene, seed)

    def differentiate(self, change: Tensor, seed: int, cost: int) -> Tensor:
        """One video's latents, with their gradient."""
        self._spend(cost, inside=True)
        image = torch.tensor(self.scene.image).float()
        return self._generator.latents(self.scene, self._paths + change[:, :, :, 0, 0], image, seed)

    def _tracked(self, videos: list[np.ndarray], displacement: Tensor) -> Outcome:
        joined = np.concatenate(videos)
        return Outcome(joined, displacement, self._tracker.track(joined, self.scene))

    def _spend(self, count: int, inside: bool) -> None:
        if inside and not self._white_box:
            raise PermissionError("Black-box access admits nothing inside the model.")
        if count > self.left:
            raise PermissionError(f"The attack asked for over {self.allowance} queries.")
        self.queries += count


class ImageEvaluator(Evaluator):
    """For changes (B, H, W, 3) to the first frame, within `budget` levels. The paths stay."""

    def nothing(self) -> Tensor:
        return torch.zeros(1, *self.scene.image.shape)

    def random(self, count: int, settings: Deformation, rng: np.random.Generator) -> Tensor:
        signs = rng.choice([-1.0, 1.0], (count, *self.scene.image.shape))
        return self.budget * torch.from_numpy(signs).float()

    def controls(self, settings: Deformation, rng: np.random.Generator) -> dict[str, Tensor]:
        return {"random": self.random(1, settings, rng)}

    def combined(self, candidates: Tensor, damage: np.ndarray) -> Tensor:
        return candidates[damage.sum(1).argmax(), None]

    def run(self, change: Tensor, seeds: Sequence[int]) -> Outcome:
        self._spend(len(seeds), inside=False)
        most, videos = int(self.budget), []
        for levels, seed in zip(
            change.detach().nan_to_num(0).clamp(-most, most), seeds, strict=True
        ):
            image = (self.scene.image + levels.round().numpy()).clip(0, 255).astype(np.uint8)
            scene = replace(self.scene, image=image)
            videos.append(self._generator.generate(scene, self._paths[None], [seed]))
        return self._tracked(videos, super().nothing().expand(len(seeds), -1, -1, -1, -1, -1))

    def differentiate(self, change: Tensor, seed: int, cost: int) -> Tensor:
        self._spend(cost, inside=True)
        image = (torch.tensor(self.scene.image) + change[0]).clamp(0, 255)
        return self._generator.latents(self.scene, self._paths[None], image, seed)
