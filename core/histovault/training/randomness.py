"""Randomness that belongs to one fold, so that folds can share a process and a seed still repeats."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

_GLOBAL_GENERATOR = threading.RLock()


class FoldRandomness:
    """A fold's own generator, and its turns at torch's global one."""

    def __init__(self, seed: int, fold: int) -> None:
        self.numpy = np.random.default_rng([seed, fold])
        self._state = torch.Generator().manual_seed(int(self.numpy.integers(1 << 62))).get_state()
        self._steps_draw: bool | None = None

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Have torch's global generator alone, in this fold's state."""
        with _GLOBAL_GENERATOR, torch.random.fork_rng(devices=[]):
            torch.set_rng_state(self._state)
            yield
            self._state = torch.get_rng_state()

    @contextmanager
    def step(self) -> Iterator[None]:
        """Take a turn for a forward pass, unless the first pass showed that the module draws nothing."""
        if self._steps_draw is False:
            yield
            return
        before = self._state
        with self.turn():
            yield
        self._steps_draw = self._steps_draw or not torch.equal(before, self._state)

    def take_over_dropout(self, network: nn.Module) -> None:
        """Let the network's dropout layers draw from this fold's generator."""
        for parent in list(network.modules()):
            for name, child in parent.named_children():
                if type(child) is nn.Dropout:
                    setattr(parent, name, _Dropout(child.p, self.numpy))


class _Dropout(nn.Dropout):
    """Sixteen random bits to an element, which is also several times faster than torch's on a CPU."""

    def __init__(self, p: float, random: np.random.Generator) -> None:
        super().__init__(p)
        self.random = random

    def forward(self, values: Tensor) -> Tensor:
        if not self.training or not 0 < self.p < 1 or values.device.type != "cpu":
            return super().forward(values)
        bits = self.random.bit_generator.random_raw(values.numel() // 4 + 1).view(np.uint16)
        kept = (bits[: values.numel()] >= int(self.p * 65536)).view(np.uint8)
        return values * torch.from_numpy(kept).view(values.shape).to(values.dtype).div_(1 - self.p)
