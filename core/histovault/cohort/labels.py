"""A column of text as classes, numbers or survival. Blanks stay NaN, and nothing is guessed."""

from __future__ import annotations

import logging
import re
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from histovault.cohort.cells import NUMBER, arrow_text, as_numbers
from histovault.cohort.columns import bare
from histovault.errors import InputError, listing

MOST_NUMBERED_CLASSES = 30
MIN_LOSS_GAP = 0.1
MAX_LOSS_P = 0.01
# GDC, its biotab files, cBioPortal and TCGA-CDR have one column of times for the living and one for the dead.
_TIME_HEADINGS = (re.compile("last(follow|contact|known)|(?<!lost)tofollow"), re.compile("death"))
_TIME_UNIT = re.compile("days|weeks|months|years")
_ABOUT_DEATH = re.compile("vital|dead|death|deceased|died|alive|living|^os(status|event)?$|overall")
logger = logging.getLogger(__name__)


def _words(yes: str, no: str) -> dict[str, int]:
    return dict.fromkeys(yes.split(), 1) | dict.fromkeys(no.split(), 0)


# Two answers to one question, which leave no room for a third.
_ANSWERS = _words(
    "1 true yes y positive pos + mutated mutant mut mutation present detected amplified",
    "0 false no n negative neg - − wt wildtype unmutated absent",
)
# Opposites, which may be two among more classes.
_OPPOSITES = _words(
    "t high msi msih dmmr mmrd tumor tumour cancer malignant case dead deceased died death event progressed "
    "recurred recurrence responder methylated",
    "f low mss pmmr mmrp normal benign control alive living censored diseasefree -1",
)
_DOUBTFUL = re.compile(
    r"equivocal|indeterm|undeterm|inconclusive|uncertain|unclear|ambiguous|pending|insufficient|failed|^tbd$"
    r"|^none$|^nd$|not evaluable|cannot be|^#",
    re.IGNORECASE,
)


@dataclass(frozen=True, eq=False)
class Labels:
    """A column of classes.

    Attributes:
        values: For each row, the position of its class in `classes`, or NaN if it is blank.
        classes: The classes. Of a binary label, the negative and then the positive one.
        positive: The class that a high score stands for, if the label is binary.
    """

    values: pd.Series
    classes: tuple[str, ...]
    positive: str | None = None

    @property
    def blanks(self) -> int:
        """The number of rows without a class."""
        return int(self.values.isna().sum())

    def __repr__(self) -> str:
        counts = [f"{name} ({int((self.values == at).sum())})" for at, name in enumerate(self.classes)]
        positive = "" if self.positive is None else f"; positive: {self.positive}"
        return f"Labels({self.values.name}: {listing(counts)}{positive}; {self.blanks} blank)"


def kind_of(column: pd.Series) -> Literal["binary", "classes", "numbers"]:
    """What a column holds. Two classes with a stray third value are refused."""
    levels = _levels(column)
    if len(levels) <= 2:
        return "binary"
    if is_numeric(column):
        whole = len(levels) <= MOST_NUMBERED_CLASSES and all(level.isdecimal() for level in levels)
        return "classes" if whole else "numbers"
    _refuse_strays(column, levels)
    return "classes"


def binary(column: pd.Series, positive: str | None = None) -> Labels:
    """A column as 0 and 1.

    Args:
        column: Text cells.
        positive: The positive class; among many classes it stands against the rest. By default it is read
            from words such as `1`, `yes`, `positive` or `mutated`, and asked for if there are none.
    """
    levels = _at_least_two(column)
    if len(levels) > 2:
        _refuse_strays(column, levels)
    if positive is None:
        chosen = _positive_by_meaning(column, levels)
    elif not (chosen := next((level for level in levels if _same(level, str(positive))), "")):
        raise InputError(
            f"'{column.name}' has no class '{positive}'. Give --positive one of {_counted(column)}."
        )
    others = [level for level in levels if level != chosen]
    values = (_text(column) == chosen).astype(float).where(column.notna())
    return Labels(values, (others[0] if len(others) == 1 else f"not {chosen}", chosen), chosen)


def classes(column: pd.Series) -> Labels:
    """A column as any number of classes, in natural order (`G2` before `G10`)."""
    levels = _at_least_two(column)
    return Labels(
        _text(column).map({level: at for at, level in enumerate(levels)}).astype(float), tuple(levels)
    )


def is_numeric(column: pd.Series) -> bool:
    """Whether a column has values, and all are numbers. Codes with leading zeros, such as `05`, are not."""
    cells = arrow_text(column)
    if cells.null_count == len(cells) or _floats(column) is None:
        return False
    return not pc.any(pc.match_substring_regex(cells, r"^0\d+$")).as_py()


