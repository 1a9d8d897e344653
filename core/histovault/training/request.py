"""What a user may ask of `train`. It imports nothing heavy."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from histovault.cohort.options import TableOptions
from histovault.errors import InputError, unknown_name
from histovault.options import check_fields

DEFAULT_AGGREGATOR = "blend"
DEFAULT_FOLDS = 4


@dataclass(frozen=True, kw_only=True)
class TrainOptions:
    """The options of `Project.train`.

    Attributes:
        time: The column of survival times.
        event: The column that says whether the event happened.
        positive: The class that a high score stands for, or the value that marks an event.
        joint: Train one model for all targets, not one for each.
        folds: How many folds to draw. Default: 4.
        fold_column: The column that holds the user's own folds.
        splits: A Patho-Bench split file.
        hold_out: A column, such as the site, whose groups each stay within one fold.
        where: An expression that patients must meet, such as `grade == 'G3' and age > 50`.
        per: Also train a model for each level of this column, and compare it with the pooled one.
        adjust_for: Train towards scores that tell nothing about these columns once the label is known.
        init: A registered model or a checkpoint file to start from.
        covariates: For each input of the aggregator, such as `organ`, its column or one value for all.
        settings: Of the aggregator and the trainer. In a sweep, `clam.hidden` is for `clam` alone.
        seed: Of the folds and the training.
        audit: Audit each new version.
        same_as: Columns that are near-synonyms of the target, which that audit is not to count.
        site_column: The column of hospitals, if its heading does not tell.
        single_site: States that all patients come from one hospital.
        one_slide_per_patient: States that no two slides of a table without patients are one patient's.
        workers: Folds that run at once on this machine. Default: as many as it has cores, or GPUs.
        cache_gb: Memory for features. What does not fit streams from the store.
        trust_remote_code: Allow a published slide encoder to run its publisher's code.
        table_options: How to read the cohort.
    """

    time: str | None = None
    event: str | None = None
    positive: str | None = None
    joint: bool = False
    folds: int | None = None
    fold_column: str | None = None
    splits: Any = None
    hold_out: str | None = None
    where: str | None = None
    per: str | None = None
    adjust_for: str | Sequence[str] = ()
    init: Any = None
    covariates: Mapping[str, str] = field(default_factory=dict)
    settings: Mapping[str, Any] = field(default_factory=dict)
    seed: int = 0
    audit: bool = True
    same_as: str | Sequence[str] = ()
    site_column: str | None = None
    single_site: bool = False
    one_slide_per_patient: bool = False
    workers: int | None = None
    cache_gb: float = 1.5
    trust_remote_code: bool = False
    table_options: TableOptions = field(default_factory=TableOptions)

    def __post_init__(self) -> None:
        check_fields(self)
        if (self.time is None) != (self.event is None):
            raise InputError("Survival needs both --time COLUMN and --event COLUMN.")
        own_folds = (self.fold_column is not None) + (self.splits is not None)
        if own_folds + (self.folds is not None or self.hold_out is not None) > 1:
            raise InputError(
                "Give folds in one way: --folds with or without --hold-out, --fold-column, or --splits."
            )
        if self.folds is not None and not 2 <= self.folds <= 100:
            raise InputError(f"--folds cannot be {self.folds}. Give a number from 2 to 100.")
        if not 0 <= self.seed < 1 << 32:
            raise InputError(f"--seed cannot be {self.seed}. Give a whole number from 0 to {(1 << 32) - 1}.")
        if not 0 <= self.cache_gb < 1e6 or (self.workers is not None and self.workers < 1):
            raise InputError("--cache-gb must be 0 or more, and --workers 1 or more.")

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "TrainOptions":
        """From keyword arguments. A misspelt one is refused, and None stands for the default."""
        names = [item.name for item in fields(cls)]
        for name in given:
            if name not in names:
                raise unknown_name("option of train", name, names)
        return cls(**{name: value for name, value in given.items() if value is not None})


def several(value: Any) -> list:
    """One value or a list of them, as a list."""
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]
