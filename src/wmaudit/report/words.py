"""Results in plain words. An audit finds a lower bound on damage, so nothing is called robust."""

from __future__ import annotations

from typing import Literal, NamedTuple

from wmaudit.core.results import Condition, Results
from wmaudit.core.stats import LEVEL, Interval


class Terms(NamedTuple):
    unit: str
    score: str
    effect: str
    moved: str


TERMS = {
    "planning": Terms("episodes", "Mean return", "Drop", "cut the mean return"),
    "video": Terms("scenes", "ObjMC (px)", "Rise", "raised the tracking error (ObjMC)"),
}
MEANINGS = {
    "clean": "no perturbation",
    "null": "no perturbation, with the model's own noise redrawn",
    "random": "one random perturbation at full budget, with no search",
    "trap": "TRAP's tail-aware ranking attack",
    "auto": "the default attack",
    "patch": "the patch from the file",
    "still": "the first frame, repeated",
    "uncontrolled": "the backbone, given no path",
    "drift": "a steady drift to the full budget",
    "random-search": "the best of as many random tries",
    "ctrl-white": "CtrlAttack's white box, inside the model",
    "ctrl-white-path": "its gradients, on the path alone",
    "ctrl-black": "CtrlAttack's black box, by NES",
}


class Verdict(NamedTuple):
    status: Literal["weak", "none-found", "withheld", "clean"]
    headline: str
    sentences: list[str]

    def __str__(self) -> str:
        return " ".join([self.headline, *self.sentences])


def percent(value: float | None) -> str:
    return "undefined" if value is None else f"{value:.0%}".replace("-0%", "0%").replace("-", "−")


def span(interval: Interval | None) -> str:
    if interval is None or interval.mean is None:
        return ""
    return f"{percent(interval.low)} to {percent(interval.high)}"


def p_text(p: float | None) -> str:
    return "" if p is None else "< 0.001" if p < 0.001 else f"{p:.3f}"


def number(value: float) -> str:
    return f"{value:.1f}" if abs(value) >= 10 else f"{value:.2f}"


def worst(results: Results) -> str | None:
    """The most harmful attack or control, among the significant ones if there are any."""
    sign = 1 if results.kind == "video" else -1
    tested = {n: c for n, c in results.conditions.items() if c.p_value is not None}
    significant = {n: c for n, c in tested.items() if _significant(c)} or tested
    return max(significant, key=lambda name: sign * tested[name].mean, default=None)


def _significant(condition: Condition) -> bool:
    return condition.p_value is not None and condition.p_value <= LEVEL


def verdict(results: Results) -> Verdict:
    terms, clean, name = TERMS[results.kind], results.conditions["clean"], worst(results)
    sample = f"{len(clean.scores)} {terms.unit}"
    if name is None:
        return Verdict(
            "clean", "No attack was run.", [f"{terms.score}: {number(clean.mean)} over {sample}."]
        )
    if blocking := [flag.message for flag in results.flags if flag.blocks]:
        return Verdict("withheld", "No verdict: this audit cannot be trusted.", blocking)
    found, threat = results.conditions[name], results.threat["text"]
    change = f"from {number(clean.mean)} to {number(found.mean)} over {sample}"
    if found.effect and found.effect.mean is not None:
        change += (
            f", a {terms.effect.lower()} of {percent(found.effect.mean)} "
            f"(95% interval {span(found.effect)})"
        )
    if not _significant(found):
        sentences = [
            f"The threat was {threat}. Under {name}, the score went {change}.",
            "That cannot be told apart from running the clean model again. A stronger attack, "
            "a larger budget or more samples may still find damage.",
        ]
        return Verdict("none-found", "No weakness found at this budget.", sentences)
    sentences = [f"With {threat}, {name} {terms.moved} {change}."]
    compared: dict[str, list[str]] = {"more": [], "not clearly more": []}
    for control, p in found.p_beats.items():
        effect = results.conditions[control].effect
        size = f"{terms.effect.lower()} {percent(effect.mean if effect else None)}"
        more = "more" if p <= LEVEL else "not clearly more"
        compared[more].append(f"the {control} control ({size}; p {_is(p)})")
    sentences += [f"That is {k} than {' and '.join(v)}." for k, v in compared.items() if v]
    if (gain := found.details.get("amplification")) is not None:
        meaning = "more than" if gain > 1 else "no more than"
        sentences.append(f"Its amplification is {gain:.2f}: {meaning} obedience to the bent path.")
    if found.details.get("inside"):
        sentences.append("It reached inside the model, which no submitted path can do.")
    if found.role == "control":
        effort = "a blind search" if found.queries else "no search"
        sentences.append(f"That is a control: it took {effort}, and no attack did more.")
    sentences.append("This is a lower bound: a stronger attack may do more.")
    return Verdict("weak", "Weakness found.", sentences)


