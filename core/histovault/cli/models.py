"""The models and ui commands."""

from __future__ import annotations

import signal
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from histovault import InputError, Project
from histovault.cli.common import JsonOption, ProjectOption, print_json, print_table
from histovault.errors import listing, printable

if TYPE_CHECKING:
    import pandas as pd

app = typer.Typer()
models = typer.Typer(no_args_is_help=True, help="Ask the registry, and promote versions.")
app.add_typer(models, name="models")

ModelArgument = Annotated[str, Argument(metavar="MODEL", help="NAME, NAME@VERSION or NAME@ALIAS.")]
WhereOption = Annotated[
    str | None,
    Option(metavar="EXPR", help="Such as: target == 'MSI' and worst_stratum.grade > 0.8 and external"),
]
CsvOption = Annotated[
    Path | None, Option("--csv", metavar="FILE", help="Write the whole table to this file too.")
]
LISTED = ("name", "version", "aliases", "target", "verdict", "variables", "signal")
FIGURES_LISTED = ("auroc", "c_index", "pooled_auroc", "joint_auroc", "adjusted_auroc", "external_auroc")
FINDINGS_LISTED = (
    *("name", "version", "target", "label", "by", "cohort", "patients"),
    *("auroc", "adjusted_auroc", "worst_stratum", "q", "verdict", "counts"),
)
MOST_ROWS = 200


@models.command("list")
def list_models(
    where: WhereOption = None,
    sort: Annotated[
        str | None, Option(metavar="FIELDS", help="Fields parted by commas; -auroc puts the highest first.")
    ] = None,
    csv: CsvOption = None,
    project: ProjectOption = None,
    as_json: JsonOption = False,
) -> None:
    """List the versions with their verdicts, one row for each target."""
    table = Project(project).models(where, sort)
    write_csv(table, csv)
    _print_models(table, as_json)


@models.command()
def findings(
    where: Annotated[str | None, Option(metavar="EXPR", help="Such as: by == 'site' and counts")] = None,
    csv: CsvOption = None,
    project: ProjectOption = None,
    as_json: JsonOption = False,
) -> None:
    """List every finding of every audit."""
    table = Project(project).findings(where)
    write_csv(table, csv)
    if as_json:
        print_json({"findings": table})
    elif table.empty:
        print("No findings.")
    else:
        print_table(filled_columns(table[list(FINDINGS_LISTED)]), MOST_ROWS)


@models.command()
def show(
    model: ModelArgument,
    html: Annotated[
        Path | None, Option(metavar="FILE", help="Where to write the card. Default: inside the project.")
    ] = None,
    project: ProjectOption = None,
    as_json: JsonOption = False,
) -> None:
    """Print a version's model card, and write it as HTML."""
    vault = Project(project)
    card = vault.model(model)
    try:
        page = vault.save_card(card, html)
    except OSError:
        if html:
            raise
        page = None  # the project may be read-only
    if as_json:
        print_json({**vars(card), "card": page})
        return
    print(f"{card}\n")
    print_table(card.metrics)
    for audit in card.audits.itertuples():
        cohort = f"{'an external' if audit.external else 'the training'} cohort ({audit.patients} patients)"
        remarks = "; not the standard audit" * (not audit.standard) + "; its run was deleted" * audit.deleted
        print(f"\nAudit on {cohort}, {audit.time}: {audit.verdict}{remarks}")
        print_table(card.findings_of(audit.audit), 40)
        if audit.report:
            print(f"Report: {audit.report}")
    print(f"\n{card.strata_note}\n" * (not card.findings.empty), end="")
    print("\nPromotions" + ": none" * card.promotions.empty)
    print_table(card.promotions)
    for title, facts in (("Cohort", card.cohort), ("Features", card.recipe), ("Model", card.model)):
        print()
        print_table([{title: name, "": str(value)} for name, value in facts.items()])
    print(
        f"\nCard: {page}" if page else "\nThe project is read-only. Give --html FILE for the card as a page."
    )


@models.command()
def compare(
    names: Annotated[list[str], Argument(metavar="MODEL...", help="Two or more versions.")],
    csv: CsvOption = None,
    project: ProjectOption = None,
    as_json: JsonOption = False,
) -> None:
    """Test whether versions differ, on the patients that they share."""
    table = Project(project).compare_models(*names)
    write_csv(table, csv)
    if as_json:
        print_json({"comparisons": table})
        return
    print_table(filled_columns(table.drop(columns=["verdict_first", "verdict_second"])), MOST_ROWS)
    verdicts = {
        row[side]: row[f"verdict_{side}"] for _, row in table.iterrows() for side in ("first", "second")
    }
    print("; ".join(f"{name} is {verdict}" for name, verdict in verdicts.items()) + ".")


@models.command()
def promote(
    model: ModelArgument,
    alias: Annotated[str, Argument(help="Such as production.")],
    accept: Annotated[
        str | None, Option(metavar="REASON", help="Promote a version that the gate refuses, and record why.")
    ] = None,
    project: ProjectOption = None,
    as_json: JsonOption = False,
) -> None:
    """Point an alias at a version that is clear, or that meets the alias's policy."""
    version = Project(project).promote(model, alias, accept)
    if as_json:
        result = {"model": version.name, "version": version.number, "alias": alias}
        print_json({**result, "verdict": version.verdict, "signal": version.signal, "accepted": accept})
    else:
        recorded = " Your reason is recorded." if accept else ""
        print(f"{version.name}@{alias} is now {version}, which is {version.judgement.summary()}.{recorded}")
    version.log_warnings()


