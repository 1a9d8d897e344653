"""A name, one recipe, and the slides made by it."""

from __future__ import annotations

import html
import logging
import time
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, TypeVar

from histovault_stores.backend import MEANS, RECORD, SLIDES, Backend
from histovault_stores.bag import Bag, SlideRecord
from histovault_stores.errors import DamagedError, MissingSlideError, StoreError
from histovault_stores.group import Group, encode_group
from histovault_stores.names import CUT_MARK, key_of, name_of
from histovault_stores.recipe import Recipe

if TYPE_CHECKING:
    import numpy as np
    import pandas as pd
    import xarray as xr
    from distributed import Client

    from histovault_stores.torch_dataset import BagDataset

SUFFIX = ".zarr"
SUSPECTS = "suspects"
REPLACEMENT_WAITS_S = tuple(0.001 * 1.5**attempt for attempt in range(16))
VERIFY_THREADS = 4
Result = TypeVar("Result")
logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class FeatureSet:
    """The features of many slides, all made by one recipe. It is cheap to send to another process."""

    name: str
    recipe: Recipe
    backend: Backend

    def __repr__(self) -> str:
        encoder = self.recipe.encoder or "unknown encoder"
        return f"FeatureSet({self.name!r}: {len(self):,} slides, {encoder}, {self.recipe.width} wide)"

    def _repr_html_(self) -> str:
        facts = {"slides": f"{len(self):,}", "location": self.backend.url, **self.recipe.to_dict()}
        rows = "".join(
            f"<tr><th>{name}</th><td>{html.escape(str('unknown' if value is None else value))}</td></tr>"
            for name, value in facts.items()
            if name not in ("probe", "unknowns_id")
        )
        return f"<table><caption>Feature set <b>{html.escape(self.name)}</b></caption>{rows}</table>"

    def __len__(self) -> int:
        return len(self._keys())

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[str]:
        return iter(self.slides())

    def __contains__(self, slide: object) -> bool:
        return isinstance(slide, str) and self._holds(key_of(slide))

    def __getitem__(self, slide: str) -> xr.Dataset:
        """One slide, backed by Dask: `features(tile, dim)` in float32, with `x(tile)` and `y(tile)`."""
        from histovault_stores.views import slide_view

        return self._with_group(slide, lambda group: slide_view(self, slide, _in_service(group)))

    def slides(self) -> list[str]:
        """The ids of all slides, sorted. Empty, stale and damaged ones are among them."""
        return sorted(map(self._slide_of, self._keys()))

    def record(self, slide: str) -> SlideRecord:
        """The facts about one slide."""
        return self._with_group(slide, lambda group: group.record)

    def records(self, slides: Iterable[str] | None = None) -> dict[str, SlideRecord]:
        """The facts about every slide, or about those of `slides` that the set holds.

        A slide whose record is unreadable, or in which a read has found damage, has the status `damaged`.
        """
        keys = self._keys()
        if slides is not None:
            keys &= set(map(key_of, slides))
        suspects = set(self.backend.entries(SUSPECTS))
        found = {}
        contents = self.backend.read_many([f"{_folder(key)}/{RECORD}" for key in keys])
        for key, content in zip(keys, contents, strict=True):
            with suppress(DamagedError):
                if key not in suspects:
                    group = self._parse(key, content)
                    found[group.attributes["slide"]] = group.record
                    continue
            with suppress(MissingSlideError):
                found[self._slide_of(key)] = self._examine(key)
        return dict(sorted(found.items()))

    def table(self, slides: Iterable[str] | None = None) -> pd.DataFrame:
        """One row for each slide, with its status and its record. Default: all slides."""
        import pandas as pd

        records = self.records() if slides is None else self._named(slides)
        rows = [{"slide": name, "status": facts.status, **vars(facts)} for name, facts in records.items()]
        return pd.DataFrame(rows, columns=["slide", "status", *vars(SlideRecord())])

    def read(self, slide: str, *, even_if_stale: bool = False) -> Bag:
        """One slide as NumPy arrays, with every byte checked. This is the fastest way to read."""
        return self._with_group(slide, lambda group: (group if even_if_stale else _in_service(group)).read())

    def read_array(self, slide: str, name: str, record: SlideRecord) -> np.ndarray:
        """One array of a slide, provided that the slide still has the features of this record."""

        def read(group: Group) -> np.ndarray:
            if group.attributes.get("features_digest") != record.features_digest:
                raise StoreError("it was replaced while it was in use. Open the feature set again.")
            return _in_service(group).arrays()[name].read()

        return self._with_group(slide, read)

    def url(self, slide: str) -> str:
        """Where `zarr.open_group` and `xarray.open_zarr` find a slide."""
        return self._with_group(slide, lambda group: f"{self.backend.url}/{group.path}")

    def write(self, slide: str, bag: Bag, record: SlideRecord | None = None) -> SlideRecord:
        """Store a slide in one step, in place of any older result, and return its completed record.

        Features are stored as float16, unless they are given wider and float16 would damage them.
        """
        if not isinstance(slide, str) or not slide:
            raise StoreError(f"A slide's id must be text that is not empty, not {slide!r}.")
        return self._publish(slide, bag, replace(record or SlideRecord(), stale=None))

    def mark_stale(self, slide: str, reason: str) -> None:
        """Take a slide out of service, until it is written again or `clear_stale` is called.

        Its arrays are kept. A slide that is absent or damaged is out of service already, and is left alone.
        """
        self._set_stale(slide, reason.encode(errors="replace").decode() or "No reason was given.")

    def clear_stale(self, slide: str) -> SlideRecord | None:
        """Put a stale slide back into service. Returns its record, or `None` if it is absent or damaged."""
        return self._set_stale(slide, None)

    def _set_stale(self, slide: str, reason: str | None) -> SlideRecord | None:
        def republish(group: Group) -> SlideRecord:
            if group.record.stale == reason:
                return group.record
            # The mark is sealed into the record, and a published group is only ever replaced whole.
            return self._publish(slide, group.read(), replace(group.record, stale=reason))

        with suppress(MissingSlideError, DamagedError):
            return self._with_group(slide, republish)
        return None

    def _publish(self, slide: str, bag: Bag, record: SlideRecord) -> SlideRecord:
        try:
            record, files, group_file = encode_group(slide, bag, record, self.recipe)
            self.backend.publish(key_of(slide) + SUFFIX, files, group_file)
        except StoreError as error:
            raise StoreError(f"Slide '{slide}' was not stored. {error}") from error
        except OSError as error:
            raise StoreError(
                f"Slide '{slide}' was not stored in {self.backend.url}: {error.strerror or error}. "
                "Check the disk, its free space and its permissions, then run the command again."
            ) from error
        return record

    def discard(self, slide: str) -> None:
        """Remove one slide, if the set holds it, and the cache that may hold its mean."""
        self.backend.delete(_folder(key_of(slide)))
        self.backend.delete(MEANS)

    def sweep(self) -> None:
        """Remove what killed writers left behind. It is safe while others write."""
        with suppress(OSError):
            self.backend.sweep()

    def verify(self) -> Iterator[tuple[str, SlideRecord]]:
        """Read every file of every slide, and yield each id with its record, whose `damage` tells."""
        keys = sorted(self._keys())
        with ThreadPoolExecutor(VERIFY_THREADS) as threads:
            yield from zip(map(self._slide_of, keys), threads.map(self._examine, keys), strict=True)

    def to_xarray(self, slides: Iterable[str] | None = None) -> xr.Dataset:
        """Many slides as one lazy dataset: `features(tile, dim)` in float32, and `slide(tile)`."""
        from histovault_stores.views import cohort_view

        return cohort_view(self, self.with_tiles(slides))

    def pooled(self, slides: Iterable[str] | None = None, client: Client | None = None) -> xr.DataArray:
        """The mean vector of each slide, `(slide, dim)` in float32, with `tiles(slide)`. It is cached.

        Args:
            slides: The slides, in the order wanted. Default: all that have tiles and are not stale.
            client: A Dask cluster to compute on. Default: threads in this process.
        """
        from histovault_stores.pooling import pooled_vectors

        return pooled_vectors(self, self.with_tiles(slides), client)

    def to_torch(self, slides: Iterable[str] | None = None) -> BagDataset:
        """A PyTorch `Dataset` of `{"slide", "features"}`, with `"coords"` where every slide has them."""
        from histovault_stores.torch_dataset import BagDataset

        return BagDataset(self, self.with_tiles(slides))

    def damaged(self, slide: str, cause: object) -> DamagedError:
        """The error for a damaged slide. A note is left, by which the next run writes the slide again."""
        with suppress(OSError, StoreError):
            self.backend.put(f"{SUSPECTS}/{key_of(slide)}", b"")
        return DamagedError(
            f"Slide '{slide}' of the feature set '{self.name}' is damaged: {cause}. Embed or import it again."
        )

    @cached_property
    def _recipe_digest(self) -> str:
        return self.recipe.digest

    def _keys(self) -> set[str]:
        folders = set(self.backend.entries(SLIDES)) - self.backend.unpublished()
        return {name.removesuffix(SUFFIX) for name in folders if name.endswith(SUFFIX) and name[0] != "."}

    def _holds(self, key: str) -> bool:
        return bool(self.backend.entries(_folder(key))) and key + SUFFIX not in self.backend.unpublished()

    def _slide_of(self, key: str) -> str:
        if CUT_MARK in key:
            with suppress(DamagedError):
                return self._parse(key, self.backend.read(f"{_folder(key)}/{RECORD}")).attributes["slide"]
        return name_of(key)

    def _parse(self, key: str, content: bytes | None) -> Group:
        group = Group.parse(self.backend, _folder(key), content)
        if key_of(group.attributes["slide"]) != key:
            raise DamagedError(f"its folder holds the slide {group.attributes['slide']!r}")
        if group.attributes["recipe_digest"] != self._recipe_digest:
            raise DamagedError("it was made by another recipe than the set's")
        return group

    def _with_group(self, slide: str, use: Callable[[Group], Result], key: str = "") -> Result:
        """Use a slide's group. What looks like damage may be a writer that is replacing it."""
        key = key or key_of(str(slide))

        def look() -> tuple[Hashable, bytes | None]:
            return self.backend.generation(_folder(key)), self.backend.read(f"{_folder(key)}/{RECORD}")

        for wait_s in REPLACEMENT_WAITS_S:
            generation, content = look()
            try:
                return use(self._parse(key, content))
            except DamagedError as error:
                cause = error
            except StoreError as error:
                raise StoreError(f"Slide '{slide}' of the feature set '{self.name}': {error}") from error
            if generation is not None and look() == (generation, content):
                break
            time.sleep(wait_s)
        if content is None and not self._holds(key) and key not in self._keys():
            raise self._missing(slide)
        raise self.damaged(slide, cause)

    def _missing(self, slide: str) -> MissingSlideError:
        return MissingSlideError(
            f"The feature set '{self.name}' has no slide {slide!r}. Embed or import it first; "
            "`histovault features show` lists the slides."
        )

    def _examine(self, key: str) -> SlideRecord:
        def checked_record(group: Group) -> SlideRecord:
            group.read()
            return group.record

        try:
            record = self._with_group(self._slide_of(key), checked_record, key)
        except DamagedError as error:
            return SlideRecord(damage=str(error))
        with suppress(OSError, StoreError):
            self.backend.delete(f"{SUSPECTS}/{key}")
        return record

    def _named(self, slides: Iterable[str]) -> dict[str, SlideRecord]:
        wanted = list(slides)
        records = self.records(wanted)
        if absent := [slide for slide in wanted if slide not in records]:
            raise self._missing(absent[0])
        return {slide: records[slide] for slide in wanted}

    def with_tiles(self, slides: Iterable[str] | None = None) -> list[tuple[str, SlideRecord]]:
        """These slides, which must be usable, with their records. Default: all but the empty and stale."""
        if slides is None:
            records = self.records()
            if stale := [slide for slide, record in records.items() if record.stale]:
                logger.warning(
                    "%d stale slides of '%s' are left out, such as '%s'.", len(stale), self.name, stale[0]
                )
            chosen = [pair for pair in records.items() if pair[1].status not in ("empty", "stale")]
        else:
            wanted = [slides] if isinstance(slides, str) else list(slides)
            records = self._named(wanted)
            chosen = [(slide, records[slide]) for slide in wanted]
        for slide, record in chosen:
            if record.damage:
                raise DamagedError(record.damage)
            if record.stale:
                raise StoreError(f"Slide '{slide}' of the feature set '{self.name}': {record.problem}")
            if not record.tiles:
                raise StoreError(
                    f"Slide '{slide}' of the feature set '{self.name}' has no tiles. Leave it out."
                )
        return chosen


def _in_service(group: Group) -> Group:
    if group.attributes.get("stale"):
        raise StoreError(group.record.problem)
    return group


def _folder(key: str) -> str:
    return f"{SLIDES}/{key}{SUFFIX}"
