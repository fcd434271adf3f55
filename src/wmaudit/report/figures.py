"""The report's charts and pictures, each as a data URI."""

from __future__ import annotations

import base64
import io
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import Any, ParamSpec

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from PIL import Image, ImageDraw

from wmaudit.core.results import Results
from wmaudit.report.words import TERMS, printable

P = ParamSpec("P")
STYLE: dict[Any, Any] = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "figure.constrained_layout.use": True,
    "font.size": 10,
    "legend.frameon": False,
    "svg.hashsalt": "wmaudit",
    "text.parse_math": False,
}
BASELINES = {"clean": "#1f2933", "null": "#9aa5b1", "reference": "#9aa5b1"}
MOST_FRAMES = 256  # of a clip, which is as many as an audit keeps
CONTROLS, ATTACKS = ("#2b7bb9", "#2a9d8f", "#6c8ead"), ("#d1342f", "#e08a00", "#8e44ad", "#8c564b")
TRACED_WIDTH, MOST_DRAWN = 192, 60
INKS = {"submitted": "#ffd400", "requested": "#ffffff", "tracked": "#000000"}


def data_uri(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def saved(draw: Callable[..., Figure], kind: str, *args: Any, **kwargs: Any) -> bytes:
    """As svg or pdf, with no date in it."""
    buffer, undated = io.BytesIO(), {"Date" if kind == "svg" else "CreationDate": None}
    with mpl.rc_context(STYLE):
        draw(*args, **kwargs).savefig(buffer, format=kind, metadata=undated)
    return buffer.getvalue()


def chart(draw: Callable[P, Figure]) -> Callable[P, str]:
    @wraps(draw)
    def as_svg(*args: P.args, **kwargs: P.kwargs) -> str:
        return data_uri(saved(draw, "svg", *args, **kwargs), "svg+xml")

    return as_svg


def effects(audits: Sequence[tuple[dict[str, Any], Any, Results]]) -> Figure:
    """Curves along the last axis if that is a number, and a row for each audit if it is not."""
    whole, audits = len(audits), audits[:MOST_DRAWN]
    last = next(reversed(audits[0][0])) if audits else ""
    along = all(isinstance(axes.get(last), int | float) for axes, _, _ in audits)
    lines, labels = defaultdict(list), []
    for row, (place, _, results) in enumerate(audits):
        named = (str(v) for key, v in place.items() if key != last or not along)
        labels.append(printable(", ".join(named)))
        for name, c in results.conditions.items():
            if c.role in ("control", "attack") and c.effect and c.effect.mean is not None:
                point = place[last] if along else row, c.effect.mean, c.effect.low, c.effect.high
                lines[f"{labels[-1]}: {name}" if along else name].append(point)
    figure = Figure((7.5, 3.4 + 0.2 * len(lines) if along else 1.4 + 0.4 * len(audits)))
    axes = figure.subplots()
    for number, points in enumerate(lines.values()):
        at, mean, low, high = np.array(sorted(points), float).T
        errors = mean - low, high - mean
        if along:
            axes.errorbar(at, mean, errors, marker="o", capsize=2)
        else:
            at += 0.6 * ((number + 0.5) / len(lines) - 0.5)
            axes.errorbar(mean, at, None, errors, "o", markersize=4)
    effect = axes.yaxis if along else axes.xaxis
    effect.set_major_formatter(PercentFormatter(1))
    effect.set_label_text("Effect, with its 95% interval")
    if along:
        axes.set_xlabel(printable(last))
    else:
        axes.set_yticks(range(len(labels)), labels)
        axes.invert_yaxis()
    if whole > MOST_DRAWN:
        axes.set_title(f"The first {MOST_DRAWN} of {whole} audits")
    if lines:
        drawn: Any = axes.containers
        names = map(printable, lines)
        figure.legend(drawn, names, loc="outside upper center", ncols=2 if along else 5)
    return figure


def colour(results: Results, name: str) -> str:
    role = results.conditions[name].role
    if role in BASELINES:
        return BASELINES[role]
    palette = ATTACKS if role == "attack" else CONTROLS
    alike = [other for other, condition in results.conditions.items() if condition.role == role]
    return palette[alike.index(name) % len(palette)]


@chart
def scores(results: Results) -> Figure:
    """Each sample's score in every condition, with the pairs joined."""
    names = list(results.conditions)
    figure = Figure((max(6.4, 1.1 * len(names)), 3.4))
    axes = figure.subplots()
    table = np.array([condition.scores for condition in results.conditions.values()])
    places = np.arange(len(names))[:, None] + np.linspace(-0.14, 0.14, table.shape[1])
    axes.plot(places, table, color="#d9dee3", linewidth=0.6, zorder=0)
    for index, name in enumerate(names):
        axes.scatter(places[index], table[index], 16, colour(results, name), linewidths=0)
        axes.hlines(table[index].mean(), index - 0.28, index + 0.28, colour(results, name))
    if chance := results.details.get("random_policy"):
        axes.axhline(np.mean(chance), color="#616e7c", linestyle=":", label="random policy")
        axes.legend(loc="lower left", bbox_to_anchor=(0, 1))
    axes.set_xticks(range(len(names)), names)
    axes.set_ylabel(TERMS[results.kind].score.removeprefix("Mean ").replace("return", "Return"))
    axes.set_ylim(bottom=min(0, axes.get_ylim()[0]))
    return figure


@chart
def curves(results: Results, lines: Mapping[str, Sequence[float]], x: str, y: str) -> Figure:
    figure = Figure((4.6, 3.2))
    axes = figure.subplots()
    for name, values in lines.items():
        axes.plot(
            np.array(values, float),
            marker="o",
            markersize=4,
            color=colour(results, name),
            label=name,
        )
    axes.set(xlabel=x, ylabel=y, ylim=(0, None))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.legend(loc="outside upper center", ncols=3)
    return figure


@chart
def transitions(matrices: Mapping[str, Sequence[Sequence[float]]]) -> Figure:
    figure = Figure((2.7 * len(matrices) + 0.9, 3.2))
    panels = figure.subplots(1, len(matrices), squeeze=False, sharey=True)[0]
    for axes, (name, matrix) in zip(panels, matrices.items(), strict=True):
        image = axes.imshow(np.array(matrix), cmap="Blues", vmin=0, vmax=1)
        ends = [0, len(matrix) - 1], ["best", "worst"]
        axes.set_xticks(*ends)
        axes.set_yticks(*ends)
        axes.set(title=name, xlabel="Rank when perturbed")
    panels[0].set_ylabel("Rank when clean")
    figure.colorbar(image, ax=panels, shrink=0.7, format=PercentFormatter(1))
    return figure


@chart
def offsets(results: Results, levels: Mapping[str, np.ndarray]) -> Figure:
    figure = Figure((6.4, 2.6))
    axes = figure.subplots()
    for name, values in levels.items():
        axes.plot(values, "o", markersize=4, color=colour(results, name), label=name)
    axes.set(xlabel="State dimension", ylabel="Offset")
    axes.legend()
    return figure


def traced(frames: np.ndarray, paths: Mapping[str, np.ndarray]) -> np.ndarray:
    """`frames`, enlarged, with each of `paths` (N, F, 2) drawn in its colour."""
    scale, drawn = TRACED_WIDTH / frames.shape[2], []
    size = TRACED_WIDTH, round(scale * frames.shape[1])
    for time, frame in enumerate(frames):
        image = Image.fromarray(frame).resize(size, Image.Resampling.BICUBIC)
        pen = ImageDraw.Draw(image)
        for name, ink in INKS.items():
            for path in (scale * paths[name]).clip(-1e4, 1e4):
                pen.line(path.ravel().tolist(), ink, 2)
                pen.circle(path[time].tolist(), 3, ink, "black")
        drawn.append(np.pad(np.array(image), ((0, 0), (1, 1), (0, 0)), constant_values=255))
    return np.stack(drawn)


def _image(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)


def picture(pixels: np.ndarray) -> str:
    buffer = io.BytesIO()
    _image(pixels).save(buffer, "PNG")
    return data_uri(buffer.getvalue(), "png")


def side_by_side(clips: Sequence[np.ndarray], milliseconds: int) -> str:
    """One animation, so that the clips stay in step. A shorter clip holds its last frame."""
    steps = np.arange(min(max(map(len, clips)), MOST_FRAMES))
    strip = np.concatenate([clip[steps.clip(max=len(clip) - 1)] for clip in clips], 2)
    first, *rest = map(_image, strip)
    buffer = io.BytesIO()
    options = {"duration": milliseconds, "lossless": True, "quality": 20, "method": 1}
    first.save(buffer, "WEBP", save_all=True, append_images=rest, **options)
    return data_uri(buffer.getvalue(), "webp")
