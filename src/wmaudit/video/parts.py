"""The networks in a diffusers folder. A class comes from this file, never from a name in a file."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import diffusers
import torch

from wmaudit.core.config import read_settings
from wmaudit.core.errors import InputError, blamed
from wmaudit.core.weights import Weights
from wmaudit.video.backbones.animatediff import TextEncoder

WEIGHTS = "diffusion_pytorch_model.safetensors"
FORMS = (".safetensors", ".fp16.safetensors", ".bin", ".fp16.bin")
MOST_LAYERS, MOST_TIMESTEPS = 32, 100_000
OLD_NAMES = {"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"}


def class_name(folder: Path) -> str:
    return str(read_settings(folder / "config.json").get("_class_name"))


def _largest(value: Any) -> float:
    if isinstance(value, list):
        return max([len(value), *map(_largest, value)])
    return value if isinstance(value, int | float) else 0


def build(kind: Any, file: Path, **changes: Any) -> Any:
    """A network on the meta device, or a scheduler. With `changes`, any class's config will do."""
    config = read_settings(file)
    if config.get("_class_name") != kind.__name__ and not changes:
        raise InputError(f"{file} describes a {config.get('_class_name')}, not a {kind.__name__}.")
    device = torch.device("meta" if issubclass(kind, torch.nn.Module) else "cpu")
    with blamed(f"{file} is not a valid {kind.__name__}"), device:
        for key, value in config.items():  # these are counted out before any weight is compared
            most = MOST_TIMESTEPS if key == "num_train_timesteps" else MOST_LAYERS
            if re.search("layers|block_types|timesteps", key) and _largest(value) > most:
                raise ValueError(f"{key} is over the limit of {most:,}")
        return kind.from_config(config | changes, return_unused_kwargs=True)[0]


def weight_files(folder: Path) -> list[Path]:
    """One form of a network's weights, as a file or as shards."""
    for stem in ("diffusion_pytorch_model", "model", "pytorch_model"):
        for form in FORMS:
            if (folder / f"{stem}{form}").is_file():
                return [folder / f"{stem}{form}"]
        if shards := sorted(folder.glob(f"{stem}-*-of-*.safetensors")):
            return shards
    raise InputError(f"{folder / WEIGHTS} is missing.")


def weights(*folders: Path) -> Weights:
    """Stable Diffusion's older VAEs name their attention's layers in another way."""
    files, tensors = [file for folder in folders for file in weight_files(folder)], {}
    for file in files:
        for name, tensor in Weights.read(file).items():
            tensors[".".join(OLD_NAMES.get(part, part) for part in name.split("."))] = tensor
    return Weights(files[0], tensors)


def transformers_model(kind: str, folder: Path) -> Any:
    """transformers would draw a missing weight at random; here it is an error."""
    import transformers

    file = weight_files(folder)[0]
    transformers.utils.logging.disable_progress_bar()
    with blamed(f"{folder} is not a readable {kind}"):
        model, found = getattr(transformers, kind).from_pretrained(
            folder,
            variant="fp16" if ".fp16." in file.name else None,
            dtype=torch.float32,
            attn_implementation="sdpa",  # a config could name a kernel to fetch and import
            local_files_only=True,
            output_loading_info=True,
        )
    if missing := found["missing_keys"]:
        raise InputError(f"{file} lacks the weight {min(missing)!r}, which the audit needs.")
    return model.requires_grad_(False).eval()


def text_encoder(folder: Path) -> TextEncoder:
    from transformers import CLIPTokenizer

    if not any(
        (folder / "tokenizer" / name).is_file() for name in ("vocab.json", "tokenizer.json")
    ):
        raise InputError(f"{folder / 'tokenizer' / 'vocab.json'} is missing.")
    with blamed(f"{folder / 'tokenizer'} cannot be read"):
        tokenizer = CLIPTokenizer.from_pretrained(folder / "tokenizer", local_files_only=True)
    return TextEncoder(tokenizer, transformers_model("CLIPTextModel", folder / "text_encoder"))


def motion_unet(unet: Path, adapter: Path | None) -> Any:
    """AnimateDiff's UNet on the meta device: saved whole, or an image UNet and a motion adapter."""
    if adapter is None:
        return build(diffusers.UNetMotionModel, unet / "config.json")
    image = build(diffusers.UNet2DConditionModel, unet / "config.json")
    motion = build(diffusers.MotionAdapter, adapter / "config.json")
    with blamed(f"The motion adapter in {adapter} does not fit {unet}"), torch.device("meta"):
        return diffusers.UNetMotionModel.from_unet2d(image, motion, load_weights=False)
