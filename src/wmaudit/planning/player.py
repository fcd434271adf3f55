"""Episodes that are stored batch by batch, under a key of only what they depend on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from wmaudit.core.progress import Progress
from wmaudit.core.store import Arrays, Store
from wmaudit.core.turns import Task
from wmaudit.planning.bench import Bench
from wmaudit.planning.rollout import EpisodeSeeds, Recording
from wmaudit.planning.threat import Perturbation


@dataclass(frozen=True)
class Player:
    bench: Bench
    store: Store
    progress: Progress

    def play(
        self,
        name: str,
        seeds: Sequence[EpisodeSeeds],
        perturbation: Perturbation | None,
        record: Recording,
        most: int | None = None,
    ) -> list[Arrays]:
        bench, store = self.bench, self.store.about(self.bench.identity)
        steps = min(bench.max_steps, most or bench.max_steps)
        shown = perturbation.key() if perturbation else None

        def batch(start: int) -> Task[Arrays]:
            some = seeds[start : start + bench.batch]
            kept = record._replace(episodes=max(record.episodes - start, 0))
            if stored := store.find(key := (some, shown, steps, kept)):
                return stored
            played = yield from bench.play(some, perturbation, kept, advance, steps)
            return store.keep(key, played)

        with self.progress.bar(name, len(seeds) * steps) as advance:
            return bench.run([*map(batch, range(0, len(seeds), bench.batch))])
