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
from wmaudit.planning.agent import Agent, select

if TYPE_CHECKING:
    from wmaudit.planning.envs.base import Env
    from wmaudit.planning.envs.threaded import OnThread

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
    score: float = 0.0
    decisions: int = 0


def to_tensor(frames: np.ndarray, device: torch.device) -> Tensor:
    """Environments give uint8 images (..., H, W, 3) or float states; models take channels first."""
    tensor = torch.from_numpy(frames).to(device)
    return (tensor.movedim(-1, -3).contiguous() if frames.dtype == np.uint8 else tensor).float()


@torch.no_grad()
def run_episodes(
    agent: Agent,
    envs: Sequence[Env | OnThread],
    seeds: Sequence[EpisodeSeeds],
    max_steps: int,
    perturb: Callable[[Tensor, Noise], Tensor] | None = None,
    record: Recording = NOTHING,
    advance: Callable[[int], None] = lambda _: None,
) -> list[Episode]:
    """One episode per seed, in lockstep."""
    info, episodes = agent.info, [Episode([], [], []) for _ in seeds]
    running = list(range(len(seeds)))
    latest = [envs[index].reset(seed=seeds[index].environment) for index in running]
    noise = Noise.seeded([seed.agent for seed in seeds], info.device)
    display = Noise.seeded([seed.environment for seed in seeds], info.device)
    state = agent.initial(len(seeds))
    action = torch.zeros(len(seeds), info.actions, device=info.device)
    for step in range(max_steps):
        frames = kept = to_tensor(np.stack([frame for frame, _ in latest]), info.device)
        vectors = np.stack([extra["state"] for _, extra in latest])
        if info.vector:
            state = state | {"vector": to_tensor(vectors, info.device)}
        if perturb is not None:
            frames = perturb(frames, display)
            kept = frames if record.perturbed else kept
        if step == 0:
            stack = torch.cat([frames] * info.stack, 1)
        else:
            stack = torch.cat([stack[:, frames.shape[1] :], frames], 1)
        action, state = agent.act(agent.observe(state, stack, action, noise), noise)
        chosen = action.float().cpu().numpy()
        if not np.isfinite(chosen).all():
            raise InputError("The agent chose a NaN or infinite action. Try --dtype float32.")
        started = [envs[index].stepping(chosen[row]) for row, index in enumerate(running)]
        latest, going = [], []
        for row, index in enumerate(running):
            episode = episodes[index]
            if index < record.episodes and step < RECORDED_STEPS:
                seen = kept[row].movedim(0, -1).byte() if kept.ndim == 4 else kept[row]
                episode.frames.append(seen.cpu().numpy())
                episode.vectors.append(vectors[row])
                episode.actions.append(chosen[row])
            frame, reward, terminated, truncated, extra = started[row]()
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


def random_policy_score(env: Env, seeds: EpisodeSeeds, max_steps: int) -> float:
    """The return of uniformly random actions."""
    env.reset(seed=seeds.environment)
    env.action_space.seed(seeds.agent)
    score = 0.0
    for _ in range(max_steps):
        _, reward, terminated, truncated, _ = env.step(env.action_space.sample())
        score += float(reward)
        if terminated or truncated:
            break
    return score