@models.command()
def policy(
    alias: Annotated[
        str | None, Argument(metavar="[ALIAS]", help="Such as production. Default: all.")
    ] = None,
    require: Annotated[
        str | None,
        Option(metavar="EXPR", help="Such as: signal == 'independent' and verdict.site == 'clear'"),
    ] = None,
    remove: Annotated[bool, Option("--remove", help="Go back to needing a clear verdict.")] = False,
    project: ProjectOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show or set what an alias needs, in place of a clear verdict."""
    table = Project(project).policy(alias, require, remove)
    if as_json:
        print_json({"policies": table})
        return
    print_table(table.replace({"require": {"": "(removed)"}}), MOST_ROWS)
    if not table["current"].any():
        print(f"{f'{alias!r} has no' if alias else 'No alias has a'} policy, so a version must be clear.")


@models.command()
def scores(
    model: ModelArgument,
    csv: Annotated[
        Path | None, Option(metavar="FILE", help="Write them here, and not to the terminal.")
    ] = None,
    project: ProjectOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write a version's out-of-fold scores, with each patient's fold and labels."""
    table = Project(project).scores(model)
    write_csv(table, csv)
    if as_json:
        print_json({"scores": table})
    elif csv:
        print(f"The scores of {len(table):,} patients are in {csv}.")
    else:
        print_table(table)


@models.command()
def lineage(
    model: Annotated[
        str | None, Argument(metavar="[MODEL]", help="Trace this version to its inputs.")
    ] = None,
    features: Annotated[str | None, Option(help="List the versions trained on this feature set.")] = None,
    patient: Annotated[str | None, Option(help="List the versions trained on this patient.")] = None,
    slide: Annotated[str | None, Option(help="List the versions trained on this slide.")] = None,
    project: ProjectOption = None,
    as_json: JsonOption = False,
) -> None:
    """Trace a version to its slides and audits, or a feature set, patient or slide to its versions."""
    if (model is None) == ((features, patient, slide) == (None, None, None)):
        raise InputError("Name either a MODEL, or one of --features, --patient and --slide.")
    if model is None:
        _print_models(
            Project(project).models_trained_on(features=features, patient=patient, slide=slide), as_json
        )
    elif as_json:
        print_json(vars(Project(project).lineage(model)))
    else:
        found = Project(project).lineage(model)
        print(found)
        for table in (found.audits, found.slides):
            print()
            print_table(table, 20)


@app.command()
def ui(
    port: Annotated[int | None, Option(help="Default: 5000, or a free one.")] = None,
    project: ProjectOption = None,
    as_json: JsonOption = False,
) -> None:
    """Serve MLflow's pages for this project, to this machine only."""
    # Being told to end must stop the server too.
    usual = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with suppress(KeyboardInterrupt), Project(project).ui(port) as pages:
            if as_json:
                print_json({"url": f"{pages.url}/#/models"})
            else:
                print(f"The models are at {pages.url}/#/models")
            sys.stdout.flush()
            pages.wait()
    finally:
        signal.signal(signal.SIGTERM, usual)


def write_csv(table: pd.DataFrame, path: Path | None) -> None:
    """Write a table whose text stays text in a spreadsheet, if a path is given."""
    if path:
        from histovault.cohort.tables import write_table

        write_table(table.map(lambda cell: ", ".join(cell) if isinstance(cell, list) else cell), path)


def filled_columns(table: pd.DataFrame) -> pd.DataFrame:
    """The columns that have anything to show."""
    return table.loc[:, (table.notna() & ~table.astype(str).isin(["", "[]"])).any()]


def _variables(row: Any) -> str:
    """What a row's verdict is about."""
    word, names = {
        "confounded": ("by", row.confounded_by),
        "inconclusive": ("for", row.inconclusive_for),
    }.get(row.verdict, ("of", row.tested))
    return f"{word} {listing(names, 4)}" if names else "(`models show` says why)" * (word == "for")


def _print_models(table: pd.DataFrame, as_json: bool) -> None:
    if as_json:
        print_json({"models": table})
    elif table.empty:
        print("No model version fits.")
    else:
        asked = [name for name in table.columns if "." in name]
        shown = table.assign(variables=list(map(_variables, table.itertuples())))
        print_table(
            filled_columns(shown[[*LISTED, *FIGURES_LISTED, *asked, "encoder", "aggregator"]]), MOST_ROWS
        )
        for row in table[:MOST_ROWS].drop_duplicates(["name", "version"]).itertuples():
            for override in row.overrides:
                print(printable(f"{row.name}@{row.version}: {override}"))
    for row in table.drop_duplicates(["name", "version"]).itertuples():
        for warning in row.warnings:
            print(f"{row.name}@{row.version}: {warning}", file=sys.stderr)
