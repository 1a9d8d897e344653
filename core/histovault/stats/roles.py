"""What a column's heading says that it holds."""

import re
from collections.abc import Iterable
from functools import lru_cache

TECHNICAL = ("site", "scanner", "batch")
"""These cause no label, so a score must not depend on them in any direction."""

_PLACE = r"cent(er|re)|hospital|institut(e|ion)|tss|lab|laboratory|clinic|facility"
_OF_A_PLACE = (
    r"tissue source|source|submitting|collect(ion|ing)|contributing|referring|treating|recruit(ing|ment)|"
    r"enroll?(ing|ment)|study|trial|staining|scanning|medical|clinical|pathology|cv|id|code|name|no|nr|number"
)
ROLES = {
    role: re.compile(pattern)
    for role, pattern in {
        # Only known words may stand beside it: a `tumour site` or a `lab value` is no hospital.
        "site": rf"(({_OF_A_PLACE}) )*(site|(cancer )?({_PLACE})( site| of origin)?)( ({_OF_A_PLACE}))*",
        "grade": r"(.* )?grad(e|ing)",
        # The T, N and M of a stage are not the stage.
        "stage": r"(?!.*\b([cp]?[tnm]|(tumou?r|node|metastasis) stage code)\b)"
        r"(.* )?stage( code| group| american joint .*)?",
        "tmb": r"tmb( .*)?|tumou?r mutation(al)? burden",
        "sex": r"(patient )?(sex|gender)",
        "race": r"(patient )?race( category)?",
        "scanner": r"(.* )?scanner( .*)?",
        "batch": r"(.* )?batch( .*)?",
        "age": r"(patient |diagnosis )?age( (at|in) .*| years)?",
    }.items()
}


def words_of(column: str) -> str:
    """A column's name in lower case, with single spaces between its words."""
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", column).casefold()))


@lru_cache(4096)
def role_of(column: str) -> str | None:
    """`site`, `grade`, `stage`, `tmb`, `sex`, `race`, `scanner`, `batch`, `age` or nothing.

    A remark in brackets does not count, nor does the table's name in GDC's `demographic.gender`.
    """
    plain = re.sub(r"^(cases|demographic|diagnoses|samples|slides)\.", "", column, flags=re.IGNORECASE)
    words = words_of(plain)
    unremarked = words_of(re.sub(r"[(\[](?![cp]?[tnm][)\]]).*", "", plain, flags=re.IGNORECASE))
    matches = (role for role, pattern in ROLES.items() if any(map(pattern.fullmatch, (words, unremarked))))
    return next(matches, None)


def column_for(role: str, columns: Iterable[str]) -> str | None:
    """The column with the plainest name among those of this role."""
    return min((column for column in columns if role_of(column) == role), key=len, default=None)
