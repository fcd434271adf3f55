"""A DreamerV3 network learns from pixels, with a tutor's labels in place of a decoder's.

The dynamics, reward and continue heads learn as in DreamerV3, and so does the critic: from
λ-returns, on replayed and on imagined steps. The actor copies the tutor from the latent state.
After the first round the student gathers its own episodes, which the tutor labels.
"""

from __future__ import annotations

import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from wmaudit.core.maths import symlog
from wmaudit.core.seeds import training_seed
from wmaudit.planning import envs
from wmaudit.planning.envs.base import Env
from wmaudit.planning.models.dreamerv3.network import BIN_LIMIT, Dreamer, one_hot
from wmaudit.zoo.recipes.muon import Muon, reduced_precision
from wmaudit.zoo.recipes.progress import Replay, resumable
from wmaudit.zoo.recipes.teacher import network
from wmaudit.zoo.recipes.tutors import Tutor

log = logging.getLogger(__name__)

CLASSES, HORIZON, LAMBDA = 16, 100, 0.9
ENVS, BATCH, LENGTH, DREAM, UPDATES = 8, 24, 10, 6, 600


@dataclass(frozen=True)
class Lessons:
    rounds: int
    episodes: int  # of a round; the first has twice as many
    decisions: int  # after which an episode is cut
    noise: float  # the most: a standard deviation, or the chance of a random discrete action


def draw(logits: Tensor) -> Tensor:
    logits = logits.unflatten(-1, (-1, CLASSES))
    return one_hot(logits, 0.01, torch.rand(logits.shape[:-1])).flatten(-2)