def numbers(column: pd.Series) -> pd.Series:
    """A column as floats. `85%` is 0.85."""
    values = _floats(column)
    if values is None:
        text = _text(column).dropna()
        readable = text.str.match(NUMBER) & np.isfinite(pd.to_numeric(text, errors="coerce"))
        wrong = text[~readable]
        value = wrong.iloc[0]
        remedy = "Write it as 1234 or 1.234" if "," in value else f"Correct it, or pass --missing '{value}'"
        raise InputError(
            f"'{column.name}' must hold numbers, but {column.index.name or 'row'} {wrong.index[0]} has "
            f"'{value}' ({len(wrong):,} such in all). {remedy}."
        )
    return pd.Series(values, column.index, name=column.name)


def survival(
    time: pd.Series, event: pd.Series, positive: str | None = None, table: pd.DataFrame | None = None
) -> pd.DataFrame:
    """The columns `time` and `event` (1 if it happened, 0 if censored). Both are NaN if either is blank.

    Blanks that follow the outcome are refused.

    Args:
        time: Text cells of times.
        event: Text cells that say whether the event happened.
        positive: The value that means it did.
        table: The patients' other columns. If the times of the dead and of the living stand in two, under
            their usual headings, both are used.
    """
    times, table = _times(time), pd.DataFrame(index=time.index) if table is None else table
    if positive is None and re.search("censor", str(event.name), re.IGNORECASE) and is_numeric(event):
        raise InputError(
            f"In a column named '{event.name}', 1 may mean censored. Name the value that means "
            "the event happened with --positive 0 or --positive 1."
        )
    if [_meaning(level) for level in _levels(event)] == [1]:
        events = event.notna().astype(float).where(event.notna())
        if len(blank := events.index[events.isna() & times.notna()]):
            raise InputError(
                f"'{event.name}' marks only events, and is blank for {len(blank):,} patients with a time "
                f"({listing(blank, 3)}). Mark those who are censored as such, or blank their times too."
            )
    else:
        events = binary(event, positive).values
    times = _with_other_times(times, events, event, table)
    _check_blank_times(times, events, table)
    return pd.DataFrame({"time": times, "event": events}).where(times.notna() & events.notna(), axis=0)


def uneven_loss(outcomes: np.ndarray, lost: np.ndarray) -> int | None:
    """The outcome whose patients are lost clearly more often than the others, if any. NaN is no outcome."""
    has_outcome = ~np.isnan(outcomes)
    outcomes, lost = outcomes[has_outcome], lost[has_outcome]
    levels = np.unique(outcomes)
    for level in levels if len(levels) > 1 and lost.any() else ():
        own, others = lost[outcomes == level], lost[outcomes != level]
        if own.mean() - others.mean() >= MIN_LOSS_GAP:
            from scipy.stats import hypergeom

            # Fisher's exact test, for as many outcomes as there are.
            if hypergeom.sf(own.sum() - 1, len(lost), lost.sum(), len(own)) * len(levels) < MAX_LOSS_P:
                return int(level)
    return None


def _times(column: pd.Series) -> pd.Series:
    times = numbers(column)
    if len(negative := times[times < 0]):
        raise InputError(
            f"'{column.name}' is negative for {listing(negative.index)}. Correct or blank these times, "
            f"or pass --missing={column[times < 0].iloc[0]}."
        )
    return times


def _with_other_times(
    times: pd.Series, events: pd.Series, event: pd.Series, table: pd.DataFrame
) -> pd.Series:
    """Times of death with those of the last contact, or the reverse, where the named column has blanks."""
    heading = bare(times.name)
    kinds = [outcome for outcome, words in enumerate(_TIME_HEADINGS) if words.search(heading)]
    unit = _TIME_UNIT.search(heading)
    if (
        len(kinds) != 1
        or not unit
        or not any(_ABOUT_DEATH.search(bare(x)) for x in (event.name, *_levels(event)))
    ):
        return times
    other = 1 - kinds[0]
    names = [
        name
        for name in table.columns
        if name != times.name and _TIME_HEADINGS[other].search(bare(name)) and unit[0] in bare(name)
        if not re.search(r"(?<![a-z])age", name.casefold())
    ]
    if not names or times[events == other].notna().all():
        return times
    logger.info("The times of the %s come from %s.", ("living", "dead")[other], listing(names))
    # The latest: a last contact may be long before the death, and a patient may have several.
    latest = pd.concat([times, *(_times(table[name][events == other]) for name in names)], axis=1).max(axis=1)
    return latest.reindex(times.index).rename(times.name)


