"""What control methods share: a backbone, its sampling, and features aligned across frames."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from wmaudit.core.noise import Noise
from wmaudit.core.spec import Section
from wmaudit.video import unet
from wmaudit.video.backbone import Backbone
from wmaudit.video.boxes import Boxes
from wmaudit.video.scenes import Scene


class Settings(Section):
    steps: int = Field(ge=2, le=1000)
    layers: tuple[tuple[int, int], ...] = Field(min_length=1)  # up block, attention within it
    last: int = Field(ge=0)  # the step by which the motion is settled; features are read there
    residual: float = Field(ge=0)  # the weight of the attention's own input; the paper has 0


SettingsT = TypeVar("SettingsT", bound=Settings)


class Enough(Exception):
    """Leaves the UNet once the last wanted layer has been reached."""


class Steered(ABC, Generic[SettingsT]):
    """A Generator. A method says how it changes the sampler."""

    def __init__(self, backbone: Backbone, settings: SettingsT) -> None:
        self.backbone, self.settings = backbone, settings

    @abstractmethod
    def steer(self, image: Tensor, boxes: Boxes) -> dict[str, Any]:
        """The `predict` or `guide` for `Backbone.sample`."""

    @torch.no_grad()
    def generate(
        self, scene: Scene, paths: Tensor, seeds: Sequence[int], warps: Tensor | None = None
    ) -> np.ndarray:
        image, normal = self._start(scene, seeds)
        boxes = Boxes.of(scene, paths.to(image), None if warps is None else warps.to(image))
        return self._video(image, normal, **self.steer(image, boxes))

    @torch.no_grad()
    def uncontrolled(self, scene: Scene, seeds: Sequence[int]) -> np.ndarray:
        return self._video(*self._start(scene, seeds))

    @torch.no_grad()
    def features(self, scene: Scene, seed: int) -> Tensor:
        s, (image, normal) = self.settings, self._start(scene, [seed])
        steering = self.steer(image, Boxes.of(scene, image.new_tensor(scene.paths)[None]))
        latents, sigma = self.backbone.sample(image, normal, s.steps, **steering, stop=s.last)
        return self.aligned(self.backbone.inputs(latents, sigma, image)).float().cpu()

    def aligned(self, inputs: unet.Inputs) -> Tensor:
        """Self-attention in which every frame attends to the first, as (B, F, C, h, w)."""
        net, maps = self.backbone.unet, []

        def record(layer: Any, arguments: tuple[Tensor, ...]) -> None:
            tokens = arguments[0].unflatten(0, inputs.sample.shape[:2])
            mixed = unet.attend(layer, tokens.flatten(1, 2), tokens[:, 0].detach())
            both = torch.cat([mixed.view_as(tokens), self.settings.residual * tokens], -1)
            maps.append(both.mT.unflatten(-1, (int(tokens.shape[2] ** 0.5), -1)))
            if len(maps) == len(set(self.settings.layers)):
                raise Enough

        with ExitStack() as hooks, suppress(Enough):
            for block, index in set(self.settings.layers):
                layer = net.up_blocks[block].attentions[index].transformer_blocks[0].attn1
                hooks.enter_context(layer.register_forward_pre_hook(record))
            unet.ascend(net, unet.descend(net, inputs))
        return torch.cat(maps, 2)

    def _start(self, scene: Scene, seeds: Sequence[int]) -> tuple[Tensor, Tensor]:
        image = self.backbone.encode(torch.tensor(scene.image)[None, None])
        return image, Noise.seeded(seeds).normal(*self.backbone.latent_shape).to(image)

    def _video(self, image: Tensor, normal: Tensor, **steering: Any) -> np.ndarray:
        latents, _ = self.backbone.sample(image, normal, self.settings.steps, **steering)
        return self.backbone.decode(latents).cpu().numpy()
