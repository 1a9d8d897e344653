"""The clinical variables that a column's name stands for."""

import re
from collections.abc import Iterable

ROLES = {
    role: re.compile(pattern)
    for role, pattern in {
        "site": r"((tissue )?(source|submitting|collection|study|staining) )?"
        r"(site|cent(er|re)|hospital|institution|tss)( (id|code|name))?",
        "grade": r"(.* )?grad(e|ing)",
        # The T, N and M of a stage are not the stage.
        "stage": r"(?!.*\b([cp]?[tnm]|(tumou?r|node|metastasis) stage code)\b)"
        r"(.* )?stage( code| group| american joint .*)?",
        "tmb": r"tmb( .*)?|tumou?r mutation(al)? burden",
        "sex": r"(patient )?(sex|gender)",
        "race": r"(patient )?race( category)?",
        "scanner": r"(.* )?scanner( .*)?",
        "age": r"(patient |diagnosis )?age( (at|in) .*| years)?",
    }.items()
}


def words_of(column: str) -> str:
    """A column's name in lower case, with single spaces between its words."""
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", column).casefold()))


def role_of(column: str) -> str | None:
    """`site`, `grade`, `stage`, `tmb`, `sex`, `race`, `scanner`, `age` or nothing."""
    words = words_of(column)
    return next((role for role, pattern in ROLES.items() if pattern.fullmatch(words)), None)


def column_for(role: str, columns: Iterable[str]) -> str | None:
    """The column with the plainest name among those of this role."""
    return min((column for column in columns if role_of(column) == role), key=len, default=None)
