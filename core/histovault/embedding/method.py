"""Settles how features are to be made, and writes that down as a recipe."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from histovault.embedding.settings import EmbedSettings
from histovault.errors import InputError
from histovault.plugin.catalogue import Catalogue
from histovault.plugin.encoder import EncoderSpec
from histovault.plugin.spec import merge_settings
from histovault.plugin.tissue import TissueFinderSpec
from histovault.slides.grid import Tiling
from histovault.slides.sources import content_hash
from histovault_stores.recipe import Recipe

DEFAULT_ENCODER = "resnet50"
DEFAULT_FINDER = "otsu"
DEFAULT_MIN_TISSUE = 0.4
LOCAL_WEIGHTS = "file:"


@dataclass(frozen=True)
class EncoderIdentity:
    """What only loading an encoder can tell."""

    weights_digest: str
    probe: tuple[float, ...]


@dataclass(frozen=True)
class Method:
    """Everything that decides a slide's features."""

    encoder: EncoderSpec
    weights: Path | None
    tiling: Tiling
    finder: TissueFinderSpec
    finder_settings: Mapping[str, Any]

    def recipe(self, identity: EncoderIdentity) -> Recipe:
        """The method as it is stored. Paths are left out, so that it holds on another machine."""
        tissue = {**self.finder_settings, "finder": self.finder.name, "min_tissue": self.tiling.min_tissue}
        for name in self.finder.path_settings:
            tissue[name] = content_hash([Path(tissue[name])]) if Path(tissue[name]).is_file() else None
        return Recipe(
            encoder=self.encoder.name,
            weights_digest=identity.weights_digest,
            preprocessing={**asdict(self.encoder.preprocessing), "pooling": self.encoder.pooling},
            tile_um=self.tiling.tile_um,
            tile_px=self.tiling.tile_px,
            stride_um=self.tiling.stride_um,
            tissue=tissue,
            width=len(identity.probe),
            probe=identity.probe,
            licence=self.encoder.licence or None,
            source=f"{LOCAL_WEIGHTS}{self.weights}" if self.weights else self.encoder.source or None,
        )

    def tissue_inputs(self, slide_id: str) -> str | None:
        """A hash of the files from which the finder takes this slide's mask."""
        return (
            content_hash(self.finder.inputs(slide_id, self.finder_settings)) if self.finder.inputs else None
        )


def settle(
    catalogue: Catalogue, encoder: str | EncoderSpec | None, settings: EmbedSettings, like: Recipe | None
) -> Method:
    """Fill in what the user left open: from the recipe `like`, else from the encoder's recommendations."""
    if like and like.probe is None:
        raise InputError(
            "These features were imported, so their recipe cannot be repeated on slides. Make features "
            "with the tool that made those and import them with --same-recipe-as, or embed under a new name."
        )
    spec = catalogue.encoder(encoder or (like and like.encoder) or DEFAULT_ENCODER)
    if spec.remote_code and not settings.trust_remote_code:
        raise InputError(
            f"The encoder '{spec.name}' runs Python code from {spec.source or 'its publisher'}. "
            "Read that code, and if you trust it, add --trust-remote-code."
        )
    weights = settings.weights
    if like and not weights and (like.source or "").startswith(LOCAL_WEIGHTS):
        remembered = Path((like.source or "").removeprefix(LOCAL_WEIGHTS))
        weights = remembered if remembered.exists() else None
    finder, finder_settings = _finder(catalogue, settings, dict((like and like.tissue) or {}))
    path = Path(weights).expanduser().absolute() if weights else None
    return Method(spec, path, _tiling(spec, settings, like), finder, finder_settings)


def _tiling(spec: EncoderSpec, settings: EmbedSettings, like: Recipe | None) -> Tiling:
    tile_px, mpp, stride_share, min_tissue = spec.tile_px, spec.mpp, 1.0, DEFAULT_MIN_TISSUE
    if like and like.tile_px and like.tile_um and like.stride_um and like.tissue:
        tile_px, mpp, stride_share = like.tile_px, like.tile_um / like.tile_px, like.stride_um / like.tile_um
        min_tissue = like.tissue["min_tissue"]
    tile_px, mpp = settings.tile_px or tile_px, settings.mpp or mpp
    if settings.overlap is not None:
        stride_share = 1 - settings.overlap
    elif settings.stride_px is not None:
        stride_share = settings.stride_px / tile_px
    min_tissue = min_tissue if settings.min_tissue is None else float(settings.min_tissue)
    return Tiling(round(tile_px * mpp, 6), tile_px, round(tile_px * mpp * stride_share, 6), min_tissue)


def _finder(
    catalogue: Catalogue, settings: EmbedSettings, stored: Mapping[str, Any]
) -> tuple[TissueFinderSpec, dict[str, Any]]:
    finder = catalogue.tissue_finder(settings.tissue or stored.get("finder", DEFAULT_FINDER))
    defaults = dict(finder.settings)
    if stored.get("finder") == finder.name:
        defaults |= {
            key: stored[key] for key in defaults if key in stored and key not in finder.path_settings
        }
    merged = merge_settings(finder.name, defaults, settings.tissue_settings)
    for name in finder.path_settings:
        if not merged[name] or not Path(merged[name]).expanduser().exists():
            problem = (
                f"There is no {merged[name]}"
                if merged[name]
                else f"The finder '{finder.name}' needs a {name}"
            )
            raise InputError(f"{problem}. Give its path as --tissue-set {name}=PATH.")
        merged[name] = str(Path(merged[name]).expanduser().absolute())
    return finder, merged
