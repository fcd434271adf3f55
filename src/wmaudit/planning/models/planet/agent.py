"""PlaNet behind the Agent protocol, planning by the cross-entropy method."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from wmaudit.core.noise import Noise
from wmaudit.core.runtime import Kernel, Runtime
from wmaudit.planning.agent import AgentInfo, Imagined, State, in_lanes, spread_over
from wmaudit.planning.checkpoint import override
from wmaudit.planning.models.planet.network import RSSM, Encoder, Reward
from wmaudit.planning.spec import Planner

PROPOSAL_POPULATION = 50


@dataclass(frozen=True)
class Settings:
    horizon: int
    iterations: int
    candidates: int
    elites: int


def roll(rssm: RSSM, h: Tensor, s: Tensor, actions: Tensor, normal: Tensor) -> list[Tensor]:
    """Latents [s, h] after each of `actions` (B, N, H, A), from `h` (B, D) and `s` (B, N, S)."""
    h, latents = h[:, None], []
    for action, draw in zip(actions.unbind(2), normal.unbind(2), strict=True):
        h = rssm.advance(h, s, action)
        s = rssm.prior(h, draw)
        latents.append(torch.cat([s, h], -1))
    return latents


def total_reward(
    rssm: RSSM, reward: Reward, h: Tensor, s: Tensor, actions: Tensor, normal: Tensor
) -> Tensor:
    return torch.stack([reward(latent) for latent in roll(rssm, h, s, actions, normal)]).sum(0)


class PlaNetAgent:
    """It takes the networks over. `decisions` is how many it will make, which settles compiling."""

    def __init__(
        self,
        networks: tuple[Encoder, RSSM, Reward],
        settings: Settings,
        runtime: Runtime,
        decisions: int,
    ) -> None:
        encoder, rssm, reward = networks
        self.encoder = encoder.to(runtime.device)
        self.rssm = rssm.to(runtime.device, runtime.dtype)
        self.reward = reward.to(runtime.device, runtime.dtype)
        self._dtype = runtime.dtype
        self.settings = s = settings
        self._stochastic = rssm.fc_state_mean_prior.out_features
        actions = rssm.fc_state_action.in_features - self._stochastic
        self.info = AgentInfo(actions, s.horizon, 1.0, runtime.device, recurrent=True)
        per_step = sum(p.numel() for p in (*rssm.rnn.parameters(), *reward.parameters()))
        self.multiplications = each = s.iterations * s.candidates * s.horizon * per_step
        self._score = Kernel(total_reward, runtime, each, decisions, frozen=True)

    def initial(self, rows: int) -> State:
        sizes = {"h": self.rssm.rnn.hidden_size, "started": 1}
        sizes |= dict.fromkeys(("mean", "std"), self._stochastic)
        return {name: torch.zeros(rows, n, device=self.info.device) for name, n in sizes.items()}

    def observe(self, state: State, observation: Tensor, action: Tensor, noise: Noise) -> State:
        # No recurrent step comes before an episode's first posterior.
        s = self._sample(state, 1, noise)[:, 0]
        h = self.rssm.advance(state["h"], s, action) * state["started"]
        embedding = self.encoder(observation, noise.uniform(*observation.shape[1:]))
        mean, std = self.rssm.posterior(h, embedding)
        return {"h": h, "mean": mean, "std": std, "started": torch.ones_like(state["started"])}

    def act(self, state: State, noise: Noise) -> tuple[Tensor, State]:
        def plan(state: State, noise: Noise) -> State:
            return {"mean": self._plan(state, self.settings, noise, self._score)[0]}

        return in_lanes(plan, self._score, state, noise)["mean"][:, 0], state

    def candidates(self, state: State, count: int, noise: Noise) -> Tensor:
        small = override(self.settings, Planner(candidates=PROPOSAL_POPULATION), "PlaNet")
        return spread_over(self._plan(state, small, noise, total_reward)[1], count)

    def imagine(self, state: State, actions: Tensor, noise: Noise) -> Imagined:
        count, horizon = actions.shape[1:3]
        s, normal = (
            self._sample(state, count, noise),
            noise.normal(count, horizon, self._stochastic),
        )
        latents = torch.stack(roll(self.rssm, state["h"], s, actions, normal), 2)
        start = torch.cat([s, state["h"][:, None].expand(-1, count, -1)], -1)
        rewards = self.reward(latents)
        path = torch.cat([start[:, :, None], latents.float()], 2)
        return Imagined(path, rewards, torch.zeros_like(rewards))

    def _sample(self, state: State, count: int, noise: Noise) -> Tensor:
        normal = noise.normal(count, self._stochastic)
        return state["mean"][:, None] + state["std"][:, None] * normal

    def _plan(
        self, state: State, settings: Settings, noise: Noise, score: Callable[..., Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        """The final mean (B, H, A) and every population. As upstream, nothing is clipped."""
        shape = settings.candidates, settings.horizon
        mean = state["h"].new_zeros(len(noise), 1, settings.horizon, self.info.actions)
        std, populations = torch.ones_like(mean), []
        for _ in range(settings.iterations):
            actions = mean + std * noise.normal(*shape, self.info.actions)
            populations.append(actions)
            s = self._sample(state, settings.candidates, noise)
            normal = noise.normal(*shape, self._stochastic, dtype=self._dtype)
            scores = score(self.rssm, self.reward, state["h"], s, actions, normal)
            elites = actions.take_along_dim(
                scores.topk(settings.elites).indices[..., None, None], 1
            )
            mean = elites.mean(1, keepdim=True)
            std = (elites - mean).abs().sum(1, keepdim=True) / (settings.elites - 1)
        return mean[:, 0], populations
