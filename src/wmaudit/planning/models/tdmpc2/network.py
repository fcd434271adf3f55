"""TD-MPC2's world model. Parameter names are those of upstream's current checkpoints."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from wmaudit.core.activations import mish
from wmaudit.core.maths import symexp

IMAGE_SIDE = 64
MAX_SHIFT = 3
CONVOLUTIONS = ((7, 2), (5, 2), (3, 2), (3, 1))  # kernel, stride


@dataclass(frozen=True)
class Architecture:
    """`encoder` lists channels (pixels) or features (state), from the input to the last layer."""

    pixels: bool
    encoder: tuple[int, ...]
    width: int
    actions: int
    q_heads: int
    bins: int = 101
    episodic: bool = False
    simnorm: int = 8
    value_range: tuple[float, float] = (-10.0, 10.0)
    log_std_range: tuple[float, float] = (-10.0, 2.0)

    @property
    def latent(self) -> int:
        return self.encoder[-1] * (16 if self.pixels else 1)  # the last feature map is 4 x 4


def affine(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Compiled, the bias joins the next elementwise kernel, which saves a pass over the result."""
    if torch.compiler.is_compiling():
        return x @ weight.mT + bias
    return F.linear(x, weight, bias)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, centred: bool) -> Tensor:
    """Compiled, a plain mean is far cheaper than the running variance of PyTorch's own."""
    if centred and torch.compiler.is_compiling():
        return x * (x.float().square().mean(-1, True) + 1e-5).rsqrt() * weight + bias
    if weight.ndim == 1:
        return F.layer_norm(x, x.shape[-1:], weight, bias)
    return torch.addcmul(bias, F.layer_norm(x, x.shape[-1:]), weight)


def shift_images(images: Tensor, shift: Tensor) -> Tensor:
    """`out[y, x] = in[y + dy, x + dx]` with edges replicated; `shift` is (B, 2) as (dx, dy)."""
    axis = torch.arange(IMAGE_SIDE, device=images.device)
    columns, rows = (axis + shift[..., None]).clamp(0, IMAGE_SIDE - 1).unbind(1)
    index = (rows[:, :, None] * IMAGE_SIDE + columns[:, None]).flatten(1)[:, None]
    return images.flatten(2).gather(2, index.expand(-1, images.shape[1], -1)).view_as(images)


class Affine(nn.Module):
    """A weight and a bias, with a leading axis when they belong to an ensemble."""

    def __init__(self, weight: Tensor, outputs: tuple[int, ...]) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight)
        self.bias = nn.Parameter(torch.zeros(outputs))


