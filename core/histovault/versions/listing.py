"""The table of versions, filtered and sorted."""

from collections.abc import Sequence

import pandas as pd

from histovault.query import field_values, select
from histovault_registry.tables import ModelTable
from histovault_registry.verdict import Verdict
from histovault_registry.version import Version

VERDICT_RANKS = {str(verdict): rank for rank, verdict in enumerate(Verdict)}
CHOICES = {"verdict": list(VERDICT_RANKS), "task": ["binary", "multiclass", "survival"]}


def list_versions(
    versions: Sequence[Version], where: str | None = None, sort: str | Sequence[str] | None = None
) -> pd.DataFrame:
    """One row for each version and target. A field for one variable that is used becomes a column."""
    table, used = ModelTable(versions), {}

    def extra(name: str) -> pd.Series | None:
        values = table.extra_field(name)
        if values is not None and "." in name:
            used[name] = values = values.rename(name)
        return values

    rows = table.rows
    chosen = select(rows, where, extra, CHOICES) if where is not None else pd.Series(True, rows.index)
    order = rows.index[chosen]
    keys = sort.split(",") if isinstance(sort, str) else list(sort or ())
    for key in map(str.strip, reversed(keys)):
        name = key.removeprefix("-").replace("`", "")
        values = field_values(rows, name, extra)
        if name.casefold().startswith("verdict"):
            values = values.map(VERDICT_RANKS)
        order = values[order].sort_values(ascending=not key.startswith("-"), kind="stable").index
    return rows.assign(**used).loc[order].reset_index(drop=True)
