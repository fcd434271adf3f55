"""PlaNet's networks. Parameter names are those of the PlaNet_PyTorch checkpoints."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from wmaudit.core.activations import sigmoid, softplus, tanh
from wmaudit.core.maths import straight_through

IMAGE_SIDE = 64
MIN_STD = 0.1
LEVELS = 32  # five bits per channel


class Encoder(nn.Module):
    def __init__(self, channels: list[int]) -> None:
        super().__init__()
        for index, (inputs, outputs) in enumerate(zip([3, *channels], channels, strict=False), 1):
            self.add_module(f"cv{index}", nn.Conv2d(inputs, outputs, 4, 2))

    def forward(self, images: Tensor, uniform: Tensor) -> Tensor:
        """From images on 0..255, cut to five bits and dithered by `uniform`, at test time too."""
        x = images * (LEVELS / 256)
        x = straight_through(x.floor(), x)
        x = (x + uniform) / LEVELS - 0.5
        for convolution in self.children():
            x = convolution(x).relu()
        return x.flatten(1)


class RSSM(nn.Module):
    """`h` is the deterministic state and `s` the stochastic one."""

    def __init__(
        self, state: int, actions: int, recurrent: int, width: int, embedding: int
    ) -> None:
        super().__init__()
        self.fc_state_action = nn.Linear(state + actions, width)
        self.rnn = nn.GRUCell(width, recurrent)
        self.fc_rnn_hidden = nn.Linear(recurrent, width)
        self.fc_rnn_hidden_embedded_obs = nn.Linear(recurrent + embedding, width)
        self.fc_state_mean_prior = nn.Linear(width, state)
        self.fc_state_stddev_prior = nn.Linear(width, state)
        self.fc_state_mean_posterior = nn.Linear(width, state)
        self.fc_state_stddev_posterior = nn.Linear(width, state)

    def advance(self, h: Tensor, s: Tensor, action: Tensor) -> Tensor:
        """The GRU, written out so that candidates can share one `h` (B, 1, D)."""
        x, rnn = self.fc_state_action(self._join(s, action)).relu(), self.rnn
        h = h.to(x.dtype)
        new = F.linear(x, rnn.weight_ih, rnn.bias_ih).chunk(3, -1)
        old = F.linear(h, rnn.weight_hh, rnn.bias_hh).chunk(3, -1)
        reset, update = sigmoid(new[0] + old[0]), sigmoid(new[1] + old[1])
        candidate = tanh(new[2] + reset * old[2])
        return candidate + update * (h - candidate)

    def prior(self, h: Tensor, normal: Tensor) -> Tensor:
        """A sample of `s`."""
        x = self.fc_rnn_hidden(h).relu()
        heads = self.fc_state_mean_prior.parameters(), self.fc_state_stddev_prior.parameters()
        mean, raw = F.linear(x, *map(torch.cat, zip(*heads, strict=True))).chunk(2, -1)
        return mean + (softplus(raw) + MIN_STD) * normal.to(x.dtype)

    def posterior(self, h: Tensor, embedding: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and standard deviation of `s`, in float32."""
        x = self.fc_rnn_hidden_embedded_obs(self._join(h, embedding)).relu()
        mean, raw = self.fc_state_mean_posterior(x), self.fc_state_stddev_posterior(x)
        return mean.float(), softplus(raw.float()) + MIN_STD

    def _join(self, *parts: Tensor) -> Tensor:
        return torch.cat([part.to(self.rnn.weight_hh.dtype) for part in parts], -1)


class Reward(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.fc1 = nn.Linear(inputs, width)
        self.fc2 = nn.Linear(width, width)
        self.fc3 = nn.Linear(width, width)
        self.fc4 = nn.Linear(width, 1)

    def forward(self, latent: Tensor) -> Tensor:
        """For the decision that led to `latent`, which is [s, h]."""
        x = self.fc3(self.fc2(self.fc1(latent).relu()).relu()).relu()
        if torch.compiler.is_compiling():  # one kernel with the activation before it
            return (x.float() * self.fc4.weight[0]).sum(-1) + self.fc4.bias
        return self.fc4(x)[..., 0].float()
