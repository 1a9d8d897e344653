"""How often the audit raises false alarms, and finds real shortcuts, on given labels and strata."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy import special

from histovault.auditing.choosing import Planned
from histovault.auditing.request import Columns, Request
from histovault.auditing.runner import DECIDING, TargetAudit
from histovault.auditing.variables import check_levels, split_request, variable_of
from histovault.cohort import labels as label_columns
from histovault.cohort.cohort import Cohort
from histovault.errors import InputError, unknown_name
from histovault.plugin.analysis import Target, Variable
from histovault.progress import progress
from histovault.stats.roles import TECHNICAL
from histovault.stats.survival import expected_events

IDEAL_SEPARATION = 1.5
WEAK_SEPARATION = 0.8
FOLDS = 4
FEATURES = 32
SCENARIOS = ("ideal", "tied", "shortcut", "offset", "offset-by-level", "trained", "trained-by-site", "cause")


@dataclass(frozen=True, eq=False)
class Design:
    """Real labels and strata, for which scores are made up."""

    labels: np.ndarray
    variable: Variable
    times: np.ndarray | None = None

    @property
    def signal(self) -> np.ndarray:
        """All that an ideal model sees: the label, or for survival a mix of the event and its earliness."""
        if self.times is None:
            return self.labels.astype(float)
        earliness = -special.ndtri(pd.Series(self.times).rank().to_numpy() / (len(self.times) + 1))
        return (self.labels + earliness) / 2


@dataclass(frozen=True, eq=False, repr=False)
class Simulation:
    """Shares of the trials.

    Attributes:
        verdicts: For each scenario, how often the dependence test rejects, and each verdict is given.
        strata: For each scenario and stratum, how often each permutation test rejects, before correction.
    """

    verdicts: pd.DataFrame
    strata: pd.DataFrame

    def __repr__(self) -> str:
        return "\n\n".join(table.round(3).to_string(index=False) for table in (self.verdicts, self.strata))


def design_of_counts(counts: Sequence[str]) -> Design:
    """Strata that are each given as `NEGATIVES/POSITIVES`."""
    cells = [text.split("/") for text in counts]
    if len(cells) < 2 or not all(
        len(two) == 2 and all(n.isdecimal() and len(n) < 7 for n in two) for two in cells
    ):
        raise InputError("Give two or more strata as --counts NEGATIVES/POSITIVES, such as --counts 53/596.")
    cell = np.repeat(np.arange(2 * len(cells)), np.array(cells, int).ravel())
    return Design(cell % 2 == 1, Variable("stratum", "", cell // 2, tuple(counts)))


def design_of_cohort(cohort: Cohort, columns: Columns, by: str) -> Design:
    """The patients of a cohort who have both the label and the variable."""
    name, cut = split_request(by, cohort.table.columns)
    if columns.time and columns.event:
        outcome = label_columns.survival(
            cohort.column(columns.time), cohort.column(columns.event), columns.positive, cohort.table
        )
    elif columns.labels:
        outcome = label_columns.binary(cohort.column(columns.labels[0]), columns.positive).values.to_frame(
            "event"
        )
    else:
        raise InputError("Name the label with --label, or survival with --time and --event.")
    column = cohort.column(name)[outcome["event"].notna()]
    column = column[variable_of(column, cut).levels >= 0]
    outcome = outcome.loc[column.index]
    times = outcome["time"].to_numpy() if "time" in outcome else None
    return Design(outcome["event"].to_numpy(bool), check_levels(variable_of(column, cut)), times)


def _trial(
    scenario: str, design: Design, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray | None, Variable]:
    """One set of scores, their folds, and the variable to audit them by."""
    signal, variable, noise = design.signal, design.variable, random.normal(size=len(design.labels))
    levels, count = variable.levels, len(variable.level_names)
    if scenario in ("ideal", "tied"):
        scores = IDEAL_SEPARATION * signal + noise
        return scores.round() if scenario == "tied" else scores, None, variable
    if scenario == "cause":
        return noise, None, variable
    if scenario == "shortcut":
        excess = design.labels - (0 if design.times is None else expected_events(design.labels, design.times))
        rates = pd.Series(excess).groupby(levels).transform("mean").to_numpy()
        return (
            WEAK_SEPARATION * signal + 0.5 * (rates - rates.mean()) / (rates.std() or 1) + noise,
            None,
            variable,
        )
    if scenario == "offset":
        levels, count = np.arange(len(noise)) % 2, 2
        variable = Variable("site", "", levels, ("one", "other"), role="site")
    if scenario.startswith("offset"):
        unrelated = replace(variable, levels=random.permutation(levels), values=None)
        moved = random.permutation(count) < count // 2
        return WEAK_SEPARATION * (signal + 0.5 * moved[unrelated.levels]) + noise, None, unrelated
    folds = (
        random.permutation(count)[levels] % FOLDS
        if scenario == "trained-by-site"
        else noise.argsort() % FOLDS
    )
    return _out_of_fold(design, folds, random), folds, variable


def _caused_by(scores: np.ndarray, design: Design, random: np.random.Generator) -> Design:
    """New outcomes with two independent causes: the scores, and the strata with their real risks."""
    levels, times = design.variable.levels, design.times
    exposure = np.ones(len(levels)) if times is None else expected_events(design.labels, times)
    rates = ((np.bincount(levels, design.labels) + 0.5) / (np.bincount(levels, exposure) + 1))[levels]
    if times is None:
        chances = special.expit(special.logit(rates) + IDEAL_SEPARATION * scores)
        return replace(design, labels=random.random(len(levels)) < chances)
    hazards = rates * np.exp(WEAK_SEPARATION * scores) * design.labels.sum() / times.sum()
    onsets, ends = random.exponential(1 / hazards), random.permutation(times)
    return replace(design, labels=onsets < ends, times=np.minimum(onsets, ends))


def _out_of_fold(design: Design, folds: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """A logistic model's scores, on features that hold the label and nothing about the strata."""
    from sklearn.linear_model import LogisticRegression

    features = (
        random.normal(size=(len(folds), FEATURES)) + design.signal[:, None] * IDEAL_SEPARATION / FEATURES**0.5
    )
    scores = np.full(len(folds), 0.5)
    for fold in np.unique(folds):
        train = folds != fold
        if len(np.unique(design.labels[train])) == 2:
            model = LogisticRegression().fit(features[train], design.labels[train])
            scores[~train] = model.predict_proba(features[~train])[:, 1]
    return scores


