"""The audit's false alarms and power on real label tables, and its verdicts on the models of Dawood et al.

python benchmarks/calibration_audit.py [one] [wide] [signal] [trainer] [paper]
"""

import logging
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

import histovault as hv
from harness import DATA, QUICK

TRIALS = 4 if QUICK else 400
DRAWS = {"permutations": 2000, "resamples": 100}


def labels_of(cohort: str) -> pd.DataFrame:
    """The paper's labels and clinical columns, without its scores and folds."""
    table = pd.read_csv(DATA / "paper" / "predictions" / f"{cohort}_CTransPath_CLAM.csv")
    table = table.rename(columns={"Patient ID": "patient"}).filter(regex="^(?!P_)(?!.*_fold_idx)")
    return table.merge(pd.read_csv(DATA / "paper" / f"{cohort}_clinical.csv"))


def one() -> Iterator[dict]:
    """The share that ends `confounded`, by one variable."""
    breast, colon = labels_of("tcga_brca"), labels_of("tcga_colon")
    survival = {"time": "months", "event": "event"}
    follow_up = DATA / "tcga" / "brca.csv"
    for table, label, by in [
        *((breast, "ER", by) for by in ("TP53", "grade", "GATA3", "site")),
        (breast, "AKT1", "site"),
        *((colon, "MSI", by) for by in ("HM", "BRAF", "site")),
        *((follow_up, None, by) for by in ("age", "grade")),
    ]:
        scenarios = ["ideal", "shortcut", "offset", "offset-by-level" if by == "site" else "cause"]
        options = {"scenarios": scenarios, "trials": TRIALS, **DRAWS, **({} if label else survival)}
        verdicts = hv.simulate(table, label, by, **options).verdicts.set_index("scenario")
        yield {"target": label or "survival", "by": by, **verdicts["confounded"]}


def wide() -> Iterator[dict]:
    """The share that ends `confounded` in the standard audit of 100 columns, 40 sites among them."""
    breast, random = labels_of("tcga_brca").dropna(subset="ER"), np.random.default_rng(0)
    count, trials = len(breast), TRIALS // 2
    genes = breast.drop(columns=["patient", "site", "grade", "TMB", "ER", "AKT1"]).fillna(0).to_numpy()
    for index in range(100 - len(breast.columns) + 2):
        copied = genes[:, index % genes.shape[1]]
        breast[f"gene {index}"] = np.where(random.random(count) < 0.5, copied, random.permutation(copied))
    breast = breast.copy()  # In one block, or pandas warns at each trial.
    risk = 1.5 * breast["TP53"] + (breast["grade"] == "G3") + breast["gene 0"]
    for scenario in ("ideal", "ideal, rare label", "cause", "ideal, survival", "cause, survival"):
        confounded = 0
        for _ in range(trials):
            noise = random.normal(size=count)
            table, columns = breast.drop(columns="ER"), {"label": "y"}
            if "survival" in scenario:
                onsets = random.exponential(np.exp(-0.7 * risk - 0.8 * noise * ("cause" in scenario)))
                ends = random.exponential(0.5, count)
                table = table.assign(y=onsets < ends, months=np.minimum(onsets, ends))
                earliness = -np.log(table["months"])
                noise += ("ideal" in scenario) * 0.75 * (table["y"] + earliness / earliness.std())
                columns = {"time": "months", "event": "y"}
            elif scenario == "cause":
                table["y"] = random.random(count) < expit(risk - 2 + 1.5 * noise)
            else:
                table["y"] = table.pop("AKT1") if "rare" in scenario else breast["ER"]
                noise += 1.5 * table["y"]
            confounded += (
                hv.audit(table.assign(z=noise), score="z", **columns, **DRAWS).verdict == "confounded"
            )
        yield {"scores": scenario, "trials": trials, "confounded": confounded / trials}


