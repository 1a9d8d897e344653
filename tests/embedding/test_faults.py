"""Faults of workers, mounts and stores, and files that turn bad."""

import copy
import errno
import os
import threading
import time
from dataclasses import replace

import pytest
import torch
from distributed import get_worker

from histovault import InputError, Project, StoreError
from histovault.cluster import connect
from histovault.embedding import tasks
from histovault.errors import MachineError
from histovault.slides.sources import SlideFile
from histovault.slides.tiff_decoder import TiffDecoder
from histovault_stores.disk import Disk
from support.slides import TOY, tissue, toy_encoder, write_svs


def write_slides(folder, names, seed=0):
    for number, name in enumerate(names):
        write_svs(folder / f"in/{name}.svs", tissue(512, 512, seed + number))


@pytest.fixture
def embed(tmp_path):
    def run(encoder=TOY, **settings):
        settings = settings if "scheduler" in settings else {"workers": 0, **settings}
        table = Project(tmp_path).embed(tmp_path / "in", encoder=encoder, features="f", **settings)
        return table.set_index("slide")

    return run


@pytest.fixture
def two_workers():
    """In this process, where the tests' patches reach them."""
    with connect(None, []) as client:
        client.cluster.worker_spec[1] = client.cluster.worker_spec[0]
        client.cluster.scale(2)
        client.wait_for_workers(2)
        yield client


def on_worker_0(monkeypatch, change):
    """Let `change` alter every attempt that the first worker makes, and return the slides of those."""
    run, tried = tasks._Attempt.run, []

    def changed(attempt):
        if get_worker().name == 0:
            tried.append(attempt.file.id)
            change(attempt)
        return run(attempt)

    monkeypatch.setattr(tasks._Attempt, "run", changed)
    return tried


def raising(error):
    def fail(*_):
        raise error

    return fail


def lose_gpu(error):
    def change(attempt):
        engine = copy.copy(attempt.extractor.engine)
        engine._forward = raising(error)
        attempt.extractor = replace(attempt.extractor, engine=engine)

    return change


def lose_slides(attempt):
    attempt.file = replace(attempt.file, path=attempt.file.path.parent / "unmounted" / attempt.file.path.name)


def lose_store(attempt):
    attempt.target = replace(attempt.target, backend=attempt.target.backend.child("unmounted"))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (
            lose_gpu(torch.AcceleratorError("CUDA error: ECC\nFor debugging")),
            "The GPU failed (CUDA error: ECC)",
        ),
        (lose_gpu(RuntimeError("cuDNN error: CUDNN_STATUS_EXECUTION_FAILED")), "no longer works"),
        (lose_slides, "There is no file"),
        (lose_store, "was not stored"),
    ],
    ids=["gpu", "cudnn", "slides", "store"],
)
def test_a_worker_at_fault_is_retired(embed, two_workers, tmp_path, monkeypatch, caplog, change, cause):
    write_slides(tmp_path, range(12))
    tried = on_worker_0(monkeypatch, change)
    assert embed(scheduler=two_workers)["status"].tolist() == ["written"] * 12
    assert 0 < len(tried) <= 4
    (warning,) = (message for message in caplog.messages if "is retired" in message)
    assert cause in warning


def test_a_worker_that_cannot_load_the_encoder_is_retired(embed, two_workers, tmp_path, monkeypatch):
    def load(job):
        if get_worker().name == broken:
            raise MachineError("No driver.")
        return extractor(job)

    extractor = tasks._extractor
    monkeypatch.setattr(tasks, "_extractor", load)
    for broken in (0, 1):  # one of them is the first to be asked
        write_slides(tmp_path, range(5), seed=10 * broken)
        assert set(embed(scheduler=two_workers)["status"]) == {"written"}


def test_with_no_worker_left_the_job_stops(embed, two_workers, tmp_path, caplog):
    def fail(pixels, vectors):
        if len(pixels) > 1:
            raise torch.AcceleratorError("CUDA error: unspecified launch failure")
        return vectors

    write_slides(tmp_path, "abcdef")
    embed()
    write_slides(tmp_path, "abcdef", seed=10)
    with pytest.raises(InputError, match=r"No worker is left.*The GPU failed.*Finished work is kept"):
        embed(toy_encoder(after=fail), scheduler=two_workers)
    assert not any("is retired" in message for message in caplog.messages)
    assert set(Project(tmp_path).features("f").table()["status"]) == {"stored"}


