"""The training loop of every network."""

import copy
import math
import sys
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from histovault.errors import InputError
from histovault.hardware import cpu_has_bfloat16
from histovault.training.bags import Patients
from histovault.training.batches import TileSampler, training_batches
from histovault.training.calibration import best_gains
from histovault.training.fold_model import FoldModel
from histovault.training.losses import Head
from histovault.training.randomness import FoldRandomness

FEWEST_STEPS = 96
"""Before any weights are kept: a few validation patients often prefer a network that has learned nothing."""
FEWEST_STEPS_PER_EPOCH = 12
SMALLEST_BATCH = 8
MOST_STEP_VALUES = 1 << 23
BFLOAT16_FROM_VALUES = 1 << 17
"""A typical bag's features in one step. Below this, casts and kernels for ever new shapes eat the gain."""
SMALLEST_IMPROVEMENT = 2e-3


class Descent:
    """Fits a fold's network with AdamW, and keeps the running average of its weights that validates best."""

    def __init__(
        self, model: FoldModel, patients: Patients, heads: Sequence[Head], randomness: FoldRandomness
    ) -> None:
        assert model.network is not None
        self.model, self.patients, self.heads, self.randomness = model, patients, heads, randomness
        self.settings = settings = model.design.trainer
        self.averaged = model.network.eval()
        self.network = copy.deepcopy(self.averaged).train()
        randomness.take_over_dropout(self.network)
        self.sampler = TileSampler(settings, model.design.spatial, randomness.numpy)
        self.lengths = patients.lengths().clip(max=settings.max_tiles or sys.maxsize)
        self.weights, self.averages = list(self.network.parameters()), list(self.averaged.parameters())
        self.optimiser = torch.optim.AdamW(
            self.weights, settings.learning_rate, weight_decay=settings.weight_decay, fused=True
        )
        self.bfloat16 = self._wants_bfloat16()
        self.steps = 0

    def run(self, fitting: np.ndarray, validation: np.ndarray, tick: Callable[[float], None]) -> Tensor:
        """Train until the validation loss stops falling. Returns the kept network's validation logits."""
        settings = self.settings
        batches = math.ceil(len(fitting) / self._batch_size(len(fitting)))
        passes = math.ceil(FEWEST_STEPS_PER_EPOCH / batches)
        best: tuple[float, Tensor, dict[str, Tensor]] | None = None
        to_beat, last_epoch = math.inf, settings.patience
        for epoch in range(settings.epochs):
            if settings.schedule == "cosine":
                share = (1 + math.cos(math.pi * epoch / settings.epochs)) / 2
                self.optimiser.param_groups[0]["lr"] = settings.learning_rate * share
            for _ in range(passes):
                for rows in training_batches(fitting, self.lengths, batches, self.randomness.numpy):
                    self._step(rows)
                    tick(self.steps / (batches * passes * min(last_epoch + 1, settings.epochs)))
            if self.steps < FEWEST_STEPS and epoch < settings.epochs - 1:
                last_epoch += 1
                continue
            loss, logits = self._validate(validation)
            if best is None or loss <= best[0]:
                best = loss, logits, copy.deepcopy(self.averaged.state_dict())
            if loss < to_beat:
                to_beat, last_epoch = loss - SMALLEST_IMPROVEMENT, epoch + settings.patience
            if epoch >= last_epoch:
                break
        assert best is not None
        self.averaged.load_state_dict(best[2])
        return best[1]

    def _step(self, rows: np.ndarray) -> None:
        bags = self.model.batch(
            [self.sampler.draw(row, self.patients.tiles(row)) for row in rows],
            {name: codes[rows] for name, codes in self.patients.covariates.items()},
        )
        heads = [head.take(rows) for head in self.heads]
        with self.randomness.step(), self._autocast():
            output = self.network(bags)
            loss = torch.zeros(())
            if auxiliary := getattr(self.network, "auxiliary_loss", None):
                labels = torch.cat([head.indicators() for head in heads], dim=1).to(self.model.device)
                loss = torch.as_tensor(auxiliary(bags, output, labels)).float().cpu()
        logits = (output.logits.float().cpu() + self.model.bias)[:, None]
        loss = loss + sum(head.training_loss(logits[..., head.columns])[0] for head in heads) / len(heads)
        self.optimiser.zero_grad()
        loss.backward()
        self.optimiser.step()
        self.sampler.remember(rows, output.tile_scores)
        self.steps += 1
        # The average starts short, so that it forgets the random weights at once.
        decay = min(self.settings.averaging, self.steps / (self.steps + 4))
        get_ema_multi_avg_fn(decay)(self.averages, self.weights, None)

    def _validate(self, rows: np.ndarray) -> tuple[float, Tensor]:
        """The loss at the best gain: overconfidence, which calibration mends, is no reason to stop."""
        _copy_buffers(self.network, self.averaged)
        with self._autocast():
            logits = self.model.network_logits(self.patients, rows)
        if not logits.isfinite().all():
            raise InputError(
                f"'{self.model.design.spec.name}' gave scores that are not finite after {self.steps} steps. "
                f"Lower the setting learning_rate from {self.settings.learning_rate:g}."
            )
        losses = [
            best_gains(head.take(rows), self.model.bias[head.columns], [logits[:, head.columns]])[1]
            for head in self.heads
        ]
        return sum(losses) / len(losses), logits

    def _batch_size(self, patients: int) -> int:
        bag_values = int(np.quantile(self.lengths, 0.9)) * self.model.design.shape.width
        for_memory = max(4, MOST_STEP_VALUES // bag_values)
        return min(
            self.settings.batch_size, for_memory, max(SMALLEST_BATCH, patients // FEWEST_STEPS_PER_EPOCH)
        )

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.model.device.type, torch.bfloat16, enabled=self.bfloat16)

    def _wants_bfloat16(self) -> bool:
        if self.settings.precision != "auto":
            return self.settings.precision == "bfloat16"
        if np.median(self.lengths) * self.model.design.shape.width < BFLOAT16_FROM_VALUES:
            return False
        if self.model.device.type == "cuda":
            return torch.cuda.is_bf16_supported(including_emulation=False)
        return cpu_has_bfloat16()


def _copy_buffers(source: nn.Module, copy: nn.Module) -> None:
    """Saved state that is not learned by gradient, such as batch norm's statistics."""
    learned = {name for name, _ in source.named_parameters(remove_duplicate=False)}
    state = {name: value for name, value in source.state_dict().items() if name not in learned}
    copy.load_state_dict(state, strict=False)
