"""What the registry asks of the core. Each answer imports its own machinery, since few are ever needed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from histovault.plugin.catalogue import Catalogue

if TYPE_CHECKING:
    from histovault_registry.gate import Outcome
    from histovault_registry.records import Audit, AuditRecord, ModelFacts
    from histovault_registry.version import Version


class Inspector:
    """Reads saved models and expressions for the registry."""

    def facts(self, model_folder: Path) -> ModelFacts:
        """A saved model's facts."""
        from histovault.training.saved import SavedModel

        return SavedModel.load(model_folder, Catalogue()).registry_facts()

    def upgraded(self, version: Version, audit: Audit, fetch: Callable[[str, str], Path]) -> AuditRecord:
        """A record of format 1, with what its files add."""
        from histovault.versions.migration import upgraded

        return upgraded(version, audit, fetch)

    def outcomes(self, expression: str, versions: Sequence[Version]) -> Sequence[Outcome]:
        """Whether each target of each version meets an expression."""
        from histovault.versions.listing import policy_outcomes

        return policy_outcomes(expression, versions)
