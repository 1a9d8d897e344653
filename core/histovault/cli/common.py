"""Options and output that all commands share."""

from __future__ import annotations

import json
import math
import shlex
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from histovault.errors import InputError, printable

if TYPE_CHECKING:
    import pandas as pd

SOME_FAILED, BAD_INPUT, REFUSED_BY_GATE, INTERRUPTED = 1, 2, 3, 130

ProjectOption = Annotated[
    Path | None,
    typer.Option("--project", help="The project folder. Default: HISTOVAULT_PROJECT, else ./vault."),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]
SchedulerOption = Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask cluster.")]


def command_name() -> str:
    """How to start histovault from this shell, in which its environment may not be active."""
    started_as = Path(sys.argv[0])
    if started_as.stem != "histovault" or shutil.which("histovault"):
        return "histovault"
    return shlex.quote(nearby(started_as))


def nearby(path: Path) -> str:
    """A path as one would type it: short if it is below the working folder."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def key_values(pairs: Sequence[str] | None, option: str) -> dict[str, str]:
    """Read repeated `KEY=VALUE` options. Two values for one key are refused."""
    values: dict[str, str] = {}
    for pair in pairs or ():
        key, equals, value = map(str.strip, pair.partition("="))
        if not equals:
            raise InputError(f"{option} {pair} has no value. Write it as {option} KEY=VALUE.")
        if values.setdefault(key, value) != value:
            raise InputError(f"'{key}' is given as both {values[key]} and {value}. Give one value.")
    return values


def print_json(document: Mapping[str, Any]) -> None:
    """Print strict JSON. Tables become lists of rows, and missing values null."""
    print(json.dumps(_plain(document), indent=2, allow_nan=False))


def _plain(value: Any) -> Any:
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set):
        return [_plain(item) for item in value]
    if hasattr(value, "columns"):
        return _plain(value.to_dict("records"))
    if hasattr(value, "tolist"):
        return _plain(value.tolist())
    return None if type(value).__name__ in ("NAType", "NaTType") else str(value)


def print_table(table: pd.DataFrame | Sequence[Mapping[str, Any]], most_rows: int | None = None) -> None:
    """Print rows for people. Users' text is never read as markup, and never cut."""
    rows = _plain(table)
    if not rows:
        return
    shown = rows[:most_rows]
    cells = [list(rows[0])] + [[_cell(value) for value in row.values()] for row in shown]
    numeric = [any(type(row[key]) in (int, float) for row in shown) for key in rows[0]]
    from rich.cells import cell_len

    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    for number, row in enumerate(cells):
        padding = [" " * (width - cell_len(text)) for text, width in zip(row, widths, strict=True)]
        line = "  ".join(
            pad + text if right else text + pad
            for text, pad, right in zip(row, padding, numeric, strict=True)
        ).rstrip()
        print(typer.style(line, bold=True) if number == 0 and sys.stdout.isatty() else line)
    if len(rows) > len(shown):
        print(f"... and {len(rows) - len(shown)} more rows; --json prints them all.")


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.1e}" if 0 < abs(value) < 0.001 else f"{value:.3f}"
    if isinstance(value, list):
        return ", ".join(map(_cell, value))
    return "" if value is None else printable(str(value))


def report_slides(features: str, slides: pd.DataFrame, as_json: bool) -> None:
    """Print what happened to each slide, and exit with status 1 if any failed."""
    if as_json:
        print_json({"features": features, "slides": slides})
    else:
        # In a long list, the slides that need attention are the ones to show.
        troubled = slides[slides["status"].isin(["failed", "empty"])]
        print_table(slides if len(slides) <= 40 else troubled, most_rows=200)
        counts = ", ".join(f"{count} {status}" for status, count in slides["status"].value_counts().items())
        print(f"Feature set '{features}': {counts}; {int(slides['tiles'].sum()):,} tiles.")
    if (slides["status"] == "failed").any():
        raise typer.Exit(SOME_FAILED)
