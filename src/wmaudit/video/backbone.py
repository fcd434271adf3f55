"""An image-to-video model made of diffusers' Stable Video Diffusion classes."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from wmaudit.video import unet
from wmaudit.video.unet import Inputs

TIME_IDS = 6.0, 127.0, 0.0  # frame rate less one, motion bucket, noise on the image

# The UNet's output for its inputs.
Predictor = Callable[[Inputs], Tensor]
# May change the latent ahead of a step, given the step's number, the latent and its noise level.
Guide = Callable[[int, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Backbone:
    """A VAE with more than three channels takes squares of pixels, folded into its channels."""

    vae: Any
    unet: Any
    scheduler: Any

    def __post_init__(self) -> None:
        self.unet.set_attn_processor(unet.Processor())

    @property
    def fold(self) -> int:
        return math.isqrt(self.vae.config.in_channels // 3)

    @property
    def stride(self) -> int:
        """Pixels per latent cell."""
        return self.fold * 2 ** (len(self.vae.config.block_out_channels) - 1)

    @property
    def frames(self) -> int:
        return self.unet.config.num_frames

    @property
    def side(self) -> int:
        return self.unet.config.sample_size * self.stride

    @property
    def latent_shape(self) -> tuple[int, ...]:
        return self.frames, self.unet.config.out_channels, *[self.unet.config.sample_size] * 2

    def to_channels(self, pixels: Tensor) -> Tensor:
        """uint8 (B, F, H, W, 3) as the VAE takes it."""
        scaled = pixels.flatten(0, 1).movedim(-1, 1) / 127.5 - 1
        return F.pixel_unshuffle(scaled, self.fold).to(self.vae.device, self.vae.dtype)

    def encode(self, pixels: Tensor) -> Tensor:
        """Latents (B, F, C, h, w), scaled as the diffusion has them."""
        mode = self.vae.encode(self.to_channels(pixels)).latent_dist.mode()
        return mode.float().unflatten(0, pixels.shape[:2]) * self.vae.config.scaling_factor

    def decode(self, latents: Tensor) -> Tensor:
        """uint8 (B, F, H, W, 3)."""
        flat = (latents.flatten(0, 1) / self.vae.config.scaling_factor).to(self.vae.dtype)
        out = F.pixel_shuffle(self.vae.decode(flat, latents.shape[1]).sample, self.fold).float()
        pixels = (127.5 * (out.nan_to_num(0) + 1)).round().clamp(0, 255).byte()
        return pixels.movedim(1, -1).unflatten(0, latents.shape[:2])

    def inputs(self, latents: Tensor, sigma: Tensor, image: Tensor) -> Inputs:
        """`sigma` is one noise level or one per row; `image` is the first frame's latent."""
        rows = len(latents)
        scaled = latents / (sigma.view(-1, 1, 1, 1, 1) ** 2 + 1).sqrt()
        unscaled_image = image.expand_as(latents) / self.vae.config.scaling_factor
        return Inputs(
            torch.cat([scaled, unscaled_image], 2),
            (sigma.log() / 4).expand(rows),
            latents.new_zeros(rows, 1, self.unet.config.cross_attention_dim),
            latents.new_tensor(TIME_IDS).expand(rows, -1),
        )

    def predict(self, inputs: Inputs) -> Tensor:
        return unet.predict(self.unet, unet.descend(self.unet, inputs))

    def sample(
        self,
        image: Tensor,
        normal: Tensor,
        steps: int,
        predict: Predictor | None = None,
        guide: Guide | None = None,
        stop: int | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Euler steps from the noise `normal`: the latents and noise level before step `stop`."""
        self.scheduler.set_timesteps(steps)
        sigmas = self.scheduler.sigmas.to(normal.device)
        latents = normal * float(self.scheduler.init_noise_sigma)
        for step, sigma in enumerate(sigmas[:-1]):
            if guide is not None:
                latents = guide(step, latents, sigma)
            if step == stop:
                return latents, sigma
            v = (predict or self.predict)(self.inputs(latents, sigma, image))
            clean = latents / (sigma**2 + 1) - v * sigma / (sigma**2 + 1).sqrt()
            latents = clean + (latents - clean) * sigmas[step + 1] / sigma
        return latents, sigmas[-1]
