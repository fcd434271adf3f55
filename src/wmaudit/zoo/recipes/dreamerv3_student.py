"""A DreamerV3 network learns from pixels: first from a tutor's episodes, then from its own."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from wmaudit.core.seeds import training_seed
from wmaudit.planning import envs
from wmaudit.planning.envs.base import Env
from wmaudit.planning.models.dreamerv3.network import Dreamer
from wmaudit.zoo.recipes.dreamerv3_losses import (
    Kernels,
    batch_loss,
    dream_loss,
    lesson_loss,
    observe,
    perturbed,
)
from wmaudit.zoo.recipes.muon import Muon, reduced_precision
from wmaudit.zoo.recipes.progress import Replay, resumable
from wmaudit.zoo.recipes.teacher import network
from wmaudit.zoo.recipes.tutors import Tutor

log = logging.getLogger(__name__)

ENVS, BATCH, LENGTH, UPDATES = 8, 24, 10, 600


@dataclass(frozen=True)
class Lessons:
    rounds: int
    episodes: int  # of a round; the first has twice as many
    decisions: int  # after which an episode is cut
    noise: float  # the most: a standard deviation, or the chance of a random discrete action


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
            wanted = model.policy(deter, stoch)
        action = perturbed(wanted, noise, model.discrete)
        going = [row for row, step in steps.items() if not (step[2] or step[3])]
        if not (steps := {row: pool[row].step(action[row].numpy()) for row in going}):
            break
    return [{k: torch.stack([step[k] for step in each]) for k in each[0]} for each in episodes]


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
    compiled = partial(torch.compile, dynamic=False)
    kernels = Kernels(compiled(model.encode), compiled(observe), compiled(lesson_loss))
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
                loss, copying, deter, stoch = batch_loss(model, probes, kernels, batch)
                if update % 4 == 0:
                    ends = (x[-2:].flatten(0, 1) for x in (deter, stoch))
                    loss = loss + 0.2 * dream_loss(model, *ends)
            # The next batch that starts here goes on from these states, as upstream's replay does.
            # One sequence at a time, since threads would race where two overlap.
            for row, after in enumerate(at.T + 1):
                replay["deter"][after] = deter[:, row].detach()
                replay["stoch"][after] = stoch[:, row].detach() > 0.5
            done = (number + update / UPDATES) / lessons.rounds
            losses.append((optimiser.descend(loss, done), copying.item()))
        log.info(
            "student round %d: loss %.3f, of which the actor's %.3f",
            number + 1,
            *np.mean(losses, 0),
        )
    model.requires_grad_(False)
