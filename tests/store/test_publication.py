import errno
import itertools
import os
import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest

from histovault import StoreError
from histovault_stores import bucket as bucket_module
from histovault_stores.bag import Bag
from histovault_stores.store import FeatureStore
from support.stores import RECIPE, bag, same_bag

TESTS = str(Path(__file__).parents[1])


def python(code, *arguments):
    prelude = f"""
        import os, signal, sys
        sys.path.insert(0, {TESTS!r})
        from histovault_stores.store import FeatureStore
        from support.stores import RECIPE, bag
    """
    script = textwrap.dedent(prelude) + textwrap.dedent(code)
    return subprocess.Popen([sys.executable, "-c", script, *map(str, arguments)])


def contents(root):
    return {path.relative_to(root): path.read_bytes() for path in root.rglob("*") if path.is_file()}


def test_a_writer_killed_at_any_step_leaves_a_whole_result_or_none(tmp_path):
    killer = """
        for step in range(200):
            if (child := os.fork()) == 0:
                steps = iter(range(step))
                def hook(event, _):
                    if event in ("open", "os.mkdir", "os.rename", "os.rmdir") and next(steps, None) is None:
                        os.kill(os.getpid(), signal.SIGKILL)
                features = FeatureStore(f"{sys.argv[1]}/{step}").create("set", RECIPE)
                features.write("s", type(bag())(bag(seed=1).features))
                sys.addaudithook(hook)
                features.write("s", type(bag())(bag(seed=2).features))
                os._exit(0)
            if os.waitpid(child, 0)[1] == 0:
                sys.exit(0)
        sys.exit(1)
    """
    assert python(killer, tmp_path).wait(120) == 0
    folders = sorted(tmp_path.iterdir(), key=lambda folder: int(folder.name))
    undisturbed, seen = contents(folders[-1]), []
    for folder in folders:
        features = FeatureStore(folder).create("set", RECIPE)
        found = [features.read(slide) for slide in features.slides()]
        seen.append([seed for one in found for seed in (1, 2) if same_bag(one, Bag(bag(seed=seed).features))])
        assert len(seen[-1]) == len(found)
        features.write("s", Bag(bag(seed=2).features))
        assert contents(folder) == undisturbed
    assert len(folders) > 15 and [state for state, _ in itertools.groupby(seen)] == [[1], [], [2]]


def test_leftovers_go_even_if_nobody_collects_the_killed_job(local):
    dying = """
        os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
        FeatureStore(sys.argv[1]).open("set").write("s", bag())
    """
    job, staging = python(dying, Path(local.backend.url).parent), Path(local.backend.url, "staging")
    os.waitid(os.P_PID, job.pid, os.WEXITED | os.WNOWAIT)
    assert len(list(staging.iterdir())) == 1
    local.sweep()
    assert not list(staging.iterdir()) and local.slides() == [] and job.wait() == -9


def test_jobs_on_one_slide_never_mix_and_never_disturb_a_reader(local):
    local.write("s", bag())
    writer = """
        features = FeatureStore(sys.argv[1]).create("set", RECIPE)
        for _ in range(25):
            features.write("s", bag(seed=int(sys.argv[2])))
            features.sweep()
    """
    jobs = [python(writer, Path(local.backend.url).parent, seed) for seed in (1, 2)]
    while any(job.poll() is None for job in jobs):
        found = local.read("s")
        assert same_bag(found, bag(seed=int(found.x[0])))
        time.sleep(0.002)
    assert [job.returncode for job in jobs] == [0, 0]
    assert local.slides() == ["s"] and not list(Path(local.backend.url, "staging").iterdir())


def test_racing_writers_leave_one_whole_result(store, files):
    def job(seed):
        FeatureStore(store.url).create("set", RECIPE).write("s", bag(seed=seed))

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(job, range(4)))
    found = store.open("set").read("s")
    assert same_bag(found, bag(seed=int(found.x[0])))
    assert len([path for path in files.find(store.url) if path.endswith("features/zarr.json")]) == 1


def test_of_racing_recipes_one_wins(store):
    def job(width):
        with suppress(StoreError):
            return FeatureStore(store.url).create("set", replace(RECIPE, width=width)).recipe.width

    with ThreadPoolExecutor(4) as threads:
        winners = [width for width in threads.map(job, range(1, 5)) if width]
    assert store.open("set").recipe.width in winners
    assert len(winners) == 1 or "://" in store.url


@pytest.mark.parametrize("call", ["fsync", "rename", "mkdir"])
def test_a_failing_disk_keeps_a_whole_result(local, monkeypatch, call):
    real = getattr(os, call)
    local.write("s", bag(seed=1))
    for failing in itertools.count():
        calls = itertools.count()

        def sometimes(*arguments, calls=calls, failing=failing, **options):
            if next(calls) == failing:
                raise OSError(errno.EIO, "Input/output error")
            return real(*arguments, **options)

        with monkeypatch.context() as patch:
            patch.setattr(os, call, sometimes)
            try:
                local.write("s", bag(seed=2))
            except StoreError as error:
                assert "Input/output error. Check the disk" in str(error)
        found = local.read("s")
        assert same_bag(found, bag(seed=int(found.x[0])))
        if next(calls) <= failing:
            break
    assert failing >= 3 and same_bag(local.read("s"), bag(seed=2))


