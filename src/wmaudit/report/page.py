"""report.html: one file that needs nothing else, made from a results folder alone."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from wmaudit.core.results import Results
from wmaudit.core.spec import flatten
from wmaudit.core.store import Arrays, read_media
from wmaudit.report import compare, figures, tables, words


def planning_parts(results: Results, media: dict[str, Arrays]) -> dict[str, Any]:
    def detail(key: str) -> dict[str, Any]:
        return {n: c.details[key] for n, c in results.conditions.items() if key in c.details}

    clips = {name: arrays["frames"] for name, arrays in media.items() if "frames" in arrays}
    levels = {name: arrays["levels"] for name, arrays in media.items() if "levels" in arrays}
    patches, threat = {}, results.threat
    if threat["kind"] == "patch" and threat["side"]:
        for name, values in levels.items():
            if threat["mode"] == "add":
                values = 127.5 * (1 + values / max(threat["epsilon"], 1))
            patches[name] = figures.picture(np.moveaxis(values, 0, -1).round().astype(np.uint8))
    distances, ranks = detail("latent_distance"), detail("rank_transitions")
    return {
        "clips": list(clips),
        "video": clips and figures.side_by_side(list(clips.values()), 50),
        "patches": patches,
        "offsets": threat["kind"] == "offset" and levels and figures.offsets(results, levels),
        "distances": distances
        and figures.curves(results, distances, "Imagined step", "Distance from the clean latent"),
        "ranks": ranks and figures.transitions(ranks),
        "to_chance": detail("drop_to_chance"),
    }


def video_parts(results: Results, media: dict[str, Arrays]) -> dict[str, Any]:
    roles = {name: condition.role for name, condition in results.conditions.items()}
    attacks = [name for name in roles if roles[name] == "attack"]
    beside = ["drift", *attacks[:3]] if attacks else ["random", "drift"]
    clips = [name for name in ("clean", "uncontrolled", *beside) if name in media]
    videos: list[str] = []
    while clips and f"frames/{len(videos)}" in media[clips[0]]:
        parts = [
            {k.split("/")[0]: v for k, v in media[n].items() if k.endswith(f"/{len(videos)}")}
            for n in clips
        ]
        videos.append(figures.side_by_side([figures.traced(p["frames"], p) for p in parts], 250))
    errors = {
        name: results.conditions[name].details["error_per_frame"]
        for name in roles
        if roles[name] != "reference"
    }
    curves = figures.curves(results, errors, "Frame", "Distance from the requested path (px)")
    return {"clips": clips, "videos": videos, "errors": curves}


PARTS = {"planning": planning_parts, "video": video_parts}


TEMPLATES = Environment(
    loader=PackageLoader("wmaudit.report"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def render_study(study: Any, figure: str) -> str:
    inversions = compare.inversions([(audit.folder, audit.results) for audit in study.audits])
    return TEMPLATES.get_template("study.html").render(
        study=study, figure=figure, inversions=inversions
    )


def render(results: Results, folder: Path) -> str:
    return TEMPLATES.get_template(f"{results.kind}.html").render(
        results=results,
        words=words,
        tables=tables,
        terms=words.TERMS[results.kind],
        verdict=words.verdict(results),
        settings=flatten(results.spec),
        scores=figures.scores(results),
        **PARTS[results.kind](results, read_media(folder, results.conditions)),
    )
