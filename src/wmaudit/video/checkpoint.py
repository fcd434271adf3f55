"""A video model on disk: diffusers' folders, and `controls/NAME.json` for each method."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import diffusers
import torch

from wmaudit.core.config import read_settings, validated
from wmaudit.core.errors import InputError, unknown
from wmaudit.core.results import Kind, ModelFacts
from wmaudit.core.runtime import Runtime
from wmaudit.core.weights import Weights, file_digest
from wmaudit.video.backbone import Backbone
from wmaudit.video.controls import sgi2v, steered
from wmaudit.video.controls.controlnet import ControlNet
from wmaudit.video.controls.draganything import DragAnything
from wmaudit.video.generator import Format, Generator
from wmaudit.video.spec import Sampler

WEIGHTS = "diffusion_pytorch_model.safetensors"
CONTROLNET = "controls/draganything.safetensors"
SETTINGS: dict[str, type[steered.Settings]] = {
    "sgi2v": sgi2v.Settings,
    "draganything": steered.Settings,
}


def _build(kind: Any, file: Path) -> Any:
    config = read_settings(file)
    if config.get("_class_name") != kind.__name__:
        raise InputError(f"{file} describes a {config.get('_class_name')}, not a {kind.__name__}.")
    try:
        return kind.from_config(config)
    except (IndexError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"{file} is not a valid {kind.__name__}: {error}") from None


class VideoCheckpoint:
    kind: Kind = "video"

    def __init__(self, folder: Path, control: str | None = None) -> None:
        self._folder = folder
        self.controls = [n for n in SETTINGS if (folder / "controls" / f"{n}.json").is_file()]
        if not self.controls or (folder / "image_encoder").exists():
            raise InputError(
                f"{folder} is a diffusers model that wmaudit cannot steer. It runs backbones "
                "without an image encoder that have controls/NAME.json, as `wmaudit train` writes."
            )
        self.control = control or (self.controls[0] if len(self.controls) == 1 else None)
        backbone = self.backbone()
        self.format = Format(backbone.frames, backbone.side, backbone.side)
        facts = {
            "video": f"{backbone.frames} frames of {backbone.side}×{backbone.side}",
            "latent": "×".join(map(str, backbone.latent_shape)),
            "controls": ", ".join(self.controls),
            "UNet parameters": backbone.unet.num_parameters(),
            "VAE parameters": backbone.vae.num_parameters(),
        }
        files = sorted([*folder.glob("*/*.safetensors"), *folder.glob("*/*.json")])
        self.facts = ModelFacts(
            name=folder.name, family="svd", digest=file_digest(files), facts=facts
        )

    def backbone(self) -> Backbone:
        """New float32 networks."""
        folder = self._folder
        with torch.device("meta"):
            vae = _build(diffusers.AutoencoderKLTemporalDecoder, folder / "vae/config.json")
            unet = _build(diffusers.UNetSpatioTemporalConditionModel, folder / "unet/config.json")
        return Backbone(
            Weights.read(folder / "vae" / WEIGHTS).fill(vae),
            Weights.read(folder / "unet" / WEIGHTS).fill(unet),
            _build(diffusers.EulerDiscreteScheduler, folder / "scheduler/scheduler_config.json"),
        )

    def choose(self, control: str | None) -> str:
        name = (control or self.control or "").lower().replace("-", "")
        if not name:
            raise InputError(f"Choose a method with --control: {', '.join(self.controls)}.")
        if name not in self.controls:
            raise unknown("control", name, self.controls)
        return name

    def settings(self, control: str, overrides: Sampler) -> steered.Settings:
        file, kind = self._folder / "controls" / f"{control}.json", SETTINGS[control]
        if foreign := overrides.given().keys() - kind.model_fields.keys():
            raise InputError(f"{control} has no sampler.{min(foreign)}.")
        settings = validated(kind, read_settings(file) | overrides.given(), file)
        if settings.last >= settings.steps:
            raise InputError(f"sampler.last is {settings.last}, of {settings.steps} steps from 0.")
        return settings

    def generator(self, settings: steered.Settings, runtime: Runtime) -> Generator:
        backbone = self.backbone()
        for block, index in settings.layers:
            if f"up_blocks.{block}.attentions.{index}" not in dict(backbone.unet.named_modules()):
                raise InputError(f"The UNet has no attention {index} in up block {block}.")
        networks = torch.nn.ModuleList([backbone.vae, backbone.unet])
        if isinstance(settings, sgi2v.Settings):
            generator: Generator = sgi2v.SGI2V(backbone, settings)
        else:
            controlnet = Weights.read(self._folder / CONTROLNET).fill(ControlNet(backbone))
            networks.append(controlnet)
            generator = DragAnything(backbone, settings, controlnet)
        networks.to(runtime.device, runtime.dtype)
        return generator