def test_a_full_disk_stops_the_job(embed, tmp_path, monkeypatch):
    write_slides(tmp_path, "ab")
    embed()
    write_slides(tmp_path, "ab", seed=10)
    monkeypatch.setattr(Disk, "publish", raising(OSError(errno.ENOSPC, "No space left on device")))
    with pytest.raises(InputError, match=r"No worker is left.*No space left on device"):
        embed()
    assert set(Project(tmp_path).features("f").table()["status"]) == {"stored"}


@pytest.mark.parametrize(
    ("step", "number"),
    [
        ((SlideFile, "fingerprint"), errno.ESTALE),
        ((TiffDecoder, "__init__"), errno.ESTALE),
        ((TiffDecoder, "plan"), errno.EIO),
    ],
    ids=["hashing", "opening", "tiles"],
)
def test_a_failing_mount_makes_no_slide_stale(embed, tmp_path, monkeypatch, step, number):
    write_slides(tmp_path, "a")
    embed()
    write_slides(tmp_path, "a", seed=1)
    monkeypatch.setattr(*step, raising(OSError(number, os.strerror(number))))
    assert f"{os.strerror(number)}. Check its disk or mount" in embed().loc["a", "reason"]
    assert Project(tmp_path).features("f").record("a").status == "stored"


def test_a_mount_that_fails_every_slide_stops_the_job(embed, tmp_path, monkeypatch):
    write_slides(tmp_path, range(12))
    monkeypatch.setattr(SlideFile, "stamp", raising(OSError(errno.ESTALE, "Stale file handle")))
    with pytest.raises(InputError, match=r"No worker is left.*Stale file handle"):
        embed()


@pytest.mark.parametrize("step", ["hashing", "tiles"])
def test_a_read_that_hangs_fails_its_slide_alone(embed, tmp_path, monkeypatch, step):
    """With one thread for tiles, which the hung read takes. The encoder is slower than the timeout, too."""
    fingerprint, plan, never = SlideFile.fingerprint, TiffDecoder.plan, threading.Event()

    def hash_or_hang(file, progress):
        return never.wait() if file.id == "b" else fingerprint(file, progress)

    def read_or_hang(decoder, level, boxes):
        hangs = len(boxes) == 6
        return (lambda box: never.wait()) if hangs else plan(decoder, level, boxes)

    def slow(pixels, vectors):
        time.sleep(0.8 * (len(pixels) == 2))
        return vectors

    write_slides(tmp_path, "acd")
    write_svs(tmp_path / "in/b.svs", tissue(512, 768))
    write_svs(tmp_path / "in/e.svs", tissue(256, 512))
    monkeypatch.setenv(tasks.THREADS_VARIABLE, "1")
    if step == "hashing":
        monkeypatch.setattr(SlideFile, "fingerprint", hash_or_hang)
    else:
        monkeypatch.setattr(TiffDecoder, "plan", read_or_hang)
    try:
        table = embed(toy_encoder(after=slow), read_timeout=0.5)
    finally:
        never.set()
    assert table["status"].tolist() == ["written", "failed", "written", "written", "written"]
    assert "made no progress for 0.5 s" in table.loc["b", "reason"]


def test_features_of_a_file_that_turns_bad_are_stale_until_it_is_good_again(embed, tmp_path):
    write_slides(tmp_path, "ab")
    embed()
    file, features = tmp_path / "in/a.svs", Project(tmp_path).features("f")
    original, digest = file.read_bytes(), features.record("a").features_digest
    for mend, status in (
        (lambda: file.write_bytes(original), "cached"),
        (lambda: write_svs(file), "written"),
    ):
        file.write_bytes(original[:1000])
        for _ in range(2):
            row = embed().loc["a"]
            assert row["status"] == "failed"
            assert row["reason"].endswith("Its stored features are stale, and will not be used.")
        with pytest.raises(StoreError, match="stale"):
            features.read("a")
        assert features.pooled()["slide"].to_numpy().tolist() == ["b"]
        mend()
        assert embed().loc["a", "status"] == status
        assert (features.record("a").status, features.record("a").features_digest == digest) == (
            "stored",
            status == "cached",
        )


def test_a_missing_file_or_a_bad_namesake_makes_nothing_stale(embed, tmp_path):
    write_slides(tmp_path, "a")
    embed()
    (tmp_path / "in/a.svs").unlink()
    (tmp_path / "list.csv").write_text("path\nin/a.svs\n")
    (tmp_path / "a.svs").write_text("no slide")
    project = Project(tmp_path)
    for name in ("list.csv", "a.svs"):
        table = project.embed(tmp_path / name, encoder=TOY, features="f", workers=0, replace=True)
        assert (table["status"].item(), project.features("f").record("a").status) == ("failed", "stored")
