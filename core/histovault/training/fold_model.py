"""One fold's model: from stored tiles to scores, and to and from its files."""

from __future__ import annotations

import json
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from histovault.errors import InputError
from histovault.hardware import choose_device
from histovault.plugin.aggregator import BagOutput, Bags
from histovault.training import estimators
from histovault.training.bags import Patients, Tiles
from histovault.training.batches import pad, scoring_batches
from histovault.training.design import Design
from histovault.training.losses import link

TENSORS = ("centre", "scales", "gains", "linear", "bias")
NETWORK = "network."
HUGE_BAG_VALUES = 1 << 25
PROBE_BAGS, PROBE_SIDE_TILES = 4, 4
PROBE_TOLERANCE = 0.02
"""In logits, and as a share of them. Devices and library versions differ by far less."""
_HUGE_BAG = threading.Lock()


@dataclass(eq=False)
class FoldModel:
    """logits = gains × network(tiles) + mean(tiles) @ linear + bias, on scaled tiles.

    Attributes:
        design: What it is.
        centre: (width,), taken from every tile.
        scales: (width,), which then multiply it.
        gains: (outputs,).
        linear: (width, outputs).
        bias: (outputs,).
        network: The aggregator's module, if it has one.
        estimators: One for each target, if the aggregator is an estimator. They stand in for the network.
        device: Where the network runs. Logits come back to the CPU.
    """

    design: Design
    centre: Tensor
    scales: Tensor
    gains: Tensor
    linear: Tensor
    bias: Tensor
    network: nn.Module | None = None
    estimators: list[Any] = field(default_factory=list)
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))

    def scale_(self, features: Tensor) -> Tensor:
        """Turn float32 features into the model's inputs, in place."""
        return features.sub_(self.centre.to(features.device)).mul_(self.scales.to(features.device))

    def batch(self, bags: Sequence[Tiles], covariates: Mapping[str, np.ndarray]) -> Bags:
        """The network's input."""
        batch = pad(bags, covariates, self.design.spatial, self.device)
        self.scale_(batch.features)
        return batch

    @torch.no_grad()
    def output(self, bags: Sequence[Tiles], covariates: Mapping[str, np.ndarray]) -> BagOutput:
        """The network's own output for whole bags."""
        assert self.network is not None
        # Folds that share a process take turns at a huge bag, so that its activations are there only once.
        with _HUGE_BAG if bags[0].features.size > HUGE_BAG_VALUES else nullcontext():
            return replace(self.network(self.batch(bags, covariates)), extras={})

    def network_logits(
        self, patients: Patients, rows: np.ndarray, tick: Callable[[], None] = lambda: None
    ) -> Tensor:
        """The network's own logits for these patients."""
        logits = torch.empty(len(rows), self.design.shape.outputs)
        for places in scoring_batches(patients.lengths()[rows], self.design.shape.width):
            tick()
            covariates = {name: codes[rows[places]] for name, codes in patients.covariates.items()}
            output = self.output([patients.tiles(row) for row in rows[places]], covariates)
            logits[places] = output.logits.float().cpu()
        return logits

    def logits(self, means: np.ndarray | None, network_logits: Tensor | None) -> Tensor:
        """The model's logits, from the patients' mean vectors and the network's logits, as it needs them."""
        logits = self.bias if network_logits is None else self.bias + self.gains * network_logits
        if means is None:
            return logits
        vectors = self.scale_(torch.tensor(means, dtype=torch.float32))
        if self.estimators:
            logits = logits + torch.tensor(estimators.logits(self.estimators, self.design, vectors.numpy()))
        return logits + vectors @ self.linear

    def scores(self, logits: Tensor) -> np.ndarray:
        """Probabilities, or risks, along the last axis."""
        # In float32, confident probabilities would tie at 1.
        parts = logits.double().split(list(self.design.shape.heads), dim=-1)
        linked = [link(target.task, part) for target, part in zip(self.design.targets, parts, strict=True)]
        return torch.cat(linked, dim=-1).numpy()

    def probe(self) -> np.ndarray:
        """The logits of fixed, made-up bags that lie where the training features do."""
        shape, count = self.design.shape, PROBE_SIDE_TILES**2
        # A formula, since a random generator's stream may change with its library.
        waves = np.sin(np.arange(PROBE_BAGS * (count + 1) * shape.width, dtype=float) ** 1.5)
        waves = waves.reshape(PROBE_BAGS, count + 1, shape.width)
        inputs = torch.tensor(waves[:, :1] + waves[:, 1:], dtype=torch.float32)
        features = (self.centre + inputs / torch.where(self.scales == 0, 1, self.scales)).numpy()
        means = features.mean(axis=1)
        if self.network is None:
            return self.logits(means, None).numpy()
        places = np.array([*np.divmod(np.arange(count), PROBE_SIDE_TILES), np.zeros(count)], np.float32).T
        bags = [
            Tiles(mean[None]) if self.design.pooled else Tiles(tiles, places * (shape.tile_um or 128))
            for tiles, mean in zip(features, means, strict=True)
        ]
        covariates = {name: np.zeros(PROBE_BAGS, np.int64) for name in shape.covariates}
        return self.logits(means, self.output(bags, covariates).logits.float().cpu()).numpy()

    def check_repeats(self, found: np.ndarray, stored: np.ndarray) -> None:
        """Refuse outputs that are not those which the model gave when it was trained."""
        if not np.allclose(found, stored, PROBE_TOLERANCE, PROBE_TOLERANCE, equal_nan=True):
            raise InputError(
                f"The installed '{self.design.spec.name}' no longer gives what it gave when the model was "
                "trained, so its code has changed. Install the version that trained it, or train it again."
            )

    def files(self) -> dict[str, bytes]:
        """The model's files, by suffix."""
        tensors = {name: getattr(self, name) for name in TENSORS}
        if self.network is not None:
            tensors |= {NETWORK + name: tensor for name, tensor in self.network.state_dict().items()}
        own = {name: tensor.cpu().contiguous().clone() for name, tensor in tensors.items()}
        files = {"safetensors": safetensors.torch.save(own)}
        if self.network is not None or self.estimators:
            files["json"] = json.dumps({"probe": self.probe().tolist()}).encode()
        if self.estimators:
            files["skops"] = estimators.dump(self.estimators, self.design)
        return files

    @classmethod
    def from_files(cls, design: Design, files: Mapping[str, bytes], device: str) -> FoldModel:
        """The model that `files` gave, with its network on the device that is asked for."""
        tensors = safetensors.torch.load(files["safetensors"])
        centre, scales, gains, linear, bias = map(tensors.pop, TENSORS)
        model = cls(design, centre, scales, gains, linear, bias)
        if design.spec.estimator:
            model.estimators = estimators.load(files["skops"], design)
        if design.has_network:
            model.device = choose_device(device)
            model.network = design.build_network().to(model.device).eval()
            try:
                model.network.load_state_dict(
                    {name[len(NETWORK) :]: value for name, value in tensors.items()}
                )
            except RuntimeError as error:
                raise InputError(
                    f"The saved weights do not fit the installed '{design.spec.name}': "
                    f"{' '.join(str(error).split())[:300]}. Install the version that trained the model."
                ) from None
        if "json" in files:
            model.check_repeats(model.probe(), np.array(json.loads(files["json"])["probe"]))
        return model
