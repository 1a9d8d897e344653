"""Reading, listing and importing features, against the HDF5 files that TRIDENT writes."""

import os
import subprocess
import sys
from collections.abc import Iterator
from itertools import count
from pathlib import Path

import h5py
import numpy as np
import torch

import histovault as hv
from harness import QUICK, Row, best_seconds, main

TILES, WIDTH = (500, 64) if QUICK else (8_000, 1_024)
LARGE_BAGS, SMALL_BAGS = (2, 50) if QUICK else (16, 10_000)


def write_trident(path: Path, features: np.ndarray) -> None:
    """TRIDENT's layout: float32, with one chunk for each tile."""
    coords = np.arange(2 * len(features)).reshape(-1, 2) * 256
    with h5py.File(path, "w") as file:
        for name, values in (("features", features), ("coords", coords)):
            file.create_dataset(
                name, data=values, chunks=(1, values.shape[1]), maxshape=(None, values.shape[1])
            )
        file["features"].attrs["encoder"] = "resnet50"


def read_hdf5(path: Path) -> tuple[np.ndarray, np.ndarray]:
    with h5py.File(path) as file:
        return file["features"][:], file["coords"][:]


def forget(folder: Path) -> None:
    """Drop files from the page cache, where a lab's old features would not be."""
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def large_bags(scratch: Path, project: hv.Project) -> Iterator[Row]:
    rng, names = np.random.default_rng(0), (f"large{number}" for number in count())
    layouts = {
        "TRIDENT": (".h5", write_trident, read_hdf5),
        "CLAM .pt": (".pt", lambda path, values: torch.save(torch.from_numpy(values), path), torch.load),
    }
    for tool, (suffix, write, read) in layouts.items():
        folder = scratch / suffix[1:]
        folder.mkdir()
        for number in range(LARGE_BAGS):
            write(folder / f"{number}{suffix}", rng.standard_normal((TILES, WIDTH), np.float32))
        for place, prepare in (("in memory", lambda _: None), ("on disk", forget)):
            read_s, import_s = [], []
            for _ in range(2):
                prepare(folder)
                read_s.append(best_seconds(lambda: all(read(p) is not None for p in folder.iterdir()), 1))  # noqa: B023
                prepare(folder)
                import_s.append(best_seconds(lambda: project.import_features(folder, next(names)), 1))  # noqa: B023
            yield Row(
                f"Import {LARGE_BAGS} {tool} bags of {TILES:,} × {WIDTH:,}, files {place} (target: 0.5×)",
                f"{min(import_s):.2f} s",
                f"only reading them: {min(read_s):.2f} s",
                min(read_s) / min(import_s),
            )
    ours_s = best_seconds(lambda: project.features("large0").read("0"), 20)
    hdf5_s = best_seconds(lambda: read_hdf5(scratch / "h5" / "0.h5"), 20)
    yield Row(
        f"Open a bag of {TILES:,} × {WIDTH:,}, every byte checked",
        f"{ours_s * 1e3:.1f} ms",
        f"TRIDENT-style HDF5: {hdf5_s * 1e3:.1f} ms",
        hdf5_s / ours_s,
    )


def small_bags(scratch: Path, project: hv.Project) -> Iterator[Row]:
    rng, folder = np.random.default_rng(0), scratch / "small"
    folder.mkdir()
    for number in range(SMALL_BAGS):
        write_trident(folder / f"Slide-{number}.h5", rng.standard_normal((30, 192), np.float32))

    def command_s(*arguments: object) -> str:
        command = [sys.executable, "-m", "histovault", *map(str, arguments), "--project", str(project.path)]
        return f"{best_seconds(lambda: subprocess.run(command, check=True, capture_output=True), 1):.2f} s"

    yield Row(
        f"`import` {SMALL_BAGS:,} HDF5 bags of 30 × 192", command_s("import", folder, "--features", "small")
    )
    yield Row("The same again, with nothing to do", command_s("import", folder, "--features", "small"))
    yield Row(f"`features list`, {SMALL_BAGS:,} slides", command_s("features", "list"))
    yield Row(f"`features verify`, {SMALL_BAGS:,} slides", command_s("features", "verify", "small"))
    first_s, cached_s = (best_seconds(project.features("small").pooled, 1) for _ in range(2))
    yield Row(
        f"Mean vectors of {SMALL_BAGS:,} slides, cached", f"{cached_s:.2f} s", f"first time: {first_s:.2f} s"
    )


def run(scratch: Path) -> Iterator[Row]:
    yield from large_bags(scratch, hv.Project(scratch / "large-vault"))
    yield from small_bags(scratch, hv.Project(scratch / "small-vault"))


if __name__ == "__main__":
    main(run)
