"""Stable Video Diffusion. Without an image encoder, the UNet's cross-attention gets zeros."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from wmaudit.core.noise import Noise
from wmaudit.video.backbones import Backbone, Context, Inputs, svd_blocks, svd_unet
from wmaudit.video.scenes import Scene

FRAME_RATE = 7
CLIP_MEAN, CLIP_STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)


class SVD(Backbone):
    RESIDUAL = "spatial_res_block.conv2"
    recordable = True

    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        svd_blocks.streamline(self.unet)
        svd_blocks.streamline(self.vae)

    def context(self, scene: Scene, noise: Noise) -> Context:
        pixels, strength = torch.tensor(scene.image).float(), self.sampling.image_noise
        noisy = pixels[None]
        if strength:
            noisy = pixels + 127.5 * strength * noise.normal(3, *pixels.shape[:2]).movedim(1, -1)
        blank = self.blank(self.encode(noisy[:, None]))
        return blank._replace(embedding=self._embed(pixels)) if self.encoder else blank

    def blank(self, image: Tensor) -> Context:
        zeros = image.new_zeros(1, 1, self.unet.config.cross_attention_dim)
        return Context(image, zeros, zeros)

    def levels(self) -> tuple[Tensor, float]:
        self.scheduler.set_timesteps(self.sampling.steps)
        return self.scheduler.sigmas, float(self.scheduler.init_noise_sigma)

    def inputs(
        self, latents: Tensor, sigma: Tensor, context: Context, conditional: bool = True
    ) -> Inputs:
        rows, s = len(latents), self.sampling
        scaled = latents / (sigma.view(-1, 1, 1, 1, 1) ** 2 + 1).sqrt()
        image = context.image.expand_as(latents) * (conditional / self.vae.config.scaling_factor)
        ids = FRAME_RATE - 1, s.motion, s.image_noise  # copying them to a GPU would wait for it
        return Inputs(
            torch.cat([scaled, image], 2),
            (sigma.log() / 4).expand(rows),
            (context.embedding if conditional else context.negative).expand(rows, -1, -1),
            torch.stack([latents.new_full((rows,), x) for x in ids], 1),
            conditional,
        )

    def predict(self, inputs: Inputs) -> Tensor:
        return svd_unet.predict(self.unet, svd_unet.descend(self.unet, inputs))

    def denoised(self, latents: Tensor, sigma: Tensor, output: Tensor) -> Tensor:
        return latents / (sigma**2 + 1) - output * sigma / (sigma**2 + 1).sqrt()

    def decoded(self, latents: Tensor, frames: int) -> Tensor:
        return self.vae.decode(latents, frames).sample

    def guidance(self) -> Tensor:
        return torch.linspace(1, self.sampling.guidance, self.format.frames)

    def unit(self, sigma: Tensor) -> Tensor:
        return torch.ones_like(sigma)

    def _embed(self, pixels: Tensor) -> Tensor:
        from diffusers.pipelines.stable_video_diffusion.pipeline_stable_video_diffusion import (
            _resize_with_antialiasing,
        )

        side = self.encoder.config.image_size
        small = _resize_with_antialiasing(pixels.movedim(-1, 0)[None] / 255, (side, side))
        if self.sampling.clip_normalised:
            mean, std = (torch.tensor(x).view(3, 1, 1) for x in (CLIP_MEAN, CLIP_STD))
            small = (small - mean) / std
        return self.encoder(small.to(self.encoder.device, self.encoder.dtype)).image_embeds[:, None]
