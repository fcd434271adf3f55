"""Running Stable Video Diffusion's UNet in halves, so that a control can act between them."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor

from wmaudit.video.backbones import Inputs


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


def descend(net: Any, inputs: Inputs, added: Tensor | None = None) -> Descent:
    """The way down a UNet, or a ControlNet's copy of it. `added` joins after the first layer."""
    (rows, frames), dtype = inputs.sample.shape[:2], net.conv_in.weight.dtype
    hidden = net.conv_in(inputs.sample.flatten(0, 1).to(dtype))
    hidden = hidden if added is None else hidden + added
    assert inputs.time_ids is not None
    ids = net.add_time_proj(inputs.time_ids.flatten()).view(rows, -1)
    temb = net.time_embedding(net.time_proj(inputs.timestep).to(dtype))
    temb = (temb + net.add_embedding(ids.to(dtype))).repeat_interleave(frames, 0)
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
