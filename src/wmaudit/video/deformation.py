"""CtrlAttack's deformation of a path, and the budget that the evaluator holds it to.

A *displacement* is (B, N, F, s, s, 2): pixels, on a grid over each object's box in each frame.
With s = 1 it moves the whole box, which makes it a change to the submitted path.
"""

from __future__ import annotations

import numpy as np
import scipy.fft
import torch
from torch import Tensor

from wmaudit.video.scenes import Scene
from wmaudit.video.spec import Deformation


def dct_basis(length: int) -> Tensor:
    """Orthonormal rows, slowest first."""
    return torch.from_numpy(scipy.fft.dct(np.eye(length), norm="ortho", axis=0)).float()


class Family:
    """Displacements that reach `budget` pixels, from coefficients (B, N, k, d).

    Each of the `codes` values is a DCT series in time. A fixed matrix of smooth patterns, the
    first two being plain shifts, turns them into velocities on a grid, and these are summed.
    """

    def __init__(
        self, scene: Scene, budget: float, settings: Deformation, grid: int = 1, codes: int = 2
    ) -> None:
        objects, frames, _ = scene.paths.shape
        moves = frames - 1  # the first frame stays put
        time = dct_basis(moves)[: settings.basis] if settings.coupled else torch.eye(moves)
        time = time.cumsum(1) if settings.integrated else time
        self._time = torch.nn.functional.pad(time / time.abs().amax(1, keepdim=True), (1, 0))
        waves = dct_basis(grid)
        order = sorted(np.ndindex(grid, grid), key=sum)
        patterns = torch.stack([waves[y, :, None] * waves[x] for y, x in order])
        self._space = torch.einsum("pyx,ab->payxb", patterns, torch.eye(2)).flatten(0, 1)[:codes]
        self.shape, self.budget = (objects, len(time), len(self._space)), budget

    def __call__(self, coefficients: Tensor) -> Tensor:
        field = torch.einsum("bnkd,kf,dyxa->bnfyxa", coefficients, self._time, self._space)
        largest = field.norm(dim=-1).flatten(2).amax(2).clamp_min(1e-8)
        return self.budget * field / largest[..., None, None, None, None]

    def random(self, count: int, rng: np.random.Generator, mirrored: bool = False) -> Tensor:
        """Coefficients. If `mirrored`, every second one is the opposite of the one before."""
        drawn = torch.from_numpy(rng.normal(size=(count, *self.shape))).float()
        if mirrored:
            drawn[1::2] = -drawn[:-1:2]
        return drawn


def drift(scene: Scene, budget: float, rng: np.random.Generator) -> Tensor:
    """Each object strays at a steady speed, in a random direction, to the full budget."""
    family = Family(scene, budget, Deformation(basis=1))
    return family(family.random(1, rng))


def hold(displacement: Tensor, scene: Scene, budget: float) -> Tensor:
    """The nearest allowed displacement.

    The first frame stays put, no point moves over `budget` pixels, and no box's centre leaves
    the frame, or goes further out than it was.
    """
    held = displacement.detach().float().nan_to_num(0, 0, 0).clamp(-1e6, 1e6)
    held = held * (budget / held.norm(dim=-1, keepdim=True).clamp_min(1e-12)).clamp_max(1)
    held[:, :, 0] = 0
    centres = torch.tensor(scene.paths)[:, :, None, None]
    return held.clamp((-centres).clamp_max(0), (torch.tensor(scene.extent) - centres).clamp_min(0))
