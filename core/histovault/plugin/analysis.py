"""The contract for analyses."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from histovault.errors import InputError
from histovault.options import check_fields
from histovault.plugin.spec import Spec

if TYPE_CHECKING:
    import numpy as np
    import pandas as pd
    from matplotlib.axes import Axes

VERDICTS = ("clear", "inconclusive", "confounded")
"""From best to worst."""

MOST_DRAWS = 1_000_000
STRICTER_IF_HIGHER = ("permutations", "resamples", "alpha", "least_overlap", "smallest_class")
STRICTER_IF_LOWER = ("gap", "shift", "stratum_drop", "gap_margin", "smallest_class")
"""`smallest_class` is in both: it decides which strata are judged, and which cohorts are too small."""


@dataclass(frozen=True, kw_only=True)
class AuditSettings:
    """The draws and thresholds of an audit. They are recorded with it.

    Attributes:
        permutations: Shuffles in each permutation test.
        resamples: Draws in each bootstrap.
        seed: Fixes every draw.
        alpha: How often an ideal model may be called confounded.
        gap: A gap between pooled and adjusted AUROC of this size matters.
        shift: A shift of the scores by this share of the class separation matters.
        stratum_drop: A stratum this far below the pooled AUROC matters.
        gap_margin: The gap's interval must stay within this for `clear`.
        smallest_class: A stratum with fewer patients of either class is too small to judge.
        least_overlap: If strata keep less than this share of the contrast between the classes, the variable
            and the target cannot be told apart.
        exome_mb: The megabases that a MAF file covers.
    """

    permutations: int = 10_000
    resamples: int = 1_000
    seed: int = 0
    alpha: float = 0.05
    gap: float = 0.02
    shift: float = 0.25
    stratum_drop: float = 0.10
    gap_margin: float = 0.05
    smallest_class: int = 5
    least_overlap: float = 0.1
    exome_mb: float = 30.0

    def __post_init__(self) -> None:
        check_fields(self)
        limits: dict[str, tuple[float, float]] = {
            "permutations": (100, MOST_DRAWS),
            "resamples": (100, MOST_DRAWS // 10),
            "seed": (0, 2**63),
            "alpha": (1e-6, 0.5),
            "gap": (0, 0.5),
            "shift": (0, 10),
            "stratum_drop": (0, 1),
            "gap_margin": (0, 0.5),
            "smallest_class": (1, 1000),
            "least_overlap": (0, 1),
            "exome_mb": (0.01, 10_000),
        }
        for name, (low, high) in limits.items():
            if not low <= (value := getattr(self, name)) <= high:
                raise InputError(f"The audit's {name} cannot be {value}. Give a value from {low} to {high}.")

    @property
    def laxer(self) -> list[str]:
        """The settings that would let more pass than their defaults."""
        default = AuditSettings()
        return [
            *(name for name in STRICTER_IF_HIGHER if getattr(self, name) < getattr(default, name)),
            *(name for name in STRICTER_IF_LOWER if getattr(self, name) > getattr(default, name)),
        ]

    @property
    def dependence_alpha(self) -> float:
        """The q-value below which scores depend on a variable. The strata get the rest of `alpha`."""
        return 0.8 * self.alpha

    @property
    def stratum_alpha(self) -> float:
        """The q-value below which a stratum is weak. Its test is two-sided, and only one side counts."""
        return 2 * (self.alpha - self.dependence_alpha)


@dataclass(frozen=True, eq=False)
class Variable:
    """A possible confounder.

    Attributes:
        name: Its column.
        cut: What followed the colon in `NAME:CUT`.
        levels: Each patient's index into `level_names`, or -1 where the value is missing.
        level_names: The strata.
        values: The number whose ranges are the strata, if it is one.
        role: `site`, `scanner`, `batch`, `grade`, `stage`, `tmb`, `sex`, `race`, `age` or `None`.
        named: Whether the user asked for it with `--by`.
    """

    name: str
    cut: str
    levels: np.ndarray
    level_names: tuple[str, ...]
    values: np.ndarray | None = None
    role: str | None = None
    named: bool = False

    def __post_init__(self) -> None:
        for array in (self.levels, self.values):
            if array is not None:
                array.flags.writeable = False  # all analyses share it

    @property
    def numbers(self) -> np.ndarray | None:
        """The values, unless a cut was given."""
        return None if self.cut else self.values

    @property
    def varies(self) -> bool:
        """Whether patients differ in it."""
        known = self.levels[self.levels >= 0]
        return bool(len(known) and known.min() < known.max())


@dataclass(frozen=True, kw_only=True, eq=False)
class Case:
    """One target by one variable. Each array has one entry for each patient who has all three.

    A multi-class target gives a case for each class against the rest. Do not change the arrays.

    Attributes:
        target: The target's name.
        by: The variable's name.
        scores: Higher means more likely positive, or an earlier event.
        labels: Whether the patient is positive, or had the event.
        times: The follow-up time of a survival target, else `None`.
        levels: The patient's stratum, as an index into `level_names`.
        level_names: The strata. A number is cut into ranges.
        numbers: The variable itself where it is a number without a given cut, else `None`.
        blocks: Patients of one block are exchangeable under an ideal model: shuffle within blocks.
        folds: The patient's test fold, where known.
        within_folds: Whether the folds are tied to the variable, so that blocks keep to one fold.
        held_out: Whether each level lies in one fold, so that the model that scored it had not seen it.
        technical: Whether the variable is a site, scanner or batch, and so no cause of the label.
        probabilities: Whether the scores are probabilities.
        least_p: The p-value that a lone stratum needs to stay significant among all the target's strata.
        audit: The draws and thresholds.
        settings: The analysis's own settings.
    """

    target: str
    by: str
    scores: np.ndarray
    labels: np.ndarray
    times: np.ndarray | None = None
    levels: np.ndarray
    level_names: tuple[str, ...]
    numbers: np.ndarray | None = None
    blocks: np.ndarray
    folds: np.ndarray | None = None
    within_folds: bool = False
    held_out: bool = False
    technical: bool = False
    probabilities: bool = False
    least_p: float = 1.0
    audit: AuditSettings = AuditSettings()
    settings: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True, eq=False)
class Target:
    """One target with all that is known of its patients. Each array has one row for each patient.

    Attributes:
        name: The target's name.
        task: The kind of target.
        scores: One for each patient; for a multi-class target, one column for each class.
        labels: Whether the patient is positive or had the event; for a multi-class target, the class's index.
        classes: The names of the classes, the positive one of two last. Empty for survival.
        times: The follow-up time of a survival target, else `None`.
        folds: The patient's test fold, where known.
        comparable_folds: Whether the folds' models are known to score on one scale, as histovault's do.
        covariates: The patients' other columns, as text.
        variables: The possible confounders that decide this audit. Of hundreds, only the closest tied.
        lost: The same columns for patients who cannot be audited, with `lost_because`, and with their
            class or event in `lost_label` where it is known.
        audit: The draws and thresholds.
        settings: The analysis's own settings.
    """

    name: str
    task: Literal["binary", "multiclass", "survival"]
    scores: np.ndarray
    labels: np.ndarray
    classes: tuple[str, ...] = ()
    times: np.ndarray | None = None
    folds: np.ndarray | None = None
    comparable_folds: bool = False
    covariates: pd.DataFrame
    variables: Sequence[Variable] = ()
    lost: pd.DataFrame | None = None
    audit: AuditSettings = AuditSettings()
    settings: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """What an analysis found. Every part is optional.

    A value or stratum column named `p` or `p_NAME` gains a `q` or `q_NAME`, corrected within the target.

    Attributes:
        values: Numbers for the finding's row, or for the target's metrics.
        strata: Columns for the table of strata, each with one entry for each level.
        tables: Tables for the report, by title. They are also written as CSV.
        figures: By title, functions that draw on a matplotlib `Axes`. They run only for a report.
        verdict: It can make the finding's verdict worse, never better.
        reason: One sentence: why the verdict is not `clear`, or without a verdict a caution for the reader.
        p: Where given, the verdict counts only if this stays significant when corrected within the target.
    """

    values: Mapping[str, Any] = field(default_factory=dict)
    strata: Mapping[str, Any] = field(default_factory=dict)
    tables: Mapping[str, pd.DataFrame] = field(default_factory=dict)
    figures: Mapping[str, Callable[[Axes], object]] = field(default_factory=dict)
    verdict: Literal["clear", "inconclusive", "confounded"] | None = None
    reason: str = ""
    p: float | None = None


@dataclass(frozen=True, kw_only=True)
class AnalysisSpec(Spec):
    """An analysis. Every installed one runs in every audit, and one that raises keeps it from `clear`.

    Attributes:
        run: Takes a `Case` or a `Target`. It returns `None` where it does not apply.
        scope: Whether it runs for each target and variable, or once for each target.
    """

    run: Callable[[Any], Evidence | None]
    scope: Literal["case", "target"] = "case"
