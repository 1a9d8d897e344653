"""The audit, compare and simulate commands."""

from pathlib import Path
from typing import Annotated, Any

import typer

import histovault as hv
from histovault.cli.common import JsonOption, ProjectOption, key_values, print_json, print_table
from histovault.cli.screening import ReportOption, report_folder
from histovault.cli.table_options import (
    MissingOption,
    OneSlideOption,
    PatientColumnOption,
    PositiveOption,
    SingleSiteOption,
    SiteColumnOption,
    SkipConflictsOption,
    SlideColumnOption,
)
from histovault.errors import unknown_name
from histovault.plugin.analysis import AuditSettings

app = typer.Typer()


def _columns(name: str, text: str, metavar: str = "COLUMN") -> Any:
    return typer.Option(name, metavar=metavar, help=f"{text} May be repeated.")


LabelOption = Annotated[list[str] | None, _columns("--label", "The true label. Default: every X with a P_X.")]
ScoreOption = Annotated[
    list[str] | None, _columns("--score", "The score of each label or class. Default: P_LABEL.")
]
CohortOption = Annotated[
    list[str] | None, _columns("--cohort", "More columns, or for MODEL new patients.", "TABLE")
]
TimeOption = Annotated[str | None, typer.Option(metavar="COLUMN", help="For survival, the follow-up time.")]
EventOption = Annotated[
    str | None, typer.Option(metavar="COLUMN", help="For survival, whether the event happened.")
]
PermutationsOption = Annotated[int, typer.Option(help="Shuffles in each permutation test.")]
SeedOption = Annotated[int, typer.Option(help="Fixes every random draw.")]
SetOption = Annotated[
    list[str] | None, _columns("--set", "A threshold, such as gap=0.03, or ANALYSIS.NAME=VALUE.", "KEY=VALUE")
]


def _settings(pairs: list[str] | None, permutations: int, seed: int) -> dict[str, Any]:
    options = {"permutations": permutations, "seed": seed}
    changed = [f"{key}={value}" for key, value in options.items() if value != getattr(AuditSettings, key)]
    settings: dict[str, Any] = options | key_values([*changed, *(pairs or ())], "--set")
    for key in settings:
        if "." not in key and key not in vars(AuditSettings()):
            raise unknown_name("'audit' setting", key, vars(AuditSettings()))
    return settings


@app.command()
def audit(
    model: Annotated[
        str | None, typer.Argument(metavar="[MODEL]", help="NAME, NAME@VERSION or NAME@ALIAS.")
    ] = None,
    predictions: Annotated[
        str | None, typer.Option(metavar="TABLE", help="Audit this table in place of a model.")
    ] = None,
    label: LabelOption = None,
    score: ScoreOption = None,
    cohort: CohortOption = None,
    by: Annotated[
        list[str] | None, _columns("--by", "A possible confounder; TMB:10 cuts a number. Default: all.")
    ] = None,
    same_as: Annotated[
        list[str] | None, _columns("--same-as", "A near-synonym of the target, which decides nothing.")
    ] = None,
    site_column: SiteColumnOption = None,
    single_site: SingleSiteOption = False,
    one_slide_per_patient: OneSlideOption = False,
    fold_column: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="The test fold; {label} stands for each label.")
    ] = None,
    features: Annotated[
        str | None, typer.Option(metavar="NAME", help="The feature set of new patients.")
    ] = None,
    maf: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Count TMB from this MAF, without the target's gene.")
    ] = None,
    positive: PositiveOption = None,
    time: TimeOption = None,
    event: EventOption = None,
    permutations: PermutationsOption = AuditSettings.permutations,
    seed: SeedOption = 0,
    settings: SetOption = None,
    report: ReportOption = None,
    patient_column: PatientColumnOption = None,
    slide_column: SlideColumnOption = None,
    missing: MissingOption = None,
    skip_conflicts: SkipConflictsOption = False,
    project: ProjectOption = None,
    as_json: JsonOption = False,
) -> None:
    """Test a model, or any table of predictions, for confounding."""
    shared = {
        "cohort": cohort,
        "by": by,
        "same_as": same_as,
        "site_column": site_column,
        "single_site": single_site,
        "maf": maf,
        **_settings(settings, permutations, seed),
    }
    shared["table_options"] = hv.TableOptions(patient_column, slide_column, missing or (), skip_conflicts)
    columns: dict[str, Any] = {
        "label": label,
        "score": score,
        "fold_column": fold_column,
        "positive": positive,
        "time": time,
        "event": event,
    }
    if model and not predictions:
        if Path(model).suffix.lower() in (".csv", ".tsv", ".xlsx", ".parquet") and Path(model).is_file():
            raise hv.InputError(f"{model} is a table, not a model. Audit it with --predictions {model}.")
        if given := [name for name, value in columns.items() if value]:
            raise hv.InputError(f"A model knows its own columns. Leave out --{given[0].replace('_', '-')}.")
        result = hv.Project(project).audit(
            model, features=features, one_slide_per_patient=one_slide_per_patient, report=report, **shared
        )
    elif predictions and not model and not features:
        result = hv.audit(predictions, report=report or report_folder(project, "audit"), **(shared | columns))
    else:
        raise hv.InputError("Name either a MODEL, or a table with --predictions and without --features.")
    if as_json:
        keys = (
            "verdict signal joint report findings strata metrics tables sentences failures departures "
            "version version_verdict"
        )
        print_json({key: getattr(result, key) for key in keys.split()})
    else:
        print(result)


