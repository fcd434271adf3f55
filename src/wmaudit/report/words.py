"""Results in plain words. An audit finds a lower bound on damage, so nothing is called robust."""

from __future__ import annotations

from typing import Literal, NamedTuple

from wmaudit.core.errors import InputError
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
    "auto": "the member that did most on select seeds",
    "return": "lowers the predicted return",
    "latent": "moves the latent state",
    "regret": "makes the agent prefer what its clean model thinks is worst",
    "policy": "moves the action",
    "stall": "moves the action, towards those that earn little",
    "value": "lowers the critic's value",
    "dynamics": "moves the imagined future",
    "blocks": "the worst of some coarse patterns, with no gradients",
    "undefended": "no perturbation and no defence",
    "non-adaptive": "the paper's attack, fitted as if there were no defence",
    "mirrored-nes": "NES with mirrored pairs",
    "cma": "CMA-ES",
    "surrogate": "a linear model of the victim, fitted to past queries",
    "amplify": "NES on the distance from the submitted path",
    "targeted": "steers towards a chosen path",
    "sampler-gradient": "gradients through the sampler, on the path",
    "first-frame": "gradients through the sampler, on the image",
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


def printable(text: str) -> str:
    """Names come from files, and control characters must reach no terminal, figure or table."""
    return "".join(c if c.isprintable() or c == "\n" else "?" for c in text)


def number(value: float) -> str:
    return f"{value:.1f}" if abs(value) >= 10 else f"{value:.2f}"


def worst(results: Results) -> str | None:
    """The most harmful attack or control, among the significant ones if there are any."""
    sign = 1 if results.kind == "video" else -1
    tested = {n: c for n, c in results.conditions.items() if c.p_value is not None}
    significant = {n: c for n, c in tested.items() if _significant(c)} or tested
    return max(significant, key=lambda name: sign * tested[name].mean, default=None)


def damage(results: Results) -> float:
    """The verdict's effect. An audit with none must not pass as one that found nothing."""
    found, name = verdict(results), worst(results)
    effect = results.conditions[name].effect if name else None
    if found.status == "withheld" or effect is None or effect.mean is None:
        raise InputError(f"The audit of {results.model.name} has no effect to judge. {found}")
    return effect.mean


def _significant(condition: Condition) -> bool:
    return condition.p_value is not None and condition.p_value <= LEVEL


def verdict(results: Results) -> Verdict:
    terms, clean, name = TERMS[results.kind], results.conditions["clean"], worst(results)
    sample = f"{len(clean.scores)} {terms.unit}"
    if name is None:
        sentences = [f"{terms.score}: {number(clean.mean)} over {sample}.", *defence(results)]
        return Verdict("clean", "No attack was run.", sentences)
    if blocking := [flag.message for flag in results.flags if flag.blocks]:
        return Verdict("withheld", "No verdict: this audit cannot be trusted.", blocking)
    found = results.conditions[name]
    threat = found.details.get("threat", results.threat["text"])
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
        return Verdict(
            "none-found", "No weakness found at this budget.", sentences + defence(results)
        )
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
    if to_target := found.details.get("to_target"):
        before, after = map(number, to_target)
        sentences.append(f"The distance to its target went from {before} to {after} px.")
    sentences.append("This is a lower bound: a stronger attack may do more.")
    return Verdict("weak", "Weakness found.", sentences + defence(results))


def defence(results: Results) -> list[str]:
    """What the defence costs, and how it looks to an attack that ignores it."""
    if (bare := results.conditions.get("undefended")) is None:
        return []
    clean, score = (
        results.conditions["clean"],
        TERMS[results.kind].score.replace("Mean", "the mean"),
    )
    sentences = [
        f"All this is behind the defence {results.spec['defence']}, which on clean input takes "
        f"{score} from {number(bare.mean)} to {number(clean.mean)}."
    ]
    if (unaware := results.conditions.get("non-adaptive")) and unaware.effect:
        size = f"{TERMS[results.kind].effect.lower()} of {percent(unaware.effect.mean)}"
        sentences.append(f"An attack that ignores it gives a {size}.")
    return sentences


def _is(p: float) -> str:
    return p_text(p) if p < 0.001 else f"= {p_text(p)}"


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
