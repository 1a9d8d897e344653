"""What users ask of an audit. Importing this is quick."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from histovault.plugin.analysis import AnalysisSpec, AuditSettings
from histovault.plugin.spec import merge_settings

Names = str | Iterable[str] | None


def names_of(given: Names) -> tuple[str, ...]:
    """One name or several, each once."""
    return (
        (given,) if isinstance(given, str) else tuple(dict.fromkeys(map(str, () if given is None else given)))
    )


def tables_of(given: Any) -> list[Any]:
    """No table, one or several."""
    return [] if given is None else list(given) if isinstance(given, list | tuple) else [given]


@dataclass(frozen=True)
class Columns:
    """Where a table of predictions keeps what an audit needs."""

    labels: tuple[str, ...] = ()
    scores: tuple[str, ...] = ()
    positive: str | None = None
    time: str | None = None
    event: str | None = None
    fold: str | None = None


@dataclass(frozen=True)
class Request:
    """The variables to test, and how."""

    analyses: tuple[AnalysisSpec, ...]
    settings: AuditSettings
    by: tuple[str, ...] = ()
    same_as: tuple[str, ...] = ()
    maf: str | os.PathLike[str] | None = None


def configured(
    analyses: Sequence[AnalysisSpec], given: Mapping[str, Any]
) -> tuple[tuple[AnalysisSpec, ...], AuditSettings]:
    """Apply settings: the audit's own by name, and an analysis's as `ANALYSIS.NAME`."""
    own = asdict(AuditSettings())
    plugins = {f"{spec.name}.{key}": value for spec in analyses for key, value in spec.settings.items()}
    merged = merge_settings("audit", own | plugins, given)
    specs = (
        replace(spec, settings={key: merged[f"{spec.name}.{key}"] for key in spec.settings})
        for spec in analyses
    )
    return tuple(specs), AuditSettings(**{key: merged[key] for key in own})
