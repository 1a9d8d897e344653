"""What users can say about their tables."""

from collections.abc import Sequence
from dataclasses import dataclass

from histovault.options import check_fields


@dataclass(frozen=True)
class TableOptions:
    """How to read cohort and prediction tables, where the defaults do not do.

    Attributes:
        patient_column: The column of patient ids, if it has no usual name.
        slide_column: The column of slide names, if it has no usual name.
        missing: More values that mean "not known", such as `Equivocal`.
        skip_conflicts: Where a patient's rows disagree, take the value as not known, and do not stop.
    """

    patient_column: str | None = None
    slide_column: str | None = None
    missing: Sequence[str] = ()
    skip_conflicts: bool = False

    def __post_init__(self) -> None:
        check_fields(self)
        values = [self.missing] if isinstance(self.missing, str) else self.missing
        object.__setattr__(self, "missing", tuple(map(str, values)))
