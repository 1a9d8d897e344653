"""The rule that turns a finding's numbers into a verdict, and says why."""

from collections.abc import Mapping, Sequence
from math import isnan, nan
from typing import Any

from histovault.errors import listing
from histovault.plugin.analysis import AuditSettings
from histovault.stats.roles import role_of

Row = Mapping[str, Any]


def metric_name(task: str) -> str:
    """What the task's `auroc` columns hold."""
    return "concordance" if task == "survival" else "AUROC"


def cannot_be_told_apart(finding: Row, settings: AuditSettings) -> bool:
    """Whether nearly every stratum holds a single class."""
    return bool(finding.get("overlap", nan) < settings.least_overlap)


def judge(finding: Row, strata: Sequence[Row], task: str, settings: AuditSettings) -> tuple[str, list[str]]:
    """The verdict of one target by one variable, and its reasons."""
    doubts = _doubts(finding, task, settings)
    if faults := _faults(finding, strata, task, settings):
        return "confounded", faults + (doubts if cannot_be_told_apart(finding, settings) else [])
    return ("inconclusive", doubts) if doubts else ("clear", [])


def _faults(finding: Row, strata: Sequence[Row], task: str, settings: AuditSettings) -> list[str]:
    by, metric = finding["by"], metric_name(task)
    gap, shift = finding.get("gap", nan), finding.get("shift", nan)
    sizes = []
    if abs(gap) >= settings.gap:
        sizes.append(
            f"{'adds' if gap > 0 else 'takes'} {abs(gap):.2f} {'to' if gap > 0 else 'from'} the {metric}"
        )
    if shift >= settings.shift:
        share = f"{shift:.0%} of what" if shift < 1 else "more than"
        sizes.append(f"moves scores by {share} the {'outcome' if task == 'survival' else 'label'} does")
    faults = []
    if sizes and finding.get("q", nan) < settings.alpha:
        alike = "the same outcome" if task == "survival" else f"the same {finding['target']}"
        faults.append(f"Among patients with {alike}, scores differ by {by}. That {' and '.join(sizes)}.")
    weak = [
        f"{stratum['auroc']:.2f} where {by} is {stratum['level']}"
        for stratum in strata
        if stratum.get("q", nan) < settings.alpha
        and not stratum["too_small"]
        and finding["auroc"] - stratum["auroc"] >= settings.stratum_drop
    ]
    if weak:
        faults.append(f"The {metric} falls to {listing(weak, 3)}.")
    return faults


def _doubts(finding: Row, task: str, settings: AuditSettings) -> list[str]:
    """The first thing that keeps a finding from being clear."""
    by, target, metric = finding["by"], finding["target"], metric_name(task)
    low, high = finding.get("gap_low", nan), finding.get("gap_high", nan)
    positives, others = (
        finding["positives"],
        finding["n"] - (0 if task == "survival" else finding["positives"]),
    )
    if finding["levels"] < 2:
        return [f"These patients have {'a single value' if finding['n'] else 'no values'} of {by}."]
    if cannot_be_told_apart(finding, settings):
        hint = [] if role_of(by) else ["If it only restates the target, say so with --same-as."]
        return [
            f"Here {by} and {target} cannot be told apart: nearly every level of {by} holds a single class.",
            *hint,
        ]
    if min(positives, others) < settings.smallest_class:
        kind = "events" if task == "survival" else "patients of one class"
        return [f"Too few {kind} ({min(positives, others)}) have a known {by} to judge by."]
    if finding["within_folds"] and isnan(finding.get("p", nan)):
        return [
            f"Within folds {by} does not vary, so its effect cannot be told from that of the folds' models."
        ]
    if isnan(finding.get("gap", nan)) or isnan(low):
        return [f"The {metric} within the levels of {by} is undefined."]
    if finding["adjusted_high"] < 0.5:
        return [
            f"The {metric} is below chance. Check that a high score stands for the positive class or event."
        ]
    if not finding["adjusted_low"] > 0.5:
        return [
            f"Within the levels of {by} the model is not shown to beat chance ({metric} "
            f"{finding['adjusted_low']:.2f} to {finding['adjusted_high']:.2f})."
        ]
    if max(-low, high) >= settings.gap_margin:
        return [f"There are too few patients to tell: {by} may add anything from {low:+.2f} to {high:+.2f}."]
    return []