def observe(
    model: Dreamer, deter: Tensor, stoch: Tensor, action: Tensor, tokens: Tensor, first: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The next deter and stoch, and the stoch's logits."""
    deter = model.cell(*(x * ~first[:, None] for x in (deter, stoch, action))).float()
    logits = model.posterior(deter, tokens)
    return deter, draw(logits), logits


def policy(model: Dreamer, deter: Tensor, stoch: Tensor) -> Tensor:
    """The mean action, or the actions' probabilities."""
    output = model.head("actor", deter, stoch)
    return output.softmax(-1) if model.discrete else model.gaussian(output)[0]


def perturbed(wanted: Tensor, noise: Tensor | float, discrete: bool) -> Tensor:
    if not discrete:
        return (wanted + noise * torch.randn_like(wanted)).clamp(-1, 1)
    mixed = (1 - noise) * wanted + noise / wanted.shape[-1]
    return one_hot(mixed.log(), 0, torch.rand(len(wanted)))


@torch.no_grad()
def gather(
    pool: list[Env], model: Dreamer, tutor: Tutor, lessons: Lessons, number: int, taught: bool
) -> list[dict[str, Tensor]]:
    """An episode of each environment. A step holds the action and reward that led to it."""
    seeds = (training_seed(number * ENVS + index) for index in range(ENVS))
    starts = [env.reset(seed=seed) for env, seed in zip(pool, seeds, strict=True)]
    steps = {row: (frame, 0.0, False, False, info) for row, (frame, info) in enumerate(starts)}
    deter, stoch, action = (torch.zeros(ENVS, n) for n in (model.deter, model.stoch, model.actions))
    noise = lessons.noise * (1 + taught) * torch.linspace(0, 1, ENVS)[:, None] ** 2
    episodes: list[list[dict[str, Tensor]]] = [[] for _ in pool]
    frames, wanted = torch.zeros(ENVS, 64, 64, 3, dtype=torch.uint8), torch.ones_like(action)
    for time in range(lessons.decisions + 1):
        for row, (frame, reward, terminal, *_) in steps.items():
            facts, label = map(torch.from_numpy, tutor(pool[row], not time))
            frames[row], wanted[row] = torch.from_numpy(frame), label
            step = {"frames": frame, "rewards": reward, "first": not time, "terminal": terminal}
            before = {"actions": action[row], "deter": deter[row], "stoch": stoch[row].bool()}
            labels = {"facts": facts, "labels": label}
            episodes[row].append({k: torch.tensor(v) for k, v in step.items()} | before | labels)
        if not taught:
            tokens = model.encode(frames.movedim(-1, 1), None)
            deter, stoch, _ = observe(model, deter, stoch, action, tokens, torch.tensor([False]))
            wanted = policy(model, deter, stoch)
        action = perturbed(wanted, noise, model.discrete)
        going = [row for row, step in steps.items() if not (step[2] or step[3])]
        if not (steps := {row: pool[row].step(action[row].numpy()) for row in going}):
            break
    return [{k: torch.stack([step[k] for step in each]) for k in each[0]} for each in episodes]


def two_hot_loss(logits: Tensor, target: Tensor) -> Tensor:
    bins = torch.linspace(-BIN_LIMIT, BIN_LIMIT, logits.shape[-1])
    share = (1 - (symlog(target.detach())[..., None] - bins).abs() / (bins[1] - bins[0])).relu()
    return -(share * logits.log_softmax(-1)).sum(-1).mean()


def critic_loss(model: Dreamer, logits: Tensor, rewards: Tensor, alive: Tensor) -> Tensor:
    """Along the first axis. `rewards` and `alive` are those of arriving at each step."""
    values = model.decode(logits.detach())
    returns = [values[-1]]
    for t in range(len(values) - 1, 0, -1):
        later = (1 - LAMBDA) * values[t] + LAMBDA * returns[-1]
        returns.append(rewards[t] + (1 - 1 / HORIZON) * alive[t] * later)
    return two_hot_loss(logits[:-1], torch.stack(returns[:0:-1]))


def dream_loss(model: Dreamer, deter: Tensor, stoch: Tensor) -> Tensor:
    with torch.no_grad():
        path = [(deter.detach(), stoch.detach())]
        for _ in range(DREAM):
            action = perturbed(policy(model, *path[-1]), 0.1 * (not model.discrete), model.discrete)
            deter = model.cell(*path[-1], action).float()
            path.append((deter, draw(model.prior(deter))))
        latent = [torch.stack(part) for part in zip(*path, strict=True)]
        rewards = model.decode(model.head("reward", *latent))
        alive = model.head("cont", *latent)[..., 0].sigmoid()
    return critic_loss(model, model.head("value", *latent), rewards, alive)


def divergence(logits: Tensor, other: Tensor) -> Tensor:
    """KL, free below one nat."""
    p, q = (
        0.99 * x.unflatten(-1, (-1, CLASSES)).softmax(-1) + 0.01 / CLASSES for x in (logits, other)
    )
    return (p * (p.log() - q.log())).sum((-1, -2)).clamp_min(1).mean()


def lesson_loss(
    model: Dreamer, probes: nn.ModuleList, batch: dict[str, Tensor], tokens: Tensor, *path: Tensor
) -> tuple[Tensor, Tensor]:
    """The whole loss, and the actor's part of it."""
    deter, stoch, posterior = path
    output, prior = model.head("actor", deter, stoch), model.prior(deter)
    if model.discrete:
        copying = F.kl_div(output.log_softmax(-1), batch["labels"], reduction="none").sum(-1).mean()
    else:
        mean, std = model.gaussian(output)
        copying = 4 * F.smooth_l1_loss(mean, batch["labels"], beta=0.3) + 0.1 * std.mean()
    readings = probes[0](torch.cat([deter, stoch], -1)), probes[1](tokens)
    reading = sum(F.smooth_l1_loss(r.float(), batch["facts"], beta=0.3) for r in readings)
    alive = 1.0 * ~batch["terminal"]
    total = (
        copying
        + 1.5 * reading
        + 0.1 * divergence(posterior.detach(), prior)
        + 0.01 * divergence(posterior, prior.detach())
        + 0.5 * two_hot_loss(model.head("reward", deter, stoch), batch["rewards"])
        + F.binary_cross_entropy_with_logits(model.head("cont", deter, stoch)[..., 0], alive)
        + 0.2
        * critic_loss(
            model, model.head("value", deter, stoch), batch["rewards"], alive * ~batch["first"]
        )
    )
    return total, copying


def train_student(
    model: Dreamer, settings: envs.EnvSettings, tutor: Tutor, lessons: Lessons, file: Path
) -> None:
    torch.manual_seed(0)
    torch.set_flush_denormal(True)
    pool, replay = [envs.make(settings) for _ in range(ENVS)], Replay()
    pool[0].reset(seed=training_seed(0))
    facts = len(tutor(pool[0], True)[0])
    seen = model.encode(torch.zeros(1, 3, 64, 64), None).shape[1]
    probes = nn.ModuleList([network(model.deter + model.stoch, facts, 1), nn.Linear(seen, facts)])
    both = nn.ModuleList([model.requires_grad_(True), probes])
    optimiser = Muon(both, 3e-3)
    encode, step, lesson = (
        torch.compile(f, dynamic=False) for f in (model.encode, observe, lesson_loss)
    )
    for number in resumable(lessons.rounds, file, both=both, optimiser=optimiser, replay=replay):
        batches = range(lessons.episodes * (1 if number else 2) // ENVS)
        new = [
            e
            for n in batches
            for e in gather(pool, model, tutor, lessons, 1000 * number + n, not number)
        ]
        replay.extend(**{name: torch.cat([episode[name] for episode in new]) for name in new[0]})
        score = np.mean([e["rewards"].sum() for n, e in enumerate(new) if n % ENVS < ENVS // 2])
        log.info(
            "student round %d: return %.1f, %d frames", number + 1, score, len(replay["first"])
        )
        centre, scale, losses = replay["facts"].mean(0), replay["facts"].std(0).clamp_min(0.25), []
        for update in range(UPDATES):
            starts = (len(replay["first"]) - LENGTH) * torch.rand(BATCH) ** 0.7  # newer ones more
            at = starts.long() + torch.arange(LENGTH)[:, None]
            batch = {name: rows[at] for name, rows in replay.items()}
            batch["facts"] = (batch["facts"] - centre) / scale
            with reduced_precision():
                tokens = encode(batch["frames"].flatten(0, 1).movedim(-1, 1), None).unflatten(
                    0, at.shape
                )
                state, steps = (
                    (
                        batch["deter"][0].requires_grad_(),
                        batch["stoch"][0].float().requires_grad_(),
                    ),
                    [],
                )
                for inputs in zip(batch["actions"], tokens, batch["first"], strict=True):
                    steps.append(step(model, *state, *inputs))
                    state = steps[-1][:2]
                deter, stoch, logits = map(torch.stack, zip(*steps, strict=True))
                loss, copying = lesson(model, probes, batch, tokens, deter, stoch, logits)
                if update % 4 == 0:
                    loss = loss + 0.2 * dream_loss(
                        model, deter[-2:].flatten(0, 1), stoch[-2:].flatten(0, 1)
                    )
            # The next batch that starts here goes on from these states, as upstream's replay does.
            replay["deter"][at + 1], replay["stoch"][at + 1] = deter.detach(), stoch.detach() > 0.5
            done = (number + update / UPDATES) / lessons.rounds
            losses.append((optimiser.descend(loss, done), copying.item()))
        log.info(
            "student round %d: loss %.3f, of which the actor's %.3f",
            number + 1,
            *np.mean(losses, 0),
        )
    model.requires_grad_(False)
