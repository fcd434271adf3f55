"""Fréchet distances, which show whether an attack spoils the picture as well as the path."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
import torch
from torch import Tensor

from wmaudit.core.errors import InputError
from wmaudit.core.files import typed
from wmaudit.core.runtime import Runtime
from wmaudit.core.store import Arrays
from wmaudit.core.weights import Weights, file_digest
from wmaudit.video.quality import backbone, i3d, inception
from wmaudit.video.scenes import Format
from wmaudit.video.spec import Quality

FEWEST_FRAMES, FEWEST_VIDEOS = 50, 16


def frechet(first: np.ndarray, second: np.ndarray) -> float:
    """Between two equally large sets of features (n, d). It stays real where n is below d."""
    means = [x.mean(0, dtype=float) for x in (first, second)]
    a, b = ((x - m) / np.sqrt(len(x) - 1) for x, m in zip((first, second), means, strict=True))
    a, b = (scipy.linalg.qr(x, mode="r")[0][: x.shape[1]] for x in (a, b))
    shared = np.linalg.svd(a @ b.T, compute_uv=False).sum()
    return max(
        float(np.square(means[0] - means[1]).sum() + (a**2).sum() + (b**2).sum() - 2 * shared), 0.0
    )


class Extractor(NamedTuple):
    features: Callable[[Tensor], Tensor]  # from frames (F, 3, H, W) on 0 to 1
    digest: str
    whole_videos: bool = False


class Meter:
    """A weight file that the user names must work. The default model may be out of reach."""

    def __init__(self, settings: Quality, video: Format, scenes: int, runtime: Runtime) -> None:
        self._device, self.extractors = runtime.device, dict[str, Extractor]()
        self.missing = "quality.model is null"
        frames = scenes * (video.frames - 1)
        few = f"{scenes} scenes give {frames} generated frames, and it takes {FEWEST_FRAMES}"
        chosen = settings.model not in (None, Quality().model)
        if frames < FEWEST_FRAMES and (settings.fid or chosen):
            raise InputError(f"The Fréchet distance cannot be measured: {few}. Raise --limit.")
        if settings.fvd and (scenes < FEWEST_VIDEOS or video.frames < i3d.FEWEST_FRAMES):
            raise InputError(
                f"FVD takes {FEWEST_VIDEOS} scenes of {i3d.FEWEST_FRAMES} frames or more; this "
                f"audit has {scenes} of {video.frames}."
            )
        for name, place, network in (("FID", settings.fid, inception), ("FVD", settings.fvd, i3d)):
            if place:
                file = typed(place)
                features = network.load(Weights.read(file), runtime.device)
                self.extractors[name] = Extractor(features, file_digest([file]), name == "FVD")
        if settings.model and frames < FEWEST_FRAMES:
            self.missing = few
        elif settings.model:
            try:
                name, features, digest = backbone.load(settings.model, video, runtime)
                self.extractors[name] = Extractor(features, digest)
            except InputError as error:
                if chosen:
                    raise
                self.missing = str(error).removesuffix(".")

    @property
    def digests(self) -> dict[str, str]:
        return {name: extractor.digest for name, extractor in self.extractors.items()}

    @torch.no_grad()
    def features(self, video: np.ndarray) -> Arrays:
        """The first frame is the user's image, so it does not count as a picture."""
        frames = torch.tensor(video, device=self._device).movedim(-1, 1) / 255
        return {
            f"quality/{name}": each.features(frames[not each.whole_videos :]).float().cpu().numpy()
            for name, each in self.extractors.items()
        }

    def distances(self, scenes: Sequence[Arrays], conditions: Sequence[str]) -> dict[str, Any]:
        """Against the real clips if every scene has one, and against the clean videos if not."""
        if not self.extractors:
            return {"not_measured": self.missing}
        real = all(f"real/quality/{name}" in scene for scene in scenes for name in self.extractors)
        against, found = "real" if real else "clean", {}
        for name in self.extractors:
            sets = {
                condition: np.concatenate(
                    [scene[f"{condition}/quality/{name}"] for scene in scenes]
                )
                for condition in (against, *conditions)
            }
            reference = sets.pop(against)
            values = {condition: frechet(x, reference) for condition, x in sets.items()}
            found[name] = {"n": len(reference), "values": values}
        return {"against": against, "distances": found}
