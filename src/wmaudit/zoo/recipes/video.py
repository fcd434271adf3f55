"""The bundled video folder: one backbone, and what each control method needs."""

from __future__ import annotations

from pathlib import Path

import safetensors.torch
from torch import nn

from wmaudit import zoo
from wmaudit.core import files
from wmaudit.video import checkpoint, parts
from wmaudit.zoo.recipes.draganything import train_controlnet
from wmaudit.zoo.recipes.svd import train_backbone


def save(module: nn.Module, file: Path) -> None:
    tensors = {name: tensor.half().contiguous() for name, tensor in module.state_dict().items()}
    files.write(file, safetensors.torch.save(tensors))


def train(
    folder: Path, control: str, vae_rounds: int, unet_rounds: int, controlnet_rounds: int = 0
) -> None:
    backbone = train_backbone(folder / "state", vae_rounds, unet_rounds)
    for name, network in (("vae", backbone.vae), ("unet", backbone.unet)):
        save(network, folder / name / parts.WEIGHTS)
        network.save_config(folder / name)
    backbone.scheduler.save_config(folder / "scheduler")
    if control == "draganything":
        controlnet = train_controlnet(backbone, controlnet_rounds, folder / "state")
        save(controlnet, folder / checkpoint.CONTROLNET)
    tuned = zoo.weights(f"{control}-small") / "controls" / f"{control}.json"
    files.write(folder / "controls" / tuned.name, tuned.read_bytes())
