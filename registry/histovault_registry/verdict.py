"""The four verdicts, and their order."""

from collections.abc import Iterable
from enum import StrEnum


class Verdict(StrEnum):
    """What the evidence says of a model. It is a string, so `verdict == "clear"` works."""

    CLEAR = "clear"
    UNAUDITED = "unaudited"
    INCONCLUSIVE = "inconclusive"
    CONFOUNDED = "confounded"

    def __repr__(self) -> str:
        return repr(self.value)

    @classmethod
    def worst(cls, verdicts: Iterable[str]) -> "Verdict":
        """The worst of some verdicts, and `unaudited` of none."""
        found = set(verdicts)
        return next((verdict for verdict in _WORST_FIRST if verdict in found), cls.UNAUDITED)


_WORST_FIRST = tuple(reversed(Verdict))
