"""Making one vector of each slide."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from histovault.errors import InputError, listing
from histovault.hardware import gpu_faults
from histovault.options import check_arguments
from histovault.plugin.aggregator import AggregatorSpec
from histovault.plugin.spec import merge_settings
from histovault.project.embedding import EmbeddingVerbs

if TYPE_CHECKING:
    import pandas as pd

    from histovault.slides.sources import SlideInputs
    from histovault.training.slide_vectors import SlideEncoder
    from histovault_stores.recipe import Recipe


class SlideVectorVerbs(EmbeddingVerbs):
    """Making one vector of each slide."""

    @check_arguments
    def aggregate(
        self,
        tiles: str,
        *,
        features: str | None = None,
        model: str | None = None,
        aggregator: str | AggregatorSpec | None = None,
        weights: str | os.PathLike[str] | None = None,
        settings: Mapping[str, Any] | None = None,
        trust_remote_code: bool = False,
        device: str = "auto",
    ) -> pd.DataFrame:
        """Store a model's slide embeddings as a feature set with one vector for each slide.

        Slides that it already has are not done again. The set remembers whom a registered model was
        trained on, and `train` flags a later model that is tested on them.

        Args:
            tiles: The feature set of tiles.
            features: The new set's name. Default: `TILES-AGGREGATOR`, or `TILES-MODEL-VERSION`.
            model: A registered model, as `NAME`, `NAME@VERSION` or `NAME@ALIAS`.
            aggregator: Instead of a model: a slide encoder such as `titan`, or an aggregator with `weights`.
            weights: A published checkpoint, such as CHIEF's; or a slide encoder's local folder.
            settings: The aggregator's settings.
            trust_remote_code: Agree to run code that the slide encoder's publisher ships.
            device: `auto`, `cpu` or `cuda`.

        Returns:
            A row for each slide, as `embed` gives. The set's name is in `attrs["features"]`.
        """
        recipe = self.store.open(tiles).recipe
        if recipe.level != "tile":
            raise InputError(f"'{tiles}' has one vector for each slide already. Name a set of tiles.")
        if (model is None) == (aggregator is None) or (model and (weights or settings)):
            raise InputError("Give --model alone, or --aggregator with any --weights and settings.")
        if aggregator is None:
            encoder = self._trained_encoder(str(model), recipe, device)
        else:
            encoder = self._published_encoder(
                aggregator, weights, settings or {}, trust_remote_code, recipe, device
            )
        maker = encoder.origin.replace("@", "-") if model else encoder.aggregator
        return self._write_vectors(f"{tiles}-{maker}" if features is None else features, tiles, encoder)

    def embed_like(self, recipe: Recipe, slides: SlideInputs, features: str, **settings: Any) -> pd.DataFrame:
        """Embed slides by a stored recipe, such as a model's. One of slide vectors goes through its tiles."""
        from histovault.training.slide_vectors import making_of

        if (making := making_of(recipe)) is None:
            return super().embed_like(recipe, slides, features, **settings)
        tile_recipe, made = making
        device = settings.get("device", "auto")
        if made["model"]:
            encoder = self._trained_encoder(made["model"], tile_recipe, device)
        else:
            spec, consent = (
                self.catalogue.aggregator(made["aggregator"]),
                settings.get("trust_remote_code", False),
            )
            encoder = self._published_encoder(
                spec, made["origin"], made["settings"], consent, tile_recipe, device
            )
        if differences := recipe.differences(encoder.recipe(tile_recipe)):
            raise InputError(
                f"{made['origin']} now makes other slide vectors ({listing(differences)}). Restore it."
            )
        tiles = super().embed_like(tile_recipe, slides, f"{features}-tiles", **settings).set_index("slide")
        failed = self.store.open(f"{features}-tiles").records(tiles.index[tiles["status"] == "failed"])
        # A stale slide goes along, so that its vector is marked too.
        embedded = [*tiles.index[tiles["status"] != "failed"], *(s for s in failed if failed[s].stale)]
        vectors = self._write_vectors(features, f"{features}-tiles", encoder, embedded).set_index("slide")
        # Slides that failed as tiles keep their rows, and the others their notes.
        tiles.update(vectors.assign(reason=vectors["reason"].where(vectors["reason"] != "")))
        tiles.attrs["features"] = features
        return tiles.reset_index()

    def _trained_encoder(self, model: str, tiles: Recipe, device: str) -> SlideEncoder:
        version = self.registry.resolve(model)

        from histovault.training.saved import SavedModel
        from histovault.training.slide_encoders import of_model

        return of_model(str(version), SavedModel.load(version.folder, self.catalogue), tiles, device)

    def _published_encoder(
        self,
        aggregator: str | AggregatorSpec,
        weights: str | os.PathLike[str] | None,
        given: Mapping[str, Any],
        consent: bool,
        tiles: Recipe,
        device: str,
    ) -> SlideEncoder:
        spec = self.catalogue.aggregator(aggregator)
        path = Path(weights).expanduser() if weights else None
        if spec.slide_encoder and path:
            given = {**given, "source": str(path.absolute() if path.exists() else weights)}
        settings = merge_settings(spec.name, spec.settings, given)
        if spec.remote_code and not consent:
            raise InputError(
                f"'{spec.name}' runs Python code from {settings.get('source', 'its publisher')}. "
                "Read that code, and if you trust it, add --trust-remote-code."
            )
        if not (spec.slide_encoder or path):
            raise InputError(
                f"'{spec.name}' has no weights of its own. Give --weights, or a trained --model."
            )

        from histovault.training import slide_encoders

        if path and not spec.slide_encoder:
            return slide_encoders.of_checkpoint(spec, path.absolute(), settings, tiles, device)
        return slide_encoders.of_published(spec, settings, tiles, device)

    def _write_vectors(
        self, features: str, tiles: str, encoder: SlideEncoder, slides: Collection[str] | None = None
    ) -> pd.DataFrame:
        import pandas as pd

        from histovault.training.slide_vectors import write_vectors

        with gpu_faults():
            rows = write_vectors(self.store, features, self.store.open(tiles), encoder, slides)
        table = pd.DataFrame(rows, columns=["slide", "status", "tiles", "reason"])
        table.attrs["features"] = features
        return table
