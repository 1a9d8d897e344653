"""The four verdicts and the three signals, and their order."""

from collections.abc import Iterable, Sequence
from enum import StrEnum

SIGNALS = {
    "independent": "The image adds to what is known without it",
    "unproven": "The image is not shown to add to what is known without it",
    "none": "The model is not shown to beat chance",
}
"""From best to worst, with what each says."""
VALIDATION = "external validation"
"""Stands in place of a variable, in the finding of whether a model holds up on new patients."""
MAX_NAMED_VARIABLES = 10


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


def worst_signal(signals: Iterable[object]) -> str | None:
    """The worst of some signals, and `None` of none."""
    found = set(signals)
    return next((signal for signal in reversed(SIGNALS) if signal in found), None)


def headline(verdict: str, variables: Sequence[str], signal: str | None) -> str:
    """A verdict with the variables that it is about and the signal, as every page and command says it."""
    names = sorted(set(variables) - {VALIDATION})
    more = f" and {len(names) - MAX_NAMED_VARIABLES} more" * (len(names) > MAX_NAMED_VARIABLES)
    word = {"clear": "of", "confounded": "by"}.get(verdict, "for")
    text = f"{verdict} {word} {', '.join(names[:MAX_NAMED_VARIABLES])}{more}" if names else str(verdict)
    if VALIDATION in variables and verdict != Verdict.CLEAR:
        outcome = "failed" if verdict == Verdict.CONFOUNDED else "did not pass"
        text += f"{', and' if names else ': it'} {outcome} {VALIDATION}"
    return f"{text}; signal: {signal}" if signal else text
