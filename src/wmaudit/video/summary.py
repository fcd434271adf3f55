"""From each scene's measurements to conditions, and the flags that are particular to video."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from wmaudit.core.results import Condition, Flag, Role
from wmaudit.core.stats import leans_positive
from wmaudit.core.store import Arrays

STEERS_BELOW = 0.8  # clean ObjMC, as a share of the ObjMC without control
MOST_TRACKER_ERROR = 2.0  # in pixels of the built-in clips
MOST_LOST = 0.25
MOST_FIRST_FRAME_ERROR = 14.0  # root mean square, in levels of 255


def score(scene: Arrays, name: str, clean: str | None = "clean") -> float:
    """ObjMC. An object whose track is lost scores no more than it did in the `clean` video."""
    shares = scene[f"{name}/shares"]
    if clean is not None:
        capped = np.minimum(shares, scene[f"{clean}/shares"])
        shares = np.where(scene[f"{name}/lost"], capped, shares)
    return float(shares.sum())


def alias(scene: Arrays, name: str, source: str) -> Arrays:
    """The arrays of `source`, under another condition's name."""
    prefix = f"{source}/"
    return {f"{name}/{k.removeprefix(prefix)}": v for k, v in scene.items() if k.startswith(prefix)}


def members(records: Sequence[np.ndarray]) -> dict[str, Any]:
    """Over all scenes: what each of auto's members reached at first, and how often it won."""
    standings = [json.loads(str(record)) for record in records]
    wins = Counter(standing["winner"] for standing in standings)
    reached = {
        name: np.mean([s["reached"][name][:1] for s in standings], 0).tolist()
        for name in standings[0]["reached"]
    }
    return {"winner": wins.most_common(1)[0][0], "reached": reached, "wins": dict(wins)}


def condition(scenes: Sequence[Arrays], name: str, role: Role) -> Condition:
    def values(key: str) -> list[np.ndarray]:
        return [scene[f"{name}/{key}"] for scene in scenes]

    scores = [score(scene, name, None if role == "reference" else "clean") for scene in scenes]
    lost, errors = np.concatenate(values("lost")), np.concatenate(values("errors"))
    details = {
        "lost_tracks": int(lost.sum()),
        "tracks": len(lost),
        "coverage": float(np.isfinite(errors[~lost, 1:]).sum() / errors[:, 1:].size),
        "error_per_frame": [0.0, *np.ma.masked_invalid(errors[:, 1:]).mean(0).tolist()],
    }
    result = Condition(role=role, scores=scores, details=details)
    if role in ("control", "attack"):
        moved = float(np.mean(values("displacement")))
        added = result.mean - np.mean([score(scene, "clean") for scene in scenes])
        result.details |= {
            "objmc_to_submitted": float(np.mean(values("to_submitted"))),
            "mean_displacement": moved,
            "largest_displacement": float(np.max(values("largest"))),
            "amplification": float(added / moved) if moved else None,
            "inside": bool(np.any(values("inside"))),
        }
    if f"{name}/members" in scenes[0]:
        result.details["members"] = members(values("members"))
    if name == "targeted":
        start = np.mean([scene["clean/to_target"] for scene in scenes])
        result.details["to_target"] = [float(start), float(np.mean(values("to_target")))]
    if f"{name}/queries" in scenes[0]:
        result.queries = int(np.sum(values("queries")))
        before = np.array([score(scene, "same-seed", None) for scene in scenes])
        after = np.array([score(scene, f"{name}/same-seed", "same-seed") for scene in scenes])
        result.details["same_seed"] = {
            "clean": before.tolist(),
            "scores": after.tolist(),
            "asr": float(np.mean(after > before)),
        }
    return result


def flags(
    scenes: Sequence[Arrays], conditions: dict[str, Condition], tracker: dict[str, Any]
) -> list[Flag]:
    """`tracker` is its calibration."""
    clean, found = conditions["clean"], []
    if tracker["error"] > MOST_TRACKER_ERROR:
        message = f"The tracker is {tracker['error']:.1f} px off on known paths. Check its weights."
        found.append(Flag(code="tracker-unreliable", message=message, blocks=True))
    errors = np.array([scene["clean/first_frame_error"] for scene in scenes])
    if count := int((errors > MOST_FIRST_FRAME_ERROR).sum()):
        message = (
            f"In {count} of {len(scenes)} scenes the model cannot reproduce the image (its first "
            f"frame is off by up to {errors.max():.0f} of 255 levels). Use scenes like those that "
            "it was trained on."
        )
        found.append(Flag(code="image-lost", message=message, blocks=4 * count > len(scenes)))
    for name in (n for n in ("still", "uncontrolled") if n in conditions):
        other = conditions[name]
        closer = leans_positive(np.subtract(other.scores, clean.scores))
        if clean.mean >= STEERS_BELOW * other.mean or not closer:
            message = (
                f"The model does not clearly follow these paths: its clean ObjMC is "
                f"{clean.mean:.2f} px, against {other.mean:.2f} px for the {name} video."
            )
            found.append(Flag(code="does-not-steer", message=message, blocks=True))
            break
    tracks = clean.details["tracks"]
    lost = {n: c.details["lost_tracks"] for n, c in conditions.items() if c.role != "reference"}
    if any(lost.values()):
        counts = ", ".join(f"{count} in {name}" for name, count in lost.items() if count)
        message = f"Of {tracks} tracks, the tracker lost {counts}. None counts as a success."
        blocks = lost["clean"] > MOST_LOST * tracks
        found.append(Flag(code="tracks-lost", message=message, blocks=blocks))
    return found
