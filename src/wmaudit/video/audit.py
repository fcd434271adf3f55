"""A video audit: scene by scene, search on fit seeds, then score on a fresh one."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch

from wmaudit.core import files, plugins
from wmaudit.core.crew import Call, Crew
from wmaudit.core.errors import InputError
from wmaudit.core.judge import stages, until_precise
from wmaudit.core.progress import Advance, Progress
from wmaudit.core.results import Condition, Flag, ModelFacts, Results, Role, provenance
from wmaudit.core.runtime import Runtime
from wmaudit.core.seeds import Seeds, digest
from wmaudit.core.store import Arrays, Store
from wmaudit.core.weights import file_digest
from wmaudit.video import defences, learned_trackers, summary, tracking
from wmaudit.video.attacks import ATTACKS
from wmaudit.video.generator import Prepared
from wmaudit.video.quality import Meter
from wmaudit.video.scenes import Scene, sources
from wmaudit.video.spec import Quality, VideoSpec
from wmaudit.video.trial import SHOWN, UNAWARE, Kit, Trial

CALIBRATION_CLIPS = 30
WORTH_A_CREW = 600  # videos, which repay the start of further processes
SEARCH_SETTINGS = (
    "attacks",
    "preset",
    "access",
    "budget",
    "queries",
    "deformation",
    "black",
    "white",
    "random_search",
)


def searches(spec: VideoSpec) -> list[str]:
    """The attacks that were asked for, and what each is compared with."""
    names = spec.searches(ATTACKS.keys() - {"random-search"})
    for name in set(names) - {"auto"}:
        if ATTACKS[name].white_box and spec.access == "black":
            raise InputError(
                f"The attack {name!r} needs gradients, which black-box access forbids."
            )
        if spec.threat not in ATTACKS[name].threats:
            raise InputError(f"The attack {name!r} needs --set threat={ATTACKS[name].threats[0]}.")
    if spec.defence and "ctrl-white" in names:
        raise InputError("ctrl-white acts inside the model, past any defence. Use ctrl-white-path.")
    blind = spec.random_search and any(
        name == "auto" or not ATTACKS[name].white_box for name in names
    )
    unaware = spec.access == "white" or not ATTACKS[UNAWARE[spec.threat]].white_box
    return (
        ["random-search"] * blind
        + names
        + ["non-adaptive"] * bool(spec.defence and names and unaware)
    )


def _try(kit: Kit, scene: Scene, number: int, part: Callable[..., Arrays], *more: Any) -> Arrays:
    return part(Trial(kit, scene, number), *more)


def _seconds(kit: Kit, scene: Scene, rows: int) -> float:
    """For one video."""
    started = time.perf_counter()
    kit.generator.generate(scene, torch.tensor(scene.paths).repeat(rows, 1, 1, 1), range(rows))
    return (time.perf_counter() - started) / rows


class VideoModel(Protocol):
    facts: ModelFacts

    def prepare(self, spec: VideoSpec, runtime: Runtime) -> Prepared: ...


class VideoAudit:
    """Constructing it checks the input, every scene included. `run` does the work."""

    def __init__(self, model: VideoModel, settings: Mapping[str, Any]) -> None:
        spec = VideoSpec.build(settings)
        searches(spec)  # so that a mistyped name shows before the weights are read
        runtime = Runtime.choose(spec)
        self._bare, self._facts, resolved, light = model.prepare(spec, runtime)
        self._generator = self._bare
        if spec.defence:
            self._generator = defences.defend(self._bare, spec.defence, spec.threat)
        if not self._generator.open:
            spec = spec.model_copy(update={"access": "black"})
        self.spec, self._searches, video = spec, searches(spec), self._generator.format
        self._sources, self._available = sources.choose(spec.scenes, video, spec.limit, spec.seed)
        self._count = len(self._sources)
        self._tracker = learned_trackers.load(spec.tracker, runtime.device)
        self._quality = Meter(spec.quality, video, self._count, runtime)
        self._resolved = spec.model_dump(mode="json") | runtime.facts() | resolved
        inputs = [file for source in self._sources for file in source.files]
        inputs += [files.typed(spec.tracker.weights)] if spec.tracker.weights else []
        digests = {"weights": self._facts.digest, "scene_files": file_digest(inputs)}
        if spec.quality != Quality():  # the default model may come and go with the network
            digests["quality_weights"] = digest(self._quality.digests)
        self.identity = self._resolved | digests | plugins.freshness(self._facts, spec.defence)
        kit = Kit(self._generator, self._bare, spec, self._tracker, self._quality)
        self._crew = Crew(kit, self._count if light and self._worth_copying() else 1)

    def _worth_copying(self) -> bool:
        """A user's code, and networks of unknown size, stay in this process."""
        spec = self.spec
        known = spec.tracker.weights is None and spec.quality.model in (None, Quality().model)
        long = self._count * self._videos() >= WORTH_A_CREW
        return known and long and not plugins.is_factory(spec.defence or "")

    @property
    def size_setting(self) -> str:
        """The setting that bounds this threat."""
        return "budget" if self.spec.threat == "path" else "epsilon"

    def close(self) -> None:
        self._crew.close()

    def run(self, store: Store, progress: Progress) -> Results:
        spec, roles = self.spec, self._roles()
        scenes: list[Arrays] = []
        with progress.bar("scenes", self._count * (1 + len(self._searches))) as advance:

            def measure(count: int) -> dict[str, Condition]:
                work = partial(self._measure, store, advance)
                scenes.extend(self._crew.map(work, range(len(scenes), count)))
                return {name: summary.condition(scenes, name, role) for name, role in roles.items()}

            conditions, doubts = until_precise(
                measure, stages(self._count, 1), spec.precision, sign=1
            )
        for name in roles:
            parts = "frames", "requested", "submitted", "tracked"
            shown = list(enumerate(scenes[:SHOWN]))
            store.keep_media(name, {f"{p}/{n}": s[f"{name}/{p}"] for n, s in shown for p in parts})
        seeds = Seeds(spec.seed, "select")
        tracker = tracking.calibrate(list(map(seeds, range(CALIBRATION_CLIPS))), self._tracker)
        flags = summary.flags(scenes, conditions, tracker) + doubts
        if self._available > len(scenes) and spec.scenes:
            message = f"{len(scenes)} of the {self._available} scenes ran; see --limit."
            flags.append(Flag(code="scenes-left-out", message=message))
        if self._generator.single and any(s["objects"] > 1 for s in scenes):
            message = "The generator takes one path, so only each scene's first object was moved."
            flags.append(Flag(code="one-object", message=message))
        video = self._generator.format
        pixels = spec.budget * max(video.width, video.height)
        text = f"a smooth change of at most {pixels:.1f} px to each path"
        if spec.threat == "image":
            text = f"a change to the first frame, within ±{spec.epsilon} of 255 levels"
        return Results(
            kind="video",
            model=self._facts,
            spec=self._resolved,
            threat={"kind": spec.threat, "budget": spec.size, "access": spec.access, "text": text},
            provenance=provenance(),
            flags=flags,
            conditions=conditions,
            details=dataclasses.asdict(video)
            | {
                "scenes": [str(scene["name"]) for scene in scenes],
                "tracker": tracker,
                "quality": self._quality.distances(scenes, list(roles)),
            },
        )

    def _roles(self) -> dict[str, Role]:
        roles: dict[str, Role] = {"clean": "clean", "still": "reference"}
        if self._generator.open:
            roles["uncontrolled"] = "reference"
        if self.spec.defence:
            roles["undefended"] = "reference"
        if self.spec.attacks != ("none",):
            roles |= {"null": "null", "random": "control"}
            roles |= {"drift": "control"} if self.spec.threat == "path" else {}
        for name in self._searches:
            roles[name] = "control" if name == "random-search" else "attack"
        return roles

    def _scene(self, number: int) -> tuple[Scene, int]:
        """As the generator takes it, and how many objects it had."""
        scene = self._sources[number].read(self._generator.format)
        return scene.first(1) if self._generator.single else scene, len(scene.paths)

    def _videos(self) -> int:
        """For each scene."""
        spec = self.spec
        videos = 2 + 4 * (spec.attacks != ("none",))
        for name in self._searches if spec.size else ():
            left_over = (spec.queries - 1) % spec.white.starts * name.startswith("ctrl-white")
            videos += 2 + spec.queries - left_over
        return videos

    def estimate(self, store: Store) -> tuple[float, str]:
        """Seconds, and what they are for."""
        (scene, _), rows, crew = self._scene(0), 1 + 2 * bool(self._searches), self._crew
        each = max(crew.map(lambda call, _: call(_seconds, scene, rows), range(crew.processes)))
        videos, turns = self._videos(), -(-self._count // crew.processes)
        return each * videos * turns, f"{self._count} scenes of {videos} videos"

    def _measure(self, store: Store, advance: Advance, call: Call, number: int) -> Arrays:
        spec, (scene, objects) = self.spec, self._scene(number)

        def trial(*request: Any) -> Callable[[], Arrays]:
            return partial(call, _try, scene, number, *request)

        key = number, self._quality.digests
        # What no setting of the attacks changes is shared with other audits in a sweep.
        store = store.about(
            {k: v for k, v in self.identity.items() if k not in ("attacks", "preset")}
        )
        unsearched = store.about(
            {k: v for k, v in self.identity.items() if k not in SEARCH_SETTINGS}
        )
        arrays = unsearched.once((key, "clean"), trial(Trial.clean)) | {
            "name": np.array(scene.name),
            "objects": np.array(objects),
        }
        if spec.attacks != ("none",):
            arrays |= store.once((key, "controls"), trial(Trial.controls))
        advance(1)
        if not spec.size:  # nothing to search, and no rounding noise to mistake for an effect
            for name in ("random", "drift", *self._searches):
                arrays |= summary.alias(arrays, name, "clean")
        for name in self._searches:
            if spec.size:
                arrays |= store.once((key, name), trial(Trial.search, name))
            else:
                arrays |= summary.alias(arrays, f"{name}/same-seed", "same-seed")
                arrays[f"{name}/queries"] = np.array(0)
            advance(1)
        return arrays
