"""A video model on disk: a diffusers folder of Stable Video Diffusion or AnimateDiff.

`controls/NAME.json` in it holds a method's settings. Without one, the published settings apply.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import diffusers

from wmaudit.core import hub
from wmaudit.core.config import read_settings, validated
from wmaudit.core.errors import InputError, unknown
from wmaudit.core.graphs import Graphs
from wmaudit.core.results import Kind, ModelFacts
from wmaudit.core.runtime import Runtime
from wmaudit.core.weights import Weights, file_digest
from wmaudit.video import controls, parts
from wmaudit.video.backbones import Backbone, Sampling, animatediff
from wmaudit.video.backbones.svd import SVD
from wmaudit.video.controls import hooks, steered
from wmaudit.video.controls import published_controlnet as published
from wmaudit.video.controls.controlnet import ControlNet, SmallControlNet
from wmaudit.video.generator import Prepared
from wmaudit.video.spec import Parts, Sampler, VideoSpec

CONTROLNET = "controls/draganything.safetensors"
FAMILIES = {
    "UNetSpatioTemporalConditionModel": "svd",
    "UNetMotionModel": "animatediff",
    "UNet2DConditionModel": "animatediff",
}
# Each part's usual place in the model's folder, what it is, and where it is published.
PARTS = {
    "motion": ("motion_adapter", "a motion adapter", "guoyww/animatediff-motion-adapter-v1-5-3"),
    "controlnet": ("controlnet", "DragAnything's ControlNet", "weijiawu/DragAnything"),
    "entities": ("entities", "a Stable Diffusion 1.x model for entities", "windwhinny/chilloutmix"),
}


def digest(folder: Path) -> str:
    """Of a model's settings and weights, with those of the parts that lie in its folder."""
    inside = [*folder.glob("*/*"), *folder.glob("entities/*/*")]
    inside += [f for f in folder.glob("*") if f.name == "config.json" or "model" in f.name]
    kinds = (".json", ".txt", ".safetensors", ".bin")
    return file_digest(sorted(f for f in inside if f.suffix in kinds and f.parent.name != "state"))


LIGHT_WEIGHTS, LIGHT_MAPS = 20e6, 2**22  # parameters, and values in a batch's first feature map


