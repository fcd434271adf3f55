"""A user's own generator: any function from an image and a path to frames."""

from __future__ import annotations

import inspect
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from wmaudit.core.errors import InputError, blamed
from wmaudit.core.modes import Evaluated
from wmaudit.core.results import Kind, ModelFacts
from wmaudit.core.runtime import Runtime
from wmaudit.video.generator import Prepared
from wmaudit.video.scenes import Format, Scene, sprites
from wmaudit.video.spec import VideoSpec

OFFERED = ("image", "path", "paths", "size", "sizes", "prompt", "seed")
DEFAULT = Format(sprites.FRAMES, sprites.SIDE, sprites.SIDE)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """So that a function which takes no seed still gives pairs. The caller's state comes back."""
    python, numpy = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(range(torch.cuda.device_count())):
        for start in (random.seed, np.random.seed, torch.manual_seed):
            start(seed)
        try:
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)


class Function:
    """A Generator that admits nothing inside. The function gets the arguments that it names."""

    open = False

    def __init__(self, function: Callable[..., Any], names: Sequence[str], video: Format) -> None:
        self._function, self._names, self.format = Evaluated(function), names, video
        self.single = "paths" not in names

    def generate(
        self, scene: Scene, paths: Tensor, seeds: Sequence[int], warps: Tensor | None = None
    ) -> np.ndarray:
        rows = zip(paths.numpy(), seeds, strict=True)
        return np.stack([self._video(scene, path, seed % 2**32) for path, seed in rows])

    def uncontrolled(self, scene: Scene, seeds: Sequence[int]) -> np.ndarray:
        raise NotImplementedError

    def features(self, scene: Scene, seed: int) -> Tensor:
        raise NotImplementedError

    def latents(self, scene: Scene, paths: Tensor, image: Tensor, seed: int) -> Tensor:
        raise NotImplementedError

    def _video(self, scene: Scene, paths: np.ndarray, seed: int) -> np.ndarray:
        paths, sizes, f = paths.copy(), scene.sizes.copy(), self.format
        values = scene.image.copy(), paths[0], paths, sizes[0], sizes, scene.prompt, seed
        offered = dict(zip(OFFERED, values, strict=True))
        with seeded(seed), torch.enable_grad():
            result = self._function(**{name: offered[name] for name in self._names})
        with blamed("The generator must give uint8 frames of one size"):
            # A copy, since the function may fill one buffer again and again.
            video = np.asarray(
                result.detach().cpu() if isinstance(result, Tensor) else result
            ).copy()
        if video.shape != (shape := (f.frames, f.height, f.width, 3)):
            raise InputError(
                f"The generator gave shape {video.shape}; expected {shape}: frames, height, "
                "width, RGB. For other sizes, set sampler.frames, sampler.width and sampler.height."
            )
        if video.dtype != np.uint8:
            raise InputError(
                f"The generator gave {video.dtype} frames from {video.min():g} to "
                f"{video.max():g}. They must be uint8 on 0 to 255."
            )
        return video


class OwnGenerator:
    """Stands where a checkpoint would. The function's `format` is its frames, width and height."""

    kind: Kind = "video"

    def __init__(
        self, function: Callable[..., Any], name: str, signature: inspect.Signature
    ) -> None:
        self._function, self._names = function, [n for n in signature.parameters if n in OFFERED]
        try:
            signature.bind(**dict.fromkeys(self._names))
            self._format = Format(*map(int, getattr(function, "format", vars(DEFAULT).values())))
        except (TypeError, ValueError) as error:
            raise InputError(
                f"{name} does not fit ({error}). It may take {', '.join(OFFERED)} by name, and "
                "its format, if it has one, is (frames, width, height)."
            ) from None
        facts = {"takes": ", ".join(self._names), "video": str(self._format)}
        self.facts = ModelFacts(name=name, family="own", digest="", facts=facts)

    def prepare(self, spec: VideoSpec, runtime: Runtime) -> Prepared:
        sizes, given = vars(self._format), spec.sampler.given()
        unused = [f"sampler.{key}" for key in given if key not in sizes]
        unused += [f"parts.{key}" for key in spec.parts.given()] + ["control"] * bool(spec.control)
        if unused:
            raise InputError(f"Your own generator has its own settings; {unused[0]} is unused.")
        video = Format(**sizes | given)
        return Prepared(
            Function(self._function, self._names, video), self.facts, {"sampler": vars(video)}
        )

    def faults(self) -> list[str]:
        """From three videos of a built-in scene."""
        scene, _ = sprites.clip(0)
        generator = Function(self._function, self._names, self._format)
        scene = scene.fitted(self._format).first(1)
        paths = torch.tensor(scene.paths)
        asked = torch.stack([paths, paths, paths[:, :1].expand_as(paths)])
        first, again, still = generator.generate(scene, asked, [0] * 3).astype(int)
        if np.abs(first - again).mean() > 1:
            return [
                "The same seed gave two different videos. Take `seed` and draw all noise from it."
            ]
        return ["Two different paths gave the same video."] * bool((first == still).all())
