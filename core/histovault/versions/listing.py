"""The table of versions, filtered and sorted."""

from collections.abc import Sequence

import pandas as pd

from histovault.query import evaluate, field_values, select
from histovault_registry.gate import Condition, Outcome
from histovault_registry.tables import ModelTable
from histovault_registry.verdict import SIGNALS, Verdict
from histovault_registry.version import Version

RANKED = {"verdict": list(map(str, Verdict)), "signal": list(SIGNALS)}
"""The fields that sort from best to worst."""
CHOICES = {**RANKED, "task": ["binary", "multiclass", "survival"]}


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
        if ranked := RANKED.get(name.casefold().partition(".")[0]):
            values = values.map({word: rank for rank, word in enumerate(ranked)})
        order = values[order].sort_values(ascending=not key.startswith("-"), kind="stable").index
    return rows.assign(**used).loc[order].reset_index(drop=True)


def policy_outcomes(expression: str, versions: Sequence[Version]) -> list[Outcome]:
    """Whether each target of each version meets an expression, and what it has for each of its tests."""
    table = ModelTable(versions, strict=False)
    met, clauses = evaluate(table.rows, expression, table.extra_field, CHOICES, "--require")
    return [
        Outcome(
            target,
            bool(met.iloc[row]),
            [
                Condition(
                    clause.text,
                    bool(clause.truth.fillna(False).iloc[row]),
                    {name: _in_words(values.iloc[row]) for name, values in clause.fields.items()},
                )
                for clause in clauses
            ],
        )
        for row, target in enumerate(table.rows["target"])
    ]


def _in_words(value: object) -> str:
    if isinstance(value, list):
        return ", ".join(value) or "empty"
    return "missing" if pd.isna(value) else f"{value:.3f}" if isinstance(value, float) else str(value)
