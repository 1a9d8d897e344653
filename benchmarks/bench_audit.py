"""The audit against the loop of Dawood et al.: one `roc_auc_score` for each stratum and shuffle."""

import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pandas as pd

import histovault as hv
from harness import DATA, QUICK, Row, best_seconds, main
from histovault.stats.resampling import permutation_test

PERMUTATIONS = 10_000
TIMED_SHUFFLES = 20 if QUICK else 1_000
"""Every shuffle costs the loop the same, so it is timed on these and scaled."""
CONFOUNDERS = ["TP53", "PR", "PIK3CA", "CDH1", "GATA3", "MAP3K1", "KMT2C", "HER2", "PTEN", "grade"]


def loop_seconds(table: pd.DataFrame, by: str) -> float:
    """What the published loop needs for one test."""
    from sklearn.metrics import roc_auc_score

    known = table.dropna(subset=by)
    scores, labels, levels = known["P_ER"].to_numpy(), known["ER"].to_numpy(), pd.factorize(known[by])[0]
    random, started_s = np.random.default_rng(0), time.perf_counter()
    for _ in range(TIMED_SHUFFLES):
        shuffled = random.permutation(levels)
        for level in range(levels.max() + 1):
            roc_auc_score(labels[shuffled == level], scores[shuffled == level])
    return (time.perf_counter() - started_s) * PERMUTATIONS / TIMED_SHUFFLES


def large_audit(patients: int) -> tuple[float, float]:
    """The seconds and peak gigabytes of an audit by sex, grade and 20 sites."""
    random = np.random.default_rng(0)
    labels = random.random(patients) < 0.3
    table = pd.DataFrame(
        {
            "patient": np.arange(patients),
            "y": labels,
            "P_y": 1 / (1 + np.exp(1 - 1.5 * labels + random.normal(size=patients))),
            **{
                name: random.integers(size, size=patients)
                for name, size in {"sex": 2, "grade": 3, "site": 20}.items()
            },
        }
    )
    hv.audit(table[:500], "y", "P_y")
    return best_seconds(lambda: hv.audit(table, "y", "P_y"), 1), peak_gigabytes()


def correlated_labels(count: int, patients: int = 500) -> pd.DataFrame:
    """Labels that three hidden factors tie together, each with scores that lean on those factors."""
    random = np.random.default_rng(0)
    hidden = random.normal(size=(patients, 3)) @ random.uniform(0.5, 1.2, (3, count))
    hidden += random.normal(size=hidden.shape)
    scores = 1 / (1 + np.exp(-(hidden + 1.5 * random.normal(size=hidden.shape)) / 2))
    labels = pd.DataFrame((hidden > random.uniform(0, 1.5, count)) * 1).add_prefix("gene")
    table = labels.join(pd.DataFrame(scores).add_prefix("P_gene"))
    return table.assign(site=random.integers(12, size=patients)).rename_axis("patient")


def peak_gigabytes() -> float:
    """This process's own peak. `getrusage` would count that of its parent too."""
    status = Path("/proc/self/status").read_text().partition("VmHWM:")[2]
    return int(status.split()[0]) * 1024 / 1e9


def run(scratch: Path) -> Iterator[Row]:
    predictions = DATA / "paper" / "predictions" / "tcga_brca_CTransPath_CLAM.csv"
    clinical = DATA / "paper" / "tcga_brca_clinical.csv"
    whole = pd.read_csv(predictions).merge(pd.read_csv(clinical), left_on="Patient ID", right_on="patient")
    table = whole[["patient", "ER", "P_ER", *CONFOUNDERS]].dropna(subset="ER")
    loops_s = [loop_seconds(table, by) for by in CONFOUNDERS]

    arrays = [table[name].to_numpy() for name in ("P_ER", "ER", "TP53")]
    ours_s = best_seconds(lambda: permutation_test(*arrays), 10)
    yield Row(
        "One test of 10,000 permutations, 972 patients",
        f"{ours_s * 1e3:.1f} ms",
        f"published loop: {loops_s[0]:.0f} s",
        loops_s[0] / ours_s,
    )

    ours_s = best_seconds(lambda: hv.audit(table, "ER", "P_ER", CONFOUNDERS), 5)
    yield Row(
        "A whole audit of one target by ten confounders, with its signal",
        f"{ours_s:.2f} s",
        f"published loop, one test of each: {sum(loops_s):.0f} s",
        sum(loops_s) / ours_s,
    )

    labels = ["ER"] if QUICK else None
    ours_s = best_seconds(
        lambda: hv.audit(
            predictions, labels, cohort=clinical, fold_column="{label}_fold_idx", report=scratch
        ),
        1,
    )
    yield Row("All 16 targets of TCGA-BRCA, by every column, with the report", f"{ours_s:.1f} s")

    count = 30 if QUICK else 200
    table = correlated_labels(count)
    ours_s = best_seconds(lambda: hv.audit(table, report=scratch / "labels"), 1)
    yield Row(
        f"{count} correlated labels and their scores in 500 patients, with the report", f"{ours_s:.0f} s"
    )

    for patients in (1_000,) if QUICK else (10_000, 100_000):
        with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
            ours_s, gigabytes = fresh.submit(large_audit, patients).result()
        yield Row(
            f"An audit of {patients:,} patients by sex, grade and 20 sites",
            f"{ours_s:.1f} s, {gigabytes:.2f} GB",
        )

    random, genes = np.random.default_rng(0), 30 if QUICK else 500
    mutated = random.random((1_000, genes)) < random.uniform(0.02, 0.4, genes)
    cohort = pd.DataFrame(mutated * 1).add_prefix("gene ").rename_axis("patient")
    ours_s = best_seconds(lambda: hv.Project(scratch).screen(cohort, report=scratch / "screen"), 1)
    yield Row(f"A screen of {genes} genes in 1,000 patients, with the report", f"{ours_s:.1f} s")


if __name__ == "__main__":
    main(run)
