"""Loads the models that make slide vectors: registered ones, published checkpoints, and slide encoders."""

import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from histovault.embedding.engine import weights_digest
from histovault.errors import InputError
from histovault.hardware import choose_device, device_name
from histovault.plugin.aggregator import AggregatorSpec, ModelShape
from histovault.training.bags import Tiles
from histovault.training.batches import pad
from histovault.training.pretrained import from_checkpoint, load_body
from histovault.training.saved import SavedModel
from histovault.training.slide_vectors import Seen, SlideEncoder
from histovault_stores.recipe import Recipe

log = logging.getLogger(__name__)

MACHINE_SETTINGS = ("source", "most_tiles")
"""A slide encoder's settings that change no vector, so that a set can be extended with other values."""


def of_model(name: str, saved: SavedModel, tiles: Recipe, asked_device: str) -> SlideEncoder:
    """The embedding of a registered model's first fold. Those of several folds have no common axes."""
    saved.check_recipe(tiles)
    saved.device = asked_device
    model = saved.prepare()[0]
    if model.network is None or model.design.pooled:
        raise _no_embedding(saved.aggregator)
    _named(model.device)
    unknown = {covariate: np.array([-1]) for covariate in model.design.shape.covariates}
    encode, width = _tried(model.design.spec, tiles, lambda bag: model.output([bag], unknown).embedding)
    digest, seen = weights_digest(model.network), Seen(name, saved.seen_patients, saved.seen_slides)
    return SlideEncoder(
        saved.aggregator, encode, width, digest, name, {}, model.design.spec.needs_coordinates, seen
    )


def of_checkpoint(
    spec: AggregatorSpec, file: Path, settings: Mapping[str, Any], tiles: Recipe, asked_device: str
) -> SlideEncoder:
    """An aggregator with the weights of a file, on the features as they are."""
    if not file.is_file():
        raise InputError(f"There is no checkpoint {file}. Put it there, or name another to `aggregate`.")
    if spec.build is None:
        raise _no_embedding(spec.name)
    start, device = from_checkpoint(file, spec, tiles.width), _named(choose_device(asked_device))

    def load(build: Callable[..., torch.nn.Module]) -> tuple[Callable[[Tiles], np.ndarray], int]:
        network = build(ModelShape(tiles.width, 1, (1,), tile_um=tiles.tile_um), settings).eval()
        load_body(network, start)
        network.to(device)
        return _tried(spec, tiles, lambda bag: network(pad([bag], None, True, device)).embedding)

    (encode, width), (again, _) = load(spec.build), load(spec.build)
    if not np.allclose(encode(_probe(tiles)), again(_probe(tiles)), atol=1e-5):
        raise InputError(
            f"{file} leaves some weights of '{spec.name}' random. Give a whole checkpoint, and its settings."
        )
    return SlideEncoder(spec.name, encode, width, start.digest, str(file), settings, spec.needs_coordinates)


def of_published(
    spec: AggregatorSpec, settings: Mapping[str, Any], tiles: Recipe, asked_device: str
) -> SlideEncoder:
    """A frozen slide encoder, which brings its own weights."""
    assert spec.slide_encoder
    device = _named(choose_device(asked_device))
    module = spec.slide_encoder(ModelShape(tiles.width, 0, tile_um=tiles.tile_um), settings).eval().float()
    digest = weights_digest(module)
    module.to(device)
    encode, width = _tried(spec, tiles, lambda bag: module(pad([bag], None, True, device)))
    binding = {name: value for name, value in settings.items() if name not in MACHINE_SETTINGS}
    return SlideEncoder(
        spec.name, encode, width, digest, settings.get("source", ""), binding, spec.needs_coordinates
    )


def _named(device: torch.device) -> torch.device:
    log.info("Aggregating on %s.", device_name(device))
    return device


def _tried(
    spec: AggregatorSpec, tiles: Recipe, run: Callable[[Tiles], Tensor | None]
) -> tuple[Callable[[Tiles], np.ndarray], int]:
    """The function from tiles to a vector, and the width that it gives on a made-up slide."""

    @torch.no_grad()
    def encode(bag: Tiles) -> np.ndarray:
        try:
            vectors = run(bag)
        except (MemoryError, RuntimeError) as error:
            # On a processor, torch says it in a plain RuntimeError.
            if not (
                isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in str(error)
            ):
                raise
            raise InputError(
                f"'{spec.name}' ran out of memory on the slide's {len(bag.features):,} tiles. "
                "Run the same command where there is more."
            ) from None
        if vectors is None:
            raise _no_embedding(spec.name)
        return vectors[0].float().cpu().numpy()

    return encode, len(encode(_probe(tiles)))


def _probe(tiles: Recipe) -> Tiles:
    places = np.array([[0, 0, 0], [1, 0, 0], [0, 1, 0], [1, 1, 0]], np.float32) * (tiles.stride_um or 128)
    return Tiles(np.random.default_rng(0).standard_normal((4, tiles.width), np.float32), places)


def _no_embedding(aggregator: str) -> InputError:
    return InputError(f"'{aggregator}' gives no slide embedding. Use one that does, such as chief or abmil.")
