"""Stable Video Diffusion's blocks: the same functions of the same parameters, with less work.

They rest on three facts of how wmaudit runs them: nothing is dropped out, no row is a lone image,
and cross-attention has one token. No result is changed in place, since a hook may hold it.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models.activations import GEGLU
from diffusers.models.attention import TemporalBasicTransformerBlock
from diffusers.models.attention_processor import Attention
from diffusers.models.resnet import ResnetBlock2D, SpatioTemporalResBlock
from diffusers.models.transformers.transformer_temporal import TransformerSpatioTemporalModel
from torch import Tensor, nn

MOST_ROWS = 65_535  # a CUDA grid's limit, which temporal attention can pass
SHORT = 64  # tokens; up to here a CPU is faster without its fused attention kernel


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


class LeanAttention(Attention):
    def forward(self: Any, hidden_states: Tensor, *_: Any, **more: Any) -> Any:
        """Attending to one token gives that token's value, for every query alike."""
        if (token := more.get("encoder_hidden_states")) is None:
            return self.to_out[0](attend(self, hidden_states, hidden_states))
        return self.to_out[0](self.to_v(token)).expand_as(hidden_states)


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


def _branch(block: Any, x: Tensor, temb: Tensor | None) -> Tensor:
    """What a residual block adds to `x`, which is (B * F, C, h, w) or (B, C, F, h, w)."""
    hidden = block.conv1(F.silu(block.norm1(x)))
    if temb is not None:
        hidden = hidden + block.time_emb_proj(F.silu(temb)).movedim(-1, 1)[..., None, None]
    return block.conv2(F.silu(block.norm2(hidden)))


def _temporal_share(mixer: Any, like: Tensor) -> Tensor:
    factor = mixer.mix_factor if mixer.switch_spatial_to_temporal_mix else -mixer.mix_factor
    return factor.sigmoid().to(like.dtype)


class LeanResnet(ResnetBlock2D):
    def forward(self: Any, input_tensor: Tensor, temb: Any, *_: Any, **__: Any) -> Tensor:
        kept = self.conv_shortcut(input_tensor) if self.conv_shortcut else input_tensor
        return kept + _branch(self, input_tensor, temb)


class LeanVideoResnet(SpatioTemporalResBlock):
    def forward(self, x: Tensor, temb: Any = None, image_only_indicator: Any = None) -> Tensor:
        videos = image_only_indicator.shape
        x = self.spatial_res_block(x, temb).unflatten(0, videos)
        temb = None if temb is None else temb.unflatten(0, videos)
        added = _branch(self.temporal_res_block, x.transpose(1, 2), temb).transpose(1, 2)
        return x.addcmul(added, _temporal_share(self.time_mixer, x)).flatten(0, 1)


class LeanTemporalBlock(TemporalBasicTransformerBlock):
    def forward(self: Any, hidden_states: Tensor, *_: Any, **more: Any) -> Tensor:
        """On (B, T, F, C), with each video's token as (B, 1, 1, D)."""
        x = hidden_states + self.ff_in(self.norm_in(hidden_states))
        x = x + self.attn1(self.norm1(x).flatten(0, 1)).view_as(x) + self.attn2(x, **more)
        return x + self.ff(self.norm3(x))


class LeanTransformer(TransformerSpatioTemporalModel):
    def forward(
        self: Any,
        maps: Tensor,
        encoder_hidden_states: Any = None,
        image_only_indicator: Any = None,
        return_dict: bool = False,
    ) -> tuple[Tensor]:
        videos, tokens = image_only_indicator.shape, encoder_hidden_states
        x = self.proj_in(self.norm(maps).flatten(2).mT.contiguous())
        order = self.time_proj(torch.arange(videos[1], device=x.device))
        order, share = self.time_pos_embed(order.to(x.dtype)), _temporal_share(self.time_mixer, x)
        pairs = zip(self.transformer_blocks, self.temporal_transformer_blocks, strict=True)
        for spatial, temporal in pairs:
            x = spatial(x, encoder_hidden_states=tokens).unflatten(0, videos)
            later = x.transpose(1, 2).contiguous() + order
            later = temporal(later, encoder_hidden_states=tokens[:: videos[1], None])
            x = x.lerp(later.transpose(1, 2), share).flatten(0, 1)
        return (maps + self.proj_out(x).mT.view_as(maps),)


LEAN = {
    kind.__base__: kind for kind in (LeanAttention, SplitGEGLU, LeanTemporalBlock, LeanTransformer)
}


def streamline(net: nn.Module) -> None:
    """In place, for a UNet, a ControlNet's source or the VAE, whose attention is another kind."""
    for block in net.modules():
        if isinstance(block, SpatioTemporalResBlock):
            block.__class__, block.spatial_res_block.__class__ = LeanVideoResnet, LeanResnet
        elif isinstance(block, TransformerSpatioTemporalModel):
            for layer in block.modules():
                layer.__class__ = LEAN.get(type(layer), type(layer))
            for spatial in block.transformer_blocks:
                spatial.norm2.__class__ = UnreadNorm
