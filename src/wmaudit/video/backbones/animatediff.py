"""AnimateDiff on Stable Diffusion 1.x, sampled by DDIM.

It takes text and no image. Its first frame is therefore held to the image, at each step's noise.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from wmaudit.core.noise import Noise
from wmaudit.video.backbones import Backbone, Context, Inputs
from wmaudit.video.scenes import Scene

# What the motion modules were trained with. A base model's own scheduler file has other betas.
SCHEDULE: dict[str, Any] = {
    "beta_start": 0.00085,
    "beta_end": 0.012,
    "beta_schedule": "linear",
    "steps_offset": 1,
    "clip_sample": False,
}


class TextEncoder(nn.Module):
    def __init__(self, tokenizer: Any, model: Any) -> None:
        super().__init__()
        self.tokenizer, self.model = tokenizer, model

    def forward(self, text: str) -> Tensor:
        length = self.model.config.max_position_embeddings
        ids = self.tokenizer(text, padding="max_length", max_length=length, truncation=True)
        return self.model(torch.tensor([ids.input_ids], device=self.model.device))[0]


class AnimateDiff(Backbone):
    RESIDUAL = "conv2"

    def context(self, scene: Scene, noise: Noise) -> Context:
        s, image = self.sampling, self.encode(torch.tensor(scene.image)[None, None])
        prompts = scene.prompt or s.prompt, s.negative_prompt
        return Context(image, self.encoder(prompts[0]), self.encoder(prompts[1]), pinned=True)

    def levels(self) -> tuple[Tensor, float]:
        self.scheduler.set_timesteps(self.sampling.steps)
        sigmas = torch.cat([self._table()[self.scheduler.timesteps], torch.zeros(1)])
        return sigmas, float(self.unit(sigmas[0]))

    def inputs(
        self, latents: Tensor, sigma: Tensor, context: Context, conditional: bool = True
    ) -> Inputs:
        rows, text = len(latents), context.embedding if conditional else context.negative
        timestep = (self._table().to(sigma) - sigma.view(-1, 1)).abs().argmin(-1)
        scaled = latents / self.unit(sigma).view(-1, 1, 1, 1, 1)
        return Inputs(scaled, timestep.expand(rows), text.expand(rows, -1, -1), None, conditional)

    def predict(self, inputs: Inputs) -> Tensor:
        sample = inputs.sample.transpose(1, 2).to(self.unet.dtype)
        text = inputs.embedding.repeat_interleave(sample.shape[2], 0)
        return self.unet(sample, inputs.timestep, text).sample.transpose(1, 2).float()

    def denoised(self, latents: Tensor, sigma: Tensor, output: Tensor) -> Tensor:
        return latents - sigma * output

    def decoded(self, latents: Tensor, frames: int) -> Tensor:
        return self.vae.decode(latents).sample

    def guidance(self) -> Tensor:
        return torch.full((self.format.frames,), self.sampling.guidance)

    def unit(self, sigma: Tensor) -> Tensor:
        return (sigma**2 + 1).sqrt()

    def _table(self) -> Tensor:
        """σ at each timestep."""
        return (1 / self.scheduler.alphas_cumprod - 1).sqrt()
