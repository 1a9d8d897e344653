"""Four-fold `clam` against the usual loop, and the memory that a cohort larger than the cache takes.

The usual loop has one whole bag a step, in float32, with the paper's sizes, Adam and early stopping.
Its network is torchmil's where that is installed, and else histovault's own.

    --whole      run the usual loop to its end on the long bags too (half an hour), which gives its AUROC
    --gb N       stream N GB of features (default: 6)
"""

import copy
import logging
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import torch
from torch import nn

import histovault as hv
from harness import DATA, QUICK, Row, main
from histovault.plugin import Bags, ModelShape
from histovault.stats import auroc
from histovault_plugins.aggregators.clam import Clam
from histovault_stores.bag import Bag
from histovault_stores.recipe import Recipe

try:
    from torchmil.models import CLAM_SB
except ImportError:
    CLAM_SB = None

PAPER_SIZES = {"hidden": 512, "attention_hidden": 256}
PATIENCE, MOST_EPOCHS = (1, 1) if QUICK else (10, 50)
SHORT = {"epochs": 1} if QUICK else {}
TILES, WIDTH = (600, 32) if QUICK else (8000, 1024)
NETWORK = "torchmil's CLAM_SB" if CLAM_SB else "histovault's clam module (torchmil is not installed)"


class Usual:
    """One fold of the usual loop."""

    def __init__(self, width):
        if CLAM_SB:
            project = nn.Sequential(nn.Linear(width, 512), nn.ReLU(), nn.Dropout(0.25))
            self.network = CLAM_SB((width,), att_dim=256, k_sample=8, gated=True, feat_ext=project)
            # Its own instance loss, a smooth SVM, fails on a shape once tiles are told apart with confidence.
            del self.network.inst_loss_fn
            self.network.inst_loss_fn = lambda logits, sides: nn.functional.cross_entropy(
                logits, sides[:, 0].long()
            )
        else:
            own = {"dropout": 0.25, "per_class": False, "instance_tiles": 8, "instance_weight": 1.0}
            self.network = Clam(ModelShape(width, 1), PAPER_SIZES | own)
        self.optimiser = torch.optim.Adam(self.network.parameters(), 2e-4, weight_decay=1e-5)

    def step(self, bag, label):
        self.network.train()
        features, truth = torch.from_numpy(bag).float()[None], torch.tensor([float(label)])
        if CLAM_SB:
            bag_loss, instance_loss = self.network.compute_loss(truth, features)[1].values()
        else:
            bags = Bags(features, torch.ones(features.shape[:2], dtype=torch.bool))
            output = self.network(bags)
            bag_loss = nn.functional.binary_cross_entropy_with_logits(output.logits[0], truth)
            instance_loss = self.network.auxiliary_loss(bags, output, truth[None])
        self.optimiser.zero_grad()
        (0.7 * bag_loss + 0.3 * instance_loss).backward()
        self.optimiser.step()

    @torch.no_grad()
    def logit(self, bag):
        self.network.eval()
        features = torch.from_numpy(bag).float()[None]
        if CLAM_SB:
            return float(self.network(features))
        return float(self.network(Bags(features, torch.ones(features.shape[:2], dtype=torch.bool))).logits)


def usual_loop(bags, labels, folds):
    """The mean AUROC over the folds. The bags are already in memory."""
    random, aurocs = np.random.default_rng(0), []
    torch.manual_seed(0)
    for fold in np.unique(folds):
        rest = random.permutation(np.flatnonzero(folds != fold))
        rest = rest[np.argsort(labels[rest], kind="stable")]
        validation, training = rest[::10], np.delete(rest, np.s_[::10])
        usual, best = Usual(bags[0].shape[1]), (np.inf, 0, None)
        for epoch in range(MOST_EPOCHS):
            for row in random.permutation(training):
                usual.step(bags[row], labels[row])
            loss = np.mean(
                [np.logaddexp(0, usual.logit(bags[row]) * (1 - 2 * labels[row])) for row in validation]
            )
            if loss < best[0]:
                best = loss, epoch, copy.deepcopy(usual.network.state_dict())
            if epoch >= best[1] + PATIENCE:
                break
        usual.network.load_state_dict(best[2])
        test = np.flatnonzero(folds == fold)
        aurocs.append(auroc([usual.logit(bags[row]) for row in test], labels[test]))
    return np.mean(aurocs)


def timed(work):
    started_s = time.perf_counter()
    return work(), time.perf_counter() - started_s


def ours(project, table, features, **settings):
    """All of `train` but the audit: reading the store, the folds, and registering."""
    options = {"fold_column": "fold", "audit": False, "settings": SHORT | settings}
    return timed(
        lambda: project.train(table, features=features, target="label", aggregator="clam", **options)
    )


