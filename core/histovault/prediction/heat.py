"""Works out a slide's heatmap: attention, times each tile's own probability where the model has one."""

from __future__ import annotations

import base64
import itertools
import os
from dataclasses import dataclass
from html import escape
from pathlib import Path

import numpy as np
import pandas as pd

from histovault.cohort.cohort import Cohort
from histovault.errors import InputError, unknown_name
from histovault.prediction.inputs import Finder, Inputs, is_from
from histovault.prediction.scores import score_slides, slide_covariates, top_scores
from histovault.reports.heatmap import caption_of, write_geojson, write_overlay, write_tile_sheet
from histovault.slides.opening import open_slide
from histovault.slides.slide import Slide
from histovault.slides.sources import SlideFile, find_slides
from histovault.training.saved import SavedModel
from histovault_registry.version import Version
from histovault_stores.names import key_of


@dataclass(frozen=True, eq=False, kw_only=True)
class Heatmap:
    """Where a model looked on one slide.

    Attributes:
        model: `NAME@VERSION`.
        verdict: The version's verdict.
        slide: The slide's id.
        target: What the picture is about: the target, with its class.
        score: The slide's score, as `predict` gives it.
        spread: The standard deviation of the folds' scores.
        tiles: The tiles of the overlay: `x`, `y` and `side` in level-0 pixels, `attention` from 0 to 1,
            `probability` where the model judges single tiles, and their product `heat`.
        png: The overlay.
        sheet: The highest and lowest of the tiles that the score rests on.
        geojson: All of those tiles, for QuPath.
    """

    model: str
    verdict: str
    slide: str
    target: str
    score: float
    spread: float
    tiles: pd.DataFrame
    png: Path
    sheet: Path
    geojson: Path

    def __repr__(self) -> str:
        score = f"{self.score:.3f} ± {self.spread:.3f}"
        return (
            f"{self.slide}: {self.target} is {score} by {self.model} ({self.verdict})\n"
            f"Overlay: {self.png}\nHighest and lowest tiles: {self.sheet}\nFor QuPath: {self.geojson}"
        )

    def _repr_html_(self) -> str:
        picture = base64.b64encode(self.png.read_bytes()).decode()
        return f'<pre>{escape(repr(self))}</pre><img src="data:image/png;base64,{picture}" width="700">'


@dataclass(frozen=True)
class Subject:
    """One slide that a model can score.

    Attributes:
        version: The model's version.
        saved: The model.
        inputs: Holds the slide's features.
        file: Holds its pixels.
        cohort: Gives its patient's covariates, if the model takes any.
    """

    version: Version
    saved: SavedModel
    inputs: Inputs
    file: SlideFile
    cohort: Cohort | None


def locate(finder: Finder, slide: str | os.PathLike[str]) -> tuple[Inputs, SlideFile]:
    """A slide's features and its file, from either its path or its id."""
    if finder.saved.recipe.level == "slide":
        raise InputError("This model sees one vector for each slide, so it has no heatmap. Use one of tiles.")
    if Path(slide).expanduser().exists():
        files = find_slides(slide)
        if len(files) > 1:
            raise InputError(f"A heatmap is of one slide, and {slide} holds {len(files)}. Name one.")
        imported = finder.saved.recipe.unknowns_id is not None
        inputs = finder.stored([files[0].id]) if imported else finder.find(slide)
        _only_slide(inputs)
        return inputs, files[0]
    inputs = finder.find(slide)
    record = inputs.records[_only_slide(inputs)]
    file = SlideFile(str(slide), Path(record.source_path or ""))
    if record.imported_from or not record.source_path or not file.path.exists() or not is_from(record, file):
        raise InputError(
            f"The file of the slide '{slide}' is unknown, or has moved or changed. Name it by its path."
        )
    return inputs, file


def draw(subject: Subject, finer: Inputs | None, target: str | None, out: Path, mpp: float | None) -> Heatmap:
    """Write the three files. The score never comes from the `finer` tiles, which would change it."""
    version, saved, name = subject.version, subject.saved, subject.file.id
    scores, troubles = score_slides(saved, subject.inputs, subject.cohort)
    _only_slide(Inputs(subject.inputs.feature_set, subject.inputs.records, troubles))
    column, title = _choose_output(saved, scores, target)
    score, spread = (float(scores.loc[name, key]) for key in (column, f"{column}_spread"))
    caption = [
        f"{title}: {score:.3f} ± {spread:.3f}",
        f"{_whose(subject)} {version.judgement.summary()}.",
        *version.warnings,
    ]
    png, sheet, geojson = _files(out) if out.suffix.lower() == ".png" else _free_files(out, subject, caption)
    # The file is read at the pixel size that the features were made at.
    file = SlideFile(name, subject.file.path, subject.inputs.records[name].mpp or subject.file.mpp)
    with open_slide(file, mpp) as slide:
        own = _tiles(subject, subject.inputs, slide, column)
        shown = _tiles(subject, finer, slide, column) if finer else own
        scale = " × ".join(key for key in ("attention", "probability") if key in shown)
        png.parent.mkdir(parents=True, exist_ok=True)
        write_overlay(png, slide, shown, caption, scale)
        write_tile_sheet(sheet, slide, own, caption)
        write_geojson(geojson, own, slide.origin_px)
    return Heatmap(
        model=str(version),
        verdict=str(version.verdict),
        slide=name,
        target=title,
        score=score,
        spread=spread,
        tiles=shown,
        png=png,
        sheet=sheet,
        geojson=geojson,
    )