def _audits(
    scenario: str, design: Design, request: Request, trials: int, advance: Callable[[], None]
) -> Iterator[tuple[list[dict], list[dict]]]:
    analyses = [spec for spec in request.analyses if spec.name in DECIDING]
    random = np.random.default_rng([request.settings.seed, SCENARIOS.index(scenario)])
    for _ in range(trials):
        scores, folds, variable = _trial(scenario, design, random)
        outcomes = _caused_by(scores, design, random) if scenario == "cause" else design
        target = Target(
            name="label",
            task="binary" if design.times is None else "survival",
            scores=scores,
            labels=outcomes.labels,
            classes=("0", "1"),
            times=outcomes.times,
            folds=folds,
            comparable_folds=True,
            covariates=pd.DataFrame(),
            audit=replace(request.settings, seed=int(random.integers(2**32))),
        )
        planned = Planned(variable)
        audit = TargetAudit(target, analyses, [planned])
        audit.test(planned)
        yield audit.conclude()
        advance()


def simulate(design: Design, request: Request, trials: int, scenarios: Sequence[str] = ()) -> Simulation:
    """Audit made-up scores many times."""
    if unknown := [name for name in scenarios if name not in SCENARIOS]:
        raise unknown_name("scenario", unknown[0], SCENARIOS)
    if (
        trials < 1
        or not design.variable.varies
        or not design.labels.any()
        or (design.times is None and design.labels.all())
    ):
        raise InputError(
            "A simulation needs a trial, two strata and both classes. Check the table or the counts."
        )
    # Folds of whole sites need several sites to a fold, and a site causes no label.
    skipped = {
        "trained-by-site": len(design.variable.level_names) < 2 * FOLDS,
        "cause": design.variable.role in TECHNICAL,
    }
    scenarios = scenarios or [name for name in SCENARIOS if not skipped.get(name)]
    alpha, verdicts, strata = request.settings.alpha, [], []
    with progress("Simulation", trials * len(scenarios), "audits") as advance:
        for scenario in scenarios:
            for (finding,), levels in _audits(scenario, design, request, trials, advance):
                shares = {
                    name: finding["verdict"] == name for name in ("confounded", "inconclusive", "clear")
                }
                verdicts.append({"scenario": scenario, "dependence_rejects": finding["p"] < alpha, **shares})
                strata += [
                    {
                        "scenario": scenario,
                        "level": level["level"],
                        "negatives": level["n"] - level["positives"],
                        "positives": level["positives"],
                        "published_rejects": level["p_published"] < alpha,
                        "within_label_rejects": level["p"] < alpha,
                    }
                    for level in levels
                    if not np.isnan(level["p"])
                ]
    columns = ["scenario", "level", "negatives", "positives", "published_rejects", "within_label_rejects"]
    return Simulation(
        pd.DataFrame(verdicts).groupby("scenario", sort=False, as_index=False).mean(),
        pd.DataFrame(strata, columns=columns).groupby(columns[:2], sort=False, as_index=False).mean(),
    )