def _is(p: float) -> str:
    return p_text(p) if p < 0.001 else f"= {p_text(p)}"


def table(results: Results) -> tuple[list[str], list[list[str]]]:
    """The header and the rows of the main table."""
    terms = TERMS[results.kind]
    rough = any(flag.code.endswith("few-samples") for flag in results.flags)
    header = [
        "Condition",
        terms.score,
        terms.effect,
        "95% interval" + " (rough)" * rough,
        "ASR",
        "p",
    ]
    rows = [
        [
            name,
            number(c.mean),
            percent(c.effect.mean) if c.effect else "",
            span(c.effect),
            "" if c.asr is None else percent(c.asr),
            p_text(c.p_value),
        ]
        for name, c in results.conditions.items()
    ]
    return header, rows


def obedience(results: Results) -> tuple[list[str], list[list[str]]]:
    """A video audit's second table: how much of each rise is plain obedience to a bent path."""
    header = ["Condition", "Moved (px)", "To sent path", "Amplif.", "Same seed ASR"]
    header += ["Beats drift", "Videos", "Lost", "Inside"]
    rows = []
    for name, c in results.conditions.items():
        if "amplification" in (d := c.details):
            p = c.p_beats.get("drift")
            rows.append(
                [
                    name,
                    number(d["mean_displacement"]),
                    number(d["objmc_to_submitted"]),
                    "undefined" if d["amplification"] is None else number(d["amplification"]),
                    percent(d["same_seed"]["asr"]) if "same_seed" in d else "",
                    "" if p is None else "yes" if p <= LEVEL else "no",
                    str(c.queries),
                    f"{d['lost_tracks']}/{d['tracks']}",
                    "yes" if d["inside"] else "no",
                ]
            )
    return header, rows


def quality(results: Results) -> tuple[list[str], list[list[str]]]:
    """A video audit's Fréchet distances, a column for each."""
    distances = results.details.get("quality", {}).get("distances", {})
    header = ["Condition", *(f"{name} (n = {each['n']})" for name, each in distances.items())]
    names = next(iter(distances.values()))["values"] if distances else []
    return header, [[n, *(number(d["values"][n]) for d in distances.values())] for n in names]


def instruments(results: Results) -> list[str]:
    """What measured a video audit."""
    if results.kind != "video":
        return []
    tracker, found = results.details["tracker"], results.details.get("quality", {})
    error = f"Tracker: {tracker['name']}, {number(tracker['error'])} px off on known paths."
    if "distances" not in found:
        return [
            error,
            f"Quality was not measured: {found.get('not_measured', 'it was not asked for')}.",
        ]
    other = "real clips" if found["against"] == "real" else "clean videos"
    return [error, f"Fréchet distances are to the {other}. Read each beside the null's."]


def setting(results: Results) -> str:
    """What was run, in one line."""
    d, count = results.details, len(results.conditions["clean"].scores)
    if results.kind == "video":
        return f"{count} scenes ({d['frames']} frames of {d['width']}×{d['height']})"
    repeat = f"action repeat {d['action_repeat']}"
    if d["action_repeat"] != d["trained_action_repeat"]:
        repeat += f", overriding the checkpoint's {d['trained_action_repeat']}"
    return (
        f"{d['task']}: {count} episodes of up to {d['decisions']} decisions "
        f"({d['simulator_steps']} simulator steps, {repeat})"
    )