def _whose(subject: Subject) -> str:
    return f"Slide {subject.file.id}. {subject.version} is"


def _files(png: Path) -> tuple[Path, Path, Path]:
    return png, png.with_name(f"{png.stem}.tiles.png"), png.with_suffix(".geojson")


def _free_files(folder: Path, subject: Subject, caption: list[str]) -> tuple[Path, Path, Path]:
    """The first files that are not there yet, or that show this same score of this slide and version."""
    slide, version = subject.file.id, subject.version
    longer = f"{slide}.{key_of(version.name)}@{version.number}"
    stems = itertools.chain([slide, longer], (f"{longer}.{number}" for number in itertools.count(2)))
    return next(
        files
        for files in (_files(folder / f"{stem}.png") for stem in stems)
        if not any(map(os.path.lexists, files))
        or caption_of(files[0]).startswith(f"{caption[0]}\n{_whose(subject)}")
    )


def _choose_output(saved: SavedModel, scores: pd.DataFrame, asked: str | None) -> tuple[str, str]:
    """The score column and its title: the first target's, or that of the target or class asked for."""
    choices: dict[str, tuple[str, str]] = {}
    for target in saved.targets:
        if target.task == "multiclass":
            for label, column in zip(target.classes, target.score_columns, strict=True):
                choices[f"{target.name}={label}"] = column, f"P({target.name} = {label})"
            choices[target.name] = choices[f"{target.name}={top_scores(target, scores)['class'].iloc[0]}"]
        else:
            title = (
                f"P({target.name} = {target.positive})" if target.task == "binary" else "Log relative hazard"
            )
            choices[target.name] = target.score_columns[0], title
    if asked is not None and asked not in choices:
        raise unknown_name("target", asked, choices)
    return choices[asked or saved.targets[0].name]


def _tiles(subject: Subject, inputs: Inputs, slide: Slide, column: str) -> pd.DataFrame:
    name, saved = _only_slide(inputs), subject.saved
    record, bag = inputs.records[name], inputs.feature_set.read(name)
    inputs.check_unchanged()
    side = record.tile_level0_px or (saved.recipe.tile_um or 0) / slide.mpp
    if bag.x is None or bag.y is None or not side:
        raise InputError(
            f"The features of '{name}' do not say where their tiles lie or how large they are. "
            "Import files that have coordinates, with the tile's size, or embed the slide."
        )
    to_px = 1 / slide.mpp if record.coordinate_unit == "um" else 1
    shift = side / 2 if record.centred else 0
    tiles = pd.DataFrame({"x": bag.x * to_px - shift, "y": bag.y * to_px - shift, "side": side})
    tiles = tiles.round().astype(int)
    if tiles["x"].max() >= slide.width_px or tiles["y"].max() >= slide.height_px:
        raise InputError(
            f"The stored tiles of '{name}' reach beyond {subject.file.path}. Name the right file."
        )
    covariates = slide_covariates(subject.cohort, [name])
    explanation = saved.explain(
        bag, None if covariates is None else covariates.iloc[0].to_dict(), record.um_per_coordinate
    )
    output = list(saved.score_columns).index(column)
    measures = {
        key: values if values.ndim == 1 else values[:, output]
        for key, values in (
            ("attention", explanation.attention),
            ("probability", explanation.tile_probabilities),
        )
        if values is not None
    }
    if not measures:
        raise InputError(
            f"{subject.version} ({saved.aggregator}) does not score single tiles, so it has no heatmap. "
            "Train with an aggregator that does, such as abmil or clam."
        )
    return tiles.assign(**measures, heat=np.prod(list(measures.values()), axis=0))


def _only_slide(inputs: Inputs) -> str:
    """The id of the one slide, which must have features."""
    for slide, (status, reason) in inputs.troubles.items():
        raise InputError(f"The slide '{slide}' has no heatmap ({status}). {reason}")
    return inputs.slides[0]
