"""The rule that turns a finding's numbers into a verdict, and says why."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import isnan, nan
from typing import TYPE_CHECKING, Any

import numpy as np

from histovault.errors import listing
from histovault.plugin.analysis import AuditSettings, Variable
from histovault.stats.roles import role_of
from histovault_registry.judging import LONE_SLIDES, NO_SITE, SPLIT_PATIENTS

if TYPE_CHECKING:
    from histovault.auditing.request import Request
    from histovault.auditing.subject import Subject

MIN_KNOWN_SITES_SHARE = 0.9
NO_HOSPITAL = ("other", "others", "unspecified", "various", "misc", "none")
NOTHING_TO_TEST = "There was nothing to test against. Add columns such as site, grade or sex."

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


def missing_evidence(
    subject: Subject, request: Request, findings: Sequence[Row], sites: Sequence[Variable]
) -> list[str]:
    """What keeps a target from being clear, whatever its findings say."""
    if subject.external:
        return []
    missing, stated = [], request.statements
    known = max((_known_share(site) for site in sites if site.varies), default=0)
    if 0 < known < MIN_KNOWN_SITES_SHARE and not request.by:
        missing.append(f"The site is known for only {known:.0%} of the patients. Fill it in for the others.")
    if not (known or stated.single_site or request.by):
        missing.append(NO_SITE)
    if subject.registered and subject.cohort.lone_slides and not stated.one_slide_per_patient:
        missing.append(LONE_SLIDES)
    if subject.registered and subject.cohort.splits_patients:
        missing.append(SPLIT_PATIENTS)
    if not any(row["decides"] and row["levels"] for row in findings):
        missing.append(NOTHING_TO_TEST)
    return missing


def _known_share(site: Variable) -> float:
    named = [level.casefold() not in NO_HOSPITAL for level in site.level_names]
    return float(np.array([*named, False])[site.levels].mean())


def _faults(finding: Row, strata: Sequence[Row], task: str, settings: AuditSettings) -> list[str]:
    by, metric = finding["by"], metric_name(task)
    gap, shift = finding.get("gap", nan), finding.get("shift", nan)
    faults = []
    if finding.get("q", nan) < settings.dependence_alpha and (
        abs(gap) >= settings.gap or shift >= settings.shift
    ):
        alike = "the same outcome" if task == "survival" else f"the same {finding['target']}"
        effect = (
            f"So part of the {metric} comes from {by}."
            if gap >= settings.gap
            else "So the same score means different things in these groups."
        )
        faults.append(
            f"Among patients with {alike}, scores are higher where {by} is {finding['scores_highest']} "
            f"than where it is {finding['scores_lowest']}. {effect}"
        )
    # Scores of different models pool badly, which would lower the bar for every held-out stratum.
    usual = max(finding["auroc"], finding.get("adjusted_auroc", nan) if finding["held_out"] else 0)
    weak = [
        f"{stratum['auroc']:.2f} where {by} is {stratum['level']}"
        for stratum in strata
        if stratum.get("q", nan) < settings.stratum_alpha
        and not stratum["too_small"]
        and usual - stratum["auroc"] >= settings.stratum_drop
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
        hint = (
            []
            if role_of(by) or finding["technical"]
            else ["If it only restates the target, say so with --same-as."]
        )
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
    if high >= settings.gap_margin:
        return [f"These data leave open whether as much as {high:.2f} of the {metric} comes from {by}."]
    if finding["technical"] and -low >= settings.gap_margin:
        return [f"These data leave open whether differences by {by} cost the {metric} as much as {-low:.2f}."]
    return []
