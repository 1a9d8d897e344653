"""How the labels of a cohort go with one another and with its other columns, before any model is trained."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from histovault import stats
from histovault.auditing.columns import find_candidates
from histovault.auditing.site_probe import SiteProbe
from histovault.cohort import labels
from histovault.errors import InputError, listing
from histovault.plugin.analysis import Variable
from histovault.stats.association import (
    fisher_exact,
    independence_test,
    log2_odds,
    odds_change_test,
    pair_tables,
)
from histovault.stats.dependence import level_test
from histovault.stats.roles import role_of

ALPHA = 0.05
MOST_LABELS = 3_000
MOST_OTHER_COLUMNS = 30
DEMOGRAPHIC = ("sex", "race", "age")
CELLS = ["both", "first_only", "second_only", "neither"]
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Flags:
    """A cohort's two-valued columns as 1, 0 and NaN, what 1 stands for in each, and the other columns."""

    values: pd.DataFrame
    positives: dict[str, str]
    guessed: frozenset[str]
    others: list[Variable]


def flags_of(table: pd.DataFrame) -> Flags:
    """Where words do not say which of two values is positive, it is the later one. Results name it."""
    values, positives, guessed, others = {}, {}, set(), []
    for variable in find_candidates(table).variables:
        if len(variable.level_names) > 2 or role_of(variable.name) in DEMOGRAPHIC:
            others.append(variable)
        if len(variable.level_names) > 2:
            continue
        positive = variable.level_names[1]
        try:
            if variable.level_names != ("0", "1"):
                positive = str(labels.binary(pd.Series(variable.level_names)).positive)
        except InputError:
            guessed.add(variable.name)
        is_positive = variable.levels == variable.level_names.index(positive)
        values[variable.name], positives[variable.name] = (
            np.where(variable.levels < 0, np.nan, is_positive),
            positive,
        )
    if len(values) > MOST_LABELS:
        raise InputError(
            f"A screen takes at most {MOST_LABELS:,} labels, not {len(values):,}. Name some with --column."
        )
    return Flags(pd.DataFrame(values, table.index), positives, frozenset(guessed), others)


def _pairs(flags: pd.DataFrame) -> pd.DataFrame:
    first, second = np.triu_indices(flags.shape[1], 1)
    cells = pair_tables(flags.to_numpy())[:, first, second]
    table = pd.DataFrame(
        {"first": flags.columns[first], "second": flags.columns[second], "n": cells.sum(axis=0)}
    )
    table[CELLS] = cells.T
    both_vary = (cells[[0, 2, 0, 1]] + cells[[1, 3, 2, 3]] > 0).all(axis=0)
    return table.assign(log2_odds=np.where(both_vary, log2_odds(cells), np.nan))


def _corrected(table: pd.DataFrame, p: Sequence[float] | np.ndarray) -> pd.DataFrame:
    return table.assign(p=p, q=stats.benjamini_hochberg(p)).sort_values("p", kind="stable", ignore_index=True)


def associations(flags: Flags) -> pd.DataFrame:
    """Log₂ odds ratio and Fisher's test for every pair of labels, the most significant first."""
    table = _pairs(flags.values)
    return _corrected(
        table, np.where(table["log2_odds"].isna(), np.nan, fisher_exact(table[CELLS].to_numpy().T))
    )


def association_changes(one: Flags, other: Flags) -> pd.DataFrame:
    """The pairs of labels that both cohorts have, and whether their odds ratios differ."""
    guessed = one.guessed | other.guessed
    shared = [name for name in one.positives if name in other.positives]
    if unlike := [
        n for n in shared if n in guessed and one.positives[n].casefold() != other.positives[n].casefold()
    ]:
        logger.warning("The cohorts give %s different values, so these are not compared.", listing(unlike))
    here, there = (
        _pairs(flags.values[[name for name in shared if name not in unlike]]) for flags in (one, other)
    )
    table = here[["first", "second", "n", "log2_odds"]].assign(
        n_other=there["n"], log2_odds_other=there["log2_odds"]
    )
    change, p = odds_change_test(here[CELLS].to_numpy().T, there[CELLS].to_numpy().T)
    table["change"] = np.where(here["log2_odds"].isna() | there["log2_odds"].isna(), np.nan, change)
    return _corrected(table, np.where(table["change"].isna(), np.nan, p))


def balance(flags: Flags, variables: Sequence[Variable]) -> pd.DataFrame:
    """Whether each variable differs between each label's positive and negative patients."""
    rows, p = [], []
    for label, values in flags.values.items():
        classes = values.fillna(-1).to_numpy(np.int64)
        for variable in (variable for variable in variables if variable.name != label):
            known = (classes >= 0) & (variable.levels >= 0)
            if len(np.unique(classes[known])) == 2:
                rows.append(
                    [label, variable.name, int(known.sum()), *_contrast(variable, known, classes[known] == 1)]
                )
                p.append(_tie_p(variable, known, classes[known]))
    return _corrected(pd.DataFrame(rows, columns=["label", "by", "n", "measure", "positive", "negative"]), p)


