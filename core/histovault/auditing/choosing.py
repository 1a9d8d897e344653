"""The variables that the standard audit tests, and which of them get every analysis."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
from scipy import special

from histovault import stats
from histovault.auditing.cases import against_the_rest, outcome_blocks
from histovault.auditing.columns import Candidates, is_outcome
from histovault.auditing.variables import for_rows
from histovault.plugin.analysis import Target, Variable
from histovault.stats.dependence import centred_ranks, level_test
from histovault.stats.roles import TECHNICAL
from histovault.stats.survival import expected_events

ALWAYS_TESTED = (*TECHNICAL, "grade", "stage", "tmb", "sex", "race")
MAX_UNSCREENED = 24
"""With more variables than this, a rank test chooses those that get every analysis."""
CLOSEST_TO_LABEL, CLOSEST_TO_SCORE = 4, 8
CODES_P = 0.001
MAX_JOINT_LEVELS = 500

Family = Literal["likely", "other", "synonym"]


class Planned(NamedTuple):
    """A variable, and the tests that it is corrected with.

    The `likely` ones are named, usual suspects or tied to the label. They keep most of alpha, so that no
    number of `other` columns can hide a site.
    """

    variable: Variable
    family: Family = "likely"


@dataclass(frozen=True)
class Plan:
    """What is done for one target.

    Attributes:
        full: These get every analysis.
        reserve: The screen suspects these too. They get every analysis unless the target is confounded.
        screened: The screen found nothing in these.
        joint: What the joint test holds fixed.
        passed_over: Why each other column is no variable.
    """

    full: Sequence[Planned]
    reserve: Sequence[Planned] = ()
    screened: Sequence[Planned] = ()
    joint: Sequence[Variable] = ()
    passed_over: dict[str, str] = field(default_factory=dict)

    @property
    def everything(self) -> list[Planned]:
        """All that the correction counts."""
        return [*self.full, *self.reserve, *self.screened]


def select_confounders(
    target: Target, candidates: Candidates, rows: np.ndarray, given: Sequence[Planned] = ()
) -> Plan:
    """The standard plan for a target, whose patients are those `rows` of the candidates' table.

    The `given` variables take the place of the columns of their names.
    """
    taken, columns = {one.variable.name for one in given}, set(target.covariates.columns)
    passed_over = {name: why for name, why in candidates.passed_over.items() if name in columns - taken}
    screen, variables = _Screen(target), []
    for variable in (one for one in candidates.variables if one.name in columns - taken):
        variable = for_rows(variable, rows)
        if is_outcome(variable.name):
            passed_over[variable.name] = "follow-up and outcomes"
        elif not variable.varies:
            passed_over[variable.name] = "the same for everyone"
        elif _is_the_score(variable, target):
            passed_over[variable.name] = "models' scores"
        else:
            codes = candidates.as_codes.get(variable.name)
            variables.append(screen.sharper(variable, for_rows(codes, rows)) if codes else variable)

    label_p, score_p = np.array([screen.p_values(one) for one in variables]).reshape(-1, 2).T
    usual = np.array([one.role in ALWAYS_TESTED for one in variables], bool)
    likely = usual | (stats.benjamini_hochberg(label_p) < target.audit.alpha)
    planned = [Planned(one, "likely" if likely[at] else "other") for at, one in enumerate(variables)]
    full = usual | (len(variables) <= MAX_UNSCREENED)
    full[np.argsort(label_p, kind="stable")[:CLOSEST_TO_LABEL]] = True
    full[np.argsort(score_p, kind="stable")[:CLOSEST_TO_SCORE]] = True
    suspect = stats.benjamini_hochberg(score_p) < target.audit.alpha

    def among(chosen: np.ndarray) -> list[Planned]:
        return [planned[at] for at in np.flatnonzero(chosen)]

    closest = [variables[at] for at in np.lexsort((np.minimum(label_p, score_p), ~usual))]
    kept = _within_budget([one.variable for one in given if one.family != "synonym"] + closest, len(rows))
    return Plan([*given, *among(full)], among(~full & suspect), among(~full & ~suspect), kept, passed_over)


def _within_budget(variables: Sequence[Variable], patients: int) -> list[Variable]:
    """As many of the first variables as one regression can hold. The one with most levels costs nothing."""
    extra = np.array([len(one.level_names) - (one.levels >= 0).all() for one in variables], int)
    cost = extra.cumsum() - np.maximum.accumulate(extra)
    budget = min(max(patients / 2, MAX_UNSCREENED), MAX_JOINT_LEVELS)
    return list(variables[: int((cost <= budget).sum())])


def _is_the_score(variable: Variable, target: Target) -> bool:
    """Whether a number only restates the score, as its logit or the other class's probability does."""
    if variable.numbers is None or target.scores.ndim > 1 or variable.role:
        return False
    known = variable.levels >= 0
    steps = np.diff(variable.numbers[known][np.lexsort((variable.numbers[known], target.scores[known]))])
    return np.ptp(target.scores[known]) > 0 and bool((steps >= 0).all() or (steps <= 0).all())


