"""AnyI2V (arXiv 2507.02857): the image's features are injected, and queries follow the boxes."""

from __future__ import annotations

import itertools
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from wmaudit.video.backbones import Backbone, Context, Inputs
from wmaudit.video.boxes import Boxes, crops, departure
from wmaudit.video.controls import guided, hooks
from wmaudit.video.controls.memo import LastImage
from wmaudit.video.controls.steered import Layers
from wmaudit.video.scenes import Scene

LEAST_NOISE, SPLITS = 0.03, 8  # where inversion starts; rounds of 2-means


class Settings(guided.Settings):
    attentions: Layers  # whose queries are injected
    resnets: Layers  # whose residuals are injected
    inject_until: int = Field(ge=0)  # the last step that denoises with injection
    inversion_noise: float = Field(gt=LEAST_NOISE)
    inversion_steps: int = Field(ge=1, le=1000)
    patch: int = Field(ge=2)  # the side of the squares whose statistics are matched
    components: int = Field(ge=1)


def debiased(stored: Tensor, like: Tensor, patch: int) -> Tensor:
    """`stored` (.., C, h, w), with each square's mean and spread taken from `like`."""

    def statistics(x: Tensor) -> tuple[Tensor, Tensor]:
        mean, square = (F.avg_pool2d(y, patch, ceil_mode=True) for y in (x, x**2))
        both = torch.stack([mean, ((square - mean**2).clamp_min(0) + 1e-5).sqrt()])
        both = both.repeat_interleave(patch, -1).repeat_interleave(patch, -2)
        return both[0, ..., : x.shape[-2], : x.shape[-1]], both[
            1, ..., : x.shape[-2], : x.shape[-1]
        ]

    (mean, spread), (new_mean, new_spread) = statistics(stored.float()), statistics(like.float())
    return ((stored - mean) / spread * new_spread + new_mean).to(like.dtype)


def reduced(maps: Tensor, count: int) -> Tensor:
    """(B, F, C, h, w) on each row's main components, which are fitted without gradient."""
    samples = maps.float().movedim(2, -1).flatten(1, 3)
    samples = samples - samples.detach().mean(1, keepdim=True)
    _, components = torch.linalg.eigh(samples.detach().mT @ samples.detach())
    projected = samples @ components[..., -count:]
    return projected.unflatten(1, (maps.shape[1], *maps.shape[-2:])).movedim(-1, 2)


def upper_cluster(values: Tensor) -> Tensor:
    """Which of `values` fall in the higher of two means, along the last axis."""
    high = values >= values.mean(-1, keepdim=True)
    for _ in range(SPLITS):
        means = [(values * m).sum(-1, True) / m.sum(-1, True).clamp_min(1) for m in (high, ~high)]
        high = values >= (means[0] + means[1]) / 2
    return high


@torch.no_grad()
def semantic_masks(seen: Tensor, keys: Tensor | None) -> Tensor:
    """The points of each crop that resemble the object's key points: (B, F, N, p, p)."""
    rows, _, objects, points, *_ = seen.shape
    keys = seen.new_zeros(objects, 1, 2) if keys is None else keys
    first = seen[:, 0].flatten(0, 1).movedim(-1, 1)
    wanted = F.grid_sample(first, keys.repeat(rows, 1, 1)[:, None], "bilinear", "border", False)
    wanted = F.normalize(wanted[:, :, 0].unflatten(0, (rows, objects)), dim=2)
    likeness = torch.einsum("bfnyxc,bnck->bfnyxk", F.normalize(seen, dim=-1), wanted).amax(-1)
    return upper_cluster(likeness.flatten(-2)).unflatten(-1, (points, points))