@app.command()
def compare(
    first: Annotated[str, typer.Argument(metavar="TABLE", help="The first model's predictions.")],
    second: Annotated[
        str | None, typer.Argument(metavar="[TABLE]", help="The second's, if in another table.")
    ] = None,
    label: LabelOption = None,
    score: ScoreOption = None,
    second_score: Annotated[list[str] | None, _columns("--second-score", "The second model's score.")] = None,
    cohort: Annotated[list[str] | None, _columns("--cohort", "A table of labels.", "TABLE")] = None,
    positive: PositiveOption = None,
    time: TimeOption = None,
    event: EventOption = None,
    seed: SeedOption = 0,
    patient_column: PatientColumnOption = None,
    slide_column: SlideColumnOption = None,
    missing: MissingOption = None,
    skip_conflicts: SkipConflictsOption = False,
    project: ProjectOption = None,
    as_json: JsonOption = False,
) -> None:
    """Compare two tables of predictions on the patients that they share."""
    result = hv.compare(
        first,
        second,
        label,
        score,
        second_score=second_score,
        cohort=cohort,
        positive=positive,
        time=time,
        event=event,
        table_options=hv.TableOptions(patient_column, slide_column, missing or (), skip_conflicts),
        seed=seed,
    )
    if as_json:
        print_json({"comparisons": result.table, "wilcoxon_p": result.wilcoxon_p})
    else:
        print_table(result.table.drop(columns=["bootstrap_low", "bootstrap_high"]))
        print(result.sentence)


@app.command()
def simulate(
    tables: Annotated[
        list[str] | None,
        typer.Argument(metavar="[COHORT]...", help="Tables with the label and the variable."),
    ] = None,
    label: Annotated[str | None, typer.Option(metavar="COLUMN", help="A binary label.")] = None,
    by: Annotated[str | None, typer.Option(metavar="COLUMN", help="The variable.")] = None,
    counts: Annotated[
        list[str] | None, _columns("--counts", "A stratum, in place of a cohort.", "NEGATIVES/POSITIVES")
    ] = None,
    scenario: Annotated[
        list[str] | None,
        _columns(
            "--scenario",
            "ideal, tied, shortcut, offset, offset-by-level, trained, trained-by-site or cause.",
            "NAME",
        ),
    ] = None,
    trials: Annotated[int, typer.Option(help="Audits for each scenario.")] = 300,
    positive: PositiveOption = None,
    time: TimeOption = None,
    event: EventOption = None,
    permutations: PermutationsOption = AuditSettings.permutations,
    seed: SeedOption = 0,
    settings: SetOption = None,
    patient_column: PatientColumnOption = None,
    slide_column: SlideColumnOption = None,
    missing: MissingOption = None,
    skip_conflicts: SkipConflictsOption = False,
    project: ProjectOption = None,
    as_json: JsonOption = False,
) -> None:
    """Measure the audit's false alarms and power on your own labels."""
    result = hv.simulate(
        tables,
        label,
        by,
        counts=counts or (),
        positive=positive,
        time=time,
        event=event,
        scenarios=scenario,
        trials=trials,
        table_options=hv.TableOptions(patient_column, slide_column, missing or (), skip_conflicts),
        **_settings(settings, permutations, seed),
    )
    if as_json:
        print_json({"verdicts": result.verdicts, "strata": result.strata})
    else:
        print_table(result.verdicts)
        print()
        print_table(result.strata, most_rows=40)
