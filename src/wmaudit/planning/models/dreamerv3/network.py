"""DreamerV3's networks. A loader assembles them from a file's tensors, so sizes need no config."""

from __future__ import annotations

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from wmaudit.core.maths import straight_through, symexp, symlog

BIN_LIMIT = 20


@dataclass(frozen=True)
class Dialect:
    """What differs between code bases and runs without showing in the weights."""

    official: bool = False  # features are (H, W, C), after the vector's; heads read [deter, stoch]
    raw_bins: bool = False  # two-hot means are taken after symexp, not before
    pooled: bool = False  # convolutions halve the image by max pooling, not by their stride
    symlog_vector: bool = True
    unimix: float = 0.01
    actor_unimix: float = 0.01
    std_range: tuple[float, float] = (0.1, 1.0)
    std_offset: float = 2.0
    continue_scale: float = 1.0  # undoes a discount that the continue head has learned


def _parameter(tensor: Tensor | None) -> nn.Parameter | None:
    return None if tensor is None else nn.Parameter(tensor.float().contiguous(), False)


class Layer(nn.Module):
    """A linear map (out, in), a block one (blocks, in, out) or a convolution (out, in, k, k).

    With a `scale` it is normed: by LayerNorm if there is a `shift` too, else by RMSNorm.
    """

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        scale: Tensor | None = None,
        shift: Tensor | None = None,
        active: bool = True,
    ) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight.float().contiguous(), False)
        self.bias, self.scale, self.shift = map(_parameter, (bias, scale, shift))
        self.active = active and scale is not None

    @property
    def inputs(self) -> int:
        return self.weight.shape[1]

    @property
    def outputs(self) -> int:
        return len(self.weight) * (self.weight.shape[2] if self.weight.ndim == 3 else 1)

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(self.weight.dtype)
        if self.weight.ndim == 2:
            return self._finish(F.linear(x, self.weight, self.bias))
        blocks = x.unflatten(-1, (len(self.weight), -1))
        y = torch.einsum("...gi,gio->...go", blocks, self.weight).flatten(-2)
        return self._finish(y if self.bias is None else y + self.bias)

    def halve(self, x: Tensor, pooled: bool) -> Tensor:
        """From (B, H, W, C) to half the size, with "same" padding."""
        x, stride = x.to(self.weight.dtype).movedim(-1, 1), 1 if pooled else 2
        before, extra = divmod(self.weight.shape[-1] - stride, 2)
        x = F.pad(x, (0, extra, 0, extra)) if extra else x
        y = F.conv2d(x, self.weight, self.bias, stride, before)
        return self._finish((F.max_pool2d(y, 2) if pooled else y).movedim(1, -1))

    def _finish(self, y: Tensor) -> Tensor:
        if self.shift is not None:
            y = F.layer_norm(y, y.shape[-1:], self.scale, self.shift, 1e-3)
        elif self.scale is not None:
            y = F.rms_norm(y, y.shape[-1:], self.scale, 1e-4)
        return F.silu(y) if self.active else y


def _gated(deter: Tensor, gates: Tensor) -> Tensor:
    reset, candidate, update = gates.chunk(3, -1)
    candidate = (reset.sigmoid() * candidate).tanh()
    return torch.lerp(deter.to(gates.dtype), candidate, (update - 1).sigmoid())


class BlockGRU(nn.Module):
    """The recurrence since 2024. `inputs` read the deter, the stoch and the action."""

    def __init__(self, inputs: list[Layer], hidden: list[Layer], gates: Layer) -> None:
        super().__init__()
        self.inputs, self.hidden = nn.ModuleList(inputs), nn.Sequential(*hidden, gates)
        self.blocks, self.deter = len(gates.weight), gates.outputs // 3
        self.stoch_and_action = inputs[1].inputs + inputs[2].inputs

    def forward(self, deter: Tensor, stoch: Tensor, action: Tensor) -> Tensor:
        parts = zip(self.inputs, (deter, stoch, clip(action)), strict=True)
        shared = torch.cat([layer(x) for layer, x in parts], -1)[..., None, :]
        own = deter.to(shared.dtype).unflatten(-1, (self.blocks, -1))
        joined = torch.cat([own, shared.expand(*own.shape[:-1], -1)], -1).flatten(-2)
        return _gated(own, self.hidden(joined).unflatten(-1, (self.blocks, -1))).flatten(-2)


class DenseGRU(nn.Module):
    """The recurrence of 2023."""

    def __init__(self, entry: Layer, gates: Layer, deter_first: bool) -> None:
        super().__init__()
        self.entry, self.gates, self._order = entry, gates, -1 if deter_first else 1
        self.deter, self.stoch_and_action = gates.outputs // 3, entry.inputs

    def forward(self, deter: Tensor, stoch: Tensor, action: Tensor) -> Tensor:
        x = self.entry(torch.cat([stoch, action.to(stoch.dtype)], -1))
        return _gated(deter, self.gates(torch.cat([x, deter.to(x.dtype)][:: self._order], -1)))


