"""Reading and changing a UNet's inner layers, and wrapping the layers that are left alone."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from wmaudit.core.errors import InputError
from wmaudit.video.backbones import Backbone, Inputs

Change = Callable[[Any, tuple[Any, ...], Any], Any]  # from a layer, its arguments and its output
BLOCKS = ("resnets", "attentions", "motion_modules")


class Enough(Exception):
    """Leaves the UNet once the last wanted layer has been reached."""


def transformer(block: int, index: int) -> str:
    return f"up_blocks.{block}.attentions.{index}.transformer_blocks.0"


@contextmanager
def changed(unet: nn.Module, changes: Mapping[str, Change]) -> Iterator[None]:
    with ExitStack() as hooks:
        for name, change in changes.items():
            hooks.enter_context(unet.get_submodule(name).register_forward_hook(change))
        yield


def outputs(backbone: Backbone, inputs: Inputs, names: Sequence[str]) -> list[Tensor]:
    """The named layers' outputs. The UNet runs no further than it must."""
    found: dict[str, Tensor] = {}

    def record(name: str, _: Any, __: Any, output: Any) -> None:
        found[name] = output[0] if isinstance(output, tuple) else output
        if len(found) == len(set(names)):
            raise Enough

    with changed(backbone.unet, {name: partial(record, name) for name in names}), suppress(Enough):
        backbone.predict(inputs)
    if unreached := [name for name in names if name not in found]:
        raise InputError(f"The layer {unreached[0]} gives no output. Name the block that holds it.")
    return [found[name] for name in names]


def as_maps(layers: Sequence[Tensor], inputs: Inputs) -> list[Tensor]:
    """Tokens (B * F, T, C) or maps (B * F, C, h, w) as (B, F, C, h, w)."""
    *_, height, width = inputs.sample.shape
    maps = [
        x if x.ndim == 4 else x.mT.unflatten(-1, (round((x.shape[1] * height / width) ** 0.5), -1))
        for x in layers
    ]
    return [x.unflatten(0, inputs.sample.shape[:2]) for x in maps]


def joined(maps: Sequence[Tensor]) -> Tensor:
    """At the size of the finest."""
    size, frames = max(x.shape[-2:] for x in maps), maps[0].shape[1]
    resized = [F.interpolate(x.flatten(1, 2).float(), size, mode="bilinear") for x in maps]
    return torch.cat([x.unflatten(1, (frames, -1)) for x in resized], 2)


def untouched(unet: nn.Module, hooked: Collection[str]) -> list[nn.Module]:
    """The UNet's residual, attention and motion blocks that hold none of the `hooked` layers."""
    return [
        module
        for name, module in unet.named_modules()
        if name.split(".")[-2:][0] in BLOCKS
        and name[-1].isdigit()
        and not any(f"{layer}.".startswith(f"{name}.") for layer in hooked)
    ]


def recompute(block: nn.Module) -> None:
    """Keep none of the block's activations for the backward pass."""
    plain = block.forward

    def forward(*arguments: Any, **more: Any) -> Any:
        if not torch.is_grad_enabled():
            return plain(*arguments, **more)
        return checkpoint(partial(plain, **more), *arguments, use_reentrant=False)

    block.forward = forward
