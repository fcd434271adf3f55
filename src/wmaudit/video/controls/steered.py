"""What control methods share: a backbone, its sampling, and features aligned across frames."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from wmaudit.core.errors import InputError
from wmaudit.core.graphs import Graphs
from wmaudit.core.noise import Noise
from wmaudit.video.backbones import Backbone, Context, Inputs, Sampling, svd_blocks
from wmaudit.video.boxes import Boxes
from wmaudit.video.controls import hooks
from wmaudit.video.scenes import Scene

T = TypeVar("T")
Layers = tuple[tuple[int, int], ...]  # each an up block, and a layer within it


class Settings(Sampling):
    layers: Layers = Field(min_length=1)  # of the attention whose features are aligned
    last: int = Field(ge=0)  # the step by which the motion is settled; features are read there
    detail: dict[str, float] = Field({})  # layers whose outputs join those features, with weights
    residual: float = Field(0.0, ge=0)  # the weight of the attention's own input; the papers have 0


SettingsT = TypeVar("SettingsT", bound=Settings)


class Steered(ABC, Generic[SettingsT]):
    """A Generator. A method says how it changes the sampler."""

    open, single = True, False
    waits = False  # for the device, within a step, which no graph can hold

    def __init__(self, backbone: Backbone, settings: SettingsT) -> None:
        self.backbone, self.settings, self.format = backbone, settings, backbone.format
        self._most_rows = 1 << 20
        self.graphs: Graphs | None = None

    @abstractmethod
    def steer(self, scene: Scene, context: Context, normal: Tensor, boxes: Boxes) -> dict[str, Any]:
        """The `predict` or `guide` for `Backbone.sample`. `normal` has one row if all share it."""

    @property
    def recordable(self) -> bool:
        return self.backbone.recordable and not (self.waits or self.settings.checkpointing)

    def run(self, function: Callable[..., T], *arguments: Any) -> T:
        """`function(*arguments)`, as a CUDA graph unless a gradient must pass through it."""
        if self.graphs is None or torch.is_grad_enabled():
            return function(*arguments)
        return self.graphs(function, *arguments)

    def networks(self) -> nn.ModuleList:
        parts = self.backbone.vae, self.backbone.unet, self.backbone.encoder
        return nn.ModuleList(part for part in parts if part is not None)

    def hooked(self) -> list[str]:
        """The names of the UNet's layers that the method reads or changes."""
        s = self.settings
        return [*(f"{hooks.transformer(*layer)}.norm1" for layer in s.layers), *s.detail]

    def generate(
        self, scene: Scene, paths: Tensor, seeds: Sequence[int], warps: Tensor | None = None
    ) -> np.ndarray:
        def some(rows: slice) -> np.ndarray:
            context, normal = self._start(scene, seeds[rows])
            bent = None if warps is None else warps[rows].to(normal)
            boxes = Boxes.of(scene, paths[rows].to(normal), bent)
            steering = self.steer(scene, context, normal, boxes)
            return self._video(context, normal, len(boxes.paths), **steering)

        return self._fitting(some, len(seeds))

    def uncontrolled(self, scene: Scene, seeds: Sequence[int]) -> np.ndarray:
        def some(rows: slice) -> np.ndarray:
            return self._video(*self._start(scene, seeds[rows]), len(seeds[rows]))

        return self._fitting(some, len(seeds))

    @torch.no_grad()
    def features(self, scene: Scene, seed: int) -> Tensor:
        context, normal = self._start(scene, [seed])
        boxes = Boxes.of(scene, normal.new_tensor(scene.paths)[None])
        steering = self.steer(scene, context, normal, boxes)
        latents, sigma = self._sample(context, normal, **steering, stop=self.settings.last)
        return self.aligned(self.backbone.inputs(latents, sigma, context)).float().cpu()

    def latents(self, scene: Scene, paths: Tensor, image: Tensor, seed: int) -> Tensor:
        """All that reads the image sees `image`. Its gradient comes through the VAE alone."""
        scene = replace(scene, image=image.detach().round().clamp(0, 255).byte().numpy())
        context, normal = self._start(scene, [seed])
        context = context._replace(image=self.backbone.encode(image[None, None]))
        steering = self.steer(scene, context, normal, Boxes.of(scene, paths.to(normal)))
        return self._sample(context, normal, **steering)[0].cpu()

    def aligned(self, inputs: Inputs) -> Tensor:
        """All of `feature_maps`, as one (B, F, C, h, w)."""
        return hooks.joined(self.feature_maps(inputs))

    def feature_maps(self, inputs: Inputs) -> list[Tensor]:
        """Self-attention in which every frame attends to the first, and the `detail` layers."""
        blocks, found = [hooks.transformer(*layer) for layer in self.settings.layers], []
        entering = hooks.outputs(self.backbone, inputs, Steered.hooked(self))
        for name, flat in zip(blocks, entering, strict=False):
            layer = self.backbone.unet.get_submodule(name).attn1
            tokens = flat.unflatten(0, inputs.sample.shape[:2])
            mixed = svd_blocks.attend(layer, tokens.flatten(1, 2), tokens[:, 0].detach())
            found.append(mixed.view_as(flat))
            if self.settings.residual:
                found.append(self.settings.residual * flat)
        return hooks.as_maps(found + self.details(entering), inputs)

    def details(self, outputs: list[Tensor]) -> list[Tensor]:
        """The last of `outputs`, which are those of the `detail` layers, weighted."""
        weights = self.settings.detail.values()
        return [w * x for w, x in zip(weights, outputs[len(outputs) - len(weights) :], strict=True)]

    @torch.no_grad()
    def _fitting(self, work: Callable[[slice], np.ndarray], count: int) -> np.ndarray:
        """`work` on every row, in batches that shrink for good when memory runs out."""
        videos, done = [], 0
        while done < count:
            rows = min(self._most_rows, count - done)
            try:
                videos.append(work(slice(done, done + rows)))
                done += rows
            except torch.OutOfMemoryError:
                if rows == 1:
                    raise InputError(
                        "One video does not fit in the device's memory. Lower sampler.width, "
                        "sampler.height, sampler.frames or sampler.chunk."
                    ) from None
                self._most_rows = rows // 2
        return np.concatenate(videos)

    def _start(self, scene: Scene, seeds: Sequence[int]) -> tuple[Context, Tensor]:
        """Rows with one seed are one row, until the control sets them apart."""
        noise = Noise.seeded(seeds[:1] if len(set(seeds)) == 1 else seeds)
        context = self.backbone.context(scene, noise)
        return context, noise.normal(*self.backbone.latent_shape).to(context.image)

    def _sample(self, context: Context, normal: Tensor, **steering: Any) -> tuple[Tensor, Tensor]:
        steering.setdefault("predict", partial(self.run, self.backbone.predict))
        return self.backbone.sample(context, normal, **steering)

    def _video(self, context: Context, normal: Tensor, rows: int, **steering: Any) -> np.ndarray:
        latents, _ = self._sample(context, normal, **steering)
        return self.run(self.backbone.decode, latents).expand(rows, -1, -1, -1, -1).cpu().numpy()
