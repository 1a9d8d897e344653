"""The built-in analyses."""

from dataclasses import dataclass
from importlib import import_module
from typing import Any, Literal

from histovault.plugin import AnalysisSpec, Evidence, hookimpl


@dataclass(frozen=True)
class _Lazy:
    """A function that is imported when it first runs."""

    module: str
    function: str

    def __call__(self, subject: Any) -> Evidence | None:
        return getattr(import_module(f"{__package__}.{self.module}"), self.function)(subject)


SUMMARIES: dict[Literal["case", "target"], dict[str, str]] = {
    "case": {
        "strata": "Each stratum's AUROC, with the calibrated and the published permutation test",
        "dependence": "Whether scores go with the variable among patients with the same label",
        "adjusted": "The AUROC within strata, and its gap to the pooled one",
        "calibration": "Observed against expected, slope and Brier score in each stratum",
        "baseline": "Whether the model beats a linear SVM on the variable alone",
        "power": "The smallest drop that each stratum could show",
    },
    "target": {
        "performance": "Overall AUROC and calibration; confusion matrix and top-k; log-rank tests and Cox",
        "losses": "Whether the patients who were lost go with label or site",
    },
}


@hookimpl
def register_analyses() -> list[AnalysisSpec]:
    return [
        AnalysisSpec(name=name, summary=summary, scope=scope, run=_Lazy(f"per_{scope}", name))
        for scope, summaries in SUMMARIES.items()
        for name, summary in summaries.items()
    ]
