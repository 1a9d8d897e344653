"""Whole commands and their Python twins, on a small cohort and on one ten times the usual size."""

import logging
import subprocess
import sys
from functools import partial

import numpy as np
import pandas as pd

import histovault as hv
from harness import QUICK, Row, best_seconds, main

PATIENTS = (60, 120) if QUICK else (100, 10_000)
TILES, WIDTH, SITES, GENES = 12, 384, 60, 100


def command(*arguments):
    return partial(subprocess.run, [sys.executable, *map(str, arguments)], check=True, capture_output=True)


def write_cohort(folder, patients):
    """Tiny biopsies from many sites, and a wide table."""
    random, names = np.random.default_rng(1), [f"p{number}" for number in range(patients)]
    label = np.arange(patients) % 2
    features = random.standard_normal((patients * TILES, WIDTH), np.float32)
    features[:, :8] += 0.3 * label.repeat(TILES)[:, None]
    np.savez(folder / "bags.npz", features=features, slide_id=names, offsets=np.arange(patients + 1) * TILES)
    sites = random.integers(min(SITES, patients // 20), size=patients)
    genes = {f"G{number}": random.integers(2, size=patients) for number in range(GENES)}
    table = pd.DataFrame({"slide": names, "patient": names, "y": label, "site": sites, **genes})
    table.to_csv(folder / "cohort.csv", index=False)


def steps(folder):
    """Each command, with the same work in a Python that has its libraries loaded."""
    project, cohort, bags = hv.Project(folder / "twin"), folder / "cohort.csv", folder / "bags.npz"
    yield "import", [bags, "--features", "f"], lambda: project.import_features([bags], features="f")
    yield "features verify", ["f"], lambda: project.verify_features("f")
    yield "screen", [cohort, "--features", "f"], lambda: project.screen(cohort, features="f")
    options = [cohort, "--features", "f", "--target", "y", "--no-audit"]
    yield "train", options, lambda: project.train(cohort, features="f", target="y", audit=False)
    yield "audit", ["y"], lambda: project.audit("y")
    yield "models show", ["y"], lambda: project.save_card(project.model("y"))
    yield (
        "models promote",
        ["y", "live", "--accept", "timing"],
        lambda: project.promote("y", "live", "timing"),
    )
    yield "predict", ["y", "--features", "f"], lambda: project.predict("y", features="f")


def run(scratch):
    logging.getLogger("histovault").setLevel(logging.ERROR)
    torch_s = best_seconds(command("-c", "import torch"))
    for words in ("--help", "plugins list"):
        seconds = best_seconds(command("-m", "histovault", *words.split()))
        yield Row(f"`{words}`", f"{seconds:.2f} s", f"`import torch`, {torch_s:.2f} s", torch_s / seconds)
    yield Row(
        "`demo`",
        f"{best_seconds(command('-m', 'histovault', 'demo', '--project', scratch / 'demo'), 1):.0f} s",
    )
    for number, patients in enumerate((PATIENTS[0], *PATIENTS)):
        (folder := scratch / str(number)).mkdir()
        write_cohort(folder, patients)
        for words, arguments, twin in steps(folder):
            python_s = best_seconds(twin, 1)
            if number:  # the first round loads the libraries
                whole = command("-m", "histovault", *words.split(), *arguments, "--project", folder / "vault")
                yield Row(
                    f"`{words}`, {patients:,} patients",
                    f"{best_seconds(whole, 1):.1f} s; in Python {python_s:.2f} s",
                )


if __name__ == "__main__":
    main(run)
