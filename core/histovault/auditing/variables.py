"""A column of a cohort as strata."""

import itertools
import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from histovault.cohort import labels
from histovault.cohort.cells import NUMBER
from histovault.cohort.columns import matching_columns
from histovault.errors import InputError, listing
from histovault.plugin.analysis import Variable
from histovault.stats.roles import TECHNICAL, role_of

MOST_LEVELS = 2_000
MOST_NUMBERED_LEVELS = 10
AS_LEVELS = "levels"
TMB_CUT = "10"
_ANATOMY = (
    r"(?i)^(?:(?:left|right|upper|lower|ascending|descending|transverse|sigmoid|proximal|distal)\b[ _-]*)*"
    r"(?:colon|rectum|rectal|rectosigmoid|c[ae]+cum|breast|lung|lobe|liver|lymph node|skin|brain|"
    r"bone|stomach|kidney|prostate|ovary|pancreas|o?esophagus|bladder|uterus|cervix|primary|metasta\w+)?(?:$|,)"
)
"""A `site` of such values is the tumour's, and no hospital."""
_DATE = r"(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?([-/.]\d\d?[-/.]|[ -][A-Za-z]{3,9}[ -])(\d\d){1,2})([ T]\d.*)?"
logger = logging.getLogger(__name__)


def split_request(request: str, columns: Iterable[str]) -> tuple[str, str]:
    """`TMB:10` as its column and cut. A colon may be part of a column's name."""
    name, colon, cut = request.rpartition(":")
    return (name, cut.strip()) if colon and not matching_columns(columns, request) else (request, "")


def variable_of(column: pd.Series, cut: str = "") -> Variable:
    """The strata of a text column: its values, or for a number the ranges between cuts or quartiles."""
    name = str(column.name)
    role = role_of(name)
    if cut and cut != AS_LEVELS:
        values = labels.numbers(column).to_numpy()
        return Variable(name, cut, *_ranges(values, _cuts(name, cut)), values, role)
    codes, distinct = pd.factorize(column)
    if (
        role == "site"
        and np.append(distinct.str.contains(_ANATOMY), False)[codes].sum() > (codes >= 0).sum() / 2
    ):
        role = None
    if (
        not cut
        and (numbers := _numbers(name, distinct)) is not None
        and len(np.unique(numbers[np.isfinite(numbers)])) > 1
    ):
        values = np.append(numbers, np.nan)[codes]
        return Variable(name, cut, *_ranges(values, _quartiles(values)), values, role)
    names = (
        sorted(distinct, key=str.casefold)
        if len(distinct) <= 2
        else labels.classes(pd.Series(distinct)).classes
    )
    places = {level: place for place, level in enumerate(names)}
    return Variable(name, cut, np.array([*map(places.get, distinct), -1])[codes], tuple(names), role=role)


def for_rows(variable: Variable, rows: np.ndarray) -> Variable:
    """The variable for some of its patients. A number is split at their own quartiles."""
    if variable.values is None:
        return replace(variable, levels=variable.levels[rows])
    values, levels, names = variable.values[rows], variable.levels[rows], variable.level_names
    if not variable.cut and len(np.unique(values[levels >= 0])) > 1:
        levels, names = _ranges(values, _quartiles(values))
    return replace(variable, levels=levels, level_names=names, values=values)


def check_levels(variable: Variable) -> Variable:
    """Refuse a variable with more levels than an audit can hold."""
    if len(variable.level_names) > MOST_LEVELS:
        raise InputError(
            f"'{variable.name}' has {len(variable.level_names):,} different values, and an audit takes "
            f"at most {MOST_LEVELS:,}. Merge them into groups, or name other columns with --by."
        )
    return variable


def _numbers(name: str, distinct: pd.Index) -> np.ndarray | None:
    """The values as numbers, and dates as years, unless they are few or are codes such as those of sites."""
    if len(distinct) <= MOST_NUMBERED_LEVELS:
        return None
    text = pd.Series(distinct, name=name)
    if text.str.fullmatch(_DATE).mean() >= 0.8:
        # Where day and month are swapped the year is still right, which is enough to show a drift.
        first_parts = pd.to_numeric(text.str.extract(r"^(\d+)")[0])
        day_first = bool(first_parts.between(13, 31).any())
        dates = pd.to_datetime(text, errors="coerce", format="mixed", dayfirst=day_first, utc=True)
        return (dates.dt.year + (dates.dt.day_of_year - 1) / 366).round(3).to_numpy(float)
    if role_of(name) in TECHNICAL:
        return None
    if labels.is_numeric(text):
        return labels.numbers(text).to_numpy()
    readable = text.str.match(NUMBER)
    if readable.mean() < 0.8 or text.str.match(r"0\d+$").any():
        return None
    logger.warning(
        "'%s' is taken as a number, and as missing where it is %s.", name, listing(text[~readable], 4)
    )
    numbers = pd.to_numeric(text.where(readable), errors="coerce").to_numpy(float)
    return np.where(np.isfinite(numbers), numbers, np.nan)


def _quartiles(values: np.ndarray) -> list[float]:
    quartiles = np.unique(np.nanquantile(values, [0.25, 0.5, 0.75], method="lower"))
    top = np.nanmax(values)
    return quartiles[quartiles < top].tolist() or [values[values < top].max()]


def _cuts(name: str, cut: str) -> list[float]:
    cuts = pd.to_numeric(cut.split(","), errors="coerce")
    if not np.isfinite(cuts).all():
        raise InputError(
            f"'{cut}' is no cut for '{name}'. Write {name}:10 or {name}:50,70 to cut a number, or "
            f"{name}:{AS_LEVELS} to take each value as a stratum."
        )
    return np.unique(cuts).tolist()


def _ranges(numbers: np.ndarray, cuts: Sequence[float]) -> tuple[np.ndarray, tuple[str, ...]]:
    ends = [f"{cut:.6g}" for cut in cuts]
    if len(set(ends)) < len(ends):
        ends = [repr(float(cut)) for cut in cuts]
    names = (f"<={ends[0]}", *(f">{low} to {high}" for low, high in itertools.pairwise(ends)), f">{ends[-1]}")
    return np.where(np.isnan(numbers), -1, np.searchsorted(cuts, numbers)), names
