"""What every aggregator reaches on the real TCGA bags, with their own folds. It times nothing.

    python benchmarks/accuracy_training.py [reference aggregators origin survival adjusted shuffled choice]

Without a name, all parts run, which takes about a quarter of an hour on two cores.
"""

import logging
import sys

import numpy as np
import pandas as pd

import histovault as hv
from harness import DATA, QUICK, Row, main
from histovault.stats import auroc, rank_within

REFERENCE_TASKS = [("brca", "ER"), ("brca", "TP53"), ("crc", "MSI"), ("crc", "BRAF")]
CHOICE_TASKS = [*REFERENCE_TASKS, ("crc", "HM"), ("crc", "TP53")]


def cohort(name):
    table = pd.read_csv(DATA / "tcga" / f"{name}.csv", dtype=str)
    return table[:: len(table) // 400] if QUICK else table


def train(project, table, target, aggregator, **options):
    options = {
        "features": "tcga",
        "fold_column": "fold",
        "settings": {"epochs": 1} if QUICK else {},
        **options,
    }
    return project.train(table, target=target, aggregator=aggregator, audit=False, **options)


def usable_aggregators(project):
    """Those that bags without coordinates can feed."""
    specs = [entry.spec for entry in project.catalogue.entries.values() if entry.kind == "aggregator"]
    return [spec.name for spec in specs if not spec.needs_coordinates and not spec.slide_encoder]


def interval(metrics, name="auroc"):
    return f"{metrics[name]:.3f} ({metrics[f'{name}_low']:.3f} to {metrics[f'{name}_high']:.3f})"


def mean_over(project, tasks, names, title, **options):
    runs = [train(project, cohort(table), target, names, **options).table["auroc"] for table, target in tasks]
    for name, aurocs in zip(names, np.transpose(runs), strict=True):
        each = ", ".join(
            f"{table} {target} {value:.3f}" for (table, target), value in zip(tasks, aurocs, strict=True)
        )
        yield Row(f"{name}, {title}", f"{aurocs.mean():.3f} ({each})")


def reference(project):
    yield from mean_over(project, REFERENCE_TASKS, ["blend", "linear", "clam"], "four reference tasks")


def choice(project):
    """Inner validation, for choosing defaults: three folds within the training part of fold 0."""
    names = ["blend", "linear", "abmil", "mlp"]
    yield from mean_over(project, CHOICE_TASKS, names, "inner validation", where="fold != 0")


def aggregators(project):
    for model in train(project, cohort("brca"), "ER", usable_aggregators(project)).models:
        yield Row(f"{model.aggregator}, breast ER", interval(model.metrics))


def shuffled(project):
    patients = cohort("crc")[["patient", "TP53", "fold"]].dropna().drop_duplicates("patient")
    patients["TP53"] = np.random.default_rng(0).permutation(patients["TP53"])
    for model in train(project, patients, "TP53", usable_aggregators(project)).models:
        yield Row(f"{model.aggregator}, shuffled labels", interval(model.metrics))


def origin(project):
    project.import_features([DATA / "tcga" / "pancancer_mean.npz"], features="pancancer")
    options = {"features": "pancancer", "fold_column": None}
    for model in train(project, cohort("pancancer"), "cancer_type", ["blend", "linear"], **options).models:
        others = ", ".join(
            f"{name} {model.metrics[name]:.3f}" for name in ("balanced_accuracy", "top_1", "top_3")
        )
        yield Row(f"{model.aggregator}, origin", f"macro AUROC {model.metrics['auroc']:.4f}, {others}")


def survival(project):
    names = ["linear", "blend"]
    for model in train(project, cohort("brca"), None, names, time="months", event="event").models:
        yield Row(f"{model.aggregator}, breast survival", f"concordance {interval(model.metrics, 'c_index')}")


def gap(model, target, by):
    rows = model.predictions.assign(level=model.saved.cohort.table[by]).dropna(subset="level")
    scores, labels = rows[f"P_{target}"], rows[target]
    strata = rank_within(scores, labels, pd.factorize(rows["level"])[0])
    within = np.average(np.nan_to_num(strata.value), weights=strata.pairs / strata.sizes)
    return f"gap {auroc(scores, labels) - within:.3f}, adjusted AUROC {within:.3f}"


def adjusted(project):
    for target, by in [("ER", "TP53"), ("TP53", "grade")]:
        names = ["blend", "linear"]
        plain, fair = (
            train(project, cohort("brca"), target, names, adjust_for=one).models for one in (None, by)
        )
        for before, after in zip(plain, fair, strict=True):
            yield Row(
                f"{before.aggregator}, {target} --adjust-for {by}",
                gap(after, target, by),
                gap(before, target, by),
            )


def run(scratch):
    logging.getLogger("histovault").setLevel(logging.ERROR)
    project = hv.Project(scratch / "vault")
    project.import_features(sorted((DATA / "tcga").glob("bags_*.npz")), features="tcga")
    parts = [reference, aggregators, origin, survival, adjusted, shuffled, choice]
    for part in [part for part in parts if part.__name__ in sys.argv] or parts:
        yield from part(project)


if __name__ == "__main__":
    main(run)
