"""The analyses of a target as a whole."""

import numpy as np
import pandas as pd
from scipy.special import bdtrc

from histovault import stats
from histovault.plugin import Evidence, Target
from histovault.stats.association import independence_test
from histovault.stats.calibration import group_calibration, is_probability
from histovault.stats.classes import confusion_matrix, per_class, top_k_accuracy
from histovault.stats.joint import Terms, joint_test
from histovault.stats.prognosis import prognosis_tables
from histovault.stats.ranking import macro_interval
from histovault.stats.roles import column_for

SIGNAL_ALPHA = 0.025
"""One-sided, like the lower end of a 95% interval. It is no setting, so `independent` has one meaning."""


def signal(target: Target) -> Evidence:
    """Whether the scores tell of the label beyond all the variables together."""
    scores, labels = target.scores, target.labels
    if target.task == "multiclass":
        pooled, present = macro_interval(scores, labels), np.unique(labels)
        scores, labels = scores[:, present], labels[:, None] == present
    else:
        pooled = stats.auroc_interval(scores, labels, target.times)
        scores, labels = scores[:, None], labels[:, None]
    numbers = [variable.values for variable in target.variables if variable.values is not None]
    terms = Terms.of([variable.levels for variable in target.variables], numbers, len(scores))
    test = joint_test(scores, labels, terms, target.times)
    word = "none" if not pooled.low > 0.5 else "independent" if test.p < SIGNAL_ALPHA else "unproven"
    return Evidence(
        values={
            "signal": word,
            "joint_auroc": test.joint,
            "p_joint": test.p,
            "known_auroc": test.known,
            "combined_auroc": test.combined,
        }
    )


def performance(target: Target) -> Evidence | None:
    """What is usually reported for the task, beside the AUROC."""
    scores, labels = target.scores, target.labels
    if target.times is not None:
        named = {
            one.name: pd.Series(
                np.array([*one.level_names, None])[one.levels] if one.numbers is None else one.numbers,
                target.covariates.index,
            )
            for one in target.variables
            if one.named
        }
        return Evidence(
            tables=prognosis_tables(scores, labels, target.times, target.folds, target.covariates, named)
        )
    if target.task == "multiclass":
        classes = per_class(scores, labels, target.classes)
        confusion = pd.DataFrame(confusion_matrix(scores, labels), columns=list(target.classes))
        confusion.insert(0, "true class", target.classes, allow_duplicates=True)
        top = {f"top_{k}": top_k_accuracy(scores, labels, k) for k in (1, 3, 5) if k < len(target.classes)}
        return Evidence(
            values={"balanced_accuracy": classes["sensitivity"].mean(), **top},
            tables={"Classes": classes, "Confusion matrix": confusion},
        )
    if not is_probability(scores):
        return None
    overall = group_calibration(scores, labels, np.zeros(len(labels), int))
    return Evidence(values={name: value[0] for name, value in overall._asdict().items()})


def losses(target: Target) -> Evidence | None:
    """Whether each kind of loss falls on some labels or sites more than on others."""
    if target.lost is None or not len(target.lost):
        return None
    names = np.array(target.classes or ("censored", "event"), dtype=object)
    compared = {"the label": (pd.Series(names[target.labels.astype(int)]), target.lost["lost_label"])}
    if site := column_for("site", target.covariates.columns):
        compared[site] = target.covariates[site], target.lost[site]
    rows: list[dict[str, object]] = []
    for reason, positions in sorted(target.lost.groupby("lost_because").indices.items()):
        row = {"lost_because": reason, "patients": len(positions), "compared_by": None, "p": np.nan}
        tests = [
            row | {"compared_by": name} | test
            for name, (kept, lost) in compared.items()
            if (test := _compare(kept, lost.iloc[positions]))
        ]
        rows += tests or [row]
    table = pd.DataFrame(rows)
    table["q"] = stats.benjamini_hochberg(table.pop("p"))
    uneven = [
        f"The {row.patients:,} patients left out for '{row.lost_because}' go with {row.compared_by}: "
        f"most of all {row.most_lost}."
        for row in table[table["q"] < target.audit.alpha].itertuples()
    ]
    return Evidence(
        values={"lost": len(target.lost)}, tables={"Patients lost": table}, reason=" ".join(uneven)
    )


def _compare(kept: pd.Series, lost: pd.Series) -> dict[str, object]:
    kept, lost = kept.dropna(), lost.dropna()
    codes, levels = pd.factorize(np.concatenate([kept.to_numpy(object), lost.to_numpy(object)]), sort=True)
    if not len(kept) or not len(lost) or len(levels) < 2:
        return {}
    is_lost = np.arange(len(codes)) >= len(kept)
    sizes, gone = np.bincount(codes), np.bincount(codes, is_lost)
    # By the binomial tail, since a z-score names a level of one patient. It only parts tails that underflow.
    excess = (gone - sizes * is_lost.mean()) / np.sqrt(sizes)
    worst = np.lexsort((-excess, bdtrc(gone - 1, sizes, is_lost.mean())))[0]
    shares = f"{gone[worst]:.0f} of {sizes[worst]}, against {is_lost.mean():.0%} overall"
    return {
        "most_lost": f"'{levels[worst]}' ({shares})",
        "p": independence_test(is_lost, codes),
    }
