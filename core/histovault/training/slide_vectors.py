"""Feature sets with one vector for each slide, made from a set of tiles by a model."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from histovault.errors import DamagedError, InputError, StoreError, listing
from histovault.progress import progress
from histovault_stores.bag import Bag, SlideRecord
from histovault_stores.feature_set import FeatureSet
from histovault_stores.recipe import Recipe
from histovault_stores.sealed import check_members, seal, unseal
from histovault_stores.store import FeatureStore

if TYPE_CHECKING:
    from histovault.training.bags import Tiles

SEEN_FILE = "seen.json"
TILE_FACTS = ("encoder", "weights_digest", "preprocessing", "width", "level")
THEN = " → "
"""Joins where the tile encoder's weights came from to where the aggregator's did."""
THREADS = 3
"""One slide is read and one written while a third is computed."""
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Seen:
    """The patients, and the fingerprints and digests of the slides, whose labels a model has learned from."""

    name: str
    patients: frozenset[str]
    slides: frozenset[str]


@dataclass(frozen=True)
class SlideEncoder:
    """A model that makes one vector of a slide's tiles.

    Attributes:
        aggregator: Its plugin's name.
        encode: From tiles to the vector.
        width: The vector's length.
        weights_digest: A hash of its weights.
        origin: The model version, file or address that they came from.
        settings: Those of its settings that decide the vectors.
        needs_coordinates: Whether tiles must have positions in µm.
        seen: Whom it was trained on, for a registered model.
    """

    aggregator: str
    encode: Callable[[Tiles], np.ndarray]
    width: int
    weights_digest: str
    origin: str
    settings: Mapping[str, Any]
    needs_coordinates: bool
    seen: Seen | None = None

    def recipe(self, tiles: Recipe) -> Recipe:
        """The tiles' recipe, with this model at its end. Paths stay out of the facts that must be equal."""
        return replace(
            tiles,
            encoder=f"{tiles.encoder or 'unknown'}+{self.aggregator}",
            weights_digest=self.weights_digest,
            preprocessing={
                "tiles": {name: getattr(tiles, name) for name in TILE_FACTS},
                "aggregator": self.aggregator,
                "settings": dict(self.settings),
                "model": self.seen and self.seen.name,
            },
            width=self.width,
            level="slide",
            source=f"{tiles.source or ''}{THEN}{self.origin}",
        )


def making_of(recipe: Recipe) -> tuple[Recipe, dict[str, Any]] | None:
    """For a set that `aggregate` made: its tiles' recipe, and its aggregator, settings, model and origin."""
    facts = dict(recipe.preprocessing or {})
    if recipe.level != "slide" or "tiles" not in facts:
        return None
    source, _, origin = (recipe.source or "").partition(THEN)
    return replace(recipe, **facts.pop("tiles"), source=source or None), {**facts, "origin": origin}


def seen_by_source(vectors: FeatureSet) -> Seen | None:
    """Whose labels these vectors may hold. A test fold with any of them looks better than it is."""
    making = making_of(vectors.recipe)
    if making is None or not making[1]["model"]:
        return None
    what = f"The list of the patients behind the feature set '{vectors.name}'"
    if (content := vectors.backend.read(SEEN_FILE)) is None:
        raise DamagedError(f"{what} is missing. Run `histovault aggregate` for it again.")
    seen = unseal(content, what)
    check_members(seen, {"patients": (list,), "slides": (list,)}, ["patients", "slides"], what)
    slides = frozenset(seen["slides"])
    own = {record.features_digest for record in vectors.records().values() if record.stamp in slides}
    return Seen(making[1]["model"], frozenset(seen["patients"]), slides | frozenset(filter(None, own)))


def discard_vectors(store: FeatureStore, tiles: FeatureSet, slides: Collection[str]) -> None:
    """Remove from every set the vectors that were made of these slides' tiles."""
    sets = []
    for name in store.names():
        with suppress(StoreError):  # a set that cannot be opened serves no vector
            sets.append(store.open(name))
    records = tiles.records(slides)
    for vectors in sets:
        if (making := making_of(vectors.recipe)) is None or making[0].differences(tiles.recipe):
            continue
        for slide, vector in vectors.records(records).items():
            own = records[slide]
            same_slide = vector.stamp == own.features_digest or vector.source_path == own.source_path
            if vector.tile_set == tiles.name or (vector.tile_set is None and same_slide):
                vectors.discard(slide)
                logger.info("The vector of '%s' is removed from '%s' too.", slide, vectors.name)


def write_vectors(
    store: FeatureStore, name: str, tiles: FeatureSet, encoder: SlideEncoder, slides: Collection[str] | None
) -> list[tuple[str, str, int, str]]:
    """Make the vectors that the set lacks. Each slide gets a row of id, status, tiles and reason."""
    from histovault.training.bags import Tiles

    records = tiles.records(slides)
    placed = {
        slide for slide, record in records.items() if record.has_coordinates and record.um_per_coordinate
    }
    if encoder.needs_coordinates and not placed and any(record.tiles for record in records.values()):
        raise InputError(
            f"'{encoder.aggregator}' needs the tiles' positions in µm, and '{tiles.name}' has none. "
            "Import files that have coordinates, and give the slides' pixel size with --slide-mpp."
        )
    vectors = store.create(name, encoder.recipe(tiles.recipe))
    if seen := encoder.seen:
        vectors.backend.put(
            SEEN_FILE, seal({"patients": sorted(seen.patients), "slides": sorted(seen.slides)})
        )
    stored, turn = vectors.records(slides), threading.Lock()
    if orphans := [slide for slide in stored if slide not in records]:
        logger.warning(
            "'%s' also holds %d slides that '%s' lacks: %s. `features remove --slide` drops them.",
            *(name, len(orphans), tiles.name, listing(orphans, 3)),
        )

    def make(slide: str, record: SlideRecord) -> str:
        if record.stale:
            vectors.mark_stale(slide, record.stale)
            raise StoreError(record.problem)
        if record.damage:
            raise DamagedError(record.damage)
        old = stored.get(slide)
        if (
            old
            and not old.stale
            and (old.stamp, old.fingerprint) == (record.features_digest, record.fingerprint)
        ):
            return "cached"
        if old:
            # Should the new one fail, the vector of the slide's former tiles must not stand in for it.
            vectors.discard(slide)
        vector = np.empty((0, encoder.width))
        if record.tiles:
            if encoder.needs_coordinates and slide not in placed:
                raise InputError(
                    "Its tiles have no positions in µm. Import it with coordinates and --slide-mpp."
                )
            bag = Tiles.of(tiles.read(slide), record.um_per_coordinate)
            with turn:
                vector = encoder.encode(bag)[None]
        vectors.write(slide, Bag(vector), replace(record, stamp=record.features_digest, tile_set=tiles.name))
        return "written"

    def row(slide: str) -> tuple[str, str, int, str]:
        record = records[slide]
        try:
            status = make(slide, record)
        except (InputError, StoreError) as error:
            return slide, "failed", 0, str(error)
        finally:
            advance()
        return (slide, status, record.tiles, "") if record.tiles else (slide, "empty", 0, record.reason or "")

    with progress("Aggregating", len(records), "slides") as advance, ThreadPoolExecutor(THREADS) as threads:
        return list(threads.map(row, records))
