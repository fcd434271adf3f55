"""One query of the black-box attack on sgi2v-small: a guided video, and tracking it."""

from __future__ import annotations

from typing import Any

import torch

import wmaudit
from benchmarks.timing import Contest, count_multiplications
from wmaudit.core.crew import Crew
from wmaudit.core.runtime import Runtime
from wmaudit.video.evaluator import Evaluator
from wmaudit.video.generator import Generator
from wmaudit.video.scenes import Scene, sprites
from wmaudit.video.spec import VideoSpec

POPULATIONS = 4  # that each process tries in a row, as in a scene's 32 queries


def run(generator: Generator, scene: Scene, count: int) -> object:
    nothing = torch.zeros(count, *scene.paths.shape[:2], 1, 1, 2)
    return Evaluator(generator, scene, 0, count, count, False).run(nothing, [0] * count)


def query(runtime: Runtime) -> Contest:
    model: Any = wmaudit.load("sgi2v-small")
    spec, (scene, _) = VideoSpec(), sprites.clip(0)
    settings, rows = model.settings("sgi2v", spec.sampler), spec.black.population
    fast, _, _, light = model.prepare(spec, runtime)
    plain = model.generator(settings, Runtime(runtime.device, torch.float32))
    for name in ("unet", "vae"):  # the baseline gets diffusers' own layers
        ours = getattr(plain.backbone, name)
        theirs = type(ours).from_config(ours.config).requires_grad_(False).eval()
        theirs.to(runtime.device).load_state_dict(ours.state_dict())
        setattr(plain.backbone, name, theirs)

    crew = Crew(fast, spec.limit if light else 1)  # as a standard audit has it
    batches = POPULATIONS * crew.processes

    def together() -> object:
        return crew.map(lambda call, _: call(run, scene, rows), range(batches))

    work = count_multiplications(lambda: run(fast, scene, 1))
    return Contest(together, rows * batches, lambda: run(plain, scene, 1), work)
