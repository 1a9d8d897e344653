"""An audit in sentences that a pathologist understands."""

from dataclasses import dataclass
from math import isnan
from typing import Any

import pandas as pd

from histovault.auditing.variables import AS_LEVELS
from histovault.auditing.verdict import Row, cannot_be_told_apart, metric_name
from histovault.errors import listing
from histovault.plugin.analysis import VERDICTS, AuditSettings
from histovault.stats.prognosis import RISK_TERM
from histovault.stats.roles import role_of
from histovault_registry.verdict import SIGNALS, VALIDATION


@dataclass(frozen=True, eq=False)
class Line:
    """One target by one variable, with the classes of a multi-class target taken together."""

    target: str
    by: str
    cut: str
    verdict: str
    decides: bool
    figures: str
    reason: str
    entangled: bool
    rows: list[dict[str, Any]]
    strata: list[dict[str, Any]]

    @property
    def name(self) -> str:
        """The variable, with its cut."""
        return f"{self.by}, cut at {self.cut}" if self.cut not in ("", AS_LEVELS) else self.by

    def __str__(self) -> str:
        verdict = self.verdict if self.decides else f"{self.verdict}, but a near-synonym that decides nothing"
        return f"{self.target} by {self.name} ({verdict}): {f'{self.figures} {self.reason}'.strip()}"


def worst(verdicts: list[str]) -> str:
    """The worst of some verdicts. Having none is inconclusive."""
    return max(verdicts, key=VERDICTS.index, default="inconclusive")


def level_name(stratum: Row) -> str:
    """A stratum's level, with its variable where the level alone would say little."""
    level = stratum["level"]
    return f"{stratum['by']} = {level}" if level.isdecimal() and len(level) < 2 else level


def _by_variable(table: pd.DataFrame) -> dict[tuple[str, str, str], list[dict[str, Any]]]:
    groups: dict[tuple[str, str, str], list[dict[str, Any]]] = {}
    for row in table.fillna({"cut": ""}).to_dict("records"):
        groups.setdefault((row["target"], row["by"], row["cut"]), []).append(row)
    return groups


def lines_of(
    findings: pd.DataFrame, strata: pd.DataFrame, tasks: dict[str, str], settings: AuditSettings
) -> list[Line]:
    """The findings in words, the gravest of each target first."""
    lines, strata_of = [], _by_variable(strata)
    for key, rows in _by_variable(findings).items():
        target, by, cut = key
        levels = strata_of.get(key, [])
        entangled = 2 * sum(cannot_be_told_apart(row, settings) for row in rows) > len(rows)
        verdict = worst([row["verdict"] for row in rows])
        if len(rows) > 1:
            figures, reason = _over_classes(rows, levels, verdict, settings)
        else:
            figures, reason = _figures(rows[0], levels), rows[0]["reason"]
        lines.append(
            Line(target, by, cut, verdict, bool(rows[0]["decides"]), figures, reason, entangled, rows, levels)
        )

    def gravity(line: Line) -> tuple[Any, ...]:
        loss = max(
            (row["auroc"] - row["adjusted_auroc"] for row in line.rows if row["overlap"] > 0), default=0
        )
        return (
            list(tasks).index(line.target),
            not line.decides,
            -VERDICTS.index(line.verdict),
            -round(loss, 2),
        )

    return sorted(lines, key=gravity)


def _alike(by: str, strata: list[dict[str, Any]]) -> str:
    levels = {stratum["level"].casefold() for stratum in strata}
    if any(level.startswith("<=") for level in levels):
        return f"similar {by}"
    is_status = bool(levels & {"0", "false", "no", "negative", "wt"}) and len(levels) == 2 and not role_of(by)
    return f"the same {by}{' status' if is_status and 'status' not in by.casefold() else ''}"


def _figures(row: Row, strata: list[dict[str, Any]]) -> str:
    if isnan(row["auroc"]) or row["by"] == VALIDATION:
        return ""
    text = f"{row['auroc']:.2f} overall"
    if not isnan(row["adjusted_auroc"]):
        text += f", {row['adjusted_auroc']:.2f} among patients with {_alike(row['by'], strata)}"
    if row["baseline_auroc"] < 0.505:
        text += f"; {row['by']} alone does no better than chance"
    elif not isnan(row["baseline_auroc"]):
        text += f"; {row['by']} alone gives {row['baseline_auroc']:.2f}"
        if row["gain_high"] < 0:
            text += ", which is better"
        elif row["baseline_auroc"] >= 0.55 and row["gain_low"] <= 0:
            text += (
                ", and the model's lead over that could be chance"
                if row["gain"] > 0
                else ", which is as good"
            )
    return f"{text}."


