"""What the audit's report shows for each target."""

from collections.abc import Iterator, Sequence
from math import isnan
from typing import Any

import numpy as np
import pandas as pd
from markupsafe import Markup

from histovault.auditing import wording
from histovault.auditing.cohort_shift import label_and_flags
from histovault.auditing.result import FINDING_COLUMNS, TOO_THIN, AuditResult
from histovault.auditing.screening import associations
from histovault.auditing.verdict import Row, metric_name
from histovault.auditing.wording import Line
from histovault.errors import listing
from histovault.plugin.analysis import Target
from histovault.reports import curves, forests, grids
from histovault.reports.bundle import Bundle
from histovault.reports.page import number, p_value
from histovault.reports.svg import SERIES, Canvas
from histovault.stats.classes import confusion_matrix
from histovault.stats.prognosis import high_risk, stage_groups
from histovault.stats.resampling import bootstrap

MOST_FOREST_ROWS = 45
MOST_CLASSES = 60
MOST_DOUGHNUT_ROWS = 3
MOST_STAGES = 9
VARIABLES_WITH_CURVES = 4


def _largest(strata: Sequence[Row], count: int, alpha: float) -> list[Row]:
    """The strata with an AUROC, in their own order; of too many, those that differ or are largest."""
    defined = [index for index, row in enumerate(strata) if not isnan(row["auroc"])]
    ranked = sorted(
        defined, key=lambda at: (strata[at]["too_small"], not strata[at]["q"] < alpha, -strata[at]["n"])
    )
    return [strata[index] for index in (sorted(ranked[:count]) if len(defined) <= 8 else ranked[:count])]


def findings_map(result: AuditResult, bundle: Bundle) -> Markup | None:
    """The gap of every target or class by every variable, where there are several of both."""
    findings = result.findings[result.findings["levels"] > 0]
    names = findings["target"] + (" " + findings["class"]).fillna("")
    (rows, row_names), (columns, column_names) = pd.factorize(names), pd.factorize(findings["by"])
    if not (2 <= len(row_names) <= MOST_CLASSES and 2 <= len(column_names) <= MOST_CLASSES):
        return None
    shape = len(row_names), len(column_names)
    values, marks = np.full(shape, np.nan), np.full(shape, "", object)
    values[rows, columns] = findings["gap"] / 0.15
    marks[rows, columns] = findings["verdict"].map({"confounded": "●", "inconclusive": "?", "clear": ""})
    return bundle.figure("gaps", grids.heat_map(values, marks, list(row_names), list(column_names)))


