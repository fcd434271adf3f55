"""The ControlNet that DragAnything's authors published, fed as their demo feeds it.

The demo's oddities are kept, since they are what users run: heat on 0 to 255, the first element
of an entity's vector in every channel, and early skips added once for each later block.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import diffusers
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from wmaudit.core.config import read_settings
from wmaudit.core.noise import Noise
from wmaudit.video import parts
from wmaudit.video.backbones import Backbone, Context, svd_blocks
from wmaudit.video.boxes import Boxes, gaussian
from wmaudit.video.controls import hooks
from wmaudit.video.controls.controlnet import ControlNet, pooled
from wmaudit.video.controls.memo import LastImage
from wmaudit.video.scenes import Scene

HEAT_WIDTHS, ENTITY_WIDTHS, HEADS = (16, 32, 96, 256), (160, 160, 256, 256), (5, 10, 10, 20)
LARGEST_RADIUS, TIMESTEP, DRAWS = 50, 261, 8


def halving(widths: Sequence[int]) -> nn.ModuleList:
    steps = (each for a, b in pairwise(widths) for each in ((a, a, 3, 1, 1), (a, b, 3, 2, 1)))
    return nn.ModuleList(nn.Conv2d(*step) for step in steps)


class MapEncoder(nn.Module):
    def __init__(self, outputs: int, widths: Sequence[int]) -> None:
        super().__init__()
        self.conv_in = nn.Conv2d(3, widths[0], 3, padding=1)
        self.blocks, self.blocks_feature = halving(widths), halving(ENTITY_WIDTHS)
        self.conv_out = nn.Conv2d(widths[-1], outputs, 3, padding=1)
        self.conv_out_feature = nn.Conv2d(widths[-1], outputs, 3, padding=1)

    def forward(self, heat: Tensor, entity: Tensor) -> Tensor:
        """From two maps (B, 1, H, W)."""
        heat, entity = heat.expand(-1, 3, -1, -1), entity.expand(-1, ENTITY_WIDTHS[0], -1, -1)
        for layer in (self.conv_in, *self.blocks):
            heat = F.silu(layer(heat))
        for layer in self.blocks_feature:
            entity = F.silu(layer(entity))
        return self.conv_out(heat) + self.conv_out_feature(entity)


class ImageFeatures(nn.Module):
    """DIFT: a Stable Diffusion UNet's last features on the noised image, with an empty prompt."""

    def __init__(self, vae: Any, unet: Any, text: nn.Module, kept: float) -> None:
        """`kept` is the share of the signal's variance that is left at `TIMESTEP`."""
        super().__init__()
        self.vae, self.unet, self.text, self._kept = vae, unet, text, kept

    def forward(self, image: Tensor) -> Tensor:
        pixels = (image.movedim(-1, 0)[None] / 127.5 - 1).to(self.vae.device, self.vae.dtype)
        latent = self.vae.encode(pixels).latent_dist.mode() * self.vae.config.scaling_factor
        noise = Noise.seeded(range(DRAWS)).normal(*latent.shape[1:]).to(latent)
        noisy, found = self._kept**0.5 * latent + (1 - self._kept) ** 0.5 * noise, []
        last = f"up_blocks.{len(self.unet.up_blocks) - 1}"
        with hooks.changed(self.unet, {last: lambda _, __, output: found.append(output)}):
            self.unet(noisy, TIMESTEP, self.text("").expand(DRAWS, -1, -1))
        return found[0].float().mean(0, keepdim=True)


class PublishedControlNet(ControlNet):
    features: ImageFeatures  # set once the ControlNet's own weights are in

    def __init__(self, source: Any, widths: Sequence[int] = HEAT_WIDTHS) -> None:
        super().__init__(source)
        self.controlnet_cond_embedding = MapEncoder(self.width, widths)
        self.gains = [len(source.down_blocks) - depth for depth in self.depths]
        self._entities = LastImage[Tensor]()

    def maps(self, backbone: Backbone, scene: Scene, context: Context, boxes: Boxes) -> Tensor:
        image = torch.tensor(scene.image)
        values = pooled(self._entities(image, lambda: self.features(image)), boxes)[0, :, 0]
        diameters = boxes.sizes.amin(-1, keepdim=True).clamp_max(2 * LARGEST_RADIUS)
        boxes, encoded = boxes._replace(sizes=diameters.expand_as(boxes.sizes)), []
        dtype = self.controlnet_mid_block.weight.dtype
        for frame in range(boxes.paths.shape[2]):  # all at once would take gigabytes
            warps = None if boxes.warps is None else boxes.warps[:, :, frame, None]
            now = boxes._replace(paths=boxes.paths[:, :, frame, None], warps=warps)
            places = now.places(scene.image.shape[:2])
            heat, entity = (torch.zeros_like(places[:, 0, ..., 0]) for _ in range(2))
            for place, value in zip(places.unbind(1), values, strict=True):  # later ones on top
                disc = place.square().sum(-1) <= 1
                heat = (255 * gaussian(place) * disc).where(place.abs().amax(-1) <= 1, heat)
                entity = entity.where(~disc, value)
            encoded.append(self.controlnet_cond_embedding(heat.to(dtype), entity.to(dtype)))
        return torch.stack(encoded, 1).flatten(0, 1)


def load(folder: Path, image_model: Path) -> PublishedControlNet:
    """From the ControlNet's folder, and that of a Stable Diffusion model for the entities."""
    folder = folder / "controlnet" if (folder / "controlnet").is_dir() else folder
    config, kind = read_settings(folder / "config.json"), diffusers.UNetSpatioTemporalConditionModel
    heads = config.get("num_attention_heads", HEADS)
    source = parts.build(kind, folder / "config.json", num_attention_heads=heads)
    svd_blocks.streamline(source)
    with torch.device("meta"):
        widths = config.get("conditioning_embedding_out_channels", HEAT_WIDTHS)
        controlnet = PublishedControlNet(source, widths)
    parts.weights(folder).fill(controlnet)
    kinds = {"vae": diffusers.AutoencoderKL, "unet": diffusers.UNet2DConditionModel}
    vae, unet = (
        parts.weights(image_model / name).fill(
            parts.build(each, image_model / name / "config.json")
        )
        for name, each in kinds.items()
    )
    file = image_model / "scheduler/scheduler_config.json"
    kept = parts.build(diffusers.DDIMScheduler, file, clip_sample=False).alphas_cumprod[TIMESTEP]
    controlnet.features = ImageFeatures(vae, unet, parts.text_encoder(image_model), float(kept))
    return controlnet
