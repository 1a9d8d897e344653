"""What users ask of an audit. Importing this is quick."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from histovault.plugin.analysis import AnalysisSpec, AuditSettings
from histovault.plugin.spec import merge_settings
from histovault_registry.records import Statements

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
    """The variables to test, and how. `laxer` names the settings that would let more pass than usual."""

    analyses: tuple[AnalysisSpec, ...]
    settings: AuditSettings
    laxer: tuple[str, ...] = ()
    by: tuple[str, ...] = ()
    same_as: tuple[str, ...] = ()
    maf: str | os.PathLike[str] | None = None
    statements: Statements = field(default_factory=Statements)


def configured(
    analyses: Sequence[AnalysisSpec], given: Mapping[str, Any]
) -> tuple[tuple[AnalysisSpec, ...], AuditSettings, tuple[str, ...]]:
    """The first fields of a request. The audit's settings go by name, an analysis's by `ANALYSIS.NAME`."""
    own = asdict(AuditSettings())
    plugins = {f"{spec.name}.{key}": value for spec in analyses for key, value in spec.settings.items()}
    merged = merge_settings("audit", own | plugins, given)
    specs = (
        replace(spec, settings={key: merged[f"{spec.name}.{key}"] for key in spec.settings})
        for spec in analyses
    )
    settings = AuditSettings(**{key: merged[key] for key in own})
    # Which way an analysis's own setting points is not known.
    changed = [
        key for key, default in plugins.items() if merged[key] is not default and merged[key] != default
    ]
    return tuple(specs), settings, (*settings.laxer, *changed)
