"""Running Stable Video Diffusion's UNet in halves, so that a control can act between them."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from diffusers.models.activations import GEGLU
from torch import Tensor, nn

from wmaudit.video.backbones import Inputs

MOST_ROWS = 65_535  # a CUDA grid's limit, which temporal attention can pass
SHORT = 64  # tokens; up to here a CPU is faster without its fused attention kernel


class Descent(NamedTuple):
    """The mid block's output and the skips, each (B * F, C, h, w), and what every block takes."""

    hidden: Tensor
    skips: tuple[Tensor, ...]
    temb: Tensor
    context: Tensor
    indicator: Tensor

    def through(self, block: Any, **more: Any) -> Any:
        if getattr(block, "has_cross_attention", False):
            more["encoder_hidden_states"] = self.context
        return block(self.hidden, temb=self.temb, image_only_indicator=self.indicator, **more)


def attend(layer: Any, queries: Tensor, source: Tensor) -> Tensor:
    """`layer`'s attention from `queries` (..., T, C) to `source`, before its output projection."""
    projected = layer.to_q(queries), layer.to_k(source), layer.to_v(source)
    q, k, v = (x.unflatten(-1, (layer.heads, -1)).transpose(-2, -3) for x in projected)
    if q.is_cpu and k.shape[-2] <= SHORT:
        mixed = (layer.scale * q @ k.mT).softmax(-1) @ v
    else:
        pieces = zip(*(x.split(MOST_ROWS) for x in (q, k, v)), strict=True)
        mixed = torch.cat([F.scaled_dot_product_attention(*piece) for piece in pieces])
    return mixed.transpose(-2, -3).flatten(-2)


def attention(
    layer: Any, hidden_states: Tensor, encoder_hidden_states: Tensor | None = None, **_: Any
) -> Tensor:
    """Cross-attention has one token to attend to, so its result is that token's value."""
    if encoder_hidden_states is None:
        return layer.to_out[0](attend(layer, hidden_states, hidden_states))
    return layer.to_out[0](layer.to_v(encoder_hidden_states)).expand_as(hidden_states)


class Processor:
    """diffusers reads the signature of a processor's `__call__`."""

    __call__ = staticmethod(attention)


class SplitGEGLU(GEGLU):
    """Two products, so that each half lies in one piece of memory, on which GELU is far faster."""

    def forward(self, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
        halves = zip(self.proj.weight.chunk(2), self.proj.bias.chunk(2), strict=True)
        value, gate = (F.linear(hidden_states, *half) for half in halves)
        return value * F.gelu(gate)


class UnreadNorm(nn.LayerNorm):
    """Ahead of cross-attention, which never reads its queries."""

    def forward(self, x: Tensor) -> Tensor:
        return x


def streamline(net: Any) -> None:
    """The same function from the same parameters, with less work."""
    net.set_attn_processor(Processor())
    for module in net.modules():
        if isinstance(module, GEGLU):
            module.__class__ = SplitGEGLU
        elif getattr(module, "attn2", None) is not None:
            module.norm2.__class__ = UnreadNorm


def descend(net: Any, inputs: Inputs, added: Tensor | float = 0.0) -> Descent:
    """The way down a UNet, or a ControlNet's copy of it. `added` joins after the first layer."""
    (rows, frames), dtype = inputs.sample.shape[:2], net.conv_in.weight.dtype
    assert inputs.time_ids is not None
    ids = net.add_time_proj(inputs.time_ids.flatten()).view(rows, -1)
    temb = net.time_embedding(net.time_proj(inputs.timestep).to(dtype))
    temb = (temb + net.add_embedding(ids.to(dtype))).repeat_interleave(frames, 0)
    hidden = net.conv_in(inputs.sample.flatten(0, 1).to(dtype)) + added
    context = inputs.embedding.to(dtype).repeat_interleave(frames, 0)
    state = Descent(hidden, (hidden,), temb, context, hidden.new_zeros(rows, frames))
    for block in net.down_blocks:
        hidden, skips = state.through(block)
        state = state._replace(hidden=hidden, skips=state.skips + skips)
    return state._replace(hidden=state.through(net.mid_block))


def ascend(unet: Any, state: Descent) -> Tensor:
    """The last block's output."""
    for block in unet.up_blocks:
        count = len(block.resnets)
        hidden = state.through(block, res_hidden_states_tuple=state.skips[-count:])
        state = state._replace(hidden=hidden, skips=state.skips[:-count])
    return state.hidden


def predict(unet: Any, state: Descent) -> Tensor:
    """The UNet's output, float32 (B, F, C, h, w)."""
    out = unet.conv_out(unet.conv_act(unet.conv_norm_out(ascend(unet, state))))
    return out.unflatten(0, state.indicator.shape).float()