class VideoCheckpoint:
    """Opening it reads settings and weight shapes. The networks are filled for each generator."""

    kind: Kind = "video"

    def __init__(self, folder: Path, control: str | None = None) -> None:
        self._folder, self._unet = folder, parts.class_name(folder / "unet")
        if self._unet not in FAMILIES:
            raise InputError(
                f"{folder} has a {self._unet}. wmaudit steers Stable Video Diffusion and "
                "AnimateDiff; docs/own-generator.md shows how to audit any other model."
            )
        self.family = FAMILIES[self._unet]
        self._tuned = [n for n in controls.METHODS if self._settings_file(n).is_file()]
        usable = [n for n in controls.METHODS if self.family == "svd" or n != "draganything"]
        self.controls = self._tuned or usable
        self.control = control or (self.controls[0] if len(self.controls) == 1 else None)
        vae, unet = self._vae(), parts.build(getattr(diffusers, self._unet), self._config("unet"))
        parts.weights(folder / "vae").check(vae)
        parts.weights(folder / "unet").check(unet)
        facts = {
            "controls": ", ".join(self.controls),
            "UNet parameters": unet.num_parameters(),
            "VAE parameters": vae.num_parameters(),
        }
        if self._tuned and self.family == "svd":
            facts["video"] = str(self.backbone(Sampling(), filled=False).format)
        self.facts = ModelFacts(
            name=folder.name, family=self.family, digest=digest(folder), facts=facts
        )

    def choose(self, control: str | None) -> str:
        name = (control or self.control or "").lower().replace("-", "")
        if not name:
            raise InputError(f"Choose a method with --control: {', '.join(self.controls)}.")
        if name not in self.controls:
            raise unknown("control", name, self.controls)
        return name

    def settings(self, control: str, overrides: Sampler) -> steered.Settings:
        file, kind = self._settings_file(control), controls.METHODS[control].settings
        if foreign := overrides.given().keys() - kind.model_fields.keys():
            raise InputError(f"{control} has no sampler.{min(foreign)}.")
        own = read_settings(file) if self._tuned else controls.published(control, self.family)
        settings = validated(kind, own | overrides.given(), file)
        if settings.last >= settings.steps:
            raise InputError(f"sampler.last is {settings.last}, of {settings.steps} steps from 0.")
        return settings

    def prepare(self, spec: VideoSpec, runtime: Runtime) -> Prepared:
        control = self.choose(spec.control)
        settings, assumed = self.settings(control, spec.sampler), {}
        if not self._tuned and (home := controls.METHODS[control].family) != self.family:
            assumed[f"{control}'s settings"] = f"those published for {home}, not tuned here"
        if self.family == "animatediff" and not settings.prompt:
            assumed["prompt"] = "empty, in scenes that have none"
        generator = self.generator(settings, runtime, spec.parts, control)
        named = {name: digest(self._part(name, spec.parts)) for name in spec.parts.given()}
        resolved = {"control": control, "sampler": settings.model_dump(mode="json")}
        facts = self.facts.model_copy(update={"assumed": assumed})
        light = is_light(generator, spec.batch)  # so calls cost more than their arithmetic
        if runtime.graphs and light and generator.recordable:
            generator.graphs = Graphs(runtime.device)
        shared = light and runtime.device.type == "cpu"
        return Prepared(generator, facts, resolved | {"part_digests": named}, shared)

    def backbone(
        self, sampling: Sampling, named: Parts | None = None, filled: bool = True
    ) -> Backbone:
        """New float32 networks, which stay on the meta device unless `filled`."""
        folder, vae, sources = self._folder, self._vae(), [self._folder / "unet"]
        kind: Any = SVD
        if self.family == "svd":
            unet = parts.build(diffusers.UNetSpatioTemporalConditionModel, self._config("unet"))
            file = folder / "scheduler/scheduler_config.json"
            scheduler = parts.build(diffusers.EulerDiscreteScheduler, file)
            form = scheduler.config.prediction_type, scheduler.config.timestep_type
            if form != ("v_prediction", "continuous"):
                raise InputError(f"{file} is not for v-prediction at continuous timesteps.")
        else:
            file = folder / "scheduler/scheduler_config.json"
            predicts = read_settings(file).get("prediction_type") if file.is_file() else None
            if predicts not in (None, "epsilon"):
                raise InputError(f"{file} predicts {predicts!r:.40}; AnimateDiff needs epsilon.")
            whole = self._unet == "UNetMotionModel"
            sources += [] if whole else [self._part("motion", named or Parts())]
            unet = parts.motion_unet(sources[0], None if whole else sources[1])
            kind, scheduler = (
                animatediff.AnimateDiff,
                diffusers.DDIMScheduler(**animatediff.SCHEDULE),
            )
        if not filled:
            return kind(vae, unet, scheduler, sampling)
        parts.weights(folder / "vae").fill(vae)
        parts.weights(*sources).fill(unet)
        return kind(vae, unet, scheduler, sampling, self._encoder())

    def generator(
        self,
        settings: steered.Settings,
        runtime: Runtime,
        named: Parts | None = None,
        control: str | None = None,
    ) -> steered.Steered[Any]:
        control, named = self.choose(control), named or Parts()
        backbone = self.backbone(settings, named)
        more = [self._controlnet(backbone, settings, named)] if control == "draganything" else []
        generator = controls.METHODS[control].generator(backbone, settings, *more)
        check_fit(generator)
        if settings.checkpointing:
            for block in hooks.untouched(backbone.unet, generator.hooked()):
                hooks.recompute(block)
        generator.networks().to(runtime.device, runtime.dtype)
        return generator

    def _config(self, part: str) -> Path:
        return self._folder / part / "config.json"

    def _settings_file(self, control: str) -> Path:
        return self._folder / "controls" / f"{control}.json"

    def _vae(self) -> Any:
        kind = "AutoencoderKLTemporalDecoder" if self.family == "svd" else "AutoencoderKL"
        return parts.build(getattr(diffusers, kind), self._config("vae"))

    def _encoder(self) -> Any:
        folder = self._folder
        if self.family == "animatediff":
            return parts.text_encoder(folder)
        if self._tuned and not (folder / "image_encoder").exists():
            return None
        return parts.transformers_model("CLIPVisionModelWithProjection", folder / "image_encoder")

    def _part(self, name: str, named: Parts) -> Path:
        usual, meaning, source = PARTS[name]
        if given := getattr(named, name):
            return hub.locate(given)
        if not (self._folder / usual).is_dir():
            raise InputError(
                f"{self._folder} needs {meaning}. Pass its folder or Hugging Face id, as in "
                f"--set parts.{name}={source}."
            )
        return self._folder / usual

    def _controlnet(self, backbone: Backbone, settings: Any, named: Parts) -> ControlNet:
        if self._tuned and not named.controlnet:
            small = SmallControlNet(backbone, settings.pointwise)
            return Weights.read(self._folder / CONTROLNET).fill(small)
        return published.load(self._part("controlnet", named), self._part("entities", named))


def is_light(generator: steered.Steered[Any], rows: int) -> bool:
    backbone = generator.backbone
    (frames, _, height, width), channels = backbone.latent_shape, backbone.unet.conv_in.out_channels
    parameters = sum(each.numel() for each in generator.networks().parameters())
    return parameters <= LIGHT_WEIGHTS and rows * frames * channels * height * width <= LIGHT_MAPS


def check_fit(generator: steered.Steered[Any]) -> None:
    backbone, video = generator.backbone, generator.format
    present = dict(backbone.unet.named_modules())
    for name in generator.hooked():
        if name not in present:
            raise InputError(f"The method reads the layer {name}, which this UNet does not have.")
    cell = backbone.stride * 2 ** (len(backbone.unet.up_blocks) - 1)
    if video.width % cell or video.height % cell:
        width, height = (cell * max(round(n / cell), 1) for n in (video.width, video.height))
        raise InputError(
            f"{video.width}×{video.height} is not in multiples of {cell} pixels. "
            f"The nearest size that runs is {width}×{height}."
        )
    most = backbone.unet.config.get("motion_max_seq_length", video.frames)
    if video.frames > most:
        raise InputError(f"sampler.frames is {video.frames}; the motion adapter takes {most}.")
