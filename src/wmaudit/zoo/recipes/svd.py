"""The bundled video backbone, trained on sprites: the VAE, the UNet, then more of the decoder."""

from __future__ import annotations

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import diffusers
import numpy as np
import torch
import torch.nn.functional as F
from diffusers.models.attention import BasicTransformerBlock
from torch import Tensor, nn

from wmaudit.core.seeds import training_seed
from wmaudit.video.backbones import Predictor, Sampling
from wmaudit.video.backbones.svd import SVD
from wmaudit.video.backbones.svd_blocks import LeanTemporalBlock, LeanVideoResnet
from wmaudit.video.scenes import Scene, sprites
from wmaudit.zoo.recipes.muon import Muon, reduced_precision
from wmaudit.zoo.recipes.progress import resumable

log = logging.getLogger(__name__)

FOLD, WIDTH = 4, 64
CLIPS, UPDATES, BATCH = 400, 200, 8  # of a round
CROP, CROP_FRAMES, DECODER_ROUNDS = 32, 3, 6


class Round(NamedTuple):
    scenes: tuple[Scene, ...]
    videos: Tensor  # uint8 (CLIPS, F, H, W, 3)


def untrained() -> SVD:
    torch.manual_seed(0)
    vae: Any = diffusers.AutoencoderKLTemporalDecoder(
        in_channels=3 * FOLD**2,
        out_channels=3 * FOLD**2,
        block_out_channels=(WIDTH,),
        sample_size=sprites.SIDE // FOLD,
        scaling_factor=1.0,
    )
    nn.init.dirac_(vae.get_parameter("decoder.time_conv_out.weight"))
    unet = diffusers.UNetSpatioTemporalConditionModel(
        sample_size=sprites.SIDE // FOLD,
        down_block_types=("DownBlockSpatioTemporal", "CrossAttnDownBlockSpatioTemporal"),
        up_block_types=("CrossAttnUpBlockSpatioTemporal", "UpBlockSpatioTemporal"),
        block_out_channels=(WIDTH, WIDTH),
        addition_time_embed_dim=4,
        projection_class_embeddings_input_dim=12,
        layers_per_block=(0, 1),
        cross_attention_dim=8,
        num_attention_heads=(2, 2),
        num_frames=sprites.FRAMES,
    )
    scheduler = diffusers.EulerDiscreteScheduler(
        prediction_type="v_prediction",
        use_karras_sigmas=True,
        sigma_min=0.15,
        sigma_max=40.0,
        timestep_spacing="leading",
        timestep_type="continuous",
    )
    return SVD(vae, unet, scheduler, Sampling())


def fit(
    module: nn.Module,
    prepare: Callable[[Round], Callable[[Tensor], Tensor]],
    rounds: int,
    rate: float,
    file: Path,
) -> None:
    """Train `module` on new clips each round. `prepare` gives the loss of some of those clips."""
    torch.set_flush_denormal(True)
    optimiser = Muon(module.requires_grad_(True), rate)
    for number in resumable(rounds, file, model=module, optimiser=optimiser):
        clips = [sprites.clip(training_seed(number * CLIPS + index)) for index in range(CLIPS)]
        scenes, videos = zip(*clips, strict=True)
        with torch.no_grad(), reduced_precision():
            loss_of = prepare(Round(scenes, torch.from_numpy(np.stack(videos))))
        losses = []
        for update in range(UPDATES):
            with reduced_precision():
                loss = loss_of(torch.arange(update * BATCH, (update + 1) * BATCH) % CLIPS)
            losses.append(optimiser.descend(loss, (number + update / UPDATES) / rounds))
        log.info("%s round %d of %d: loss %.4f", file.stem, number + 1, rounds, np.mean(losses))
    module.requires_grad_(False)


def reconstruction_loss(backbone: SVD, videos: Tensor) -> Tensor:
    """The latent is held to unit scale. Noise on it teaches the decoder to forgive the UNet."""
    target = backbone.to_channels(videos)
    latent = backbone.vae.encode(target).latent_dist.mode().float()
    noisy = latent + 0.12 * torch.rand(len(latent), 1, 1, 1) * torch.randn_like(latent)
    decoded = backbone.vae.decode(noisy, videos.shape[1]).sample.float()
    scale = (latent.square().mean() - 1).square() + latent.mean((0, 2, 3)).square().mean()
    return F.smooth_l1_loss(decoded, target, beta=0.1) + 0.01 * scale


def denoising_loss(backbone: SVD, latents: Tensor, predict: Predictor, typical: float) -> Tensor:
    """The error of v at noise levels around `typical`, spread evenly over the batch."""
    quantiles = (torch.randperm(len(latents)) + torch.rand(len(latents))) / len(latents)
    sigma = typical * (1.4 * torch.special.ndtri(0.01 + 0.98 * quantiles)).exp()
    level, noise = sigma.view(-1, 1, 1, 1, 1), torch.randn_like(latents)
    context = backbone.blank(latents[:, :1])
    predicted = predict(backbone.inputs(latents + level * noise, sigma, context))
    return F.mse_loss(predicted, (noise - level * latents) / (level**2 + 1).sqrt())


def compile_blocks(network: nn.Module) -> None:
    """Blocks of one shape share their compiled code, so this is far quicker than the whole."""
    for block in network.modules():
        if isinstance(block, BasicTransformerBlock | LeanTemporalBlock | LeanVideoResnet):
            block.compile(dynamic=False)


def encode_all(backbone: SVD, videos: Tensor) -> Tensor:
    return torch.cat([backbone.encode(some) for some in videos.split(BATCH)])


def train_backbone(state: Path, vae_rounds: int, unet_rounds: int) -> SVD:
    backbone = untrained()

    def for_vae(data: Round) -> Callable[[Tensor], Tensor]:
        def loss(rows: Tensor) -> Tensor:
            y, x = torch.randint(sprites.SIDE - CROP + 1, (2,))
            start = torch.randint(sprites.FRAMES - CROP_FRAMES + 1, ())
            videos = data.videos[:, start : start + CROP_FRAMES]
            if torch.rand(()) < 0.5:  # whole frames too, since the norms see all of a frame
                return reconstruction_loss(backbone, videos[rows[: BATCH // 2]])
            return reconstruction_loss(backbone, videos[rows, :, y : y + CROP, x : x + CROP])

        return loss

    def for_unet(data: Round) -> Callable[[Tensor], Tensor]:
        latents = encode_all(backbone, data.videos)
        return lambda rows: denoising_loss(backbone, latents[rows], backbone.predict, typical=2.5)

    fit(backbone.vae, for_vae, vae_rounds, 4e-3, state / "vae.pt")
    compile_blocks(backbone.unet)
    fit(backbone.unet, for_unet, unet_rounds, 4e-3, state / "unet.pt")
    fit(backbone.vae.decoder, for_vae, DECODER_ROUNDS, 3e-3, state / "decoder.pt")
    return backbone
