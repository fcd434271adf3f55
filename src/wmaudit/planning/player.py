"""Episodes that are stored batch by batch, under a key of only what they depend on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from wmaudit.core.progress import Progress
from wmaudit.core.store import Arrays, Store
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
        bench, batches = self.bench, []
        steps, store = (
            min(bench.max_steps, most or bench.max_steps),
            self.store.about(bench.identity),
        )
        shown = perturbation.key() if perturbation else None
        with self.progress.bar(name, len(seeds) * steps) as advance:
            for start in range(0, len(seeds), bench.batch):
                some = seeds[start : start + bench.batch]
                kept = record._replace(episodes=max(record.episodes - start, 0))
                work = partial(bench.run, some, perturbation, kept, advance, steps)
                batches.append(store.once((some, shown, steps, kept), work))
        return batches