class AnyI2V(guided.Guided[Settings]):
    waits = True  # for each eigendecomposition

    def __init__(self, backbone: Backbone, settings: Settings) -> None:
        super().__init__(backbone, settings)
        self._stored = LastImage[list[Tensor]]()

    def hooked(self) -> list[str]:
        layers = (*self.settings.layers, *self.settings.attentions)
        return [*self._residuals(), *self.settings.detail] + [
            name for part in "qkv" for name in self._linear(layers, part)
        ]

    def feature_maps(self, inputs: Inputs) -> list[Tensor]:
        """The queries' main components."""
        s = self.settings
        found = hooks.outputs(self.backbone, inputs, [*self._linear(s.layers, "q"), *s.detail])
        maps = hooks.as_maps(found[: len(s.layers)] + self.details(found), inputs)
        return [reduced(each, s.components) for each in maps]

    def steer(self, scene: Scene, context: Context, normal: Tensor, boxes: Boxes) -> dict[str, Any]:
        unet, changes, now = self.backbone.unet, self._injection(context), [0]

        def loss(inputs: Inputs) -> Tensor:
            with hooks.changed(unet, changes):
                seen, inside, _ = crops(self.aligned(inputs), boxes)
            masks = semantic_masks(seen, boxes.keys) & inside
            return departure(seen, 1.0 * (masks & masks[:, :1]))

        optimise = self.guide(context, boxes.paths, guided.Goal(lambda _: partial(loss)))

        def guide(step: int, latents: Tensor, sigma: Tensor) -> Tensor:
            now[0] = step
            return optimise(step, latents, sigma)

        def predict(inputs: Inputs) -> Tensor:
            injected = inputs.conditional and now[0] <= self.settings.inject_until
            with hooks.changed(unet, changes if injected else {}):
                return self.backbone.predict(inputs)

        return {"guide": guide, "predict": predict}

    def _linear(self, layers: Layers, part: str) -> list[str]:
        return [f"{hooks.transformer(*layer)}.attn1.to_{part}" for layer in layers]

    def _residuals(self) -> list[str]:
        last = self.backbone.RESIDUAL
        return [f"up_blocks.{block}.resnets.{n}.{last}" for block, n in self.settings.resnets]

    def _inverted(self, context: Context, names: list[str]) -> list[Tensor]:
        """The layers' outputs on the image alone, run backwards to `inversion_noise`."""
        s, backbone, latent = self.settings, self.backbone, context.image
        ends = latent.new_tensor([LEAST_NOISE, s.inversion_noise])
        sigmas = torch.linspace(ends[0], ends[1], s.inversion_steps + 1, device=latent.device)
        motion = [n for n, _ in backbone.unet.named_modules() if n.endswith("motion_modules")]
        still = {
            f"{name}.{index}": lambda _, arguments, __: arguments[0]
            for name in motion
            for index in range(len(backbone.unet.get_submodule(name)))
        }
        with hooks.changed(backbone.unet, still):
            for sigma, higher in itertools.pairwise(sigmas):
                output = backbone.predict(backbone.inputs(latent, sigma, context))
                latent = backbone.euler(latent, sigma, output, higher)
            return hooks.outputs(backbone, backbone.inputs(latent, sigmas[-1], context), names)

    def _injection(self, context: Context) -> dict[str, hooks.Change]:
        """The first frame takes the image's features, and later frames its keys and values."""
        s, frames = self.settings, self.format.frames

        def into_first(stored: Tensor, _: Any, __: Any, output: Tensor) -> Tensor:
            video = output.unflatten(0, (-1, frames))
            first = debiased(stored, video[:, 0], s.patch) if stored.ndim == 4 else stored
            return torch.cat([first.expand_as(video[:, 0])[:, None], video[:, 1:]], 1).flatten(0, 1)

        def from_first(_: Any, __: Any, output: Tensor) -> Tensor:
            return output[::frames].repeat_interleave(frames, 0)

        names = self._residuals() + self._linear(s.attentions, "q")
        seen = torch.cat([context.image.flatten(), context.embedding.flatten()])  # with its prompt
        inverted = self._stored(seen, lambda: self._inverted(context, names) if names else [])
        stored = zip(names, inverted, strict=True)
        changes: dict[str, hooks.Change] = {name: partial(into_first, x) for name, x in stored}
        shared = self._linear(s.attentions, "k") + self._linear(s.attentions, "v")
        return changes | dict.fromkeys(shared, from_first)
