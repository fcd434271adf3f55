"""Video diffusion models made of diffusers' classes, under one sampler.

Latents are always the clean video plus σ times noise. In those terms DDIM is Euler's method too,
so a backbone only says what its noise levels are and what its UNet's output means.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from wmaudit.core.errors import blamed
from wmaudit.core.noise import Noise
from wmaudit.core.spec import Section
from wmaudit.video.scenes import Format, Scene


class Sampling(Section):
    """Sizes that are None are the UNet's own."""

    steps: int = Field(25, ge=2, le=1000)
    frames: int | None = Field(None, ge=2, le=256)
    width: int | None = Field(None, ge=8, le=4096)
    height: int | None = Field(None, ge=8, le=4096)
    guidance: float = Field(1.0, ge=1)  # classifier-free; 1 is none
    chunk: int | None = Field(None, ge=1)  # frames that are decoded together
    checkpointing: bool = False
    prompt: str = ""  # AnimateDiff's, for scenes that have none
    negative_prompt: str = ""
    image_noise: float = Field(0.0, ge=0)  # these three are Stable Video Diffusion's
    motion: int = Field(127, ge=0)
    clip_normalised: bool = True


class Context(NamedTuple):
    """What a video is conditioned on."""

    image: Tensor  # the first frame's latent, (1 or B, 1, C, h, w)
    embedding: Tensor  # (1, T, D)
    negative: Tensor  # the same, for the unconditional half
    pinned: bool = False  # whether the sampler holds the first frame to `image`


class Inputs(NamedTuple):
    sample: Tensor  # (B, F, C, h, w)
    timestep: Tensor  # (B,)
    embedding: Tensor  # (B, T, D)
    time_ids: Tensor | None = None  # (B, 3)
    conditional: bool = True


# The UNet's output for its inputs.
Predictor = Callable[[Inputs], Tensor]
# May change the latent ahead of a step, given the step's number, the latent and its noise level.
Guide = Callable[[int, Tensor, Tensor], Tensor]


class Backbone(ABC):
    """A VAE with more than three channels takes squares of pixels, folded into its channels."""

    RESIDUAL: ClassVar[str]  # the last convolution of a residual block's spatial part
    recordable: ClassVar[bool] = False  # known never to wait for the device, as a graph requires

    def __init__(
        self, vae: Any, unet: Any, scheduler: Any, sampling: Sampling, encoder: Any = None
    ) -> None:
        self.vae, self.unet, self.scheduler, self.encoder = vae, unet, scheduler, encoder
        self.sampling = s = sampling
        self.fold = math.isqrt(vae.config.in_channels // 3)
        self.stride = self.fold * 2 ** (len(vae.config.block_out_channels) - 1)  # pixels per cell
        with blamed(
            "The UNet's sample_size and num_frames, or the VAE's scaling_factor, are wrong"
        ):
            rows, columns = np.broadcast_to(unet.config.sample_size or 0, 2).tolist()
            frames = s.frames or int(unet.config.get("num_frames", 16))
            width, height = (
                s.width or int(columns) * self.stride,
                s.height or int(rows) * self.stride,
            )
            if not 0 < vae.config.scaling_factor < math.inf:
                raise ValueError(f"the factor is {vae.config.scaling_factor}")
        self.format = f = Format(frames, width, height)
        cells = f.height // self.stride, f.width // self.stride
        self.latent_shape = f.frames, unet.config.out_channels, *cells

    @abstractmethod
    def context(self, scene: Scene, noise: Noise) -> Context: ...

    @abstractmethod
    def levels(self) -> tuple[Tensor, float]:
        """σ before each step and after the last, and the scale of the starting noise."""

    @abstractmethod
    def inputs(
        self, latents: Tensor, sigma: Tensor, context: Context, conditional: bool = True
    ) -> Inputs:
        """`sigma` is one noise level, or one per row."""

    @abstractmethod
    def predict(self, inputs: Inputs) -> Tensor:
        """The UNet's output, float32 (B, F, C, h, w)."""

    @abstractmethod
    def denoised(self, latents: Tensor, sigma: Tensor, output: Tensor) -> Tensor: ...

    @abstractmethod
    def decoded(self, latents: Tensor, frames: int) -> Tensor:
        """The VAE's output for videos of `frames` each, laid end to end."""

    @abstractmethod
    def guidance(self) -> Tensor:
        """The weight of classifier-free guidance in each frame."""

    @abstractmethod
    def unit(self, sigma: Tensor) -> Tensor:
        """Our latents, over those of the model's own pipeline."""

    def to_channels(self, pixels: Tensor) -> Tensor:
        """(B, F, H, W, 3) on 0 to 255, as the VAE takes it."""
        scaled = pixels.flatten(0, 1).movedim(-1, 1) / 127.5 - 1
        return F.pixel_unshuffle(scaled, self.fold).to(self.vae.device, self.vae.dtype)

    def encode(self, pixels: Tensor) -> Tensor:
        """Latents (B, F, C, h, w), scaled as the diffusion has them."""
        mode = self.vae.encode(self.to_channels(pixels)).latent_dist.mode()
        return mode.float().unflatten(0, pixels.shape[:2]) * self.vae.config.scaling_factor

    def decode(self, latents: Tensor) -> Tensor:
        """uint8 (B, F, H, W, 3). Decoding mixes frames, so no chunk spans two videos."""
        scaled = (latents / self.vae.config.scaling_factor).to(self.vae.dtype)
        chunk, pieces = self.sampling.chunk, []
        for part in (
            [c[None] for video in scaled for c in video.split(chunk)] if chunk else [scaled]
        ):
            out = F.pixel_shuffle(self.decoded(part.flatten(0, 1), part.shape[1]), self.fold)
            pieces.append((127.5 * (out.float().nan_to_num(0) + 1)).round().clamp(0, 255).byte())
        return torch.cat(pieces).movedim(1, -1).unflatten(0, latents.shape[:2])

    def euler(self, latents: Tensor, sigma: Tensor, output: Tensor, target: Tensor) -> Tensor:
        """One step from the noise level `sigma` to `target`, which may be higher."""
        clean = self.denoised(latents, sigma, output)
        return clean + (latents - clean) * target / sigma

    def sample(
        self,
        context: Context,
        normal: Tensor,
        predict: Predictor | None = None,
        guide: Guide | None = None,
        stop: int | None = None,
    ) -> tuple[Tensor, Tensor]:
        """From the noise `normal`: the latents and the noise level before step `stop`."""
        sigmas, start = self.levels()
        sigmas, latents, predict = sigmas.to(normal), normal * start, predict or self.predict
        weights = self.guidance().to(normal).view(-1, 1, 1, 1)
        for step, sigma in enumerate(sigmas):
            if context.pinned:
                first = (context.image + sigma * normal[:, :1]).expand_as(latents[:, :1])
                latents = torch.cat([first, latents[:, 1:]], 1)
            if step == len(sigmas) - 1:
                break
            if guide is not None:
                latents = guide(step, latents, sigma)
            if step == stop:
                return latents, sigma
            output = predict(self.inputs(latents, sigma, context))
            if self.sampling.guidance > 1:  # one half at a time, which halves the memory
                output = predict(self.inputs(latents, sigma, context, False)).lerp(output, weights)
            latents = self.euler(latents, sigma, output, sigmas[step + 1])
        return latents / self.unit(sigmas[-1]), sigmas[-1]
