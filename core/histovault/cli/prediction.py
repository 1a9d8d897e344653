"""The predict and heatmap commands."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from histovault import Project
from histovault.cli.common import (
    SOME_FAILED,
    JsonOption,
    ProjectOption,
    SchedulerOption,
    key_values,
    print_json,
    print_table,
)
from histovault.cli.embedding import (
    DeviceOption,
    KeepBlurredOption,
    SlideMppOption,
    TrustOption,
    WeightsOption,
    WorkersOption,
)
from histovault.cli.models import MOST_ROWS, ModelArgument, filled_columns, write_csv
from histovault.cli.table_options import (
    MissingOption,
    PatientColumnOption,
    SkipConflictsOption,
    SlideColumnOption,
)
from histovault.cohort.options import TableOptions

app = typer.Typer()

FeaturesOption = Annotated[
    str | None, Option(metavar="NAME", help="The feature set that has the slides, or is to keep them.")
]
CohortOption = Annotated[
    list[Path] | None,
    Option(metavar="TABLE", help="Each slide's patient, and any covariates. May be repeated."),
]
TissueSetOption = Annotated[
    list[str] | None, Option(metavar="KEY=VALUE", help="A path that the recipe's tissue finder needs.")
]
SHOWN = (
    "slide",
    "patient",
    "slides",
    "target",
    "class",
    "score",
    "spread",
    "verdict",
    "trained_on",
    "status",
    "reason",
)


@app.command()
def predict(
    context: typer.Context,
    model: ModelArgument,
    slides: Annotated[
        list[str] | None, Argument(help="Files, folders, a table of paths, or the ids of stored slides.")
    ] = None,
    features: FeaturesOption = None,
    cohort: CohortOption = None,
    csv: Annotated[
        Path | None, Option(metavar="FILE", help="Write the scores here; the patients' go beside it.")
    ] = None,
    slide_mpp: SlideMppOption = None,
    weights: WeightsOption = None,
    trust_remote_code: TrustOption = False,
    tissue_set: TissueSetOption = None,
    keep_blurred: KeepBlurredOption = False,
    workers: WorkersOption = None,
    scheduler: SchedulerOption = None,
    device: DeviceOption = "auto",
    patient_column: PatientColumnOption = None,
    slide_column: SlideColumnOption = None,
    missing: MissingOption = None,
    skip_conflicts: SkipConflictsOption = False,
    project: ProjectOption = None,
    as_json: JsonOption = False,
) -> None:
    """Score slides, and with --cohort their patients, by a version's fold ensemble."""
    result = Project(project).predict(model, slides or None, **_shared(context.params))
    if as_json:
        facts = {
            "model": result.model,
            "verdict": result.verdict,
            "signal": result.signal,
            "warnings": result.warnings,
        }
        print_json({**facts, "predictions": result.slides, "patients": result.patients})
    else:
        for table in (result.slides, result.patients):
            troubled = table["status"] != "scored"
            idle = [*["status"] * (not troubled.any()), *["trained_on"] * (not table["trained_on"].any())]
            shown = table.loc[troubled.sort_values(ascending=False, kind="stable").index]
            if len(shown):
                # Beside a low score, a heading `class` would read as the model's call.
                shown = shown.filter(SHOWN).drop(columns=idle).rename(columns={"class": "probability_of"})
                print_table(filled_columns(shown), MOST_ROWS)
                print()
        print(f"{result.model} is {result.summary}.")
    write_csv(result.slides, csv)
    if csv and cohort:
        write_csv(result.patients, csv.with_name(f"{csv.stem}.patients{csv.suffix}"))
    if any((table["status"] != "scored").any() for table in (result.slides, result.patients)):
        raise typer.Exit(SOME_FAILED)


@app.command()
def heatmap(
    context: typer.Context,
    model: ModelArgument,
    slide: Annotated[str, Argument(help="A slide file, or the id of a stored slide.")],
    out: Annotated[
        Path | None, Option(help="A folder, or a name that ends in .png. Default: inside the project.")
    ] = None,
    overlap: Annotated[float, Option(help="Draw on tiles that overlap by this share, such as 0.85.")] = 0,
    target: Annotated[str | None, Option(help="One of several targets, or a class as TARGET=CLASS.")] = None,
    features: FeaturesOption = None,
    cohort: CohortOption = None,
    slide_mpp: SlideMppOption = None,
    weights: WeightsOption = None,
    trust_remote_code: TrustOption = False,
    tissue_set: TissueSetOption = None,
    keep_blurred: KeepBlurredOption = False,
    workers: WorkersOption = None,
    scheduler: SchedulerOption = None,
    device: DeviceOption = "auto",
    patient_column: PatientColumnOption = None,
    slide_column: SlideColumnOption = None,
    missing: MissingOption = None,
    skip_conflicts: SkipConflictsOption = False,
    project: ProjectOption = None,
    as_json: JsonOption = False,
) -> None:
    """Draw where a version looks on a slide: an overlay, its highest and lowest tiles, and GeoJSON."""
    result = Project(project).heatmap(
        model, slide, out=out, overlap=overlap, target=target, **_shared(context.params)
    )
    if as_json:
        print_json({**vars(result), "tiles": len(result.tiles)})
    else:
        print(result)


def _shared(given: dict[str, Any]) -> dict[str, Any]:
    """The arguments that both commands pass on."""
    passed = ("features", "slide_mpp", "weights", "trust_remote_code", "workers", "scheduler", "device")
    return {
        **{name: given[name] for name in passed},
        "keep_blurred": given["keep_blurred"],
        "cohort": list(given["cohort"] or ()) or None,
        "tissue_settings": key_values(given["tissue_set"], "--tissue-set"),
        "table_options": TableOptions(
            given["patient_column"], given["slide_column"], given["missing"], given["skip_conflicts"]
        ),
    }