def _over_classes(
    rows: list[dict[str, Any]], strata: list[dict[str, Any]], verdict: str, settings: AuditSettings
) -> tuple[str, str]:
    target, by = rows[0]["target"], rows[0]["by"]
    entangled = sum(cannot_be_told_apart(row, settings) for row in rows)
    means = pd.DataFrame(rows)[
        ["auroc", "adjusted_auroc", "baseline_auroc", "gain", "gain_low", "gain_high"]
    ].mean(skipna=False)
    figures = _figures({"by": by, **means}, strata)
    reasons = []
    if entangled:
        reasons.append(
            f"Here {by} and {target} cannot be told apart for {entangled} of {len(rows)} classes: nearly "
            f"every level holds a single class, so a model that only recognised {by} would score as well."
        )
    named = [row for row in rows if row["verdict"] == verdict != "clear"]
    if rest := [row for row in named if verdict == "confounded" or not cannot_be_told_apart(row, settings)]:
        example = "" if entangled else f" For {rest[0]['class']}: {rest[0]['reason']}"
        classes = listing([row["class"] for row in rest], 5)
        reasons.append(f"{verdict.capitalize()} for {len(rest)} of {len(rows)} classes: {classes}.{example}")
    return figures and f"Mean over the classes: {figures}", " ".join(reasons)


def overall_sentence(metrics: Row) -> str:
    """How well the model does on one target before anything is adjusted."""
    task, target, area = metrics["task"], metrics["target"], metrics["auroc"]
    if task == "multiclass":
        return f"The model predicts {target} with a mean AUROC of {area:.2f} in {metrics['n']:,} patients."
    kind = "had the event" if task == "survival" else f"are positive ({target} = {metrics['positive']})"
    return (
        f"The model predicts {target} with {'a' if task == 'survival' else 'an'} {metric_name(task)} of "
        f"{area:.2f}{_interval(metrics)} in {metrics['n']:,} patients, "
        f"of whom {metrics['positives']:,.0f} {kind}."
    )


def signal_sentence(joint: Row, task: str) -> str:
    """Whether the image adds to what is known without it."""
    if joint["signal"] not in SIGNALS:
        return ""
    variables, metric = joint["variables"], metric_name(task)
    answer = f"{SIGNALS[joint['signal']]} (signal: {joint['signal']})."
    if joint["signal"] == "none":
        return answer
    if not variables:
        return f"The model beats chance, but there was no variable to hold fixed (signal: {joint['signal']})."
    named = listing(variables) if len(variables) <= 5 else f"all {len(variables)} variables"
    digits = 3 if abs(joint["combined_auroc"] - joint["known_auroc"]) < 0.02 else 2
    if isnan(joint["joint_auroc"]):
        return f"{answer} Hardly any patients who are alike in {named} differ in {joint['target']}."
    return (
        f"{answer} Between patients who are alike in {named}, the {metric} is {joint['joint_auroc']:.2f}. "
        f"Without the image, {'they give' if len(variables) > 1 else 'that gives'} "
        f"{joint['known_auroc']:.{digits}f}, and with it {joint['combined_auroc']:.{digits}f}."
    )


def weakest_sentence(lines: list[Line], task: str) -> str:
    """The subgroup in which the model does worst."""
    judged = [
        stratum
        for line in lines
        if line.decides
        for stratum in line.strata
        if not stratum["too_small"] and not isnan(stratum["auroc"])
    ]
    if not judged:
        return ""
    weakest = min(judged, key=lambda stratum: stratum["auroc"])
    level = weakest["level"] + (f", for the class {weakest['class']}" if task == "multiclass" else "")
    return (
        f"The weakest subgroup that is large enough to judge is where {weakest['by']} is {level}: "
        f"{weakest['auroc']:.2f}{_interval(weakest)} in {weakest['n']:,} patients."
    )


def hazard_sentence(cox: pd.DataFrame) -> str:
    """The risk score's hazard ratio in the last model of a Cox table, and what that is adjusted for."""
    row = cox[cox["model"] == cox["model"].iloc[-1]].iloc[0]
    if row["term"] != RISK_TERM or isnan(row["hazard_ratio"]):
        return ""
    return (
        f"One standard deviation of the score has a hazard ratio of {row['hazard_ratio']:.2f} (95% interval "
        f"{row['low']:.2f} to {row['high']:.2f}), adjusted for {row['adjusted_for'] or 'nothing'}."
    )


def names_with(verdict: str, lines: list[Line]) -> list[str]:
    """The deciding variables that have this verdict."""
    return list(dict.fromkeys(line.by for line in lines if line.decides and line.verdict == verdict))


def verdict_sentence(lines: list[Line]) -> str:
    """One target's verdict, naming the variables behind it."""
    phrases = {"confounded": "Confounded by", "inconclusive": "Inconclusive for", "clear": "Clear of"}
    parts = [
        f"{phrase} {listing(names, 30)}."
        for verdict, phrase in phrases.items()
        if (names := [name for name in names_with(verdict, lines) if name != VALIDATION])
    ]
    if entangled := [line.by for line in lines if line.decides and line.entangled]:
        parts.append(f"In this cohort, {lines[0].target} cannot be told apart from {listing(entangled)}.")
    return " ".join(parts)


def _interval(row: Row) -> str:
    low, high = row["auroc_low"], row["auroc_high"]
    return "" if isnan(low) else f" (95% interval {low:.2f} to {high:.2f})"
