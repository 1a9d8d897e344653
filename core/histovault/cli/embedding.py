"""The embed command."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from histovault import Project
from histovault.cli.common import JsonOption, ProjectOption, SchedulerOption, key_values, report_slides

app = typer.Typer()

SlideMppOption = Annotated[float | None, Option(help="The pixel size of slides that state no plausible one.")]
WeightsOption = Annotated[Path | None, Option(help="Load the encoder's weights from this file or folder.")]
TrustOption = Annotated[bool, Option("--trust-remote-code", help="Let the encoder run its publisher's code.")]
DeviceOption = Annotated[str, Option(help="auto, cpu or cuda.")]
KeepBlurredOption = Annotated[bool, Option("--keep-blurred", help="Use slides that are mostly out of focus.")]
WorkersOption = Annotated[int | None, Option(help="Local worker processes; 0 works in this one.")]


@app.command()
def embed(
    context: typer.Context,
    slides: Annotated[list[Path], Argument(help="Files, folders, or a table with a `path` column.")],
    encoder: Annotated[
        str | None,
        Option(help="A name from `plugins list`, or timm:NAME. Default: the set's own, else resnet50."),
    ] = None,
    features: Annotated[
        str | None, Option(help="The feature set to make or extend. Default: the encoder's name.")
    ] = None,
    mpp: Annotated[float | None, Option(help="Micrometres per tile pixel. Default: the encoder's.")] = None,
    tile_px: Annotated[int | None, Option(help="The side of a tile. Default: the encoder's.")] = None,
    overlap: Annotated[
        float | None, Option(help="The share of a tile that its neighbour covers too.")
    ] = None,
    stride_px: Annotated[int | None, Option(help="The distance between tiles, instead of --overlap.")] = None,
    min_tissue: Annotated[
        float | None, Option(help="The share of a tile that must be tissue. Default: 0.4.")
    ] = None,
    tissue: Annotated[str | None, Option(help="The tissue finder. Default: otsu.")] = None,
    tissue_set: Annotated[
        list[str] | None, Option(metavar="KEY=VALUE", help="A setting of the tissue finder.")
    ] = None,
    slide_mpp: SlideMppOption = None,
    weights: WeightsOption = None,
    trust_remote_code: TrustOption = False,
    replace: Annotated[
        bool, Option("--replace", help="Overwrite stored slides that came from other files.")
    ] = False,
    keep_blurred: KeepBlurredOption = False,
    workers: WorkersOption = None,
    scheduler: SchedulerOption = None,
    shard: Annotated[str | None, Option(metavar="I/N", help="Do one of N parts, for a job array.")] = None,
    device: DeviceOption = "auto",
    precision: Annotated[str, Option(help="auto or float32.")] = "auto",
    batch: Annotated[int | None, Option(help="Tiles in one pass. Default: 4, and 64 on a GPU.")] = None,
    read_timeout: Annotated[
        float, Option(metavar="SECONDS", help="Fail a slide whose read makes no progress for so long.")
    ] = 120,
    project: ProjectOption = None,
    as_json: JsonOption = False,
) -> None:
    """Turn slides into tile embeddings. Run it again to go on where it stopped."""
    own = ("slides", "tissue_set", "project", "as_json")
    settings = {name: value for name, value in context.params.items() if name not in own}
    table = Project(project).embed(slides, tissue_settings=key_values(tissue_set, "--tissue-set"), **settings)
    report_slides(table.attrs["features"], table, as_json)
