"""Embedding slides."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from histovault.options import check_arguments
from histovault.plugin.encoder import EncoderSpec
from histovault.project.workspace import Workspace

if TYPE_CHECKING:
    import pandas as pd

    from histovault.slides.sources import SlideInputs
    from histovault_stores.recipe import Recipe


class EmbeddingVerbs(Workspace):
    """Embedding slides."""

    @check_arguments
    def embed(
        self,
        slides: SlideInputs,
        *,
        encoder: str | EncoderSpec | None = None,
        features: str | None = None,
        **settings: Any,
    ) -> pd.DataFrame:
        """Embed slides into a feature set. Slides that it already has are not done again.

        Args:
            slides: Files, folders, or tables with a `path` column and perhaps an `mpp` column.
            encoder: A name or a spec. Without one, an existing set is extended by its own recipe,
                and a new set is made with `resnet50`.
            features: The set's name. Default: the encoder's.
            **settings: The fields of `EmbedSettings`.

        Returns:
            A row for each slide: `slide`, `status` (`written`, `cached`, `empty` or `failed`), `tiles` and
            `reason`. The set's name is in `attrs["features"]`.
        """
        extends = encoder is None and features is not None and features in self.store
        like = self.store.open(str(features)).recipe if extends else None
        return self._embed(slides, encoder, features, settings, like)

    def embed_like(self, recipe: Recipe, slides: SlideInputs, features: str, **settings: Any) -> pd.DataFrame:
        """Embed slides by a stored recipe, such as a model's. Only the overlap may differ from it."""
        return self._embed(slides, None, features, settings, recipe)

    def contact_sheet(
        self, features: str, out: str | Path | None = None, slides: Sequence[str] | None = None
    ) -> Path:
        """Write a page that shows each slide of a set with its mask and its tiles, and return its path."""
        import xxhash

        from histovault.reports.contact_sheet import write_contact_sheet
        from histovault_stores.names import key_of

        # A choice of slides gets a page of its own, beside that of the whole set.
        choice = f"@{xxhash.xxh32_hexdigest(ascii(sorted(slides)).encode())}" if slides else ""
        path = Path(out) if out else self.path / "reports" / "features" / f"{key_of(features)}{choice}.html"
        return write_contact_sheet(self.store.open(features), path, slides)

    def _embed(
        self,
        slides: SlideInputs,
        encoder: str | EncoderSpec | None,
        features: str | None,
        given: dict[str, Any],
        like: Recipe | None,
    ) -> pd.DataFrame:
        from histovault.embedding.method import settle
        from histovault.embedding.settings import EmbedSettings
        from histovault.slides.sources import find_slides

        if given.get("scheduler") is None and given.get("workers") is None:
            given = {**given, "scheduler": self.scheduler}
        settings = EmbedSettings.of(given)
        files = find_slides(slides)
        method = settle(self.catalogue, encoder, settings, like)
        name = re.sub(r"[:/]", "-", method.encoder.name) if features is None else features

        from histovault.embedding.job import embed_slides

        outcomes = embed_slides(self.store, name, files, method, settings, like)

        import pandas as pd

        table = pd.DataFrame(outcomes, columns=["slide", "status", "tiles", "reason"])
        table.attrs["features"] = name
        return table
