"""Episodes in the real environment. This is the evaluator: it alone applies a perturbation."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from wmaudit.core.errors import InputError
from wmaudit.core.noise import Noise
from wmaudit.core.turns import Task
from wmaudit.planning import replay
from wmaudit.planning.agent import Agent, State, select

if TYPE_CHECKING:
    from wmaudit.planning.envs.base import Env
    from wmaudit.planning.envs.pool import Remote

RECORDED_STEPS = 1000


class EpisodeSeeds(NamedTuple):
    environment: int
    agent: int


class Recording(NamedTuple):
    """How many of the first episodes keep their steps, and in which form their frames."""

    episodes: int = 0
    perturbed: bool = True


NOTHING = Recording()


@dataclass
class Episode:
    """The agent saw `frames[t]` before `actions[t]`. The lists are kept only on request."""

    frames: list[np.ndarray]
    vectors: list[np.ndarray]
    actions: list[np.ndarray]
    rewards: list[float]
    score: float = 0.0
    decisions: int = 0


def as_input(seen: Tensor) -> Tensor:
    """Environments give uint8 images (..., H, W, 3) or float states; models take channels first."""
    return (seen.movedim(-1, -3).contiguous() if seen.dtype == torch.uint8 else seen).float()


def to_tensor(frames: np.ndarray, device: torch.device) -> Tensor:
    return as_input(torch.from_numpy(frames).to(device))


def stacked(stack: Tensor | None, frames: Tensor, depth: int) -> Tensor:
    """The observation that ends in `frames`. An episode's first repeats them."""
    earlier = [frames] * (depth - 1) if stack is None else [stack[:, frames.shape[1] :]]
    return torch.cat([*earlier, frames], 1)


def decide(
    agent: Agent, state: State, stack: Tensor, action: Tensor, noise: Noise
) -> tuple[Tensor, State]:
    return agent.act(agent.observe(state, stack, action, noise), noise)


@torch.no_grad()
def run_episodes(
    agent: Agent,
    envs: Sequence[Env | Remote],
    seeds: Sequence[EpisodeSeeds],
    max_steps: int,
    perturb: Callable[[Tensor, Noise], Tensor] | None = None,
    record: Recording = NOTHING,
    advance: Callable[[int], None] = lambda _: None,
) -> Task[list[Episode]]:
    """One episode per seed, in lockstep. It gives way while the environments work."""
    info, episodes = agent.info, [Episode([], [], [], []) for _ in seeds]
    running = list(range(len(seeds)))
    started = [envs[index].later("reset", seed=seeds[index].environment) for index in running]
    yield
    latest = [result() for result in started]
    noise = Noise.seeded([seed.agent for seed in seeds], info.device)
    display = Noise.seeded([seed.environment for seed in seeds], info.device)
    state, stack = agent.initial(len(seeds)), None
    action = torch.zeros(len(seeds), info.actions, device=info.device)
    for step in range(max_steps):
        frames = kept = to_tensor(np.stack([frame for frame, _ in latest]), info.device)
        vectors = np.stack([extra["state"] for _, extra in latest])
        if info.vector:
            state = state | {"vector": to_tensor(vectors, info.device)}
        if perturb is not None:
            frames = perturb(frames, display)
            kept = frames if record.perturbed else kept
        stack = stacked(stack, frames, info.stack)
        action, state = replay.run(decide, agent, state, stack, action, noise)
        chosen = action.float().cpu().numpy()
        if not np.isfinite(chosen).all():
            raise InputError("The agent chose a NaN or infinite action. Try --dtype float32.")
        started = [envs[index].later("step", chosen[row]) for row, index in enumerate(running)]
        yield
        latest, going = [], []
        for row, index in enumerate(running):
            episode = episodes[index]
            frame, reward, terminated, truncated, extra = started[row]()
            if index < record.episodes and step < RECORDED_STEPS:
                seen = kept[row].movedim(0, -1).byte() if kept.ndim == 4 else kept[row]
                episode.frames.append(seen.cpu().numpy())
                episode.vectors.append(vectors[row])
                episode.actions.append(chosen[row])
                episode.rewards.append(float(reward))
            episode.score += float(reward)
            episode.decisions += 1
            if not (terminated or truncated):
                latest.append((frame, extra))
                going.append(row)
        advance(len(running))
        if not going:
            break
        if len(going) < len(running):
            running = [running[row] for row in going]
            noise, display = noise.select(going), display.select(going)
            state, stack, action = select(state, going), stack[going], action[going]
    return episodes
