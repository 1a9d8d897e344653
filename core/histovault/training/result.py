"""What `train` returns."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from histovault.stats import delong_test, rank_within
from histovault.stats.classes import confusion_matrix, per_class
from histovault.stats.prognosis import prognosis_tables
from histovault.training.metrics import main_metric
from histovault.training.saved import SavedModel
from histovault.training.targets import Target, known

if TYPE_CHECKING:
    from histovault.auditing.result import AuditResult


@dataclass(frozen=True, eq=False, repr=False)
class TrainedModel:
    """One new version.

    Attributes:
        model: Its name.
        version: Its number.
        aggregator: As it was asked for.
        verdict: The version's, which is `unaudited` without an audit.
        signal: Whether the image adds to the cohort's other columns, once it is audited.
        summary: Both in a few words, with the variables.
        saved: Its folder.
        audit: The audit that followed the training, if there was one.
        pooled_model: For the model of one stratum, the name of that of all patients.
    """

    model: str
    version: int
    aggregator: str
    verdict: str
    signal: str | None
    summary: str
    saved: SavedModel
    audit: AuditResult | None = None
    pooled_model: str = ""

    def __repr__(self) -> str:
        return f"{self.model}@{self.version}"

    @property
    def metrics(self) -> dict[str, float]:
        """`auroc` or `c_index` as the mean over the folds, its 95% interval, and the task's other figures."""
        return self.saved.metrics

    @property
    def predictions(self) -> pd.DataFrame:
        """By test patient: the fold, the labels and the out-of-fold scores."""
        return self.saved.predictions

    @property
    def lost(self) -> pd.DataFrame:
        """The patients who took no part, and the reason."""
        return self.saved.lost

    @property
    def details(self) -> dict[str, pd.DataFrame]:
        """By title: confusion matrices, each class's sensitivity and specificity, and survival tables."""
        tables: dict[str, pd.DataFrame] = {}
        for target in self.saved.targets:
            rows, scores, codes = _tested(self.saved, target)
            if target.task == "survival":
                folds, columns = pd.factorize(rows["fold"])[0], self.saved.cohort.table.loc[rows.index]
                tables |= prognosis_tables(scores[:, 0], codes[:, 1] == 1, codes[:, 0], folds, columns)
            elif target.task == "multiclass":
                names = pd.Index(target.classes, name="true class")
                counts = pd.DataFrame(confusion_matrix(scores, codes), names, list(target.classes))
                tables[f"{target.name}: classes"] = per_class(scores, codes, target.classes)
                tables[f"{target.name}: confusion matrix"] = counts.reset_index()
        return tables


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class TrainingResult(TrainedModel):
    """The first model of a run, which is mostly the only one, and all of them as `models`."""

    models: Sequence[TrainedModel]

    def __repr__(self) -> str:
        return "\n\n".join(table.to_string(index=False, float_format="%.3f") for table in self._tables())

    def _repr_html_(self) -> str:
        return "".join(table.to_html(index=False, float_format="%.3f") for table in self._tables())

    @property
    def table(self) -> pd.DataFrame:
        """A row for each model and target, to compare them by."""
        rows = []
        for one in self.models:
            for target, facts in zip(one.saved.targets, one.saved.facts["targets"], strict=True):
                name, metrics = main_metric(target), facts["metrics"]
                rows.append(
                    {
                        "model": one.model,
                        "version": one.version,
                        "target": target.name,
                        "aggregator": one.aggregator,
                        "patients": int(metrics["patients"]),
                        "lost": len(one.lost) + _unlabelled(one.saved, target),
                        name: metrics[name],
                        "low": metrics[f"{name}_low"],
                        "high": metrics[f"{name}_high"],
                        "pooled": metrics.get(f"pooled_{name}"),
                        "verdict": one.verdict,
                        "signal": one.signal,
                    }
                )
        table = pd.DataFrame(rows)
        last = ["low", "high", "pooled", "verdict", "signal"]
        return table[[*table.columns.drop(last), *last]]

    @property
    def strata(self) -> pd.DataFrame:
        """With `per`: each stratum's own model against the pooled one, on the same patients and folds."""
        by_name = {one.model: one for one in self.models}
        return pd.DataFrame(
            row for one in self.models if one.pooled_model for row in _against(one, by_name[one.pooled_model])
        )

    def _tables(self) -> list[pd.DataFrame]:
        return [table for table in (self.table, self.strata) if len(table)]


def _unlabelled(saved: SavedModel, target: Target) -> int:
    """The patients who took part in a joint model without this target's label."""
    several = len(saved.targets) > 1
    return int((~known(target.encode(saved.cohort.table.loc[saved.splits.index]))).sum()) if several else 0


def _tested(saved: SavedModel, target: Target) -> tuple[pd.DataFrame, np.ndarray, np.ndarray]:
    """The predictions of the test patients who have this label, with their scores and labels."""
    codes = pd.DataFrame(target.encode(saved.cohort.table), saved.cohort.table.index).loc[
        saved.predictions.index
    ]
    labels = codes.to_numpy() if target.task == "survival" else codes[0].to_numpy()
    rows = saved.predictions[known(labels)]
    return rows, rows[list(target.score_columns)].to_numpy(), labels[known(labels)]


def _against(own: TrainedModel, pooled: TrainedModel) -> list[dict[str, Any]]:
    """Means over the folds, with DeLong's paired test. Many classes are compared one against the rest."""
    compared = []
    for target in own.saved.targets:
        rows, scores, codes = _tested(own.saved, target)
        folds, times = pd.factorize(rows["fold"])[0], codes[:, 0] if target.task == "survival" else None
        for level, column in enumerate(target.score_columns):
            several = target.task == "multiclass"
            labels = codes == level if several else codes.reshape(len(codes), -1)[:, -1] == 1
            both = scores[:, level], pooled.predictions.loc[rows.index, column].to_numpy()
            means = [pd.Series(rank_within(one, labels, folds, times).value).mean() for one in both]
            test = delong_test(*both, labels, times, folds)
            compared.append(
                {
                    "model": own.model,
                    "target": f"{target.name}: {target.classes[level]}" if several else target.name,
                    "stratum": own.saved.facts["stratum"],
                    "patients": len(rows),
                    "own_model": means[0],
                    "pooled_model": means[1],
                    "difference": test.value,
                    "low": test.low,
                    "high": test.high,
                    "p": test.p,
                }
            )
    return compared