def clip(action: Tensor) -> Tensor:
    """To ±1, keeping a gradient."""
    return action / action.abs().clamp_min(1).detach()


def one_hot(logits: Tensor, unimix: float, uniform: Tensor | None) -> Tensor:
    """A draw along the last axis, or without `uniform` the mode. Gradients pass through."""
    classes = logits.shape[-1]
    probabilities = (1 - unimix) * logits.softmax(-1) + unimix / classes
    if uniform is None:
        index = probabilities.argmax(-1)
    else:
        index = (probabilities.cumsum(-1) <= uniform[..., None]).sum(-1).clamp_max(classes - 1)
    chosen = index[..., None] == torch.arange(classes, device=index.device)
    return straight_through(chosen, probabilities)


class Dreamer(nn.Module):
    """`deter` is (..., D) and `stoch` is flat, (..., Z). Predictions come back in float32."""

    def __init__(
        self,
        dialect: Dialect,
        cell: BlockGRU | DenseGRU,
        stacks: dict[str, list[Layer]],
        start: Tensor | None = None,
    ) -> None:
        """`stacks` are image, vector, prior, posterior, reward, cont, value and actor."""
        super().__init__()
        self.dialect, self.cell, self.start = dialect, cell, _parameter(start)
        self.stacks = nn.ModuleDict({name: nn.Sequential(*s) for name, s in stacks.items()})
        image, vector = stacks["image"], stacks["vector"]
        self._image = image
        self.deter, self.stoch = cell.deter, stacks["prior"][-1].outputs
        self.actions = cell.stoch_and_action - self.stoch
        self.discrete = stacks["actor"][-1].outputs == self.actions
        self.channels, self.vector = (stack[0].inputs if stack else 0 for stack in (image, vector))
        seen = stacks["posterior"][0].inputs - self.deter - (vector[-1].outputs if vector else 0)
        self.side = round(max(seen / image[-1].outputs, 0) ** 0.5) << len(image) if image else None

    def encode(self, image: Tensor | None, vector: Tensor | None) -> Tensor:
        """From images (B, C, H, W) on 0..255, vectors, or both."""
        d, tokens = self.dialect, []
        if image is not None:
            x = (image / 255 - 0.5).movedim(1, -1)
            for layer in self._image:
                x = layer.halve(x, d.pooled)
            tokens.append((x if d.official else x.movedim(-1, 1)).flatten(1))
        if vector is not None:
            tokens.append(self.stacks["vector"](symlog(vector) if d.symlog_vector else vector))
        return torch.cat(tokens[::-1] if d.official else tokens, -1)

    def initial(self, classes: int) -> tuple[Tensor, Tensor]:
        """The deter and stoch ahead of an episode's first recurrent step."""
        if self.start is None:
            zero = next(self.parameters()).new_zeros(())
            return zero.expand(self.deter).float(), zero.expand(self.stoch).float()
        deter = self.start.flatten().tanh().float()
        return deter, one_hot(self.prior(deter).view(-1, classes), 0, None).flatten()

    def prior(self, deter: Tensor) -> Tensor:
        return self.stacks["prior"](deter).float()

    def posterior(self, deter: Tensor, tokens: Tensor) -> Tensor:
        return self.stacks["posterior"](torch.cat([deter.to(tokens.dtype), tokens], -1)).float()

    def head(self, name: str, deter: Tensor, stoch: Tensor) -> Tensor:
        """The raw output of the reward, cont, value or actor head."""
        parts = [deter, stoch.to(deter.dtype)]
        return self.stacks[name](
            torch.cat(parts if self.dialect.official else parts[::-1], -1)
        ).float()

    def decode(self, logits: Tensor) -> Tensor:
        """The mean of a two-hot head. Mirrored bins cancel first: the outer ones are ±5e8."""
        p, half = logits.softmax(-1), logits.shape[-1] // 2
        surplus = p[..., half + 1 :] - p[..., :half].flip(-1)
        bins = torch.linspace(0, BIN_LIMIT, half + 1, device=p.device)[1:]
        return surplus @ symexp(bins) if self.dialect.raw_bins else symexp(surplus @ bins)

    def policy(self, deter: Tensor, stoch: Tensor) -> Tensor:
        """The mean action, or the actions' probabilities."""
        output = self.head("actor", deter, stoch)
        return output.softmax(-1) if self.discrete else self.gaussian(output)[0]

    def gaussian(self, output: Tensor) -> tuple[Tensor, Tensor]:
        """A continuous actor's mean and standard deviation."""
        (mean, raw), (low, high) = output.chunk(2, -1), self.dialect.std_range
        return mean.tanh(), low + (high - low) * (raw + self.dialect.std_offset).sigmoid()
