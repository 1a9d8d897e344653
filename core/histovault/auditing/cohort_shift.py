"""How an external cohort differs from the one that a model was trained on."""

from dataclasses import replace

import numpy as np
import pandas as pd

from histovault import stats
from histovault.auditing.cases import against_the_rest, overall_auroc
from histovault.auditing.runner import Exhibit
from histovault.auditing.screening import Flags, association_changes, flags_of
from histovault.auditing.subject import Subject
from histovault.auditing.verdict import metric_name
from histovault.errors import listing
from histovault.plugin.analysis import Target
from histovault.stats.association import independence_test
from histovault.stats.dependence import level_test
from histovault.stats.ranking import normal_p
from histovault_registry.judging import validation_finding


def with_shift(external: Subject, trained: Subject, leaked: bool) -> Subject:
    """The external subject, with whether the model holds up, and tables and sentences on what has moved."""
    before = {target.name: target for target in trained.targets}
    exhibits, findings, remarks = [], [], list(external.remarks)
    for target in external.targets:
        table, metric = _shift(before[target.name], target), metric_name(target.task)
        # A leaked model's own figure is no standard to hold it to.
        expected = None if leaked else overall_auroc(before[target.name])
        found = validation_finding(target.name, len(target.labels), overall_auroc(target), expected, metric)
        row = {"target": found.target, "by": found.by, "verdict": found.verdict, "reason": found.reason}
        findings.append(
            row | {"n": found.patients, "auroc": found.auroc, "levels": 0, "decides": True, "failed": False}
        )
        tables = {"Shift from the training cohort": table}
        areas = table[table["measure"] == metric]
        remarks.append(
            f"{target.name}: the {metric} is {areas['external'].mean():.2f} on these new patients, and was "
            f"{areas['training'].mean():.2f} in cross-validation."
        )
        if target.task == "binary" and len(links := _links(before[target.name], target)):
            tables["Links that the label has in each cohort"] = links
            if len(changed := links["with"][links["q"] < target.audit.alpha]):
                remarks.append(
                    f"{target.name} goes differently with {listing(changed)} here than in training."
                )
        exhibits.append(Exhibit("external validation", target.name, tables))
    return replace(external, findings=findings, exhibits=exhibits, remarks=remarks)


def _shift(training: Target, external: Target) -> pd.DataFrame:
    rows, earlier = [], {name: arrays for name, *arrays in against_the_rest(training)}
    groups = ("censored", "events") if training.task == "survival" else ("negatives", "positives")
    for name, *later in against_the_rest(external):
        scores, labels = (np.concatenate(both) for both in zip(earlier[name], later, strict=True))
        is_new = (np.arange(len(scores)) >= len(training.labels)).astype(np.int64)
        times = None if training.times is None else np.r_[training.times, external.times]
        ranking = stats.rank_within(scores, labels, is_new, times)
        p = (
            normal_p(np.diff(ranking.value)[0], np.sqrt(ranking.variance.sum()))
            if ranking.variance.all()
            else np.nan
        )
        rows.append([name, metric_name(training.task), *ranking.value, p])
        shares = np.bincount(is_new, labels) / np.bincount(is_new)
        rows.append([name, f"share of {groups[1]}", *shares, independence_test(labels, is_new)])
        for group, side in zip(groups, (~labels, labels), strict=True) if name is None else ():
            medians = pd.Series(scores[side]).groupby(is_new[side]).median().reindex([0, 1])
            test = (
                level_test(scores[side], is_new[side], 0 * is_new[side]).p
                if medians.notna().all()
                else np.nan
            )
            rows.append([name, f"median score of {group}", *medians, test])
    return pd.DataFrame(rows, columns=["class", "measure", "training", "external", "p"]).dropna(
        axis=1, how="all"
    )


def label_and_flags(target: Target, columns: list[str]) -> Flags:
    """A binary target's label, followed by those of these columns that have two values."""
    flags = flags_of(target.covariates[columns])
    flags.values.insert(0, target.name, target.labels.astype(float))
    return replace(flags, positives={target.name: target.classes[1], **flags.positives})


def _links(training: Target, external: Target) -> pd.DataFrame:
    shared = [name for name in training.covariates if name in external.covariates]
    changes = association_changes(label_and_flags(training, shared), label_and_flags(external, shared))
    own = changes[changes["first"] == training.name]
    names = {"second": "with", "log2_odds": "log2_odds_training", "log2_odds_other": "log2_odds_external"}
    return own[list(names)].rename(columns=names).assign(q=stats.benjamini_hochberg(own["p"]))
