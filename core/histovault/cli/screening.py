"""The screen command."""

import secrets
from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

import histovault as hv
from histovault.cli.common import JsonOption, ProjectOption, print_json
from histovault.cli.table_options import (
    MissingOption,
    PatientColumnOption,
    SkipConflictsOption,
    SlideColumnOption,
)

app = typer.Typer()

ReportOption = Annotated[
    Path | None,
    typer.Option(metavar="PATH", help="A folder or .html file for the report. Default: in the project."),
]


def report_folder(project: Path | None, kind: str) -> Path:
    """A new place in the project, so that no report replaces another."""
    return (
        hv.Project(project).path / "reports" / f"{kind}-{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"
    )


@app.command()
def screen(
    tables: Annotated[list[str], typer.Argument(metavar="COHORT...", help="One table, or several to join.")],
    against: Annotated[
        list[str] | None, typer.Option(metavar="COHORT", help="A second cohort to compare with.")
    ] = None,
    features: Annotated[
        str | None, typer.Option(metavar="NAME", help="See how well these give away the site.")
    ] = None,
    columns: Annotated[
        list[str] | None,
        typer.Option("--column", metavar="COLUMN", help="Screen only these. May be repeated."),
    ] = None,
    site_column: Annotated[str | None, typer.Option(metavar="COLUMN", help="The column of sites.")] = None,
    report: ReportOption = None,
    patient_column: PatientColumnOption = None,
    slide_column: SlideColumnOption = None,
    missing: MissingOption = None,
    skip_conflicts: SkipConflictsOption = False,
    project: ProjectOption = None,
    as_json: JsonOption = False,
) -> None:
    """Find what goes with each label of a cohort, before training."""
    result = hv.Project(project).screen(
        tables,
        against or None,
        features,
        columns=columns,
        site_column=site_column,
        report=report or report_folder(project, "screen"),
        table_options=hv.TableOptions(patient_column, slide_column, missing or (), skip_conflicts),
    )
    if as_json:
        tables_found = {
            key: getattr(result, key) for key in ("labels", "pairs", "balance", "ties", "changes")
        }
        site = result.site and vars(result.site)
        print_json({"report": result.report, "sentences": result.sentences, **tables_found, "site": site})
    else:
        print(result)