class Chapter:
    """One target's sentences and figures. The template asks for each figure once."""

    def __init__(self, result: AuditResult, target: Target, bundle: Bundle, detailed: bool) -> None:
        self.result, self.target, self.bundle, self.detailed = result, target, bundle, detailed
        self.name, self.metric, self.alpha = target.name, metric_name(target.task), result.settings.alpha
        self.verdict, self.lines = result.target_verdicts[self.name], result.lines[self.name]
        self.tested = [line for line in self.lines if line.strata]
        self.metrics = result.metrics[result.metrics["target"] == self.name].to_dict("records")[0]
        self.overall, self.ruling = (
            wording.overall_sentence(self.metrics),
            wording.verdict_sentence(self.lines),
        )
        self.coverage = result.coverage[self.name]
        self.joint = result.joint[result.joint["target"] == self.name].to_dict("records")[0]
        self.signal = wording.signal_sentence(self.joint, target.task)
        self.weakest = wording.weakest_sentence(self.lines, target.task)
        clear = [line.by for line in self.lines if line.verdict == "clear"]
        self.clear = listing([*clear, *self.coverage.screened], 40)
        self.too_thin = listing(
            (name for name, why in self.coverage.passed_over.items() if why == TOO_THIN), 40
        )
        self.by_class = target.task == "multiclass"
        self.probabilities = not isnan(self.metrics.get("brier", np.nan))

    def _figure(self, title: str, canvas: Canvas) -> Markup:
        return self.bundle.figure(f"{title} {self.name}", canvas)

    def overview(self) -> list[Markup]:
        """What remains after each variable."""
        return (
            []
            if self.by_class
            else self._remaining([(line.name, line.rows[0]) for line in self.tested], "the variable")
        )

    def classes(self, line: Line) -> list[Markup]:
        """What remains of each class after one variable."""
        return self._remaining([(row["class"], row) for row in line.rows[:MOST_CLASSES]], line.by)

    def _remaining(self, rows: list[tuple[str, Any]], adjusted_for: str) -> list[Markup]:
        pages = (rows[start : start + MOST_FOREST_ROWS] for start in range(0, len(rows), MOST_FOREST_ROWS))
        return [
            self._figure(f"adjusted by {adjusted_for}", forests.remaining(page, self.metric, adjusted_for))
            for page in pages
        ]

    def forests(self, line: Line) -> Iterator[tuple[Row, Markup, list[Row]]]:
        """The finding, its forest and the strata in it; of many classes, for the first confounded ones."""
        rows = (
            [row for row in line.rows if row["verdict"] == "confounded"][:3] if self.by_class else line.rows
        )
        for row in rows:
            own = [level for level in line.strata if not self.by_class or level["class"] == row["class"]]
            if strata := _largest(own, MOST_FOREST_ROWS, self.alpha):
                canvas = forests.forest(row, strata, self.metric, self.alpha)
                yield row, self._figure(f"strata {line.by}", canvas), strata

    def doughnuts(self) -> list[Markup]:
        """The violin and doughnuts, in rows, for the gravest variables."""
        rows: list[list[tuple[Row, list[Row]]]] = []
        for line in () if self.by_class else self.tested:
            if strata := _largest(line.strata, 8, self.alpha):
                fitting = (
                    row for row in rows if sum(len(own) for _, own in row) + len(strata) <= forests.SLOTS
                )
                if (row := next(fitting, None)) is None:
                    rows.append(row := [])
                row.append((line.rows[0], strata))
        if not rows:
            return []
        target, settings = self.target, self.result.settings
        (draws,) = bootstrap(
            [(target.scores, None)],
            target.labels,
            target.times,
            resamples=settings.resamples,
            seed=settings.seed,
        )
        figures = (
            forests.doughnuts(row, draws[~np.isnan(draws)], self.metric, self.alpha)
            for row in rows[:MOST_DOUGHNUT_ROWS]
        )
        return [self._figure("doughnuts", canvas) for canvas in figures]

    def curves(self, line: Line | None = None) -> list[Markup]:
        """ROC and calibration curves of all patients, or of a grave variable's largest strata."""
        if self.target.task != "binary" or (line and line not in self.tested[:VARIABLES_WITH_CURVES]):
            return []
        scores, labels = self.target.scores, self.target.labels
        groups = {"All patients": np.ones(len(labels), bool)}
        if line:
            variable = self.result.variables[self.name, line.by, line.cut]
            judged = _largest([row for row in line.strata if not row["too_small"]], len(SERIES), self.alpha)
            groups = {
                wording.level_name(row): variable.levels == variable.level_names.index(row["level"])
                for row in judged
            }
            if len(groups) < 2:
                return []
        canvases = {"roc": curves.roc(scores, labels, groups)}
        if self.probabilities:
            canvases["calibration"] = curves.calibration(scores, labels, groups)
        canvases["scores"] = curves.score_ranges(scores, labels, groups)
        return [
            self._figure(f"{kind} {line.by if line else ''}", canvas) for kind, canvas in canvases.items()
        ]

    def survival_curves(self) -> list[Markup]:
        """Kaplan–Meier curves of all patients, and of each stage."""
        target, times = self.target, self.target.times
        tests = next((one.tables for one in self.exhibits if "Log-rank tests" in one.tables), None)
        if times is None or tests is None:
            return []
        high, figures = high_risk(target.scores, target.folds), []
        groups = list(stage_groups(target.covariates).items())[:MOST_STAGES]
        for (name, mask), p in zip(groups, tests["Log-rank tests"]["p"], strict=False):
            title = f"{name}: log-rank p {'= ' * bool(not p < 0.001)}{p_value(p)}"
            canvas = curves.kaplan_meier(title, high[mask], target.labels[mask], times[mask], times.max())
            figures.append(self._figure(f"kaplan meier {name}", canvas))
        return figures

    def confusion(self) -> Markup | None:
        """The confusion matrix, shaded by each true class's share."""
        if not self.by_class or len(self.target.classes) > MOST_CLASSES:
            return None
        counts, names = confusion_matrix(self.target.scores, self.target.labels), self.target.classes
        shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
        return self._figure(
            "confusion",
            grids.heat_map(-np.sqrt(shares), np.where(counts, counts.astype(str), ""), names, names),
        )

    def links(self) -> Markup | None:
        """How the label and the two-valued variables go together."""
        if self.target.task != "binary":
            return None
        covariates = self.target.covariates
        names = list(dict.fromkeys(line.by for line in self.tested if len(line.strata) == 2 and not line.cut))
        flags = label_and_flags(
            self.target, [name for name in names if name in covariates][: grids.MOST_LABELS - 1]
        )
        if len(flags.positives) < 2:
            return None
        shares = flags.values.mean()
        return self._figure("links", grids.odds_map(associations(flags), "log2_odds", shares, self.alpha))

    @property
    def exhibits(self) -> list[Any]:
        """The analyses' tables and figures for this target, or for one of its classes."""
        return [one for one in self.result.exhibits if one.target == self.name]

    def other_values(self) -> pd.DataFrame:
        """The columns that other analyses added to the findings."""
        own = self.result.findings[self.result.findings["target"] == self.name]
        added = [name for name in own.columns if name not in FINDING_COLUMNS.split()]
        return own[["class", "by", *added]].dropna(subset=added, how="all").dropna(axis=1, how="all")

    def unjudged(self) -> list[tuple[str, list[str]]]:
        """For each variable, what could not be judged and why."""
        found = []
        for line in self.lines:
            notes = [line.reason] if line.verdict == "inconclusive" else []
            if (missing := line.rows[0]["missing"]) > 0:
                notes.append(
                    f"It is not known for {missing:,.0f} of the patients, who are left out of this finding."
                )
            undefined = [row for row in line.strata if isnan(row["auroc"])]
            small = [row for row in line.strata if not isnan(row["auroc"]) and row["too_small"]]
            counted = "events" if self.target.times is not None else "positive"
            lacking = "No pair to compare" if self.target.times is not None else "One class only"
            for why, rows in ((f"{lacking}, so no {self.metric}", undefined), ("Too small to judge", small)):
                if rows and self.by_class:
                    notes.append(
                        f"{why}: {len(rows):,} of the {len(line.strata):,} pairs of a class and a level."
                    )
                elif rows:
                    names = (
                        f"{wording.level_name(row)} ({row['positives']} of {row['n']} {counted})"
                        for row in rows
                    )
                    notes.append(f"{why}: {listing(names, 8)}.")
            if notes:
                found.append((line.name, notes))
        return found

    def passed_over(self) -> dict[str, str]:
        """By reason, the columns that have no finding."""
        names = pd.Series(self.coverage.passed_over, dtype=object)
        return {why: listing(own.index, 12) for why, own in names.groupby(names)}

    def interval(self, row: Row, value: str, ends: str) -> str:
        """A finding's value with its interval."""
        if value == "gap" and not (row["within_folds"] or row["held_out"]):
            # The difference of the figures that are shown, so that the sum adds up.
            row = {**row, "gap": round(row["auroc"], 3) - round(row["adjusted_auroc"], 3)}
        if isnan(row[f"{ends}_low"]):
            return number(row[value], 3)
        return (
            f"{number(row[value], 3)} ({number(row[f'{ends}_low'], 3)} to {number(row[f'{ends}_high'], 3)})"
        )
