"""Who trains and who tests. The unit is the patient, and patients who share a slide stay together."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from histovault.errors import InputError, listing

UNUSED, TRAIN, VALIDATE, TEST = range(4)
ROLES = {"train": TRAIN, "val": VALIDATE, "valid": VALIDATE, "validation": VALIDATE, "test": TEST}
MOST_FOLDS = 100
ARRANGEMENTS_TRIED = 20
VALIDATION_PATIENTS = 8


@dataclass(frozen=True, eq=False)
class Splits:
    """The folds' names, and a (patients, folds) table of each patient's role in each."""

    names: tuple[str, ...]
    roles: np.ndarray

    @classmethod
    def of_folds(cls, folds: np.ndarray, names: Iterable[object]) -> Splits:
        """Each fold tests its own patients and trains on all the others."""
        texts = tuple(map(str, names))
        return cls(texts, np.where(folds[:, None] == np.arange(len(texts)), TEST, TRAIN).astype(np.int8))

    def training(self, fold: int) -> np.ndarray:
        """The rows that a fold may learn from, those for validation included."""
        return np.flatnonzero(np.isin(self.roles[:, fold], (TRAIN, VALIDATE)))

    def validation(self, fold: int) -> np.ndarray:
        """Whether each patient was set aside for validation by the user."""
        return self.roles[:, fold] == VALIDATE

    def test(self, fold: int) -> np.ndarray:
        """The rows that a fold is tested on."""
        return np.flatnonzero(self.roles[:, fold] == TEST)

    def take(self, rows: np.ndarray) -> Splits:
        """These patients, without the folds that test none of them."""
        kept = np.flatnonzero((self.roles[rows] == TEST).any(0))
        return Splits(tuple(self.names[fold] for fold in kept), self.roles[rows][:, kept])

    def crossing(self, groups: np.ndarray) -> np.ndarray:
        """The rows of the groups that some fold both learns from and is tested on."""
        crossed = [
            np.intersect1d(groups[self.training(fold)], groups[self.test(fold)])
            for fold in range(len(self.names))
        ]
        return np.flatnonzero(np.isin(groups, np.concatenate(crossed)))


def linked_groups(keys: Sequence[Iterable[object]]) -> np.ndarray:
    """A number for each patient, which is the same for all who share a key, also by way of others."""
    from scipy.cluster.hierarchy import DisjointSet

    groups, owners = DisjointSet(range(len(keys))), dict[object, int]()
    for row, own in enumerate(keys):
        for key in own:
            groups.merge(owners.setdefault(key, row), row)
    return pd.factorize(np.array([groups[row] for row in range(len(keys))]))[0]


def balanced_folds(
    strata: np.ndarray, groups: np.ndarray, count: int, random: np.random.Generator
) -> np.ndarray:
    """Each patient's fold. Groups stay whole, and each stratum is spread as evenly as they allow."""
    strata, groups = (np.unique(values, return_inverse=True)[1] for values in (strata, groups))
    members = np.zeros((groups.max() + 1, strata.max() + 1))
    np.add.at(members, (groups, strata), 1)
    shares, sizes = members / np.sqrt(members.sum(0)), members.sum(1)
    best = np.inf, np.zeros(len(members), int)
    # Greedy placement is exact for single patients. Where groups are large, it pays to try a few orders.
    for _ in range(ARRANGEMENTS_TRIED if len(groups) > 2 * len(members) else 1):
        loads, places = np.zeros((count, shares.shape[1])), np.empty(len(members), int)
        filled = np.zeros(count)
        for group in np.argsort(-sizes * random.uniform(1, 2, len(sizes))):
            places[group] = fold = np.argmin(loads @ shares[group] + 1e-12 * filled)
            loads[fold] += shares[group]
            filled[fold] += sizes[group]
        if (unevenness := loads.var(0).sum()) < best[0]:
            best = unevenness, places
    return best[1][groups]


def inner_parts(
    strata: np.ndarray, twins: np.ndarray, chosen: np.ndarray, random: np.random.Generator
) -> np.ndarray:
    """The training patients in ten parts, or five if few. Part 0 validates: the `chosen`, if any."""
    count = 10 if len(strata) >= 10 * VALIDATION_PATIENTS else 5
    if not chosen.any() or chosen.all():
        return balanced_folds(strata, twins, count, random)
    return np.where(chosen, 0, 1 + balanced_folds(strata, twins, 4, random))


def splits_of_column(column: pd.Series) -> Splits:
    """The user's own folds: a name for each patient, or one split into `train` and `test`."""
    if column.str.casefold().isin(ROLES).all():
        return splits_of_roles(column.to_frame())
    names = sorted(column.unique(), key=lambda name: (len(name), name))
    if not 2 <= len(names) <= MOST_FOLDS:
        raise InputError(
            f"'{column.name}' names {len(names):,} folds among these patients. Give --fold-column "
            f"a column with 2 to {MOST_FOLDS} values, or use --hold-out to keep its groups together."
        )
    return Splits.of_folds(pd.Index(names).get_indexer(column), names)


def split_columns(columns: Iterable[str]) -> list[str]:
    """The columns `fold_0`, `fold_1`… of a Patho-Bench split file."""
    return [column for column in columns if re.fullmatch(r"fold_\d+", column.casefold())]


def splits_of_roles(table: pd.DataFrame) -> Splits:
    """Each column is a whole split, of `train`, `test` and perhaps `val`. A blank takes no part."""
    roles = np.zeros(table.shape, np.int8)
    for fold, (name, column) in enumerate(table.items()):
        codes = column.str.casefold().map(ROLES)
        if len(others := column[codes.isna() & column.notna()]):
            raise InputError(f"'{name}' holds {listing(others.unique())}. Write train, val or test in it.")
        roles[:, fold] = codes.fillna(UNUSED)
        if not (roles[:, fold] == TEST).any():
            raise InputError(f"'{name}' tests none of these patients. Mark some as test.")
    return Splits(tuple(str(name).removeprefix("fold_") for name in table.columns), roles)
