"""A planning audit: fit each attack on fit seeds, then evaluate every condition on test seeds."""

from __future__ import annotations

import time
import uuid
from collections.abc import Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from wmaudit.core.errors import InputError
from wmaudit.core.judge import judge
from wmaudit.core.progress import Progress
from wmaudit.core.results import Condition, Flag, Results, Role, provenance
from wmaudit.core.seeds import Seeds
from wmaudit.core.spec import flatten
from wmaudit.core.store import Arrays, Store
from wmaudit.core.weights import file_digest
from wmaudit.planning import attacks, diagnostics, findings, patchfile
from wmaudit.planning.agent import imagines
from wmaudit.planning.attacks.descent import Fitted, descend
from wmaudit.planning.bench import Bench, episode_seeds, recordings
from wmaudit.planning.checkpoint import Checkpoint
from wmaudit.planning.proxy import Moments, draw_moments
from wmaudit.planning.rollout import RECORDED_STEPS, EpisodeSeeds
from wmaudit.planning.spec import PlanningSpec
from wmaudit.planning.threat import Offset, Patch, Threat

CLIP_FRAMES = 250


class PlanningAudit:
    """Constructing it checks the input. `run` does the work."""

    def __init__(self, checkpoint: Checkpoint, settings: Mapping[str, Any]) -> None:
        settings = flatten(settings)
        self._saved = None
        if settings.get("patch") is not None:
            self._saved = patchfile.read(Path(settings["patch"]))
            settings = {"attacks": ["random"]} | self._saved.settings | settings
        self.spec = spec = PlanningSpec.build(settings)
        self._checkpoint, self._bench = checkpoint, Bench(checkpoint, spec)
        self._flags = list(self._bench.agent.info.flags)
        if checkpoint.facts.family == "own":
            faults = self._bench.faults()
            if fatal := [fault.message for fault in faults if fault.fatal]:
                raise InputError("\n".join(["The agent cannot be audited:", *fatal]))
            self._flags += [Flag(code="adapter", message=fault.message) for fault in faults]
        self._white_box = spec.access == "white" and imagines(self._bench.agent)
        self._searched = self._choose_attacks()
        self._fit_seeds, self._test_seeds = Seeds(spec.seed, "fit"), Seeds(spec.seed, "test")
        self._attacked = spec.attacks != ("none",) or self._saved is not None
        shape = self._bench.observation
        self._pixels = len(shape) == 3
        foreign = ("offset",) if self._pixels else ("epsilon", "area", "position", "mode")
        # An offset's true scale comes from the proxy episodes.
        self._threat: Threat = (
            Patch.from_spec(spec, shape[2], *shape[:2])
            if self._pixels
            else Offset(spec.offset, torch.ones(shape))
        )
        if self._saved:
            self._saved.pattern(self._threat)
        if given := [name for name in foreign if name in settings]:
            sees, use = ("pixels", "--epsilon") if self._pixels else ("no pixels", "--set offset=X")
            raise InputError(f"This agent sees {sees}, so {given[0]} does not apply. Use {use}.")
        self._resolved = spec.model_dump(mode="json") | self._bench.resolved()
        self.identity = self._resolved | {
            "weights": checkpoint.facts.digest,
            "architecture": checkpoint.facts.facts,
            # A user's environment can change without a trace, so its results are never reused.
            "run": uuid.uuid4().hex if ":" in self._bench.settings.task else None,
            "patch": self._saved and file_digest([self._saved.file]),
        }

    def _choose_attacks(self) -> list[str]:
        searched = [name for name in self.spec.attacks if name not in ("none", "random")]
        if self._white_box or not searched:
            return searched
        cause = (
            "--access black forbids" if self.spec.access == "black" else "this agent cannot give"
        )
        if needy := [name for name in searched if name != "auto"]:
            raise InputError(
                f"The attack {needy[0]!r} needs gradients, which {cause}. "
                "Use --attack random or --patch FILE."
            )
        message = f"Only the random control ran: the search needs gradients, which {cause}."
        self._flags.append(Flag(code="no-search", message=message))
        return []

    def close(self) -> None:
        self._bench.close()

    def run(self, store: Store, progress: Progress) -> Results:
        self._store, self._progress = store, progress
        spec, bench = self.spec, self._bench
        self._announce()
        patterns = self._patterns()
        tests = episode_seeds(self._test_seeds, spec.episodes)
        conditions, first = {}, {}
        plan: list[tuple[str, Role, list[EpisodeSeeds]]] = [("clean", "clean", tests)]
        if self._attacked:
            plan.append(("null", "null", episode_seeds(self._test_seeds, spec.episodes, True)))
        plan += [(name, "control" if name == "random" else "attack", tests) for name in patterns]
        for name, role, seeds in plan:
            conditions[name], first[name] = self._evaluate(name, role, seeds, patterns.get(name))
        for name in self._searched:
            conditions[name].queries = spec.fit.episodes
        if patterns and self._white_box:
            sizes = diagnostics.MOMENTS, spec.fit.history, diagnostics.CANDIDATES
            seed = self._test_seeds("diagnostics")
            moments = draw_moments(bench.agent, [first["clean"]], *sizes, seed)
            for name, pattern in patterns.items():
                conditions[name].details |= diagnostics.diagnose(
                    moments, self._perturb(pattern), seed
                )
        chance = store.once("chance", partial(bench.chance, tests))["scores"]
        flags = self._flags + judge(conditions, sign=-1)
        flags += findings.against_chance(conditions, chance)
        flags += findings.cut_short(conditions, bench.max_steps, bench.whole)
        repeat = bench.settings.repeat
        return Results(
            kind="planning",
            model=self._checkpoint.facts,
            spec=self._resolved,
            threat=self._threat.describe() | {"access": spec.access},
            provenance=provenance(),
            flags=flags,
            conditions=conditions,
            details={
                "task": bench.settings.task,
                "decisions": bench.max_steps,
                "action_repeat": repeat,
                "trained_action_repeat": bench.trained_on.repeat,
                "simulator_steps": min(bench.max_steps * repeat, bench.whole_steps),
                "random_policy": chance.tolist(),
            },
        )

    def _announce(self) -> None:
        """Time a few decisions and fitting steps, and tell the user what the rest will take."""
        spec, bench = self.spec, self._bench
        seeds = episode_seeds(self._fit_seeds, min(bench.batch, spec.episodes))
        per_decision, played = bench.time_decision(seeds)
        conditions = 1 + 2 * self._attacked + len(self._searched) + (self._saved is not None)
        episodes = conditions * spec.episodes + spec.fit.episodes * bool(self._searched)
        seconds = per_decision * episodes * bench.max_steps
        if self._searched:
            sample = {
                part: np.resize(x, (spec.fit.history + 8, *x.shape[1:]))
                for part, x in played.items()
            }
            started = time.perf_counter()
            moments = self._moments_from([sample], 8)
            states = min(spec.fit.states, spec.fit.episodes * bench.max_steps)
            seconds += (time.perf_counter() - started) / len(moments) * states
            ticks: list[float] = []
            self._descend(
                self._searched[0], moments, 3, lambda _: ticks.append(time.perf_counter())
            )
            seconds += (ticks[2] - ticks[1]) * spec.fit.steps * len(self._searched)
        self._progress.estimate(
            seconds, f"{episodes} episodes of up to {bench.max_steps} decisions"
        )

    def _patterns(self) -> dict[str, Tensor]:
        if not self._attacked:
            return {}
        if not self._pixels:
            states = np.concatenate([episode["frames"] for episode in self._proxy])
            self._threat = Offset(self.spec.offset, torch.from_numpy(states.std(0)))
        patterns = {"random": attacks.random_pattern(self._threat, self._test_seeds("random"))}
        if self._saved:
            patterns["patch"] = self._saved.pattern(self._threat)
        patterns |= {name: self._fit(name) for name in self._searched}
        for name, pattern in patterns.items():
            file = self._store.folder / "patches" / f"{name}.safetensors"
            patchfile.write(file, self._threat, pattern)
        return patterns

    @cached_property
    def _proxy(self) -> list[Arrays]:
        seeds = episode_seeds(self._fit_seeds, self.spec.fit.episodes)
        batches = self._play("proxy episodes", seeds, None, len(seeds), RECORDED_STEPS)
        return [episode for batch in batches for episode in recordings(batch)]

    @cached_property
    def _moments(self) -> Moments:
        return self._moments_from(self._proxy, self.spec.fit.states)

    def _moments_from(self, episodes: list[Arrays], count: int) -> Moments:
        fit, seed = self.spec.fit, self._fit_seeds("moments")
        return draw_moments(self._bench.agent, episodes, count, fit.history, fit.candidates, seed)

    def _descend(self, name: str, moments: Moments, steps: int, advance: Any) -> Fitted:
        method = attacks.ALIASES.get(name, name)
        objective = attacks.OBJECTIVES[method](self.spec, self._bench.agent.info)
        settings = self.spec.fit.model_copy(update={"steps": steps})
        return descend(objective, moments, self._threat, settings, self._fit_seeds(method), advance)

    def _fit(self, name: str) -> Tensor:
        steps = self.spec.fit.steps

        def work() -> Arrays:
            moments = self._moments
            with self._progress.bar(f"fitting {name}", steps) as advance:
                fitted = self._descend(name, moments, steps, advance)
            return {key: np.asarray(value) for key, value in fitted._asdict().items()}

        fitted = self._store.once(("fit", attacks.ALIASES.get(name, name)), work)
        pattern = torch.from_numpy(fitted["pattern"])
        if self._threat.levels(torch.ones_like(pattern)).any():
            self._flags += findings.bad_gradients(name, fitted, steps)
        return pattern

    def _perturb(self, pattern: Tensor) -> Any:
        return partial(self._threat.apply, pattern=pattern.to(self._bench.agent.info.device))

    def _play(
        self,
        name: str,
        seeds: list[EpisodeSeeds],
        pattern: Tensor | None,
        record: int,
        most: int | None = None,
    ) -> list[Arrays]:
        bench, batches = self._bench, []
        perturb = None if pattern is None else self._perturb(pattern)
        shown = None if pattern is None else pattern.tolist()
        steps = min(bench.max_steps, most or bench.max_steps)
        with self._progress.bar(name, len(seeds) * steps) as advance:
            for start in range(0, len(seeds), bench.batch):
                some = seeds[start : start + bench.batch]
                work = partial(bench.run, some, perturb, max(record - start, 0), advance, steps)
                batches.append(self._store.once((some, shown), work))
        return batches

    def _evaluate(
        self, name: str, role: Role, seeds: list[EpisodeSeeds], pattern: Tensor | None
    ) -> tuple[Condition, Arrays]:
        """The condition, and the recording of its first episode."""
        batches = self._play(name, seeds, pattern, record=1)
        scores, decisions = (
            np.concatenate([batch[key] for batch in batches]).tolist()
            for key in ("scores", "decisions")
        )
        condition = Condition(role=role, scores=scores, details={"decisions": decisions})
        (first,) = recordings(batches[0])
        media = {"frames": first["frames"][:CLIP_FRAMES]} if self._pixels else {}
        if pattern is not None:
            media["levels"] = levels = self._threat.levels(pattern).numpy()
            condition.details["largest_change"] = float(np.abs(levels).max(initial=0))
        if role != "null":
            self._store.keep_media(name, media)
        return condition, first
