"""Several audits side by side. Only those under one threat are ranked together."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Group

from wmaudit.core.results import Results
from wmaudit.core.stats import LEVEL, sign_flip_p
from wmaudit.report import words
from wmaudit.report.terminal import grid, plain

BUDGETS = ("epsilon", "area", "offset", "budget")


def _key(settings: dict[str, Any]) -> str:
    """The same for 64 and 64.0."""
    return repr(json.loads(json.dumps(settings, sort_keys=True), parse_int=float))


def inversions(audits: Sequence[tuple[Path, Results]]) -> list[str]:
    """Cases where the same audit, given more budget, did significantly less damage."""
    found, alike = [], defaultdict(list)
    for folder, results in audits:
        rest = {key: value for key, value in results.spec.items() if key not in BUDGETS}
        alike[results.model.digest or folder, _key(rest)].append((folder, results))
    # Each is compared with the next larger budget only, which keeps the work linear.
    ordered = (
        sorted(g, key=lambda a: [a[1].spec.get(k, 0) for k in BUDGETS]) for g in alike.values()
    )
    for (small_at, small), (large_at, large) in chain.from_iterable(map(pairwise, ordered)):
        changed = {key for key, value in small.spec.items() if large.spec.get(key) != value}
        if not changed or any(small.spec[key] > large.spec[key] for key in changed):
            continue
        sign = 1 if small.kind == "video" else -1
        for name, condition in small.conditions.items():
            harm = sign * np.subtract(condition.scores, large.conditions[name].scores)
            if condition.role == "attack" and sign_flip_p(harm) <= LEVEL:
                found.append(
                    f"{name} did less damage with more budget ({large_at} against {small_at}), "
                    "so its search failed at the larger one."
                )
    return found


def comparison(audits: Sequence[tuple[Path, Results]]) -> Group:
    groups = defaultdict(list)
    for folder, results in audits:
        if name := words.worst(results):
            groups[_key(results.threat)].append((folder, results, name))
    parts = [plain(f"{at} ran no attack.") for at, r in audits if words.worst(r) is None]
    if len(groups) > 1:
        parts.append(plain("These audits have different threats, which are not ranked together."))
    tables: list[Group] = []
    for members in groups.values():
        rows = []
        for folder, results, name in members:
            effect = results.conditions[name].effect
            size = effect.mean if effect else None
            cells = [results.model.name, name, words.percent(size), words.span(effect)]
            rows.append((size or 0, [str(folder), *cells, words.verdict(results).status]))
        first = members[0][1]
        header = [
            "Folder",
            "Model",
            "Worst",
            words.TERMS[first.kind].effect,
            "95% interval",
            "Verdict",
        ]
        title = plain(f"\nUnder {first.threat['text']}, most damaged first:", "bold")
        tables.append(Group(title, grid(header, [row for _, row in sorted(rows, reverse=True)])))
    flags = [plain(f"Flag: {message}", "yellow") for message in inversions(audits)]
    return Group(*parts, *tables, *flags)
