"""The train command."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Any

import typer

from histovault.cli.common import (
    JsonOption,
    ProjectOption,
    SchedulerOption,
    key_values,
    print_json,
    print_table,
)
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
from histovault.cohort.options import TableOptions
from histovault.project.facade import Project

if TYPE_CHECKING:
    import pandas as pd

app = typer.Typer()
MOST_PRINTED_COLUMNS = 14


def _option(metavar: str, text: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=text)


@app.command()
def train(
    cohort: Annotated[
        list[str], typer.Argument(help="Tables of patients, slides and labels. Several are joined.")
    ],
    features: Annotated[str, _option("NAME", "The feature set.")],
    target: Annotated[list[str] | None, _option("COLUMN", "What to predict. Repeat it for a sweep.")] = None,
    aggregator: Annotated[list[str] | None, _option("NAME", "Default: blend. Repeat it for a sweep.")] = None,
    model: Annotated[
        str | None, _option("NAME", "The name to register under. Default: the target's.")
    ] = None,
    time: Annotated[str | None, _option("COLUMN", "Survival times.")] = None,
    event: Annotated[str | None, _option("COLUMN", "Whether the event happened.")] = None,
    positive: PositiveOption = None,
    joint: Annotated[bool, typer.Option("--joint", help="One model for all targets.")] = False,
    folds: Annotated[int | None, _option("N", "Folds to draw, stratified by patient. Default: 4.")] = None,
    fold_column: Annotated[str | None, _option("COLUMN", "Your own folds.")] = None,
    splits: Annotated[str | None, _option("FILE", "A Patho-Bench split file.")] = None,
    hold_out: Annotated[
        str | None, _option("COLUMN", "Keep each of its groups, such as sites, in one fold.")
    ] = None,
    where: Annotated[
        str | None, _option("EXPR", "Only these patients: \"grade == 'G3' and age > 50\".")
    ] = None,
    per: Annotated[str | None, _option("COLUMN", "Also train a model for each level, and compare.")] = None,
    adjust_for: Annotated[
        list[str] | None, _option("COLUMN", "Train not to lean on this confounder.")
    ] = None,
    init: Annotated[
        str | None, _option("MODEL|FILE", "Start from a registered model or a checkpoint.")
    ] = None,
    covariate: Annotated[
        list[str] | None, _option("NAME=COLUMN", "An input's column, or its one value.")
    ] = None,
    settings: Annotated[
        list[str] | None, _option("KEY=VALUE", "An aggregator's or trainer's setting.", "--set")
    ] = None,
    seed: Annotated[int, _option("N", "Of the folds and the training.")] = 0,
    audit: Annotated[bool, typer.Option(help="Audit each new version.")] = True,
    same_as: Annotated[
        list[str] | None, _option("COLUMN", "For the audit: a near-synonym of the target.")
    ] = None,
    site_column: SiteColumnOption = None,
    single_site: SingleSiteOption = False,
    one_slide_per_patient: OneSlideOption = False,
    workers: Annotated[int | None, _option("N", "Folds at once on this machine.")] = None,
    scheduler: SchedulerOption = None,
    cache_gb: Annotated[
        float | None, _option("GB", "Memory for features; the rest streams. Default: 1.5.")
    ] = None,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Let a slide encoder run its publisher's code.")
    ] = False,
    patient_column: PatientColumnOption = None,
    slide_column: SlideColumnOption = None,
    missing: MissingOption = None,
    skip_conflicts: SkipConflictsOption = False,
    project: ProjectOption = None,
    as_json: JsonOption = False,
) -> None:
    """Cross-validate a model by patient, register it, and audit it."""
    result = Project(project, scheduler=scheduler).train(
        cohort,
        features=features,
        target=target,
        aggregator=aggregator,
        model=model,
        time=time,
        event=event,
        positive=positive,
        joint=joint,
        folds=folds,
        fold_column=fold_column,
        splits=splits,
        hold_out=hold_out,
        where=where,
        per=per,
        adjust_for=adjust_for,
        init=init,
        covariates=key_values(covariate, "--covariate"),
        settings=key_values(settings, "--set"),
        seed=seed,
        audit=audit,
        same_as=same_as,
        site_column=site_column,
        single_site=single_site,
        one_slide_per_patient=one_slide_per_patient,
        workers=workers,
        cache_gb=cache_gb,
        trust_remote_code=trust_remote_code,
        table_options=TableOptions(patient_column, slide_column, missing or (), skip_conflicts),
    )
    if as_json:
        models = [_document(one) for one in result.models]
        print_json({**models[0], "models": models, "strata": result.strata})
        return
    if len(result.models) == 1:
        print(f"{result.model}@{result.version} is {result.summary}.\n")
    print_table(result.table.dropna(axis=1, how="all"))
    print(
        "The first figure is the mean over the folds. `pooled` ranks all patients together,\n"
        "as the audit does and as one threshold for everyone would."
    )
    if len(result.strata):
        _print_titled("Each stratum's own model against the pooled one", result.strata)
    if len(result.models) == 1:
        for title, table in result.details.items():
            if table.shape[1] <= MOST_PRINTED_COLUMNS:
                _print_titled(title, table)
        if result.audit is not None:
            print(f"\n{result.audit}")


def _print_titled(title: str, table: pd.DataFrame) -> None:
    print(f"\n{title}")
    print_table(table, most_rows=40)


def _document(trained: Any) -> dict[str, Any]:
    facts = trained.saved.facts
    return {
        "model": trained.model,
        "version": trained.version,
        "aggregator": trained.aggregator,
        "metrics": trained.metrics,
        "targets": facts["targets"],
        "details": trained.details,
        "lost": trained.lost,
        "pretraining_overlap": facts["pretraining_overlap"],
        "cautions": facts["cautions"],
        "verdict": trained.verdict,
        "signal": trained.signal,
        "report": None if trained.audit is None else trained.audit.report,
    }
