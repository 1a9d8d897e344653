"""The confounders that an audit tests when none are named."""

import re

import numpy as np
import pandas as pd

from histovault import stats
from histovault.auditing.variables import MOST_LEVELS, TMB_CUT, Variable, variable_of
from histovault.cohort import labels
from histovault.cohort.columns import ID_NAMES, bare
from histovault.plugin.analysis import Target
from histovault.stats.association import independence_test
from histovault.stats.dependence import level_test
from histovault.stats.roles import role_of, words_of

ALWAYS_TESTED = ("site", "grade", "stage", "tmb", "sex", "race", "scanner")
_BOOKKEEPING = re.compile(
    r"\b(k?folds?\d*|splits?\d*|cv|partition|uuid|pred|preds|predicted|predictions?|y ?hat)\b"
    r"|^(column \d+|index|row|set|correct)$"
)
_SCORE = re.compile(r"^p\b|\b(scores?|probs?|proba|probability|logits?|risk|output|confidence|loss)\d*\b")


def candidates(table: pd.DataFrame) -> list[Variable]:
    """The columns that describe patients and differ between them: no ids, folds or models' scores."""
    found = []
    for name, column in table.items():
        words, role = words_of(name), role_of(name)
        if bare(name) in ID_NAMES or _BOOKKEEPING.search(words):
            continue
        # A Gleason or Allred score is whole, and a model's is not.
        if (
            _SCORE.search(words)
            and not role
            and labels.is_numeric(column)
            and (labels.numbers(column) % 1 > 0).any()
        ):
            continue
        variable = variable_of(column)
        if role == "tmb" and (variable.numbers is not None or (len(variable.level_names) > 2)):
            variable = variable_of(column, TMB_CUT) if labels.is_numeric(column) else variable
        known, count = int((variable.levels >= 0).sum()), len(variable.level_names)
        names_patients = count > min(max(known / 2, 4), MOST_LEVELS) or (
            variable.numbers is not None and words.endswith(" id")
        )
        if variable.varies and (role in ALWAYS_TESTED or not names_patients):
            found.append(variable)
    return found


def tie_p(classes: np.ndarray, variable: Variable, times: np.ndarray | None = None) -> float:
    """The p-value that a variable is unrelated to the classes (-1 where missing), or to survival."""
    known = (variable.levels >= 0) & (classes >= 0)
    classes, levels = classes[known], variable.levels[known]
    if not known.any():
        return np.nan
    if times is not None:
        return stats.logrank_test(levels, classes, times[known]).p
    if variable.numbers is not None:
        return level_test(variable.numbers[known], classes, np.zeros_like(classes)).p
    return independence_test(classes, levels)


def automatic(target: Target) -> list[Variable]:
    """The columns that are tied to the target, and the usual suspects whether they are or not."""
    variables = [
        variable for variable in candidates(target.covariates) if not _is_the_score(variable, target)
    ]
    classes = target.labels.astype(np.int64)
    q = stats.benjamini_hochberg([tie_p(classes, variable, target.times) for variable in variables])
    tied = q < target.audit.alpha
    return [
        one
        for one, is_tied in zip(variables, tied, strict=True)
        if is_tied or role_of(one.name) in ALWAYS_TESTED
    ]


def _is_the_score(variable: Variable, target: Target) -> bool:
    """Whether a number only restates the score, as its logit or the other class's probability does."""
    if variable.numbers is None or target.scores.ndim > 1:
        return False
    known = variable.levels >= 0
    steps = np.diff(variable.numbers[known][np.lexsort((variable.numbers[known], target.scores[known]))])
    return np.ptp(target.scores[known]) > 0 and bool((steps >= 0).all() or (steps <= 0).all())
