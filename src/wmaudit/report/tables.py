"""A report's tables, each as a header and rows of text."""

from __future__ import annotations

from wmaudit.core.results import Results
from wmaudit.core.stats import LEVEL
from wmaudit.report.words import TERMS, number, p_text, percent, span

Table = tuple[list[str], list[list[str]]]


def main(results: Results) -> Table:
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
    if results.kind == "video":  # the share of points that were in the frame and tracked
        header.append("Scored")
        for row, condition in zip(rows, results.conditions.values(), strict=True):
            row.append(percent(condition.details["coverage"]))
    return header, rows


def obedience(results: Results) -> Table:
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


def quality(results: Results) -> Table:
    """A video audit's Fréchet distances, a column for each."""
    distances = results.details.get("quality", {}).get("distances", {})
    header = ["Condition", *(f"{name} (n = {each['n']})" for name, each in distances.items())]
    names = next(iter(distances.values()))["values"] if distances else []
    return header, [[n, *(number(d["values"][n]) for d in distances.values())] for n in names]


def members(results: Results) -> Table:
    """What each member of a search scored on select seeds, round by round."""
    searches = [c.details["members"] for c in results.conditions.values() if "members" in c.details]
    rounds = max((len(s) for each in searches for s in each["reached"].values()), default=0)
    rows = []
    for each in searches:
        for name, scores in each["reached"].items():
            won = "yes" if name == each["winner"] else ""
            won = f"{each['wins'].get(name, 0)} scenes" if "wins" in each else won
            rows.append([name, *map(number, scores), *[""] * (rounds - len(scores)), won])
    return ["Member", *(f"Select round {n + 1}" for n in range(rounds)), "Won"], rows
