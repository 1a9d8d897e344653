"""The aggregate command."""

from pathlib import Path
from typing import Annotated

import typer

from histovault.cli.common import JsonOption, ProjectOption, key_values, report_slides
from histovault.cli.embedding import DeviceOption
from histovault.project.facade import Project

app = typer.Typer()


@app.command()
def aggregate(
    tiles: Annotated[str, typer.Argument(help="The feature set of tiles.")],
    features: Annotated[str | None, typer.Option(metavar="NAME", help="The name of the new set.")] = None,
    model: Annotated[str | None, typer.Option("--model", help="A registered model.")] = None,
    aggregator: Annotated[
        str | None, typer.Option(metavar="NAME", help="Instead of a model: titan, or chief with --weights.")
    ] = None,
    weights: Annotated[
        Path | None, typer.Option(exists=True, help="A published checkpoint, or a slide encoder's folder.")
    ] = None,
    settings: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="One of the aggregator's settings.")
    ] = None,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Let the slide encoder run its publisher's code.")
    ] = False,
    device: DeviceOption = "auto",
    project: ProjectOption = None,
    as_json: JsonOption = False,
) -> None:
    """Store a model's slide embeddings as a feature set with one vector for each slide."""
    slides = Project(project).aggregate(
        tiles,
        features=features,
        model=model,
        aggregator=aggregator,
        weights=weights,
        settings=key_values(settings, "--set"),
        trust_remote_code=trust_remote_code,
        device=device,
    )
    report_slides(slides.attrs["features"], slides, as_json)
