"""Boxes on feature maps, sampled bilinearly so that every change of a path counts."""

from __future__ import annotations

from fractions import Fraction
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from wmaudit.video.scenes import Scene

GAUSSIAN = 0.4  # its standard deviation, in half sides of the box
MOST_POINTS = 32  # along a box's side


class Boxes(NamedTuple):
    """Where each object should be, in pixels. A row is one video."""

    paths: Tensor  # (B, N, F, 2)
    sizes: Tensor  # (N, 2), or (B, N, 2)
    extent: Tensor  # (2,): the frame's width and height
    widest: Fraction  # the longest side over the frame's width, so that no device need be asked
    warps: Tensor | None = None  # (B, N, F, s, s, 2): displacements on a grid over each box
    keys: Tensor | None = None  # (N, K, 2), as in a scene

    @classmethod
    def of(cls, scene: Scene, paths: Tensor, warps: Tensor | None = None) -> Boxes:
        sizes, extent = paths.new_tensor(scene.sizes), paths.new_tensor(scene.extent)
        keys = None if scene.keys is None else paths.new_tensor(scene.keys)
        widest = Fraction(float(scene.sizes.max())) / Fraction(float(scene.extent[0]))
        return cls(paths, sizes, extent, widest, warps, keys)

    @property
    def half(self) -> Tensor:
        """Half sides, to broadcast over (B, N, F, rows, columns, 2)."""
        return self.sizes[..., None, None, None, :] / 2

    def displacement(self, places: Tensor) -> Tensor:
        """The warp at `places` (B, N, F, rows, columns, 2), which span -1 to 1 across a box."""
        if self.warps is None:
            return torch.zeros_like(places)
        field, at = self.warps.flatten(0, 2).movedim(-1, 1), places.flatten(0, 2)
        found = F.grid_sample(field, at, padding_mode="border", align_corners=True)
        return found.movedim(1, -1).reshape(places.shape)

    def places(self, side: tuple[int, ...]) -> Tensor:
        """Each cell of a grid over the frame, in each box's units: (B, N, F, rows, columns, 2)."""
        cells = (unit_grid(side[0], side[1], self.paths.device) + 1) / 2 * self.extent
        straight = (cells - self.paths[..., None, None, :]) / self.half
        return straight - self.displacement(straight) / self.half


def unit_grid(rows: int, columns: int, device: torch.device) -> Tensor:
    """Cell centres (rows, columns, 2) as (x, y), of a grid that spans -1 to 1."""
    x, y = ((2 * torch.arange(n, device=device) + 1) / n - 1 for n in (columns, rows))
    return torch.stack(torch.meshgrid(x, y, indexing="xy"), -1)


def gaussian(places: Tensor) -> Tensor:
    return (-places.square().sum(-1) / (2 * GAUSSIAN**2)).exp()


def crops(features: Tensor, boxes: Boxes) -> tuple[Tensor, Tensor, Tensor]:
    """Each box's part of `features` (B, F, C, h, w), on a grid of p × p points.

    Gives the features (B, F, C, N, p, p), whether each point is in the frame (B, F, N, p, p), and
    the grid.
    """
    (rows, objects, frames), cells = boxes.paths.shape[:3], features.shape[-1]
    points = min(max(3, int(2 * cells * boxes.widest)), MOST_POINTS)
    places = unit_grid(points, points, features.device).expand(rows, objects, frames, -1, -1, -1)
    pixels = boxes.paths[..., None, None, :] + places * boxes.half + boxes.displacement(places)
    grid = (2 * pixels / boxes.extent - 1).transpose(1, 2)
    maps = features.float().expand(rows, -1, -1, -1, -1).flatten(0, 1)
    at = grid.reshape(rows * frames, -1, points, 2)
    seen = F.grid_sample(maps, at, padding_mode="border", align_corners=False)
    return seen.view(rows, frames, -1, objects, points, points), (grid.abs() <= 1).all(-1), places


def departure(seen: Tensor, weight: Tensor) -> Tensor:
    """For each row of `crops`, the weighted mean squared distance from the first frame's."""
    error, later = (seen[:, 1:] - seen[:, :1].detach()).square().mean(2), weight[:, 1:]
    return (later * error).flatten(1).sum(1) / later.flatten(1).sum(1).clamp_min(1e-8)


def misalignment(features: Tensor, boxes: Boxes) -> Tensor:
    """SG-I2V's loss. Points outside the frame do not count; large boxes count more."""
    seen, inside, places = crops(features, boxes)
    weight = (gaussian(places) * boxes.half.prod(-1)).transpose(1, 2)
    return departure(seen, weight * inside * inside[:, :1])
