"""A script for Crafter's first achievements. It uses only what the frame shows, and no memory."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import crafter
import numpy as np

from wmaudit.planning.envs import EnvSettings
from wmaudit.zoo.recipes.tutors import Tutor

MOVES = {(-1, 0): "move_left", (1, 0): "move_right", (0, -1): "move_up", (0, 1): "move_down"}
VIEW = [(x, y) for x in range(-4, 5) for y in range(-3, 4) if x or y]
KINDS = ("grass", "tree", "water", "stone", "table", "cow", "zombie")
Place = tuple[int, int]


def _surroundings(game: Any) -> dict[Place, str]:
    found = {at: game._world[game._player.pos + at] for at in VIEW}
    return {
        at: type(thing).__name__.lower() if thing else str(ground)
        for at, (ground, thing) in found.items()
    }


def _advice(seen: dict[Place, str], facing: Place, has: dict[str, int]) -> dict[str, float]:
    """Weights of actions."""
    ahead, lacking = seen[facing], [t for t in ("wood_pickaxe", "wood_sword") if not has[t]]
    at_table = any(seen[at] == "table" for at in VIEW if max(map(abs, at)) == 1)
    wanted = {
        "tree": bool(lacking),
        "water": has["drink"] < 7,
        "cow": has["food"] < 8,
        "stone": has["wood_pickaxe"] and not has["stone"],
    }
    zombies = [move for at, move in MOVES.items() if seen[at] == "zombie"]
    if ahead in ("zombie", "cow") or wanted.get(ahead) or (ahead == "water" and has["drink"] < 9):
        return {"do": 1}
    if zombies:
        return dict.fromkeys(zombies, 1)
    if at_table and lacking and has["wood"]:
        return {f"make_{lacking[0]}": 1}
    if ahead in crafter.constants.walkable and lacking and has["wood"] >= 2 + len(lacking):
        return {"place_table": 1}
    if ahead == "grass" and has["sapling"]:
        return {"place_plant": 1}
    if has["energy"] <= 6:
        return {"sleep": 1}
    weights = {"do": 0.015 * (ahead == "grass") + 1e-6}
    targets = np.array([at for at in VIEW if wanted.get(seen[at])]).reshape(-1, 2)
    for at, move in MOVES.items():
        if seen[at] in crafter.constants.walkable or wanted.get(seen[at]):
            nearer = np.abs(targets[targets @ at > 0] - at).sum(-1)
            weights[move] = 8 * (0.35**nearer).sum() + (0.03 if at == facing else 0.002)
    return weights


def tutor(env: Any, _: bool) -> tuple[np.ndarray, np.ndarray]:
    player, seen = env.game._player, _surroundings(env.game)
    facing = (int(player.facing[0]), int(player.facing[1]))
    advice = _advice(seen, facing, player.inventory)
    weights = np.array([advice.get(action, 0) for action in crafter.constants.actions], np.float32)
    near = [facing, *(at for at in VIEW if abs(at[0]) + abs(at[1]) <= 3)]
    facts = [seen[at] == kind for at in near for kind in KINDS] + [at == facing for at in MOVES]
    return np.array(facts + list(player.inventory.values()), np.float32), weights / weights.sum()


def train(settings: EnvSettings, rounds: int, file: Path) -> Tutor:
    return tutor
