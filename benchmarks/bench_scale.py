"""Embedding at the extremes: one huge slide, thousands of tiny ones, and a rerun with nothing to do."""

import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import psutil

from harness import QUICK, Row, main
from histovault import Project
from histovault.slides.sources import find_slides
from slide_files import Scan

HUGE_SIDE_PX = 4_000 if QUICK else 100_000
BIOPSIES = 4 if QUICK else 1_000
RERUN_SLIDES = 20 if QUICK else 10_000


def embed(*arguments: object) -> tuple[float, float]:
    """Run the command. Gives its seconds, and the most gigabytes that any one of its processes held."""
    started_s, most_bytes = time.perf_counter(), 0
    command = [sys.executable, "-m", "histovault", "embed", "--features", "f", *map(str, arguments)]
    with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            try:
                most_bytes = max(
                    most_bytes, *(each.memory_info().rss for each in [process, *process.children()])
                )
            except psutil.NoSuchProcess:
                continue
            time.sleep(0.1)
    assert process.returncode == 0
    return time.perf_counter() - started_s, most_bytes / 1e9


def tiles_in(project: Path) -> int:
    return sum(record.tiles for record in Project(project).features("f").records().values())


def run(scratch: Path) -> Iterator[Row]:
    huge = Scan(0.25, 256, "JPEG").write_huge(scratch / "huge.svs", HUGE_SIDE_PX)
    seconds, gigabytes = embed(huge, "--project", scratch / "huge")
    huge.unlink()
    tiles = tiles_in(scratch / "huge")
    yield Row(
        f"`embed`, {HUGE_SIDE_PX:,} px square, all tissue, no pyramid: {tiles:,} tiles",
        f"{gigabytes:.2f} GB a worker, {tiles / seconds:.0f} tiles/s",
    )

    (folder := scratch / "biopsies").mkdir()
    first = Scan(0.46, 256, "JPEG").write(folder / "0.svs", 400)
    for number in range(1, BIOPSIES):
        shutil.copy(first, folder / f"{number}.svs")
    seconds, _ = embed(folder, "--project", scratch / "vault")
    tiles = tiles_in(scratch / "vault")
    yield Row(
        f"`embed`, {BIOPSIES:,} biopsies of {tiles // BIOPSIES} tiles, with start-up",
        f"{tiles / seconds:.0f} tiles/s",
    )

    # The rest are copies, stored as embedding them would have.
    features = Project(scratch / "vault").features("f")
    bag, record = features.read("0"), features.record("0")
    for number in range(BIOPSIES, RERUN_SLIDES):
        (file,) = find_slides(shutil.copy(first, folder / f"{number}.svs"))
        features.write(file.id, bag, replace(record, stamp=file.stamp(), source_path=str(file.path)))
    seconds, _ = embed(folder, "--project", scratch / "vault")
    yield Row(f"`embed` again on {RERUN_SLIDES:,} slides, with nothing to do", f"{seconds:.1f} s")


if __name__ == "__main__":
    main(run)
