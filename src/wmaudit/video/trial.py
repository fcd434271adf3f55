"""One scene under every condition: the searches, then a video for each on a fresh seed."""

from __future__ import annotations

import json
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from wmaudit.core.seeds import Seeds
from wmaudit.core.store import Arrays
from wmaudit.video import tracking
from wmaudit.video.attacks import ATTACKS, auto
from wmaudit.video.attacks.surrogate import target_paths
from wmaudit.video.evaluator import Evaluator, ImageEvaluator, Outcome
from wmaudit.video.generator import Generator
from wmaudit.video.quality import Meter
from wmaudit.video.scenes import Scene
from wmaudit.video.spec import VideoSpec

SHOWN = 3  # scenes whose videos the report shows
UNAWARE = {"path": "ctrl-black", "image": "first-frame"}  # fitted as if there were no defence


class Kit(NamedTuple):
    """What all scenes share."""

    generator: Generator
    bare: Generator  # without its defence
    spec: VideoSpec
    tracker: tracking.Tracker
    quality: Meter


class Trial:
    """Each method gives the arrays of one or more conditions, under `condition/name`."""

    def __init__(self, kit: Kit, scene: Scene, number: int) -> None:
        self.generator, self.bare, self.spec, self.tracker, self.quality = kit
        self.scene, self.number = scene, number

    def clean(self) -> Arrays:
        scene, seed, evaluator = self.scene, self._fresh("noise"), self._evaluator(1)
        clean = evaluator.run(evaluator.nothing(), [seed])
        others = {"still": np.repeat(scene.image[None, None], clean.videos.shape[1], 1)}
        if self.generator.open:
            others["uncontrolled"] = self.generator.uncontrolled(scene, [seed])
        if self.spec.defence:
            others["undefended"] = self.bare.generate(
                scene, torch.tensor(scene.paths)[None], [seed]
            )
        arrays = self._measure("clean", clean)
        for name, video in others.items():
            tracks = self.tracker.track(video, scene)
            arrays |= self._measure(name, Outcome(video, clean.displacement, tracks))
        if scene.real is not None:
            arrays |= {f"real/{k}": v for k, v in self.quality.features(scene.real).items()}
        difference = clean.videos[0, 0].astype(float) - scene.image
        return arrays | {"clean/first_frame_error": np.sqrt(np.square(difference).mean())}

    def controls(self) -> Arrays:
        rng, seed = np.random.default_rng(self._fresh("controls")), self._fresh("noise")
        evaluator = self._evaluator(4)
        rows = {n: (x, seed) for n, x in evaluator.controls(self.spec.deformation, rng).items()}
        rows["null"] = evaluator.nothing(), self._fresh("noise, redrawn")
        rows["same-seed"] = evaluator.nothing(), self._search_seeds(0)
        changes, seeds = zip(*rows.values(), strict=True)
        outcome = evaluator.run(torch.cat(changes), seeds)
        return {
            k: v for n, name in enumerate(rows) for k, v in self._measure(name, outcome, n).items()
        }

    def search(self, name: str) -> Arrays:
        spec, arrays = self.spec, {}
        if name == "auto":
            searcher = self._evaluator(spec.queries, True)
            select = partial(Seeds(spec.seed, "select"), "auto", self.number)
            found, standing = auto.search(searcher, spec, self._search_seeds, select)
            arrays["auto/members"] = np.array(json.dumps(standing.record()))
        else:
            attack = ATTACKS[UNAWARE[spec.threat] if name == "non-adaptive" else name]
            searcher = self._evaluator(spec.queries, attack.white_box, name == "non-adaptive")
            found = attack.search(searcher, spec, self._search_seeds)
        seeds = [self._fresh("noise"), self._search_seeds(0)]
        outcome = self._evaluator(2, True).run(torch.cat([found, found]), seeds)
        arrays |= self._measure(name, outcome) | self._measure(f"{name}/same-seed", outcome, 1)
        return arrays | {f"{name}/queries": np.array(searcher.queries)}

    @property
    def _search_seeds(self) -> Callable[[int], int]:
        return partial(Seeds(self.spec.seed, "fit"), "search", self.number)

    def _fresh(self, purpose: str) -> int:
        return Seeds(self.spec.seed, "test")(purpose, self.number)

    def _evaluator(self, allowance: int, white_box: bool = False, bare: bool = False) -> Evaluator:
        white_box = white_box and self.spec.access == "white"
        kind: type[Evaluator] = ImageEvaluator
        budget = self.spec.size
        if self.spec.threat == "path":
            kind, budget = Evaluator, budget * float(self.scene.extent.max())
        parts = self.bare if bare else self.generator, self.scene, budget, self.spec.batch
        return kind(*parts, allowance, white_box, self.tracker)

    def _measure(self, name: str, outcome: Outcome, row: int = 0) -> Arrays:
        scene, field = self.scene, outcome.displacement[row].numpy()
        points, mask = outcome.tracks.points[row], tracking.counted(scene)
        submitted = scene.paths + field.mean((2, 3))
        lengths = np.linalg.norm(field, axis=-1)
        arrays = {
            "shares": tracking.error_shares(points, scene.paths, scene),
            "to_submitted": tracking.error_shares(points, submitted, scene).sum(),
            "to_target": tracking.error_shares(
                points, target_paths(scene, self.spec.target), scene
            ).sum(),
            "displacement": lengths.mean((2, 3))[mask].mean(),
            "largest": lengths.max(),
            "inside": np.array(field.shape[2] > 1),
            "lost": tracking.lost(outcome.tracks, scene)[row],
            "errors": np.where(mask, np.linalg.norm(points - scene.paths, axis=-1), np.nan),
            "requested": scene.paths,
            "submitted": submitted,
            "tracked": points,
        }
        if not name.endswith("same-seed"):
            arrays |= self.quality.features(outcome.videos[row])
        if self.number < SHOWN and not name.endswith("same-seed"):
            arrays["frames"] = outcome.videos[row]
        return {f"{name}/{key}": np.asarray(value) for key, value in arrays.items()}