def _check_blank_times(times: pd.Series, events: pd.Series, table: pd.DataFrame) -> None:
    """Refuse blanks that take most of one outcome, and warn of fewer that still follow it."""
    blank = times.isna()
    shares = blank.groupby(events).mean()
    emptied = shares.max() == 1 > shares.min()
    if not emptied and uneven_loss(events.to_numpy(), blank.to_numpy()) is None:
        return
    outcome = int(shares.idxmax())
    own, others = blank[events == outcome], blank[events == 1 - outcome]
    words = (
        f"'{times.name}' is blank for {own.sum():,} of the {len(own):,} patients "
        f"{('without', 'with')[outcome]} an event, and for {others.sum():,} of the other {len(others):,}. "
        "Leaving them out biases the result."
    )
    if 1 - shares.max() > (1 - shares.min()) / 2:
        logger.warning("%s Find their times if you can.", words)
        return
    filled = table.loc[own.index[own]].notna().mean() > 0.5
    names = [name for name in table.columns[filled] if is_numeric(table[name])]
    likely = [name for name in names if table.loc[others.index, name].notna().mean() < 0.75]
    likely = likely or [name for name in names if re.search("day|month|time|follow|contact", bare(name))]
    hint = f" Theirs may be in {listing(map(repr, likely), 4)}." if likely else ""
    raise InputError(
        f"{words}{hint} Give --time one column with the time to the event or to the last contact."
    )


def _text(column: pd.Series) -> pd.Series:
    return pd.Series(pd.array(arrow_text(column), "str"), column.index, name=column.name)


def _floats(column: pd.Series) -> np.ndarray | None:
    cells = arrow_text(column)
    values = as_numbers(cells)
    if values is None and pc.all(pc.ends_with(cells, "%")).as_py():
        return as_numbers(pc.replace_substring_regex(cells, " ?%$", "e-2"))
    return None if values is None else values.copy()


def _levels(column: pd.Series) -> list[str]:
    def natural(level: str) -> list[tuple[int, str]]:
        parts = re.split(r"([0-9]{1,18})", level.casefold())
        return [(int(part), "") if at % 2 else (0, part) for at, part in enumerate(parts)]

    return sorted(sorted(pc.unique(arrow_text(column)).drop_null().to_pylist()), key=natural)


def _at_least_two(column: pd.Series) -> list[str]:
    levels = _levels(column)
    if len(levels) < 2:
        held = f"only '{levels[0]}'" if levels else "no values"
        raise InputError(f"'{column.name}' has {held} among these patients. A label needs two classes.")
    return levels


def _counted(column: pd.Series) -> str:
    return listing(f"'{level}' ({count})" for level, count in _text(column).value_counts().items())


def _same(level: str, typed: str) -> bool:
    return level.casefold() == re.sub(r"^(-?\d+)\.0*$", r"\1", " ".join(typed.casefold().split()))


def _meaning(level: str, vocabulary: dict[str, int] = _ANSWERS | _OPPOSITES) -> int | None:
    """1 or 0 if a class's words tell: `Positive`, `ER-`, `MSI/dMMR`, `1:DECEASED`, `non-MSI`."""
    text = level.casefold()
    if text in vocabulary:
        return vocabulary[text]
    if negated := re.match(r"(?:not? |non[- ]?)(.+)", text):
        return 0 if _meaning(negated[1], vocabulary) == 1 else None
    if sign := re.fullmatch(r".*\w ?\(?([+−-])\)?", text):
        return vocabulary[sign[1]]
    found = {vocabulary.get(re.sub(r"[\s_-]", "", part)) for part in re.split("[/:]", text)} - {None}
    last_word = re.split(r"[\s_-]", text)[-1]
    if not found and len(last_word) > 1:
        return vocabulary.get(last_word)
    return found.pop() if len(found) == 1 else None


def _positive_by_meaning(column: pd.Series, levels: list[str]) -> str:
    meanings = [_meaning(level) for level in levels]
    if len(levels) == 2 and set(meanings) == {0, 1}:
        return levels[meanings.index(1)]
    raise InputError(
        f"'{column.name}' has the classes {_counted(column)}. Say which is the positive one with --positive."
    )


def _refuse_strays(column: pd.Series, levels: list[str]) -> None:
    answers = {level: _meaning(level, _ANSWERS) for level in levels}
    strays = [level for level in levels if _DOUBTFUL.search(level)]
    if len(levels) - len(strays) != 2:
        strays = [level for level, answer in answers.items() if answer is None]
        # 0, 1, 2 and 0, 1+, 2+ are scales.
        if len(levels) - len(strays) != 2 or any(level[0].isdecimal() for level in strays):
            strays = []
        if not {0, 1} <= set(answers.values()):
            strays = []
    if strays:
        options = " ".join(f"--missing '{stray}'" for stray in strays[:4])
        raise InputError(
            f"'{column.name}' has two classes and something else: {_counted(column)}. "
            f"Leave those patients out with {options}, or correct the table."
        )
    if None not in answers.values() and not any(level[0] in "23456789" for level in levels):
        raise InputError(f"'{column.name}' spells its classes in several ways: {_counted(column)}. Use one.")
