"""Attacks on video models. Each searches one scene and gives one perturbation."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from torch import Tensor

from wmaudit.video.attacks import black, gradient, surrogate, white
from wmaudit.video.evaluator import Evaluator
from wmaudit.video.spec import VideoSpec

# Its last argument gives the search's seeds by number; 0 is the first that it generates with.
Search = Callable[[Evaluator, VideoSpec, Callable[[int], int]], Tensor]


class Attack(NamedTuple):
    search: Search
    white_box: bool = False
    threats: tuple[str, ...] = ("path",)


ATTACKS = {
    "ctrl-black": Attack(black.nes),
    "ctrl-white": Attack(partial(white.break_alignment, rigid=False), white_box=True),
    "ctrl-white-path": Attack(partial(white.break_alignment, rigid=True), white_box=True),
    "mirrored-nes": Attack(partial(black.nes, mirrored=True)),
    "amplify": Attack(partial(black.nes, mirrored=True, loss="disobedience")),
    "cma": Attack(black.cma_es),
    "surrogate": Attack(surrogate.search),
    "targeted": Attack(partial(surrogate.search, targeted=True)),
    "sampler-gradient": Attack(gradient.on_path, white_box=True),
    "first-frame": Attack(gradient.on_image, white_box=True, threats=("image",)),
    "random-search": Attack(black.random_search, threats=("path", "image")),
}
