"""Which columns of a cohort could be confounders."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from histovault.auditing.variables import AS_LEVELS, MOST_LEVELS, TMB_CUT, variable_of
from histovault.cohort import labels
from histovault.cohort.cells import TEXT
from histovault.cohort.cohort import Cohort
from histovault.cohort.columns import ID_NAMES, bare, matching_columns
from histovault.cohort.folds import MOST_FOLDS
from histovault.cohort.ids import barcode
from histovault.plugin.analysis import Variable
from histovault.stats.roles import role_of, words_of

PATIENTS_PER_CODE = 5
"""Whole numbers that repeat this often may be codes, such as those of hospitals."""
_FOLDS = re.compile(r"\b(k?folds?|splits?|partition)\d*\b|^(cv|set)( ?\d+| idx| index| id| group)?$")
_ROW_NUMBER = re.compile(r"\buuid\b|^(column \d+|index|row)$")
_PREDICTION = re.compile(r"\b(pred|preds|predicted|predictions?|y ?hat)\b|^correct$")
_SCORE = re.compile(r"^p\b|\b(scores?|probs?|proba|probability|logits?|risk|output|confidence|loss)\d*\b")
_OUTCOME = re.compile(
    r"\b(os|dfs|pfs|dss|rfs|efs|pfi|dfi|fu|surv|survival|vital|death|dead|died|deceased|alive|censor\w*|"
    r"follow ?up|last contact|recurr(ence|ed)|relapsed?|progress(ion|ed)|disease free|outcome|events?)\b|"
    r"^(status|duration|time|days|weeks|months|years)( in)?( days| weeks| months| years)?$"
)


@dataclass(frozen=True)
class Candidates:
    """The columns of a table, sorted out.

    Attributes:
        variables: Those that describe the patients and differ between them.
        as_codes: Of those that are whole numbers and may be codes, the variable with each as a level.
        passed_over: Why each of the others is none.
    """

    variables: list[Variable]
    as_codes: Mapping[str, Variable]
    passed_over: Mapping[str, str]


def find_candidates(table: pd.DataFrame) -> Candidates:
    """Every column, whatever its heading, but ids, drawn folds, models' scores and constant ones."""
    variables, as_codes, passed_over = [], {}, {}
    for name, column in table.items():
        if reason := _bookkeeping(name, column):
            passed_over[name] = reason
            continue
        variable = variable_of(column)
        if variable.role == "tmb" and len(variable.level_names) > 2 and labels.is_numeric(column):
            variable = variable_of(column, TMB_CUT)
        known, count = int((variable.levels >= 0).sum()), len(variable.level_names)
        if variable.numbers is not None and not variable.role:
            distinct = np.unique(variable.numbers[variable.levels >= 0])
            if not (distinct % 1).any() and len(distinct) <= min(known / PATIENTS_PER_CODE, MOST_LEVELS):
                as_codes[name] = variable_of(column, AS_LEVELS)
            elif words_of(name).endswith(" id"):
                count = known
        # Even a `hospital number` may be the patient's own.
        if count > max(0.9 * known if variable.role else min(known / 2, MOST_LEVELS), 4):
            passed_over[name] = "ids"
        elif not variable.varies:
            passed_over[name] = "the same for everyone"
        else:
            variables.append(variable)
    return Candidates(variables, as_codes, passed_over)


def is_outcome(name: str) -> bool:
    """Whether a heading is that of follow-up or an outcome, which comes after any label."""
    return not role_of(name) and bool(_OUTCOME.search(words_of(name)))


def _bookkeeping(name: str, column: pd.Series) -> str | None:
    words = words_of(name)
    if role_of(name):
        return None
    if bare(name) in ID_NAMES or _ROW_NUMBER.search(words):
        return "ids"
    if _FOLDS.search(words) and column.nunique() <= MOST_FOLDS:
        return "folds"
    # A Gleason or Allred score is whole, and a model's is not.
    is_score = _SCORE.search(words) and labels.is_numeric(column) and (labels.numbers(column) % 1 > 0).any()
    return "models' scores" if is_score or _PREDICTION.search(words) else None


def with_tcga_site(cohort: Cohort) -> Cohort:
    """The cohort with the sites that TCGA barcodes state, unless a column of sites has them already."""
    codes = (
        next(filter(None, map(barcode, (patient, *cohort.slides[patient]))), None)
        for patient in cohort.table.index
    )
    sites = pd.Series([code and code[5:7] for code in codes], cohort.table.index, TEXT).dropna()
    if sites.empty:
        return cohort
    for name in (name for name in cohort.table if role_of(name) == "site"):
        stated = cohort.table[name][sites.index]
        if stated.notna().mean() > 0.9 and sites.groupby(stated).nunique().max() == 1:
            return cohort
    table = cohort.table.copy()
    table["tissue source site" if matching_columns(table.columns, "site") else "site"] = sites
    return replace(cohort, table=table)
