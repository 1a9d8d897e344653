"""One fold: everything is fitted on its training patients, and only then are its test patients scored."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from histovault.cohort.folds import inner_parts
from histovault.hardware import choose_device, gpu_faults
from histovault.training import estimators
from histovault.training.adjusting import correction
from histovault.training.bags import BagSource, Patients
from histovault.training.calibration import best_gains
from histovault.training.descent import Descent
from histovault.training.fold_model import FoldModel
from histovault.training.job import Job
from histovault.training.losses import Head
from histovault.training.pretrained import load_body
from histovault.training.randomness import FoldRandomness
from histovault.training.ridge import fit_ridge
from histovault.training.scaling import feature_scales

ADJUSTED_STIFFNESS, ADJUSTED_NETWORK_WEIGHT = 2.0, 0.4
"""Cancelling a confounder takes away signal and no noise, so what remains wants a steadier model."""
SCALING_PATIENTS, SCALING_TILES = 256, 64
CENTRING_PATIENTS, VALIDATION_PATIENTS = 2000, 1000
"""Enough for their purpose, and the pairs of a ranking loss grow with the square."""


@dataclass(frozen=True, eq=False)
class FoldResult:
    """A fold model's files by suffix, and its (test patients, outputs) scores."""

    files: dict[str, bytes]
    scores: np.ndarray


@gpu_faults()
def fit_fold(job: Job, source: BagSource, fold: int, tick: Callable[[float], None]) -> FoldResult:
    """Fit and test one fold. `tick` hears which share of it is done, and may raise to stop it."""
    with torch.enable_grad():
        model = _Fit(job, source, fold).run(tick)
    test = _patients(job, source, job.splits.test(fold))
    logits = None
    if model.network is not None:
        logits = model.network_logits(test, np.arange(len(test.slides)), lambda: tick(0))
    means = _means(test) if model.estimators or model.linear.any() or logits is None else None
    return FoldResult(model.files(), model.scores(model.logits(means, logits)))


def _patients(job: Job, source: BagSource, rows: np.ndarray) -> Patients:
    covariates = {name: codes[rows] for name, codes in job.covariates.items()}
    return Patients(source, [job.slides[row] for row in rows], covariates, job.design.pooled)


def _means(patients: Patients) -> np.ndarray:
    return np.stack([patients.mean(row) for row in range(len(patients.slides))])


class _Fit:
    """It is given the training patients alone, so nothing in it can see a test patient."""

    def __init__(self, job: Job, source: BagSource, fold: int) -> None:
        rows, design = job.splits.training(fold), job.design
        self.design, self.start, self.seed = design, job.start, job.seed
        self.device = choose_device(design.device, fold)
        self.randomness = FoldRandomness(job.seed, fold)
        self.patients = _patients(job, source, rows)
        starts = np.cumsum([0, *design.shape.heads]).tolist()
        self.heads = [
            Head.of(target, start, codes[rows], job.levels[rows], design.trainer)
            for target, start, codes in zip(design.targets, starts, job.labels, strict=False)
        ]
        self.parts = inner_parts(
            job.strata[rows], job.twins[rows], job.splits.validation(fold)[rows], self.randomness.numpy
        )

    def run(self, tick: Callable[[float], None]) -> FoldModel:
        design, model = self.design, self._blank_model()
        adjusted = [head for head in self.heads if head.contrasts.numel() and design.trainer.decorrelation]
        means = _means(self.patients) if adjusted or design.pooled or design.linear_share else None
        vectors = torch.empty(0) if means is None else model.scale_(torch.tensor(means))
        held_out = network_logits = None
        if design.spec.estimator:
            model.estimators = [
                estimators.fit(design, vectors.numpy(), head, self.seed) for head in self.heads
            ]
        if design.linear_share:
            stiffness = ADJUSTED_STIFFNESS if adjusted else 1.0
            fits = [fit_ridge(vectors, head, self.parts, stiffness) for head in self.heads]
            model.linear = torch.cat([fit.weight for fit in fits], dim=1)
            model.bias = torch.cat([fit.bias for fit in fits])
            held_out = torch.cat([fit.held_out_logits for fit in fits], dim=1)
        rows = np.arange(len(self.parts))
        if design.has_network:
            share = design.linear_share
            if adjusted and share:
                share = 1 - ADJUSTED_NETWORK_WEIGHT * (1 - share)
            self._fit_network(model, share, held_out, tick)
            rows = self.randomness.numpy.permutation(rows)[:CENTRING_PATIENTS]
            network_logits = model.network_logits(self.patients, rows, lambda: tick(0))
        means = None if means is None else means[rows]
        for head in adjusted:
            logits, contrasts = (
                model.logits(means, network_logits)[:, head.columns].float(),
                head.contrasts[rows],
            )
            weight, bias = correction(
                vectors[rows], logits - logits.mean(0), contrasts, design.trainer.decorrelation
            )
            model.linear[:, head.columns] += weight
            model.bias[head.columns] += bias
        if design.has_network or adjusted:
            logits = model.logits(means, network_logits).float()
            model.bias += torch.cat(
                [head.take(rows).intercept(logits[:, head.columns]) for head in self.heads]
            )
        return model

    def _blank_model(self) -> FoldModel:
        width, outputs = self.design.shape.width, self.design.shape.outputs
        centre, scales = torch.zeros(width), torch.ones(width)
        if self.start is not None:
            centre, scales = self.start.centre, self.start.scales
        elif self.design.trainer.standardise:
            sample = self._tile_sample()
            centre, scales = sample.mean(0), feature_scales(sample)
        nothing = torch.ones(outputs), torch.zeros(width, outputs), torch.zeros(outputs)
        return FoldModel(self.design, centre, scales, *nothing, device=self.device)

    def _tile_sample(self) -> Tensor:
        if self.design.pooled:
            return torch.tensor(_means(self.patients))
        random, samples = self.randomness.numpy, []
        for row in random.permutation(len(self.parts))[:SCALING_PATIENTS]:
            features = self.patients.tiles(row).features
            samples.append(features[random.permutation(len(features))[:SCALING_TILES]])
        return torch.from_numpy(np.concatenate(samples)).float()

    def _fit_network(
        self, model: FoldModel, share: float, held_out: Tensor | None, tick: Callable[[float], None]
    ) -> None:
        """Train the network, and weigh it against the linear model on the validation patients."""
        with self.randomness.turn():
            network = self.design.build_network()
        if self.start is not None:
            load_body(network, self.start)
        model.network = network.to(self.device)
        # The network learns what sets a patient apart from the class shares.
        model.bias = torch.cat(
            [head.intercept(torch.zeros(len(self.parts), head.outputs)) for head in self.heads]
        )
        validation = np.flatnonzero(self.parts == 0)
        every = -(-len(validation) // VALIDATION_PATIENTS)
        validation = validation[::every]
        descent = Descent(model, self.patients, self.heads, self.randomness)
        parts = [(1 - share) * descent.run(np.flatnonzero(self.parts), validation, tick)]
        if held_out is not None:
            parts.append(share * (held_out[::every] - model.bias))
        for head in self.heads:
            own = [part[:, head.columns] for part in parts]
            gains, _ = best_gains(head.take(validation), model.bias[head.columns], own)
            model.gains[head.columns] = (1 - share) * gains[0]
            model.linear[:, head.columns] *= share * gains[-1]