def test_a_disk_that_fills_mid_file_leaves_nothing(local):
    local.write("s", bag())
    before = contents(Path(local.backend.url))
    limited = """
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
        try:
            FeatureStore(sys.argv[1]).open("set").write("s", bag(5_000))
        except ValueError as error:
            sys.exit(7 if "free space" in str(error) else 1)
    """
    assert python(limited, Path(local.backend.url).parent).wait(120) == 7
    assert contents(Path(local.backend.url)) == before


def test_everything_is_flushed_before_it_is_published(local, monkeypatch):
    flushed, fsync, rename, at_rename = set(), os.fsync, os.rename, []
    monkeypatch.setattr(os, "fsync", lambda fd: (flushed.add(os.fstat(fd).st_ino), fsync(fd)))
    monkeypatch.setattr(os, "rename", lambda *paths: (at_rename.extend(flushed), rename(*paths)))
    local.write("s", bag())
    group = Path(local.url("s"))
    assert {path.stat().st_ino for path in (group, *group.rglob("*"))} <= set(at_rename)
    assert group.parent.stat().st_ino in flushed


def test_a_removed_set_is_not_made_again_by_a_late_writer(store):
    features = store.create("set", RECIPE)
    store.remove("set")
    with pytest.raises(StoreError, match="was not stored"):
        features.write("s", bag())
    assert store.names() == []


def test_an_upload_that_breaks_off_is_no_slide_and_is_swept_later(bucket, monkeypatch):
    features = FeatureStore(f"{bucket}/broken").create("set", RECIPE)
    features.write("old", bag(seed=1))
    put = bucket_module.Bucket.put

    def die_before_the_record(self, path, content):
        if path.endswith("zarr.json"):
            raise KeyboardInterrupt
        put(self, path, content)

    with monkeypatch.context() as patch:
        patch.setattr(bucket_module.Bucket, "put", die_before_the_record)
        for slide in ("old", "new"):
            with pytest.raises(KeyboardInterrupt):
                features.write(slide, bag(seed=2))
    for age_s, leftovers in ((3600, 1), (-1, 0)):
        monkeypatch.setattr(bucket_module, "ABANDONED_AFTER_S", age_s)
        features.sweep()
        assert features.slides() == ["old"] and "new" not in features
        assert same_bag(features.read("old"), bag(seed=1))
        assert len(features.backend.entries("slides/new.zarr")) == leftovers
        assert len(features.backend.entries("slides/old.zarr")) == 2 + leftovers


def test_a_set_can_be_copied_between_disk_and_s3(local, bucket, tmp_path):
    import fsspec

    s3 = fsspec.filesystem("s3")
    local.write("a", bag(seed=1))
    local.write("b", bag(seed=2))
    s3.put(local.backend.url, f"{bucket}/copied/set", recursive=True)
    FeatureStore(f"{bucket}/copied").open("set").write("b", bag(seed=3))
    s3.get(f"{bucket}/copied/set", str(tmp_path / "back" / "set"), recursive=True)
    back = FeatureStore(tmp_path / "back").open("set")
    assert same_bag(back.read("a"), bag(seed=1)) and same_bag(back.read("b"), bag(seed=3))


@pytest.mark.parametrize(
    ("status", "code", "rival_wins"),
    [
        (409, "ConditionalRequestConflict", False),
        (409, "OperationAborted", True),
        (412, "PreconditionFailed", True),
    ],
)
def test_a_lost_race_for_a_new_s3_set_is_no_error(bucket, monkeypatch, status, code, rival_wins):
    import s3fs
    from botocore.exceptions import ClientError

    put, conflicts = s3fs.S3FileSystem._call_s3, iter(range(2))

    async def racing(self, method, *arguments, **options):
        if "IfNoneMatch" not in options or next(conflicts, None) is None:
            return await put(self, method, *arguments, **options)
        if rival_wins:
            await put(self, method, *arguments, **options)
        answer = {"Error": {"Code": code}, "ResponseMetadata": {"HTTPStatusCode": status}}
        raise s3fs.errors.translate_boto_error(ClientError(answer, "PutObject"))

    monkeypatch.setattr(s3fs.S3FileSystem, "_call_s3", racing)
    assert FeatureStore(f"{bucket}/{code}").create("set", RECIPE).recipe == RECIPE
    assert next(conflicts, None) == (1 if rival_wins else None)


def test_a_set_can_be_kept_under_the_rules_of_windows(tmp_path, monkeypatch):
    real_open, real_fsync, real_rename, flushed, renames = os.open, os.fsync, os.rename, [], itertools.count()

    def open_no_folder(path, *arguments, **options):
        if Path(path).is_dir():
            raise PermissionError(errno.EACCES, "Permission denied")
        return real_open(path, *arguments, **options)

    def flush_only_for_writers(descriptor):
        os.write(descriptor, b"")
        flushed.append(real_fsync(descriptor))

    def rename_once_closed(source, target):
        if Path(target).exists():
            raise FileExistsError(errno.EEXIST, "Cannot create a file when that file already exists")
        if next(renames) % 2 == 0:
            in_use = PermissionError(errno.EACCES, "Access is denied")
            in_use.winerror = 5
            raise in_use
        real_rename(source, target)

    monkeypatch.setattr(os, "open", open_no_folder)
    monkeypatch.setattr(os, "fsync", flush_only_for_writers)
    monkeypatch.setattr(os, "rename", rename_once_closed)
    features = FeatureStore(tmp_path).create("set", RECIPE)
    features.write("s", bag(seed=1))
    features.write("s", bag(seed=2))
    assert same_bag(features.read("s"), bag(seed=2)) and len(flushed) > 20
    features.discard("s")
    assert features.slides() == []