def real_bags(project):
    project.import_features([DATA / "tcga" / "bags_brca.npz"], features="brca")
    table = pd.read_csv(DATA / "tcga" / "brca.csv").dropna(subset="ER").rename(columns={"ER": "label"})
    table = table[["slide", "patient", "label", "fold"]][: 80 if QUICK else None]
    stored, patients = project.store.open("brca"), table.groupby("patient")
    bags = [np.concatenate([stored.read(slide).features for slide in rows["slide"]]) for _, rows in patients]
    # The first call imports libraries and makes the registry, which the usual loop is not charged for either.
    ours(project, table, "brca", epochs=1)
    labels, folds = (patients[name].first().to_numpy() for name in ("label", "fold"))
    usual_auroc, usual_s = timed(lambda: usual_loop(bags, labels, folds))
    for sizes, settings in (("default sizes", {}), ("the paper's sizes", PAPER_SIZES)):
        result, ours_s = ours(project, table, "brca", **settings)
        yield Row(
            f"Four-fold clam, TCGA breast ER, {sizes}",
            f"{ours_s:.1f} s, AUROC {result.metrics['auroc']:.3f}",
            f"{usual_s:.1f} s, AUROC {usual_auroc:.3f}: {NETWORK}",
            usual_s / ours_s,
        )


def long_bags(project, name, patients, share):
    """Tiles of 30 kinds of tissue, and in positive patients this share of one more kind."""
    random = np.random.default_rng(0)
    kinds = random.standard_normal((31, WIDTH), np.float32) / 2
    noise = random.standard_normal((4 * TILES, WIDTH), np.float32)
    stored = project.store.create(name, Recipe(width=WIDTH, unknowns_id=name))
    for patient in range(patients):
        tissue = random.choice(30, TILES, p=random.dirichlet(np.ones(30)))
        tissue[random.choice(TILES, round(share * TILES) * (patient % 2), replace=False)] = 30
        stain = random.standard_normal(WIDTH, np.float32) / 10
        tiles = torch.from_numpy(kinds[tissue] + noise[random.integers(len(noise), size=TILES)] + stain)
        stored.write(f"s{patient}", Bag(tiles.relu_().half().numpy()))
    numbers = np.arange(patients)
    return pd.DataFrame({"slide": [f"s{n}" for n in numbers], "label": numbers % 2, "fold": numbers // 2 % 4})


def rare_tiles(project):
    table = long_bags(project, "long", 24 if QUICK else 80, 0.01)
    bags = [project.store.open("long").read(slide).features for slide in table["slide"]]
    if "--whole" in sys.argv:
        usual_auroc, usual_s = timed(
            lambda: usual_loop(bags, table["label"].to_numpy(), table["fold"].to_numpy())
        )
        baseline = f"{usual_s:.0f} s, AUROC {usual_auroc:.3f}"
    else:
        usual = Usual(WIDTH)
        step_s = min(timed(lambda: usual.step(bags[0], 0))[1] for _ in range(10))
        usual_s = step_s * int(0.9 * 0.75 * len(bags)) * (PATIENCE + 1) * 4
        baseline = (
            f"at least {usual_s:.0f} s (its fastest step × the fewest steps that early stopping allows)"
        )
    for sizes, settings in (("default sizes", {}), ("the paper's sizes", PAPER_SIZES))[
        : 1 + ("--whole" in sys.argv)
    ]:
        result, ours_s = ours(project, table, "long", **settings)
        yield Row(
            f"Four-fold clam, {len(bags)} bags of {TILES:,} × {WIDTH:,}, label in 1% of tiles, {sizes}",
            f"{ours_s:.1f} s, AUROC {result.metrics['auroc']:.3f}",
            f"{baseline}: {NETWORK}",
            usual_s / ours_s,
        )
    project.store.remove("long")


def streaming(project):
    gb = float(sys.argv[sys.argv.index("--gb") + 1]) if "--gb" in sys.argv else 6
    patients = 24 if QUICK else round(gb * 1e9 / (2 * TILES * WIDTH))
    long_bags(project, "large", patients, 0.1).to_csv(table := project.path / "large.csv", index=False)
    options = ["--features", "large", "--target", "label", "--folds", "2", "--set", "epochs=1", "--no-audit"]
    # A child's peak starts from its parent's size, so a small process stands between the two.
    launch = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, capture_output=True);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    command = [sys.executable, "-m", "histovault", "train", table, *options, "--project", project.path]
    peak_kib = int(subprocess.check_output([sys.executable, "-c", launch, *command]))
    size_gb = patients * 2 * TILES * WIDTH / 1e9
    yield Row(f"Peak memory of train on {size_gb:.0f} GB of features", f"{peak_kib * 1024 / 1e9:.1f} GB")


def run(scratch):
    logging.getLogger("histovault").setLevel(logging.ERROR)
    project = hv.Project(scratch / "vault")
    yield from real_bags(project)
    yield from rare_tiles(project)
    yield from streaming(project)


if __name__ == "__main__":
    main(run)
