"""A folder, or a prefix in a bucket, that holds feature sets."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from histovault_stores.backend import DESCRIPTION, SLIDES, Backend
from histovault_stores.errors import DamagedError, StoreError
from histovault_stores.feature_set import FeatureSet
from histovault_stores.names import key_of, name_of
from histovault_stores.recipe import Recipe
from histovault_stores.sealed import check_members, schema_of, seal, unseal

MAX_WIDTH = 100_000_000
_RECIPE = {**schema_of(Recipe), "width": (int,)}


class FeatureStore:
    """Feature sets by name. Nothing is written until one is created."""

    def __init__(self, url: str | os.PathLike[str]) -> None:
        self.backend = _backend(os.fspath(url))
        self.url = self.backend.url

    def __repr__(self) -> str:
        return f"FeatureStore({self.url!r})"

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and bool(name) and self._holds(key_of(name))

    def names(self) -> list[str]:
        """The names of the sets, sorted."""
        return sorted(name_of(key) for key in self.backend.entries("") if key[:1] != "." and self._holds(key))

    def open(self, name: str) -> FeatureSet:
        """The set of this name."""
        self._require(name)
        folder = self.backend.child(key_of(name))
        content, what = folder.read(DESCRIPTION), f"The file {DESCRIPTION} of the feature set '{name}'"
        try:
            if content is None:
                raise DamagedError(f"{what} is missing or unreadable")
            return FeatureSet(name, _recipe(unseal(content, what), what), folder)
        except DamagedError as error:
            raise DamagedError(
                f"{error}. Restore it from a copy, or remove the set and make it again."
            ) from None

    def create(self, name: str, recipe: Recipe) -> FeatureSet:
        """A set to write to: a new one, or the existing one if its recipe is the same."""
        if not name.strip() or name_of(key_of(name)) != name:
            raise StoreError(f"'{name}' is blank or too long for a feature set. Choose a short name.")
        folder = self.backend.child(key_of(name))
        if name not in self:
            folder.create(DESCRIPTION, seal({"recipe": recipe.to_dict()}, format="histovault feature set"))
        if name not in self:
            raise StoreError(f"{folder.url} is in the way and is no feature set. Choose another name.")
        feature_set = self.open(name)
        if differences := feature_set.recipe.differences(recipe):
            raise StoreError(
                f"The feature set '{name}' was made by another recipe. It has {'; '.join(differences)}. "
                "Use its settings, or another name for the new features."
            )
        feature_set.sweep()
        return feature_set

    def remove(self, name: str) -> None:
        """Delete a set and all its slides."""
        self._require(name)
        self.backend.delete(key_of(name))

    def _holds(self, key: str) -> bool:
        entries = self.backend.entries(key)
        if DESCRIPTION in entries:
            return True
        # A set that has lost its description is damaged, not absent.
        return SLIDES in entries and any(".zarr" in name for name in self.backend.entries(f"{key}/{SLIDES}"))

    def _require(self, name: str) -> None:
        if name not in self:
            names = self.names()
            remedy = f"Choose from: {', '.join(names)}." if names else "Make one with `embed` or `import`."
            raise StoreError(f"There is no feature set '{name}' in {self.url}. {remedy}")


def _recipe(attributes: dict[str, Any], what: str) -> Recipe:
    check_members(attributes, {"recipe": (dict,)}, ["recipe"], what)
    check_members(attributes["recipe"], _RECIPE, ["width", "level"], what)
    with suppress(TypeError, ValueError, OverflowError, RecursionError):
        recipe = Recipe.from_dict(attributes["recipe"])
        json.dumps(recipe.to_dict(), allow_nan=False)
        if 0 <= recipe.width <= MAX_WIDTH and recipe.level in ("tile", "slide"):
            return recipe
    raise DamagedError(f"{what} holds an impossible recipe")


def _backend(url: str) -> Backend:
    if url.startswith("s3://"):
        from histovault_stores.bucket import Bucket

        return Bucket(url.rstrip("/"))
    if "://" in url:
        raise StoreError(f"The store {url} is neither a folder nor an s3:// address. Name one of those.")
    from histovault_stores.disk import Disk

    return Disk(str(Path(url).expanduser().absolute()))