def signal() -> Iterator[dict]:
    """Scores that are a logistic model of the other columns and as much noise, without and with the label."""
    random = np.random.default_rng(0)
    for cohort, labels in (("tcga_brca", ["ER", "TP53", "CDH1", "AKT1"]), ("tcga_colon", ["MSI", "BRAF"])):
        for label in labels:
            table = labels_of(cohort).dropna(subset=label)
            known = table.drop(columns=["patient", label]).assign(TMB=table["TMB"] > 10).astype(str)
            design = pd.get_dummies(known)
            fitted = LogisticRegression(max_iter=1000).fit(design, table[label]).decision_function(design)
            row = {"target": label, "positives": int(table[label].sum())}
            for name, added, trials in (("known", 0, 2 * TRIALS), ("with label", 0.5, TRIALS // 4)):
                tests = []
                for _ in range(trials):
                    scores = fitted / fitted.std() + random.normal(size=len(table))
                    scores = scores / scores.std() + added * table[label]
                    tests.append(
                        hv.audit(table.assign(z=scores), label, "z", permutations=100, resamples=100).joint
                    )
                joint = pd.concat(tests)
                row[f"{name}: independent"] = (joint["signal"] == "independent").mean()
                row[f"{name}: joint_auroc"] = joint["joint_auroc"].mean()
            yield row


def trainer() -> Iterator[dict]:
    """histovault's own models of 800 breast patients, on features that hold the label and nothing else."""
    breast, random, pool = labels_of("tcga_brca").dropna(subset="ER"), np.random.default_rng(0), 3000
    features = random.normal(size=(2 * pool, 4, 32)).astype(np.float32) * 2
    features[pool:] += 1.5 / 32**0.5
    with tempfile.TemporaryDirectory() as folder:
        project, names = hv.Project(folder), np.arange(2 * pool).astype(str)
        offsets = np.arange(2 * pool + 1) * 4
        np.savez(Path(folder, "bags.npz"), features=features.reshape(-1, 32), offsets=offsets, slide_id=names)
        project.import_features(Path(folder, "bags.npz"), features="bags")
        for aggregator, trials in (("linear", TRIALS // 4), ("blend", TRIALS // 10 + 1)):
            for sites, hold_out in (("real", None), ("real", "site"), ("four", "site")):
                verdicts = []
                for seed in range(trials):
                    table = breast[["ER", "site"]].sample(800, random_state=seed).assign(patient=range(800))
                    table["slide"] = names[random.permutation(pool)[:800] + pool * table["ER"].astype(int)]
                    if sites == "four":
                        table["site"] = pd.factorize(table["site"])[0] % 4
                    options = {"aggregator": aggregator, "hold_out": hold_out, "seed": seed}
                    verdicts.append(project.train(table, features="bags", target="ER", **options).verdict)
                shares = pd.Series(verdicts).value_counts(normalize=True)
                yield {
                    "aggregator": aggregator,
                    "sites": sites,
                    "held out": bool(hold_out),
                    "trials": trials,
                    **shares,
                }


def paper() -> Iterator[dict]:
    """How many of the paper's TCGA models have each verdict and signal."""
    counts = []
    for file in sorted((DATA / "paper" / "predictions").glob("tcga_*_*_*.csv")):
        cohort = "_".join(file.stem.split("_")[:2])
        result = hv.audit(
            file, cohort=DATA / "paper" / f"{cohort}_clinical.csv", fold_column="{label}_fold_idx"
        )
        counts.append(result.joint.assign(cohort=cohort, verdict=result.target_verdicts.values()))
    models = pd.concat(counts, ignore_index=True)
    yield from (
        pd.crosstab([models["cohort"], models["verdict"]], models["signal"]).reset_index().to_dict("records")
    )


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    for table in (one, wide, signal, trainer, paper):
        if table.__name__ in sys.argv[1:] or not set(sys.argv[1:]) - {"--quick"}:
            print(f"\n{table.__doc__}\n{pd.DataFrame(table()).round(3).to_string(index=False)}", flush=True)
