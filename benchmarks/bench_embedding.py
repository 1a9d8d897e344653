"""Embedding, beside the pipeline that other tools ship: OpenSlide, PIL, float32 and batches of 32.

Ours is `Project.embed` of three slides on a worker process, from files to store, less loading the encoder.
The baseline is given the coordinates and stores nothing.
Name a Python that has LazySlide in `LAZYSLIDE_PYTHON` to time that too.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import openslide
import torch
from PIL import Image
from torchvision import transforms

from harness import QUICK, Row, best_seconds, main
from histovault import Project
from histovault.cluster import connect
from histovault.embedding.dispatch import SLIDES_PER_WORKER
from histovault.embedding.engine import resize
from histovault.embedding.job import local_workers
from histovault.embedding.method import Method, settle
from histovault.embedding.settings import EmbedSettings
from histovault.hardware import core_count
from histovault.plugin import EncoderRequest
from histovault.plugin.catalogue import Catalogue
from histovault.slides.grid import lay_grid
from histovault.slides.opening import open_slide
from histovault_plugins.encoders.networks import untrained
from slide_files import Scan

SCANS = [
    Scan(0.25, 240, "JPEG"),
    Scan(0.499, 256, "RGB JPEG"),
    Scan(0.29, 512, "JPEG"),
    Scan(0.25, 256, "JPEG 2000"),
]
SIDE_UM = 600 if QUICK else 3500
# The baseline's rate does not depend on how many tiles it does.
BASELINE_TILES = 8 if QUICK else 128
SLIDES = 3
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class UsualTiles(torch.utils.data.Dataset):
    """Tiles as other tools read them."""

    def __init__(self, path: Path, method: Method) -> None:
        with open_slide(path) as slide:
            self.grid = lay_grid(slide, method.finder.find(slide, method.finder_settings), method.tiling)
        self.slide, self.how = openslide.OpenSlide(path), method.encoder.preprocessing
        self.scale = transforms.Compose(
            [transforms.ToTensor(), transforms.Normalize(self.how.mean, self.how.std)]
        )

    def __len__(self) -> int:
        return len(self.grid.boxes)

    def picture(self, row: int) -> Image.Image:
        corner, size = (int(self.grid.x[row]), int(self.grid.y[row])), self.grid.boxes[row][2:]
        region = self.slide.read_region(corner, self.grid.level, size).convert("RGB")
        return region.resize((self.how.input_px,) * 2, Image.Resampling[self.how.interpolation.upper()])

    def __getitem__(self, row: int) -> torch.Tensor:
        return self.scale(self.picture(row))


def usual_pipeline(path: Path, method: Method, most_tiles: int) -> tuple[float, torch.Tensor]:
    """Tiles a second, and the vectors."""
    torch.set_num_threads(core_count())
    module, tiles = (
        method.encoder.build(EncoderRequest(method.weights)).eval().to(DEVICE),
        UsualTiles(path, method),
    )
    first = torch.utils.data.Subset(tiles, range(min(most_tiles, len(tiles))))
    loader = torch.utils.data.DataLoader(
        first, batch_size=32, num_workers=0 if DEVICE == "cpu" else core_count()
    )
    with torch.inference_mode():
        module(torch.stack([tiles[0]] * (2 if QUICK else 32)).to(DEVICE))
        started_s = time.perf_counter()
        vectors = torch.cat([module(batch.to(DEVICE)).cpu() for batch in loader])
    return len(vectors) / (time.perf_counter() - started_s), vectors


def ours(path: Path, method: Method, precision: str = "auto") -> tuple[float, torch.Tensor, str]:
    """Tiles a second, the vectors, and the precision used."""
    workers = local_workers(EmbedSettings(), 1)
    with connect(None, workers, SLIDES_PER_WORKER) as client, tempfile.TemporaryDirectory() as folder:
        for name in [path.name, *(f"copy-{number}.svs" for number in range(1, SLIDES))]:
            Path(folder, name).symlink_to(path)
        project = Project(folder, scheduler=client)
        embed = partial(
            project.embed, folder, encoder=method.encoder, weights=method.weights, precision=precision
        )
        embed(features="warm", shard="0/999999")  # imports torch, and embeds nothing
        whole_s = best_seconds(partial(embed, features="f"), 1)
        loading_s = best_seconds(partial(embed, features="f"), 2)
        bag, record = project.features("f").read(path.stem), project.features("f").record(path.stem)
    return SLIDES * len(bag) / (whole_s - loading_s), torch.tensor(bag.features).float(), record.precision


def compare(
    path: Path, method: Method, work: str, precisions: tuple[str, ...] = ("auto",), every_tile: bool = False
) -> Iterator[Row]:
    usual_rate, expected = usual_pipeline(path, method, sys.maxsize if every_tile else BASELINE_TILES)
    for precision in precisions:
        rate, vectors, used = ours(path, method, precision)
        cosine = torch.cosine_similarity(vectors[: len(expected)], expected).min()
        yield Row(
            f"{work}, {used}; least cosine {cosine:.4f} over {len(expected)} tiles",
            f"{rate:.0f} tiles/s",
            f"usual pipeline, {usual_rate:.1f}",
            rate / usual_rate,
        )


def reading(path: Path, method: Method, scan: Scan) -> Row:
    torch.set_num_threads(1)
    tiles = UsualTiles(path, method)

    def directly() -> None:
        with open_slide(path) as slide:
            read = slide.decoder.plan(tiles.grid.level, tiles.grid.boxes)
            for box in tiles.grid.boxes:
                resize(read(box), tiles.how, method.tiling.tile_px)

    def through_openslide() -> None:
        tiles.slide = openslide.OpenSlide(path)
        for row in range(len(tiles)):
            tiles.picture(row)

    rate, usual_rate = (len(tiles) / best_seconds(work, 2) for work in (directly, through_openslide))
    return Row(
        f"Reading on one core, {scan}",
        f"{rate:,.0f} tiles/s",
        f"OpenSlide and PIL, {usual_rate:.0f}",
        rate / usual_rate,
    )


def against_lazyslide(path: Path, method: Method, python: str) -> Iterator[Row]:
    script = Path(__file__).with_name("peer_lazyslide.py")
    printed = subprocess.run([python, script, path], check=True, stdout=subprocess.PIPE).stdout
    rate, _, _ = ours(path, method)
    for name, peer_rate in json.loads(printed.splitlines()[-1]).items():
        yield Row(
            f"Embed, `resnet50`, {SCANS[0]}",
            f"{rate:.0f} tiles/s",
            f"{name}, {peer_rate:.1f}",
            rate / peer_rate,
        )


def on_a_gpu(path: Path, method: Method) -> Iterator[Row]:
    yield from compare(path, method, "Embed, ViT-L with random weights", every_tile=True)
    module = untrained(method.encoder.build).eval().half().cuda()
    batch = torch.randn(64, 3, 224, 224).half().cuda()
    with torch.inference_mode():
        bare_rate = 64 * 10 / best_seconds(lambda: [module(batch) for _ in range(10)][-1].cpu())
    rate, _, _ = ours(path, method)
    yield Row("Embed, ViT-L", f"{rate:.0f} tiles/s", f"the bare model, {bare_rate:.0f}", rate / bare_rate)


def run(scratch: Path) -> Iterator[Row]:
    def method_of(encoder: str, random_weights: bool = False, **settings: float) -> Method:
        method = settle(Catalogue(), encoder, EmbedSettings(**settings), None)
        if not random_weights:
            return method
        torch.manual_seed(0)
        torch.save(untrained(method.encoder.build).state_dict(), scratch / "weights.pt")
        return replace(method, weights=scratch / "weights.pt")

    resnet = method_of("resnet50")
    paths = [scan.write(scratch / f"{number}.svs", SIDE_UM, number) for number, scan in enumerate(SCANS)]
    for scan, path in zip(SCANS, paths, strict=True):
        yield reading(path, resnet, scan)
    yield from compare(
        paths[0], resnet, f"Embed, `resnet50`, {SCANS[0]}", ("auto", "float32"), every_tile=True
    )
    for scan, path in zip(SCANS[1:], paths[1:], strict=True):
        yield from compare(path, resnet, f"Embed, `resnet50`, {scan}")
    yield from compare(
        paths[0], method_of("dinov2-small"), f"Embed, `dinov2-small`, {SCANS[0]}", every_tile=True
    )
    yield from compare(
        paths[1], method_of("ctranspath", True), f"Embed, `ctranspath` with random weights, {SCANS[1]}"
    )
    if python := os.environ.get("LAZYSLIDE_PYTHON"):
        yield from against_lazyslide(paths[0], resnet, python)
    if DEVICE == "cuda":
        yield from on_a_gpu(SCANS[1].write(scratch / "gpu.svs", 4 * SIDE_UM), method_of("uni", True))


if __name__ == "__main__":
    main(run)
