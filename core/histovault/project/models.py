"""Asking the registry."""

from __future__ import annotations

import gc
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from histovault.errors import InputError, RegistryError
from histovault.project.workspace import Workspace

if TYPE_CHECKING:
    import pandas as pd

    from histovault.reports.model_card import ModelCard
    from histovault.training.saved import SavedModel
    from histovault.versions.lineage import Lineage
    from histovault_registry.ui import Ui
    from histovault_registry.version import Version

log = logging.getLogger(__name__)


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Thousands of records hold no cycle, and searching them for one would take half of a query's time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class ModelVerbs(Workspace):
    """Asking the registry. A `model` is `NAME` (its latest version), `NAME@VERSION` or `NAME@ALIAS`."""

    def models(self, where: str | None = None, sort: str | Sequence[str] | None = None) -> pd.DataFrame:
        """List the model versions, one row for each version and target.

        Args:
            where: An expression over the columns, such as `verdict == 'clear' and auroc > 0.8`. `verdict`,
                `adjusted_auroc`, `worst_stratum`, `unjudged_strata` and `gain` can also be asked of one
                variable, as in `worst_stratum.grade`.
            sort: Fields, in a list or parted by commas. `-auroc` puts the highest first.
        """
        from histovault.versions.listing import list_versions

        with _collector_paused():
            return list_versions(self.registry.versions(), where, sort)

    def findings(self, where: str | None = None) -> pd.DataFrame:
        """List every finding of every audit of every version.

        Args:
            where: An expression over the columns, such as `by == 'site' and counts`.
        """
        from histovault.query import select
        from histovault.versions.listing import CHOICES
        from histovault_registry.tables import findings_table

        with _collector_paused():
            table = findings_table(self.registry.versions())
        return table if where is None else table[select(table, where, choices=CHOICES)].reset_index(drop=True)

    def model(self, model: str) -> ModelCard:
        """Get a version's card: cohort, recipe, licence, metrics, audits and promotions."""
        from histovault.reports.model_card import make_card

        version = self.registry.find(model)
        return make_card(version, None if version.damaged else self._saved_model(version), self.registry)

    def save_card(self, card: ModelCard, out: str | os.PathLike[str] | None = None) -> Path:
        """Write a card as one HTML file, by default inside the project, and return its path."""
        from histovault_stores.names import key_of

        return card.save(out or self.path / "reports" / "models" / f"{key_of(card.name)}@{card.version}.html")

    def compare_models(self, *models: str) -> pd.DataFrame:
        """Test whether versions differ, by their out-of-fold scores for the patients that they share.

        Returns:
            A row for every two versions and each target that they share, with both AUROCs, their
            difference and its 95% interval, the p-values of DeLong's test and of a paired bootstrap,
            and `q` over all the rows.
        """
        from histovault.versions.comparison import compare_versions

        versions = {str(version): version for version in map(self.registry.resolve, models)}
        if len(versions) < 2:
            raise InputError("A comparison needs two different versions. Name them, as in: er@1 er@2.")
        table = compare_versions({name: self._saved_model(version) for name, version in versions.items()})
        for side in ("first", "second"):
            table[f"verdict_{side}"] = [str(versions[name].verdict) for name in table[side]]
        for version in versions.values():
            version.log_warnings()
        return table

    def promote(self, model: str, alias: str, accept: str | None = None) -> Version:
        """Point an alias at a version.

        Args:
            model: The version.
            alias: Such as `production`.
            accept: Why a version that the gate refuses may have it. This is kept, with the user and the time.

        Raises:
            PromotionRefused: It is not clear, or fails the alias's policy, and no reason is given; or its
                files have changed.
        """
        return self.registry.promote(model, alias, accept)

    def policy(
        self, alias: str | None = None, require: str | None = None, remove: bool = False
    ) -> pd.DataFrame:
        """Show, set or remove what an alias needs, in place of a clear verdict. It holds for every model.

        Args:
            alias: Such as `production`. Default: show them all.
            require: An expression over the columns of `models`, which each target of a version must meet.
            remove: Go back to needing a clear verdict.

        Returns:
            Its policies, the oldest first, with who set each and when. `current` marks the one in force.
        """
        from histovault.versions.listing import list_versions
        from histovault_registry.tables import policies_table

        if require is not None or remove:
            if alias is None or remove == bool(require and require.strip()):
                raise InputError("Name an ALIAS, and give it either --require EXPRESSION or --remove.")
            self.registry.set_policy(alias, (require or "").strip())
            policy = self.registry.policy(alias)
            versions = self.registry.versions()
            try:
                list_versions(versions, policy.require if policy else None)
            except RegistryError as error:  # a variable may be misspelt, or be one that is yet to come
                log.warning("The policy is kept, but check it. %s", error)
            for version in versions:
                if alias in version.aliases and self.registry.refusal(version, alias, policy):
                    log.warning("%s keeps the alias '%s', but would not be given it now.", version, alias)
        return policies_table(
            [policy for policy in self.registry.policies() if alias in (None, policy.alias)]
        )

    def scores(self, model: str) -> pd.DataFrame:
        """Get a version's out-of-fold scores: a row for each patient, with the fold, labels and scores."""
        version = self.registry.resolve(model)
        version.log_warnings()
        return self._saved_model(version).predictions.reset_index()

    def lineage(self, model: str) -> Lineage:
        """Trace a version to its feature set, its slides, its audits and the version it started from."""
        from histovault.versions.lineage import trace

        version = self.registry.resolve(model)
        version.log_warnings()
        return trace(version, self._saved_model(version), self.registry, self.store)

    def models_trained_on(
        self, *, features: str | None = None, patient: str | None = None, slide: str | None = None
    ) -> pd.DataFrame:
        """List, as `models` does, the versions that learned from a feature set, a patient or a slide.

        A version that was fine-tuned from one of them is listed too.
        """
        from histovault.versions.lineage import trained_on
        from histovault.versions.listing import list_versions

        return list_versions(trained_on(self.registry, features, patient, slide))

    def ui(self, port: int | None = None) -> Ui:
        """Start MLflow's pages on 127.0.0.1, by default on port 5000 or else a free one."""
        return self.registry.serve(port)

    def _saved_model(self, version: Version) -> SavedModel:
        from histovault.training.saved import SavedModel

        return SavedModel.load(version.folder, self.catalogue)
