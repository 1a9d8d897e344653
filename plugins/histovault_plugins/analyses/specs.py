"""The built-in analyses."""

from typing import Literal

from histovault.plugin import AnalysisSpec, hookimpl
from histovault_plugins.lazy import Lazy

SUMMARIES: dict[Literal["case", "target"], dict[str, str]] = {
    "case": {
        "strata": "Each stratum's AUROC, with the calibrated and the published permutation test",
        "dependence": "Whether scores lean on the variable among patients with the same label",
        "adjusted": "The AUROC within strata, and its gap to the pooled one",
        "calibration": "Observed against expected, slope and Brier score in each stratum",
        "baseline": "Whether the model beats a linear SVM on the variable alone",
        "power": "The smallest drop that each stratum could show",
    },
    "target": {
        "signal": "Whether the scores add to all the variables together",
        "performance": "Overall AUROC and calibration; confusion matrix and top-k; log-rank tests and Cox",
        "losses": "Whether the patients who were lost go with label or site",
    },
}


@hookimpl
def register_analyses() -> list[AnalysisSpec]:
    return [
        AnalysisSpec(name=name, summary=summary, scope=scope, run=Lazy(f"analyses.per_{scope}:{name}"))
        for scope, summaries in SUMMARIES.items()
        for name, summary in summaries.items()
    ]