class _Screen:
    """Approximate tests that cost a few sums for each variable, since the scores are ranked only once."""

    def __init__(self, target: Target) -> None:
        self.blocks, self.smallest_class = (
            outcome_blocks(target.labels, target.times),
            target.audit.smallest_class,
        )
        self.classes = []
        for _, scores, labels in against_the_rest(target):
            times = target.times
            excess = labels - (labels.mean() if times is None else expected_events(labels, times))
            ranks = centred_ranks(scores, self.blocks)
            self.classes.append((_standardised(ranks), _standardised(excess), excess > 0))

    def p_values(self, variable: Variable) -> tuple[float, float]:
        """That the variable is unrelated to the label, and that it neither moves nor weakens the scores."""
        levels, size = variable.levels + 1, len(variable.level_names) + 1  # missing is level 0
        trend = None if variable.numbers is None else _trend(variable.numbers)
        label_p, score_p = [], []
        for ranks, excess, worse in self.classes:
            cells = 2 * levels + worse
            counts = np.bincount(cells, minlength=2 * size).reshape(size, 2)
            sums = np.bincount(cells, ranks, 2 * size).reshape(size, 2)
            sizes, variances = counts.sum(axis=1), counts * (1 - counts / np.maximum(counts.sum(axis=0), 1))
            rest = 1 - sizes / len(levels)
            label_p.append(_chi_square_p(np.bincount(levels, excess, size), sizes * rest, rest))
            moves = _chi_square_p(sums.sum(axis=1), variances.sum(axis=1), rest)
            if trend is not None:
                label_p[-1], moves = (2 * special.ndtr(-abs(trend @ own)) for own in (excess, ranks))
            judged = counts.min(axis=1) >= self.smallest_class
            separation = (sums[judged] / counts[judged]) @ [-1, 1]
            errors = np.sqrt((variances[judged] / counts[judged] ** 2).sum(axis=1) + 1e-12)
            weakens = special.ndtr((separation / errors).min(initial=0)) * max(judged.sum(), 2)
            score_p.append(min(moves, weakens))
        return min(min(label_p) * len(label_p), 1), min(min(score_p) * len(score_p), 1)

    def sharper(self, number: Variable, codes: Variable) -> Variable:
        """The number, unless the scores plainly differ between its values and follow no trend in them."""
        known = codes.levels >= 0
        p = min(
            level_test(ranks[known], codes.levels[known], self.blocks[known]).p for ranks, *_ in self.classes
        )
        plain = p * len(self.classes) < min(CODES_P, self.p_values(number)[1])
        return codes if plain else number


def _standardised(values: np.ndarray) -> np.ndarray:
    return (values - values.mean()) / (values.std() or 1)


def _trend(numbers: np.ndarray) -> np.ndarray:
    """The centred ranks of what is known, of length 1."""
    known, trend = ~np.isnan(numbers), np.zeros(len(numbers))
    trend[known] = centred_ranks(numbers[known], np.zeros(known.sum(), int))
    return trend / np.linalg.norm(trend)


def _chi_square_p(sums: np.ndarray, variances: np.ndarray, rest: np.ndarray) -> float:
    """Pearson's way of adding up the levels, each of which is set against the `rest` of the patients."""
    varying = variances > 1e-9
    statistic = (sums[varying] ** 2 / variances[varying]) @ rest[varying]
    return float(special.chdtrc(varying.sum() - 1, statistic)) if varying.sum() > 1 else 1.0
