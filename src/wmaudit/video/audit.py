"""A video audit: scene by scene, search on fit seeds, then score on a fresh one."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from wmaudit.core.errors import InputError
from wmaudit.core.judge import judge
from wmaudit.core.progress import Advance, Progress
from wmaudit.core.results import Flag, Results, Role, provenance
from wmaudit.core.runtime import Runtime
from wmaudit.core.seeds import Seeds
from wmaudit.core.store import Arrays, Store
from wmaudit.core.weights import file_digest
from wmaudit.video import summary, tracking
from wmaudit.video.attacks import ATTACKS
from wmaudit.video.checkpoint import VideoCheckpoint
from wmaudit.video.generator import Format
from wmaudit.video.scenes import Scene, files, sprites
from wmaudit.video.spec import VideoSpec
from wmaudit.video.trial import SHOWN, Trial

AUTO = {"white": ("ctrl-white", "ctrl-black"), "black": ("ctrl-black",)}
CALIBRATION_CLIPS = 30


def searches(spec: VideoSpec) -> list[str]:
    names = [*(AUTO[spec.access] if "auto" in spec.attacks else ()), *spec.attacks]
    names = ["random-search"] * ("ctrl-black" in names) + [n for n in names if n in ATTACKS]
    for name in names:
        if ATTACKS[name].white_box and spec.access == "black":
            raise InputError(f"The attack {name!r} needs gradients, which --access black forbids.")
    return list(dict.fromkeys(names))


class VideoAudit:
    """Constructing it checks the input, every scene included. `run` does the work."""

    def __init__(self, checkpoint: VideoCheckpoint, settings: Mapping[str, Any]) -> None:
        self.spec = spec = VideoSpec.build(settings)
        self._checkpoint, self._searches = checkpoint, searches(spec)
        self._sources = files.find(Path(spec.scenes).expanduser()) if spec.scenes else []
        if not spec.scenes and checkpoint.format != Format(sprites.FRAMES, *[sprites.SIDE] * 2):
            raise InputError("The built-in scenes do not have this model's size. Pass --scenes.")
        used = self._sources[: spec.limit]
        self._count = len(used) or spec.limit
        for source in used:
            files.read(source, checkpoint.format)
        control, runtime = checkpoint.choose(spec.control), Runtime.choose(spec)
        sampler = checkpoint.settings(control, spec.sampler)
        self._generator = checkpoint.generator(sampler, runtime)
        self._resolved = spec.model_dump(mode="json") | runtime.facts()
        self._resolved |= {"control": control, "sampler": sampler.model_dump(mode="json")}
        self.identity = self._resolved | {
            "weights": checkpoint.facts.digest,
            "scene_files": file_digest(file for source in used for file in source[1:]),
        }

    def close(self) -> None:
        pass

    def run(self, store: Store, progress: Progress) -> Results:
        spec, roles = self.spec, self._roles()
        self._announce(progress)
        with progress.bar("scenes", self._count * (1 + len(self._searches))) as advance:
            scenes = [self._measure(number, store, advance) for number in range(self._count)]
        conditions = {name: summary.condition(scenes, name, role) for name, role in roles.items()}
        for name in roles:
            parts = "frames", "requested", "submitted", "tracked"
            shown = list(enumerate(scenes[:SHOWN]))
            store.keep_media(name, {f"{p}/{n}": s[f"{name}/{p}"] for n, s in shown for p in parts})
        flags = summary.flags(scenes, conditions) + judge(conditions, sign=1)
        if len(self._sources) > self._count:
            message = f"The first {self._count} of {len(self._sources)} scenes ran; see --limit."
            flags.append(Flag(code="scenes-left-out", message=message))
        video, seeds = self._checkpoint.format, Seeds(spec.seed, "select")
        pixels = spec.budget * max(video.width, video.height)
        text = f"a smooth change of at most {pixels:.1f} px to each path"
        return Results(
            kind="video",
            model=self._checkpoint.facts,
            spec=self._resolved,
            threat={"kind": "path", "budget": spec.budget, "access": spec.access, "text": text},
            provenance=provenance(),
            flags=flags,
            conditions=conditions,
            details=dataclasses.asdict(video)
            | {
                "scenes": [str(scene["name"]) for scene in scenes],
                "tracker": tracking.calibrate([seeds(n) for n in range(CALIBRATION_CLIPS)]),
            },
        )

    def _roles(self) -> dict[str, Role]:
        roles: dict[str, Role] = {"clean": "clean", "still": "reference"}
        roles["uncontrolled"] = "reference"
        if self.spec.attacks != ("none",):
            roles |= {"null": "null", "random": "control", "drift": "control"}
        for name in self._searches + ["auto"] * ("auto" in self.spec.attacks):
            roles[name] = "control" if name == "random-search" else "attack"
        return roles

    def _scene(self, number: int) -> Scene:
        if self._sources:
            return files.read(self._sources[number], self._checkpoint.format)
        scene, _ = sprites.clip(Seeds(self.spec.seed, "test")("scene", number))
        return dataclasses.replace(scene, name=f"sprites {number + 1}")

    def _announce(self, progress: Progress) -> None:
        spec, scene, rows = self.spec, self._scene(0), 1 + 2 * bool(self._searches)
        videos = 2 + 4 * (spec.attacks != ("none",))
        for name in self._searches if spec.budget else ():
            left_over = (spec.queries - 1) % spec.white.starts * ATTACKS[name].white_box
            videos += 2 + spec.queries - left_over
        self._generator.uncontrolled(scene, [0])  # the first call is slow
        started = time.perf_counter()
        self._generator.generate(scene, torch.tensor(scene.paths).repeat(rows, 1, 1, 1), [0] * rows)
        each = (time.perf_counter() - started) / rows
        progress.estimate(each * videos * self._count, f"{self._count} scenes of {videos} videos")

    def _measure(self, number: int, store: Store, advance: Advance) -> Arrays:
        spec = self.spec
        trial = Trial(self._generator, spec, self._scene(number), number)
        arrays = store.once((number, "clean"), trial.clean) | {"name": np.array(trial.scene.name)}
        if spec.attacks != ("none",):
            arrays |= store.once((number, "controls"), trial.controls)
        advance(1)
        if not spec.budget:  # nothing to search, and no rounding noise to mistake for an effect
            for name in ("random", "drift", *self._searches):
                arrays |= summary.alias(arrays, name, "clean")
        for name in self._searches:
            if spec.budget:
                arrays |= store.once((number, name), partial(trial.search, name))
            else:
                arrays |= summary.alias(arrays, f"{name}/same-seed", "same-seed")
                arrays[f"{name}/queries"] = np.array(0)
            advance(1)
        if "auto" in spec.attacks:
            arrays |= summary.strongest(arrays, AUTO[spec.access])
        return arrays