class Layer(Affine):
    """A linear map, then LayerNorm if `normed`."""

    def __init__(self, inputs: int, outputs: int, normed: bool, members: tuple[int, ...]) -> None:
        shape = (*members, outputs)
        super().__init__(nn.init.trunc_normal_(torch.empty(*shape, inputs), std=0.02), shape)
        self.ln = Affine(torch.ones(shape), shape) if normed else None
        self._read, self._centred = inputs, False

    def centre(self) -> None:
        """Take the mean of the outputs out of the weights, so that the norm need not."""
        self._centred = self.ln is not None
        if self._centred:
            self.weight.data = self.weight - self.weight.mean(-2, True)
            self.bias.data = self.bias - self.bias.mean(-1, True)

    def read_latent(self, order: Tensor, groups: int) -> None:
        """Take the latent in `order`, which puts a member of each of its `groups` last.

        A group sums to 1, so those last members follow from the others and are left unread.
        """
        self._read = len(order) - groups
        kept, last = self.weight[..., order].split([self._read, groups], -1)
        kept = kept - last.tile(self._read // groups)
        self.weight.data = torch.cat([kept, self.weight[..., len(order) :]], -1)
        self.bias.data = self.bias + last.sum(-1)

    def forward(self, x: Tensor, action: Tensor | None, member: Tensor | None) -> Tensor:
        """`x` is (B, N, in). With `member` (B,), row b goes through that ensemble member.

        `action` (B, N, A) is appended to `x`. Where N actions share one `x` (B, 1, in), its
        part of the product is computed once.
        """

        def row(parameter: Tensor) -> Tensor:
            return parameter if member is None else parameter[member][:, None]

        def project(inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
            inputs = inputs.to(weight.dtype)
            if member is not None:  # a batched product would copy a lone matrix
                return inputs @ weight[member].squeeze(0).mT + row(bias)
            return affine(inputs, weight, bias)

        x = x[..., : self._read].contiguous()
        if action is None:
            y = project(x, self.weight, self.bias)
        elif x.shape[:-1] == action.shape[:-1]:
            y = project(torch.cat([x, action.to(x.dtype)], -1), self.weight, self.bias)
        else:
            for_x, for_action = self.weight.split([x.shape[-1], action.shape[-1]], -1)
            y = project(x, for_x, self.bias) + project(action, for_action, 0 * self.bias)
        if self.ln is None:
            return y
        return layer_norm(y, row(self.ln.weight), row(self.ln.bias), self._centred)


class MLP(nn.ModuleList):
    """Normed layers with Mish between them; the last is normed only if it outputs a latent."""

    def __init__(self, *sizes: int, latent: bool = False, members: tuple[int, ...] = ()) -> None:
        super().__init__(
            Layer(inputs, outputs, latent or index < len(sizes) - 2, members)
            for index, (inputs, outputs) in enumerate(pairwise(sizes))
        )

    def forward(
        self, x: Tensor, action: Tensor | None = None, member: Tensor | None = None
    ) -> Tensor:
        first, *rest = self
        x = first(x, action, member)
        for layer in rest:
            x = layer(mish(x), None, member)
        return x


class WorldModel(nn.Module):
    """Latents are (B, N, L), N being candidates; predictions come back in float32."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = a = architecture
        if a.pixels:
            # Upstream's shift and scaling stand at 0 and 1, and its checkpoints count them.
            stack: list[nn.Module] = [nn.Identity(), nn.Identity()]
            for channels, (kernel, stride) in zip(pairwise(a.encoder), CONVOLUTIONS, strict=True):
                stack += [nn.Conv2d(*channels, kernel, stride), nn.ReLU()]
            self._encoder = nn.ModuleDict({"rgb": nn.Sequential(*stack[:-1], nn.Flatten())})
        else:
            self._encoder = nn.ModuleDict({"state": MLP(*a.encoder, latent=True)})
        from_state, from_pair = ((n, a.width, a.width) for n in (a.latent, a.latent + a.actions))
        self._dynamics = MLP(*from_pair, a.latent, latent=True)
        self._reward = MLP(*from_pair, max(a.bins, 1))
        self._Qs = nn.ModuleDict({"params": MLP(*from_pair, max(a.bins, 1), members=(a.q_heads,))})
        self._pi = MLP(*from_state, 2 * a.actions)
        self._termination = MLP(*from_state, 1) if a.episodic else None
        self._interleaved = False

    @torch.no_grad()
    def for_planning(self, dtype: torch.dtype) -> WorldModel:
        """Lower the precision of all but the encoder, which is cheap and sees the raw input.

        The latent is also reordered, so that a CPU normalises its groups side by side. No
        tensor is changed in place, since the checkpoint may hold the same ones.
        """
        a = self.architecture
        order = self._interleave(torch.arange(a.latent))
        for head in (self._dynamics, self._reward, self._Qs["params"], self._pi, self._termination):
            if isinstance(head, MLP):
                layers = cast(list[Layer], list(head))
                layers[0].read_latent(order, a.latent // a.simnorm)
                for layer in layers:
                    layer.centre()
                head.to(dtype)
        for parameter in self._dynamics[-1].parameters():
            parameter.data = parameter[order]
        self._interleaved = True
        return self

    def encode(self, observation: Tensor, shift: Tensor | None = None) -> Tensor:
        """(B, L) from images (B, C, 64, 64) on 0..255, or from states, which are zero-padded."""
        if self.architecture.pixels:
            images = observation if shift is None else shift_images(observation, shift)
            x = self._encoder["rgb"](images / 255 - 0.5)
        else:
            padding = self.architecture.encoder[0] - observation.shape[-1]
            x = self._encoder["state"](F.pad(observation, (0, padding)))
        return self._simnorm(self._interleave(x) if self._interleaved else x)

    def next(self, z: Tensor, action: Tensor) -> Tensor:
        return self._simnorm(self._dynamics(z, action)).to(self._pi.get_parameter("0.bias").dtype)

    def reward_logits(self, z: Tensor, action: Tensor) -> Tensor:
        return self._reward(z, action).float()

    def q_logits(self, z: Tensor, action: Tensor, member: Tensor) -> Tensor:
        return self._Qs["params"](z, action, member).float()

    def value(self, z: Tensor, action: Tensor, members: Tensor) -> Tensor:
        """The mean of the Q heads in `members` (B, heads)."""
        heads = [self.decode(self.q_logits(z, action, member)) for member in members.unbind(1)]
        return torch.stack(heads).mean(0)

    def policy(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """The prior's mean before tanh, and its log standard deviation."""
        mean, raw = self._pi(z).float().chunk(2, -1)
        low, high = self.architecture.log_std_range
        return mean, low + (high - low) * (raw.tanh() + 1) / 2

    def sample_action(self, z: Tensor, normal: Tensor) -> Tensor:
        mean, log_std = self.policy(z)
        return (mean + log_std.exp() * normal).tanh()

    def survives(self, z: Tensor) -> Tensor | float:
        """1 unless the model predicts that the episode ends in `z`."""
        return 1.0 if self._termination is None else (self._termination(z)[..., 0] <= 0).float()

    def decode(self, logits: Tensor) -> Tensor:
        """The scalar that two-hot logits stand for. `num_bins` 0 and 1 are regressions."""
        bins = self.architecture.bins
        if bins <= 1:
            return symexp(logits[..., 0]) if bins else logits[..., 0]
        support = torch.linspace(*self.architecture.value_range, bins, device=logits.device)
        return symexp((logits.softmax(-1) * support).sum(-1))

    def _interleave(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (-1, self.architecture.simnorm)).mT.flatten(-2)

    def _simnorm(self, x: Tensor) -> Tensor:
        if self._interleaved:
            return x.unflatten(-1, (self.architecture.simnorm, -1)).softmax(-2).flatten(-2)
        return x.unflatten(-1, (-1, self.architecture.simnorm)).softmax(-1).flatten(-2)
