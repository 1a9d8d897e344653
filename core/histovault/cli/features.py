"""The import, export and features commands."""

from pathlib import Path
from typing import Annotated

import typer

from histovault.cli.common import (
    SOME_FAILED,
    JsonOption,
    ProjectOption,
    print_json,
    print_table,
    report_slides,
)
from histovault.project.facade import Project

app = typer.Typer()
sets = typer.Typer(no_args_is_help=True, help="List, show, verify and remove feature sets.")
app.add_typer(sets, name="features")

SetName = Annotated[str, typer.Argument(metavar="NAME", help="The feature set.")]
SlideMppOption = Annotated[
    float | None, typer.Option(help="Microns per level-0 pixel, where it is not known.")
]
SHOWN_SLIDES = 40


@app.command("import")
def import_features(
    files: Annotated[
        list[Path], typer.Argument(help="Feature files, folders of them, or tables of vectors.")
    ],
    features: Annotated[str, typer.Option(metavar="NAME", help="The feature set to make or extend.")],
    encoder: Annotated[
        str | None, typer.Option(metavar="NAME", help="The encoder, if files lack it.")
    ] = None,
    tile_px: Annotated[
        int | None, typer.Option(help="The side of a tile in pixels, if files lack it.")
    ] = None,
    mpp: Annotated[float | None, typer.Option(help="The microns per pixel of the tiles.")] = None,
    slide_mpp: SlideMppOption = None,
    same_recipe_as: Annotated[
        str | None, typer.Option(metavar="NAME", help="Your word that they were made like this set.")
    ] = None,
    workers: Annotated[int | None, typer.Option(min=1, help="Slides to work on at once.")] = None,
    project: ProjectOption = None,
    as_json: JsonOption = False,
) -> None:
    """Import features from TRIDENT, CLAM, STAMP, slide2vec, Slideflow, arrays or tables."""
    slides = Project(project).import_features(
        files,
        features,
        encoder=encoder,
        tile_px=tile_px,
        mpp=mpp,
        slide_mpp=slide_mpp,
        same_recipe_as=same_recipe_as,
        workers=workers,
    )
    report_slides(features, slides, as_json)


@app.command("export")
def export_features(
    name: SetName,
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Where the files go.")],
    layout: Annotated[
        str, typer.Option("--format", metavar="trident|clam|stamp", help="Whose files to write.")
    ],
    slide_mpp: SlideMppOption = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace files that are there.")] = False,
    extractor: Annotated[
        str | None, typer.Option(metavar="NAME", help="Your word that they are this STAMP extractor's.")
    ] = None,
    project: ProjectOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write a feature set as TRIDENT, CLAM or STAMP files."""
    slides = Project(project).export_features(
        name, folder, layout, slide_mpp=slide_mpp, overwrite=overwrite, extractor=extractor
    )
    report_slides(name, slides, as_json)


@sets.command("list")
def list_sets(project: ProjectOption = None, as_json: JsonOption = False) -> None:
    """List the feature sets."""
    table = Project(project).feature_sets()
    if as_json:
        print_json({"features": table})
    elif table.empty:
        print("There are no feature sets. Make one with `histovault embed` or `histovault import`.")
    else:
        print_table(table.dropna(axis="columns", how="all"))
    if table["problem"].notna().any() or table["damaged"].any() or table["stale"].any():
        raise typer.Exit(SOME_FAILED)


@sets.command()
def show(
    name: SetName,
    slide: Annotated[list[str] | None, typer.Option(metavar="ID", help="Show only this slide.")] = None,
    sheet: Annotated[bool, typer.Option(help="Write a contact sheet of the masks and tile grids.")] = True,
    project: ProjectOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show a set's recipe and slides, and write a contact sheet."""
    vault = Project(project)
    feature_set = vault.features(name)
    slides = feature_set.table(slide or None)
    recipe = {fact: value for fact, value in feature_set.recipe.to_dict().items() if fact != "probe"}
    drawable = slides["has_coordinates"].any() or slides["mask_downsample"].notna().any()
    contact_sheet = vault.contact_sheet(name, slides=slide or None) if sheet and drawable else None
    if as_json:
        facts = {"features": name, "location": feature_set.backend.url, "recipe": recipe}
        print_json({**facts, "contact_sheet": contact_sheet, "slides": slides})
    else:
        print(f"Feature set '{name}': {len(slides):,} slides, {slides['tiles'].sum():,} tiles")
        print(f"in {feature_set.backend.url}\n")
        del recipe["unknowns_id"]
        print_table([{"recipe": fact, "": _in_words(value)} for fact, value in recipe.items()])
        print()
        slides["reason"] = (
            slides[["damage", "stale", "reason"]].astype(object).bfill(axis="columns")["damage"]
        )
        troubled_first = slides.sort_values("status", kind="stable")
        shown = troubled_first[["slide", "status", "tiles", "mpp", "dtype", "reason"]]
        print_table(shown.dropna(axis="columns", how="all"), most_rows=SHOWN_SLIDES)
        if contact_sheet:
            print(f"\nContact sheet: {contact_sheet}")
    if slides["status"].isin(["damaged", "stale"]).any():
        raise typer.Exit(SOME_FAILED)


@sets.command()
def verify(name: SetName, project: ProjectOption = None, as_json: JsonOption = False) -> None:
    """Read every byte of a set, and name the damaged and stale slides."""
    slides = Project(project).verify_features(name)
    damaged, stale = (slides["slide"][slides["status"] == status] for status in ("damaged", "stale"))
    unusable = slides[slides["status"].isin(["damaged", "stale"])]
    if as_json:
        print_json({"features": name, "damaged": damaged, "stale": stale, "slides": slides})
    else:
        print_table(unusable[["slide", "reason"]], most_rows=200)
        counts = f"{len(slides) - len(unusable):,} whole, {len(damaged):,} damaged"
        print(f"Feature set '{name}': {counts}{f', {len(stale):,} stale' if len(stale) else ''}.")
    if len(unusable):
        raise typer.Exit(SOME_FAILED)


@sets.command()
def remove(
    name: SetName,
    slide: Annotated[list[str] | None, typer.Option(metavar="ID", help="Remove only this slide.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Remove it even if a model uses it.")] = False,
    project: ProjectOption = None,
    as_json: JsonOption = False,
) -> None:
    """Delete a feature set, or slides of it."""
    Project(project).remove_features(name, slides=slide or None, force=force)
    if as_json:
        print_json({"features": name, "removed": slide or "all"})
    else:
        print(f"Removed {', '.join(slide)} from '{name}'." if slide else f"Removed the feature set '{name}'.")


def _in_words(value: object) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{name}={item}" for name, item in value.items())
    return "unknown" if value is None else str(value)
