"""What a risk score says about survival: alone, within each stage, and beside other variables."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from histovault.stats.ranking import concordance
from histovault.stats.roles import column_for, role_of
from histovault.stats.survival import cox_regression, logrank_test

EVERYONE = "All patients"
RISK_TERM = "risk score, per SD"
FEWEST_EVENTS = 3


def high_risk(risks: np.ndarray, folds: np.ndarray | None) -> np.ndarray:
    """Whether each risk is above the median of its fold: the folds' models have no common scale."""
    return risks > pd.Series(risks).groupby(_groups(risks, folds)).transform("median").to_numpy()


def _groups(risks: np.ndarray, folds: np.ndarray | None) -> np.ndarray:
    return np.zeros(len(risks)) if folds is None else np.asarray(folds)


def _stages(covariates: pd.DataFrame) -> pd.Series | None:
    """The stages, with `Stage IIA` and `IIB` both as `II`."""
    if not (column := column_for("stage", covariates.columns)):
        return None
    text = covariates[column].astype("string").str.removesuffix(".0")
    return (
        text.str.extract(r"(?i)^(?:stage\s*)?(IV|I{1,3}|[0-4])(?:[A-C]\d?)?$")[0]
        .str.upper()
        .fillna(pd.Series(text.to_numpy(), text.index))
    )


def stage_groups(covariates: pd.DataFrame) -> dict[str, np.ndarray]:
    """Masks for all patients, and for each stage where the cohort has stages."""
    groups = {EVERYONE: np.ones(len(covariates), bool)}
    if (stages := _stages(covariates)) is not None:
        for stage in sorted(stages.dropna().unique()):
            name = stage if stage.casefold().startswith("stage") else f"Stage {stage}"
            groups[name] = (stages == stage).to_numpy(bool, na_value=False)
    return groups


def prognosis_tables(
    risks: np.ndarray,
    events: np.ndarray,
    times: np.ndarray,
    folds: np.ndarray | None,
    covariates: pd.DataFrame,
    adjust_for: Mapping[str, pd.Series] | None = None,
) -> dict[str, pd.DataFrame]:
    """Log-rank tests of high against low risk, and Cox regressions, by title.

    `adjust_for` has columns of floats or of text. Without any, the risk is adjusted for age, sex and stage.
    """
    events, high = np.asarray(events, bool), high_risk(risks, folds)
    tests = [
        {
            "patients": name,
            "n": int(mask.sum()),
            "events": int(events[mask].sum()),
            "high_risk": int(high[mask].sum()),
            "concordance": concordance(risks[mask], events[mask], times[mask]),
            "p": logrank_test(high[mask], events[mask], times[mask]).p,
        }
        for name, mask in stage_groups(covariates).items()
    ]
    by_fold = pd.Series(risks, covariates.index).groupby(_groups(risks, folds))
    risk = ((risks - by_fold.transform("mean")) / by_fold.transform("std")).rename(RISK_TERM)
    columns = adjust_for or _clinical_columns(covariates)
    others = [(name, term) for name, column in columns.items() for term in _terms(name, column, events)]
    fits = []
    for name, own in {"alone": [], **({"adjusted": others} if others else {})}.items():
        terms = pd.concat([risk, *(term for _, term in own)], axis=1)
        known = terms.notna().all(axis=1).to_numpy()
        varying = terms[known].loc[:, terms[known].nunique() > 1]
        if events[known].sum() >= FEWEST_EVENTS and len(varying.columns):
            fit = cox_regression(varying, events[known], times[known])
            fit.insert(0, "model", name)
            adjusted_for = ", ".join(dict.fromkeys(by for by, term in own if term.name in varying))
            fits.append(fit.assign(n=known.sum(), events=events[known].sum(), adjusted_for=adjusted_for))
    tables = {"Log-rank tests": pd.DataFrame(tests)}
    return tables | ({"Cox regression": pd.concat(fits, ignore_index=True)} if fits else {})


def _clinical_columns(covariates: pd.DataFrame) -> dict[str, pd.Series]:
    columns = {}
    if age := column_for("age", covariates.columns):
        columns[age] = pd.to_numeric(covariates[age].astype(object), errors="coerce").astype(float)
    if sex := column_for("sex", covariates.columns):
        columns[sex] = covariates[sex]
    if (stages := _stages(covariates)) is not None:
        columns["stage"] = stages
    return columns


def _terms(name: str, column: pd.Series, events: np.ndarray) -> list[pd.Series]:
    """A number as it is, and other columns as one term for each level but the first."""
    if column.dtype == float:
        unit = 10 if role_of(name) == "age" else 1
        return [(column / unit).rename(f"{name}, per {unit}")] if column.notna().any() else []
    # A level with hardly an event has no finite hazard ratio, so it joins the reference level.
    counts = column[events].value_counts().sort_index()
    usable = list(counts.index[counts >= FEWEST_EVENTS])
    return [
        (column == level).astype(float).where(column.notna()).rename(f"{name} {level} against {usable[0]}")
        for level in usable[1:]
    ]
