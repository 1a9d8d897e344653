"""`audit.json`: an audit's verdict, settings and tables, for programs."""

import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from histovault.auditing.result import AuditResult
from histovault.errors import InputError

FORMAT = 1
FILE = "audit.json"
TABLES = ("findings", "strata", "metrics", "joint")


@dataclass(frozen=True, eq=False)
class SavedAudit:
    """An audit that was read back. The attributes are those of `AuditResult`."""

    subject: str
    verdict: str
    external: bool
    failures: list[str]
    cautions: list[str]
    settings: dict[str, Any] = field(repr=False)
    analyses: dict[str, dict[str, Any]] = field(repr=False)
    findings: pd.DataFrame = field(repr=False)
    strata: pd.DataFrame = field(repr=False)
    metrics: pd.DataFrame = field(repr=False)
    joint: pd.DataFrame = field(repr=False)
    signal: str | None = None
    departures: list[str] = field(default_factory=list)


def save_audit(result: AuditResult, folder: Path) -> None:
    """Write the file into a folder."""
    document = {
        "format": FORMAT,
        "subject": result.subject.title,
        "verdict": result.verdict,
        "signal": result.signal,
        "departures": result.departures,
        "external": result.subject.external,
        "failures": result.failures,
        "cautions": result.cautions,
        "settings": asdict(result.settings),
        "analyses": result.analyses,
    }
    for name in TABLES:
        table = getattr(result, name).replace([float("inf"), float("-inf")], float("nan"))
        cells = table.astype(object).where(table.notna(), None)
        document[name] = cells.to_dict("records" if name == "joint" else "list")
    (folder / FILE).write_text(json.dumps(document, default=str), encoding="utf-8")


def load_audit(path: str | os.PathLike[str]) -> SavedAudit:
    """Read the file, given it, its folder or its report."""
    path = Path(path).expanduser()
    places = (
        [path / FILE]
        if path.is_dir()
        else [path.with_name(f"{path.stem}_files") / FILE, path.with_name(FILE)]
    )
    file = path if path.suffix == ".json" else next((one for one in places if one.is_file()), places[-1])
    try:
        document = json.loads(file.read_text(encoding="utf-8"))
        if (version := document.pop("format")) <= FORMAT:
            document.setdefault("joint", [])
            return SavedAudit(**document | {name: pd.DataFrame(document[name]) for name in TABLES})
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{file} is no saved audit ({error}). Name the folder of an audit's report."
        ) from None
    raise InputError(
        f"{file} has format version {version}, and this histovault reads {FORMAT}. Upgrade histovault."
    )
