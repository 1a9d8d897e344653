"""The list of plugins, made without importing anything heavy."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from histovault.plugin.catalogue import KINDS, Catalogue, Entry
from histovault.plugin.encoder import EncoderFamily

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, repr=False)
class PluginList:
    """The plugins that work, and those that were left out.

    Attributes:
        plugins: The kind, name, package, version, licence, gated, remote_code, summary and settings of each.
        problems: For each that was left out, its plugin name, package, version and the reason.
    """

    plugins: list[dict[str, Any]]
    problems: list[dict[str, str]]

    @property
    def table(self) -> pd.DataFrame:
        """The working plugins, one to a row."""
        import pandas as pd

        return pd.DataFrame(self.plugins)

    def __repr__(self) -> str:
        lines = [
            f"{kind}: {', '.join(names)}"
            for kind in KINDS
            if (names := [row["name"] for row in self.plugins if row["kind"] == kind])
        ]
        return "\n".join(lines + [f"left out: {row['plugin']}: {row['reason']}" for row in self.problems])

    def _repr_html_(self) -> str:
        import pandas as pd

        tables = [self.table.drop(columns="settings", errors="ignore"), pd.DataFrame(self.problems)]
        return "".join(table.to_html(index=False) for table in tables if len(table))


def list_plugins(catalogue: Catalogue) -> PluginList:
    """Every entry of a catalogue, by kind."""
    rows = [_row(entry) for kind in KINDS for entry in catalogue.entries.values() if entry.kind == kind]
    problems = [
        {
            "plugin": problem.plugin,
            "package": problem.origin.package,
            "version": problem.origin.version,
            "reason": problem.reason,
        }
        for problem in catalogue.problems
    ]
    return PluginList(rows, problems)


def _row(entry: Entry) -> dict[str, Any]:
    spec = entry.spec
    return {
        "kind": entry.kind,
        "name": f"{spec.name}:NAME" if isinstance(spec, EncoderFamily) else spec.name,
        "package": entry.origin.package,
        "version": entry.origin.version,
        "licence": spec.licence or entry.origin.licence,
        "gated": getattr(spec, "gated", False),
        "remote_code": getattr(spec, "remote_code", False),
        "summary": spec.summary,
        "settings": dict(spec.settings),
    }