def _tie_p(variable: Variable, known: np.ndarray, classes: np.ndarray) -> float:
    if variable.numbers is not None:
        return level_test(variable.numbers[known], classes, np.zeros_like(classes)).p
    return independence_test(classes, variable.levels[known])


def _contrast(variable: Variable, known: np.ndarray, positive: np.ndarray) -> tuple[str, float, float]:
    """A number's medians, or the shares of the level that differs most."""
    if variable.numbers is not None:
        numbers = variable.numbers[known]
        return "median", float(np.median(numbers[positive])), float(np.median(numbers[~positive]))
    levels, count = variable.levels[known], len(variable.level_names)
    yes, no = (np.bincount(levels[side], minlength=count) / side.sum() for side in (positive, ~positive))
    level = np.abs(yes - no).argmax()
    return f"share of {variable.level_names[level]}", yes[level], no[level]


@dataclass(kw_only=True, eq=False, repr=False)
class ScreenResult:
    """What a model of this cohort could learn in place of its label.

    Attributes:
        labels: Each two-valued column, its positive value and how common that is.
        pairs: Log₂ odds ratio and Fisher's test for each pair of labels.
        balance: Sex, race and age between each label's positive and negative patients.
        ties: The same for the other columns, such as site and grade.
        changes: With a second cohort, how each pair's odds ratio differs there.
        site: With features, how well they give away the site.
        report: The HTML file, once one is written.
    """

    title: str
    other_title: str | None = None
    patients: int
    labels: pd.DataFrame
    pairs: pd.DataFrame
    balance: pd.DataFrame
    ties: pd.DataFrame
    changes: pd.DataFrame | None = None
    site: SiteProbe | None = None
    report: Path | None = None

    @property
    def sentences(self) -> list[str]:
        """The screen in words."""
        linked = self.pairs[self.pairs["q"] < ALPHA]
        said = [
            f"Labels: {len(self.labels):,} in {self.patients:,} patients. "
            f"Linked pairs: {len(linked):,} of {len(self.pairs):,}."
        ]
        found = {
            "These occur together more often than by chance": (linked[linked["log2_odds"] > 0], "and"),
            "These occur together less often than by chance": (linked[linked["log2_odds"] < 0], "and"),
            "Positive and negative patients differ": (self.balance, "in"),
            "Labels go with other columns": (self.ties, "with"),
            f"In {self.other_title}, these links differ": (self.changes, "and"),
        }
        for phrase, (table, word) in found.items():
            if table is not None and len(rows := table[table["q"] < ALPHA]):
                names = rows.iloc[:, 0] + f" {word} " + rows.iloc[:, 1]
                said.append(
                    f"{phrase}: {'; '.join(names[:5])}{f'; and {len(rows) - 5:,} more' * (len(rows) > 5)}."
                )
        if self.changes is not None and not (self.changes["q"] < ALPHA).any():
            said.append(
                f"None of the {len(self.changes):,} shared pairs is shown to differ in {self.other_title}."
            )
        return said + ([str(self.site)] if self.site else [])

    def write_report(self, path: str | os.PathLike[str]) -> Path:
        """Write the HTML report with its CSV and SVG files: into a folder, or as `NAME.html`."""
        from histovault.reports.screen import write_screen

        self.report = write_screen(self, path)
        return self.report

    def __repr__(self) -> str:
        return "\n".join([*self.sentences, *([f"Report: {self.report}"] if self.report else [])])

    def _repr_html_(self) -> str:
        from histovault.reports.page import render

        return render("notebook.html", heading="Screen", sentences=self.sentences, table=self.pairs.head(10))


def screen(flags: Flags, title: str) -> ScreenResult:
    """Screen one cohort."""
    demographic = [variable for variable in flags.others if role_of(variable.name) in DEMOGRAPHIC]
    rest = [variable for variable in flags.others if variable not in demographic]
    rest.sort(key=lambda variable: role_of(variable.name) is None)
    if skipped := [variable.name for variable in rest[MOST_OTHER_COLUMNS:]]:
        logger.warning(
            "Too many columns are no labels, so %s are left out. Choose with --column.", listing(skipped)
        )
    counts = {
        "n": flags.values.count(),
        "positives": flags.values.sum().astype(int),
        "share": flags.values.mean(),
    }
    summary = pd.DataFrame({"positive": pd.Series(flags.positives, dtype=object), **counts})
    return ScreenResult(
        title=title,
        patients=len(flags.values),
        labels=summary.rename_axis("label").reset_index(),
        pairs=associations(flags),
        balance=balance(flags, demographic),
        ties=balance(flags, rest[:MOST_OTHER_COLUMNS]),
    )
