"""Defences, as a wrapper around the generator. An attack on the wrapper is an adaptive one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np
import scipy.ndimage
import torch
from torch import Tensor

from wmaudit.core import plugins
from wmaudit.core.errors import unknown
from wmaudit.core.filters import FILTERS, users_own
from wmaudit.video.generator import Generator
from wmaudit.video.scenes import Scene

SMOOTH, REACH = "smooth", 0.15  # the Gaussian's width, as a share of the frames
Filter = Callable[[Tensor], Tensor]


def smooth(paths: Tensor) -> Tensor:
    """Velocities are averaged over time, which keeps the start, the end and any straight line."""
    moves = paths.shape[-2] - 1
    blur = scipy.ndimage.gaussian_filter1d(np.eye(moves), REACH * moves, 0, mode="reflect")
    velocity = torch.from_numpy(blur).to(paths) @ paths.diff(dim=-2)
    return torch.cat([paths[..., :1, :], velocity], -2).cumsum(-2)


def _as_it_is(values: Tensor) -> Tensor:
    return values


class Defended:
    def __init__(
        self, generator: Generator, paths: Filter = _as_it_is, images: Filter = _as_it_is
    ) -> None:
        self._generator, self._paths, self._images = generator, paths, images

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # a copy is asked for such names while it is still empty
            raise AttributeError(name)
        return getattr(self._generator, name)

    def generate(
        self, scene: Scene, paths: Tensor, seeds: Sequence[int], warps: Tensor | None = None
    ) -> np.ndarray:
        image = self._filtered(torch.tensor(scene.image).float()).round().clamp(0, 255).byte()
        shown = scene if self._images is _as_it_is else replace(scene, image=image.numpy())
        return self._generator.generate(shown, self._paths(paths), seeds, warps)

    def latents(self, scene: Scene, paths: Tensor, image: Tensor, seed: int) -> Tensor:
        return self._generator.latents(scene, self._paths(paths), self._filtered(image), seed)

    def _filtered(self, image: Tensor) -> Tensor:
        return self._images(image.movedim(-1, 0)[None])[0].movedim(0, -1)


def defend(generator: Generator, name: str, threat: str) -> Generator:
    """A user's function gets what the threat changes: paths (B, N, F, 2) or images (B, 3, H, W)."""
    if plugins.is_factory(name):
        defence = {f"{threat}s": users_own(name)}
    elif name in (SMOOTH, *FILTERS):
        defence = {"paths": smooth} if name == SMOOTH else {"images": FILTERS[name]}
    else:
        raise unknown("defence", name, [SMOOTH, *FILTERS, "module:function"])
    return cast(Generator, Defended(generator, **defence))
