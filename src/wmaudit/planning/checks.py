"""Checks on a user's agent, each of which says what to fix."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from wmaudit.core.noise import Noise
from wmaudit.planning.agent import Agent, State, imagines

STEPS, CANDIDATES = 2, 3


class Fault(NamedTuple):
    message: str
    fatal: bool  # whether the scores would be wrong, so that no audit may start


class Sample(NamedTuple):
    """Real first observations of two episodes."""

    observations: Tensor
    vectors: Tensor
    actions: int


def _play(agent: Agent, sample: Sample, rows: list[int]) -> tuple[Tensor, State, Noise]:
    noise, state = Noise.seeded(rows, agent.info.device), agent.initial(len(rows))
    action = sample.observations.new_zeros(len(rows), sample.actions)
    for _ in range(STEPS):
        state = state | ({"vector": sample.vectors[rows]} if agent.info.vector else {})
        seen = agent.observe(state, sample.observations[rows], action, noise)
        action, state = agent.act(seen, noise)
        if action.shape != (len(rows), sample.actions):
            break
    return action, seen, noise


@torch.no_grad()
def _acting(agent: Agent, sample: Sample) -> list[Fault]:
    action, state, _ = _play(agent, sample, [0, 1])
    if action.shape != (2, sample.actions) or agent.info.actions != sample.actions:
        message = (
            f"For 2 episodes it gave actions of shape {tuple(action.shape)} and declares "
            f"{agent.info.actions}; the task needs (2, {sample.actions}), one-hot if discrete."
        )
        return [Fault(message, True)]
    faults = [
        Fault(f"state[{name!r}] must be a tensor with one row per episode.", True)
        for name, value in state.items()
        if not isinstance(value, Tensor) or value.shape[:1] != (2,)
    ]
    if not action.abs().max() <= 1.001:
        message = f"An action reached {action.abs().max():g}. Scale or clip actions to [-1, 1]."
        faults.append(Fault(message, not action.isfinite().all()))
    if not torch.allclose(action, _play(agent, sample, [0, 1])[0], atol=1e-3):
        message = (
            "The same seeds gave other actions, so episodes cannot be paired or repeated. Draw "
            "from `noise`, and keep all that is remembered in the state."
        )
        faults.append(Fault(message, False))
    # Rounding can tip one categorical draw, so one row that agrees is enough.
    elif not any(
        torch.allclose(action[n], _play(agent, sample, [n])[0], atol=0.05) for n in (0, 1)
    ):
        message = "An episode's action depends on the rest of its batch. Keep each row apart."
        faults.append(Fault(message, False))
    return faults


@torch.enable_grad()
def _imagining(agent: Agent, sample: Sample) -> list[Fault]:
    observations = sample.observations.clone().requires_grad_()
    _, state, noise = _play(agent, sample._replace(observations=observations), [0, 1])
    actions = agent.candidates(state, CANDIDATES, noise).detach()
    latents, rewards, values = agent.imagine(state, actions, noise)
    b, n, h = 2, CANDIDATES, agent.info.horizon
    faults = [
        Fault(f"{name} has shape {tuple(found.shape)}; expected {expected}.", True)
        for name, found, expected in (
            ("candidates", actions, (b, n, h, *actions.shape[-1:])),
            ("latents", latents, (b, n, h + 1, *latents.shape[-1:])),
            ("rewards", rewards, (b, n, h)),
            ("values", values, (b, n, h)),
        )
        if found.shape != expected
    ]
    total = rewards.sum() + values.sum() + 0 * observations.sum()
    (gradient,) = torch.autograd.grad(total, observations)
    if not (gradient.isfinite().all() and gradient.any()):
        message = (
            "The gradient of imagined rewards and values to the observation is zero or not finite. "
            "Remove no_grad, detach and casts to integers from `observe` and `imagine`."
        )
        faults.append(Fault(message, False))
    return faults


def check(agent: Agent, sample: Sample) -> list[Fault]:
    faults: list[Fault] = []
    checks: list[Callable[[Agent, Sample], list[Fault]]] = [_acting, _imagining]
    for each in checks[: 1 + imagines(agent)]:
        try:
            faults += each(agent, sample)
        except Exception as error:  # the user's code can fail in any way
            seen = sample.observations
            message = (
                f"It raised {error!r} on float32 observations of shape {tuple(seen.shape)}, from "
                f"{seen.min():g} to {seen.max():g}."
            )
            return [*faults, Fault(message, True)]
    return faults
