"""A planning audit: search on fit and select seeds, then evaluate every condition on test seeds."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from wmaudit.core import files
from wmaudit.core.errors import InputError
from wmaudit.core.judge import stages, until_precise
from wmaudit.core.progress import Progress
from wmaudit.core.results import Condition, Flag, Results, Role, provenance
from wmaudit.core.seeds import Seeds
from wmaudit.core.spec import flatten
from wmaudit.core.store import Arrays, Store
from wmaudit.core.weights import file_digest
from wmaudit.planning import diagnostics, estimate, findings, patchfile
from wmaudit.planning.agent import imagines
from wmaudit.planning.attacks import auto, blocks, random_pattern
from wmaudit.planning.attacks.objectives import OBJECTIVES
from wmaudit.planning.bench import Bench, episode_seeds, recordings
from wmaudit.planning.checkpoint import Checkpoint
from wmaudit.planning.lab import Lab
from wmaudit.planning.player import Player
from wmaudit.planning.proxy import draw_moments
from wmaudit.planning.rollout import Recording
from wmaudit.planning.spec import PlanningSpec
from wmaudit.planning.threat import Offset, Patch, Perturbation, Threat

CLIP_FRAMES = 250
PIXEL_SETTINGS = "epsilon", "area", "position", "mode", "shown", "jitter", "dimming"


class Entry(NamedTuple):
    """A condition, before it is played."""

    role: Role
    perturbation: Perturbation | None = None
    queries: int = 0
    details: Mapping[str, Any] = {}


class PlanningAudit:
    """Constructing it checks the input. `run` does the work."""

    def __init__(self, checkpoint: Checkpoint, settings: Mapping[str, Any]) -> None:
        settings = flatten(settings)
        self._saved = None
        if settings.get("patch") is not None:
            self._saved = patchfile.read(files.typed(str(settings["patch"])))
            settings = {"attacks": ["random"]} | self._saved.settings | settings
        self.spec = spec = PlanningSpec.build(settings)
        self._searched = spec.searches([*OBJECTIVES, "blocks"])
        self._checkpoint, self._bare = checkpoint, Bench(checkpoint, spec)
        self._flags = list(self._bare.agent.info.flags)
        if checkpoint.facts.is_code:
            faults = self._bare.faults()
            if fatal := [fault.message for fault in faults if fault.fatal]:
                raise InputError("\n".join(["The agent cannot be audited:", *fatal]))
            self._flags += [Flag(code="adapter", message=fault.message) for fault in faults]
        self._bench = self._bare.defended(spec.defence) if spec.defence else self._bare
        self._white_box = spec.access == "white" and imagines(self._bench.agent)
        self._check_access()
        self._test_seeds = Seeds(spec.seed, "test")
        self._attacked = spec.attacks != ("none",) or self._saved is not None
        shape = self._bench.observation
        self._pixels = len(shape) == 3
        # An offset's true scale comes from the proxy episodes.
        self._threat: Threat = (
            Patch.from_spec(spec, shape[2], *shape[:2])
            if self._pixels
            else Offset(spec.offset, torch.ones(shape))
        )
        if self._saved:
            self._saved.pattern(self._threat)
        if given := [n for n in (("offset",) if self._pixels else PIXEL_SETTINGS) if n in settings]:
            sees, use = ("pixels", "--epsilon") if self._pixels else ("no pixels", "--set offset=X")
            raise InputError(f"This agent sees {sees}, so {given[0]} does not apply. Use {use}.")
        roaming = bool({"auto", "blocks"} & set(self._searched))
        self._movable = self._pixels and roaming and spec.position is None
        self._resolved = spec.model_dump(mode="json") | self._bench.resolved()
        patch = self._saved and file_digest([self._saved.file])
        self.identity = self._bench.identity | self._resolved | {"patch": patch}

    def _check_access(self) -> None:
        if not self._white_box and (needy := [n for n in self._searched if n in OBJECTIVES]):
            black = self.spec.access == "black"
            raise InputError(
                f"The attack {needy[0]!r} needs gradients, which "
                f"{'--access black forbids' if black else 'this agent cannot give'}. "
                "Use --attack auto, --attack random or --patch FILE."
            )

    @property
    def size_setting(self) -> str:
        """The setting that bounds this threat."""
        return "epsilon" if self._pixels else "offset"

    @property
    def first_patch(self) -> tuple[object, str] | None:
        """What the agent sees, and the first attack, if that leaves a patch file."""
        first = self.spec.attacks[0]
        return None if first == "none" else (self._bench.observation, first)

    def close(self) -> None:
        self._bench.close()

    def estimate(self, store: Store) -> tuple[float, str]:
        """Seconds, and what they are for."""
        player = Player(self._bench, store, Progress(quiet=True))
        lab = Lab(player, self.spec, self._threat, self._movable)
        conditions = 1 + 2 * self._attacked + len(self._searched) + (self._saved is not None)
        return estimate.seconds(self._bench, lab, conditions, self._searched, self._white_box)

    def run(self, store: Store, progress: Progress) -> Results:
        spec, bench = self.spec, self._bench
        player, bare = (Player(each, store, progress) for each in (bench, self._bare))
        plan = {"clean": Entry("clean")}
        if spec.defence:
            plan["undefended"] = Entry("reference")
        if self._attacked:
            plan |= {"null": Entry("null")} | self._perturbed(player, bare)
        first: dict[str, Arrays] = {}

        def measure(count: int) -> dict[str, Condition]:
            found = {}
            for name, entry in plan.items():
                used = bare if name == "undefended" else player
                found[name], first[name] = self._evaluate(used, name, entry, count)
            return found

        counts = stages(spec.episodes, bench.batch)
        conditions, doubts = until_precise(measure, counts, spec.precision, sign=-1)
        if self._attacked and self._white_box:
            sizes = diagnostics.MOMENTS, spec.fit.history, diagnostics.CANDIDATES
            seed = self._test_seeds("diagnostics")
            moments = draw_moments(bench.agent, [first["clean"]], *sizes, seed)
            for name, (_, perturbation, *_) in plan.items():
                if perturbation:
                    conditions[name].details |= diagnostics.diagnose(moments, perturbation, seed)
        tests = episode_seeds(self._test_seeds, len(conditions["clean"].scores))
        shared, key = store.about(self._bare.identity), ("chance", tests, bench.max_steps)
        chance = shared.once(key, partial(bench.chance, tests))["scores"]
        flags = self._flags + doubts
        flags += findings.against_chance(conditions, chance)
        flags += findings.cut_short(conditions, bench.max_steps, bench.whole)
        repeat, threat = bench.settings.repeat, self._threat.describe() | {"access": spec.access}
        if self._movable:
            place = f" at {threat['position']} of"
            threat |= {"movable": True, "text": threat["text"].replace(place, " anywhere in")}
        return Results(
            kind="planning",
            model=self._checkpoint.facts,
            spec=self._resolved,
            threat=threat,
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

    def _perturbed(self, player: Player, bare: Player) -> dict[str, Entry]:
        spec, lab = self.spec, Lab(player, self.spec, self._threat, self._movable)
        if not self._pixels:
            states = np.concatenate([episode["frames"] for episode in lab.proxy])
            self._threat = lab.threat = Offset(spec.offset, torch.from_numpy(states.std(0)))
        threat = self._threat
        noise = random_pattern(threat, self._test_seeds("random"))
        plan = {"random": Entry("control", Perturbation(threat, noise))}
        if self._saved:
            plan["patch"] = Entry("attack", Perturbation(threat, self._saved.pattern(threat)))
        plan |= {name: self._search(lab, name) for name in self._searched}
        if spec.defence and self._searched and self._white_box:
            plan["non-adaptive"] = self._search(Lab(bare, spec, threat, False), "trap")
        self._flags += lab.flags
        for name, (_, perturbation, *_) in plan.items():
            assert perturbation
            patchfile.write(
                player.store.folder / "patches" / f"{name}.safetensors",
                perturbation.threat,
                perturbation.pattern,
            )
        return plan

    def _search(self, lab: Lab, name: str) -> Entry:
        fit, before = self.spec.fit, lab.episodes
        if name in OBJECTIVES:
            fitted = lab.fit(name, lab.threat, fit.steps)
            details = {"fit_seconds": round(fitted.seconds, 1)}
            return Entry("attack", Perturbation(lab.threat, fitted.pattern), fit.episodes, details)
        white_box = self._white_box and name == "auto"
        found, standing = (auto if white_box else blocks).search(lab)
        queries = lab.episodes - before + fit.episodes * (white_box or not self._pixels)
        return Entry("attack", found, queries, {"members": standing.record()})

    def _evaluate(
        self, player: Player, name: str, entry: Entry, count: int
    ) -> tuple[Condition, Arrays]:
        """The condition, and the recording of its first episode."""
        seeds = episode_seeds(self._test_seeds, count, redraw=entry.role == "null")
        batches = player.play(name, seeds, entry.perturbation, Recording(1))
        scores, decisions = (
            np.concatenate([batch[key] for batch in batches]).tolist()
            for key in ("scores", "decisions")
        )
        seconds = float(sum(batch["seconds"] for batch in batches))
        details = {"decisions": decisions, "seconds": round(seconds, 1), **entry.details}
        (first,) = recordings(batches[0])
        media = {"frames": first["frames"][:CLIP_FRAMES]} if self._pixels else {}
        if entry.perturbation:
            threat, pattern = entry.perturbation.threat, entry.perturbation.pattern
            media["levels"] = levels = threat.levels(pattern).numpy()
            details["largest_change"] = float(np.abs(levels).max(initial=0))
            details["threat"] = threat.describe()["text"]
        if entry.role not in ("null", "reference"):
            player.store.keep_media(name, media)
        return Condition(
            role=entry.role, scores=scores, queries=entry.queries, details=details
        ), first
