"""Paired tests between versions, on the patients that they share."""

import logging
from collections.abc import Iterator, Mapping
from itertools import combinations

import numpy as np
import pandas as pd

from histovault.auditing.comparison import Pairing, compare_scores
from histovault.errors import InputError, listing
from histovault.stats import benjamini_hochberg
from histovault.training.saved import SavedModel
from histovault.training.targets import Target

log = logging.getLogger(__name__)


def compare_versions(models: Mapping[str, SavedModel]) -> pd.DataFrame:
    """Compare every two models on each target that they share, by their out-of-fold scores."""
    tables = []
    for first, second in combinations(models, 2):
        pairings = list(_pairings(first, second, models))
        if not pairings:
            targets = [listing(target.name for target in models[name].targets) for name in (first, second)]
            raise InputError(
                f"{first} predicts {targets[0]} and {second} predicts {targets[1]}, with no target or class "
                "in common. Name models of one target."
            )
        comparison = compare_scores(pairings)
        table = comparison.table.assign(first=first, second=second, p_wilcoxon=comparison.wilcoxon_p)
        tables.append(table[["first", "second", *comparison.table.columns, "p_wilcoxon"]])
    whole = pd.concat(tables, ignore_index=True)
    return whole.assign(q=benjamini_hochberg(whole["p_delong"].to_numpy()))


def _pairings(first: str, second: str, models: Mapping[str, SavedModel]) -> Iterator[Pairing]:
    theirs = {(target.name, target.task): target for target in models[second].targets}
    for target in models[first].targets:
        if (other := theirs.get((target.name, target.task))) is None:
            continue
        if target.task == "binary" and target.positive != other.positive:
            raise InputError(
                f"For '{target.name}', the positive class of {first} is '{target.positive}' and that of "
                f"{second} is '{other.positive}'. Train both with the same --positive."
            )
        truths = _truth(models[first], target), _truth(models[second], other)
        shared = truths[0].index.intersection(truths[1].index)
        if shared.empty:
            raise InputError(
                f"{first} and {second} share no patient for '{target.name}', so no paired test is possible. "
                "Audit both on one other cohort instead."
            )
        differing = shared[(truths[0].loc[shared].to_numpy() != truths[1].loc[shared].to_numpy()).any(axis=1)]
        if len(differing):
            raise InputError(
                f"{first} and {second} were trained with different values of '{target.name}' for "
                f"{listing(differing, 5)}. Train both on one table."
            )
        if len(shared) < max(map(len, truths)):
            log.info(
                "%s has %d patients for '%s' and %s has %d. The %d that they share are compared.",
                *(first, len(truths[0]), target.name, second, len(truths[1]), len(shared)),
            )
        truth = truths[0].loc[shared]
        for at, column in enumerate(target.score_columns):
            if column not in other.score_columns:
                continue
            ours, rival = (
                models[name].predictions.loc[shared, column].to_numpy() for name in (first, second)
            )
            if target.task == "multiclass":
                labels = (truth.iloc[:, 0] == target.classes[at]).to_numpy(float)
                yield Pairing(f"{target.name} ({target.classes[at]})", ours, rival, labels)
            else:
                times = truth.iloc[:, 0].to_numpy(float) if target.task == "survival" else None
                yield Pairing(target.name, ours, rival, np.asarray(truth.iloc[:, -1], float), times)


def _truth(model: SavedModel, target: Target) -> pd.DataFrame:
    return model.predictions[list(target.label_columns)].dropna()
