import pandas as pd
from scipy.stats import pearsonr

from histovault.plugin import Evidence

STRONG = 0.3


def drift(target):
    if target.task != "binary" or "scan_order" not in target.covariates:
        return None
    order = pd.to_numeric(target.covariates["scan_order"], errors="coerce").to_numpy(float)
    patients = pd.DataFrame({"order": order, "score": target.scores, "label": target.labels}).dropna()
    # Ranked within each label, so that a label which changes with time does not pass for drift.
    by_label = patients.groupby("label")[["order", "score"]]
    ranks = by_label.rank().sub(0.5).div(by_label.transform("size"), axis=0)
    if len(ranks) < 10 or ranks.nunique().min() < 2:
        return None
    correlation, p = pearsonr(ranks["order"], ranks["score"])

    def draw(axes):
        for label, part in patients.groupby("label"):
            axes.scatter(part["order"], part["score"], s=12, label=target.classes[int(label)])
        axes.set(xlabel="Scan order", ylabel="Score")
        axes.legend(title=target.name)

    return Evidence(
        values={"drift": correlation},
        figures={"Scores by scan order": draw},
        verdict="confounded" if abs(correlation) >= STRONG else "clear",
        reason=f"Within each label, scores have a rank correlation of {correlation:.2f} with the scan order.",
        p=p,
    )
