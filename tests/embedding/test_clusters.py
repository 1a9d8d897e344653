"""Real processes, on loopback."""

import json
import os
import random
import signal
import socket
import ssl
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

import psutil
import pytest
from distributed import Client

from histovault import InputError, Project, cluster
from support.slides import TOY, tissue, toy_encoder, write_svs
from support.stores import s3_bucket
from support.training import toy_project, trainer

PATIENCE_S = 180
LOOPBACK = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")
SEARCH_PATH = filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")])
ENVIRONMENT = {**os.environ, "PYTHONPATH": os.pathsep.join(SEARCH_PATH)}
# A plain script, with no `if __name__ == "__main__"`.
SCRIPT = """
import signal, sys, time
import histovault as hv
from histovault.cli.main import main
from histovault.plugin.catalogue import Catalogue
from support.slides import toy_encoder

signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs inherit none
delay_s = float(sys.argv[1])
slow = toy_encoder(after=lambda pixels, vectors: (time.sleep(delay_s), vectors)[1])
hv.Project.catalogue = Catalogue([slow])
sys.exit(main(["embed", "--encoder", "toy", "--features", "f", "--json", *sys.argv[2:]]))
"""


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


@contextmanager
def started(*arguments):
    process = subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env=ENVIRONMENT,
        cwd=Path(__file__).parents[2],  # where workers find this module
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    with process:
        try:
            yield process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def address_in(file):
    return json.loads(wait_for(lambda: file.exists() and file.read_text()))["address"]


def contents(project):
    features = project.features("f")
    assert not any(record.damage for _, record in features.verify())
    return {
        name: (bag.features.tobytes(), bag.x.tolist()) for name in features for bag in [features.read(name)]
    }


def stored_count(folder):
    return len(list(folder.glob("features/f/slides/*.zarr")))


@pytest.fixture(scope="module")
def slides(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slides")
    for number in range(24):
        write_svs(folder / f"{number:02}.svs", tissue(512, 1024, number))
    (folder / "job.py").write_text(SCRIPT)
    return folder


@pytest.fixture(scope="module")
def undisturbed(slides, tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("undisturbed"))
    project.embed(slides, encoder=TOY, features="f", workers=0)
    return contents(project)


def test_a_job_killed_at_random_moments_and_then_run_twice_at_once(slides, undisturbed, tmp_path):
    moments, command = random.Random(0), (slides / "job.py", 0.15, slides, "--project", tmp_path)
    for _ in range(2):
        before = stored_count(tmp_path)
        with started(*command) as process:
            wait_for(lambda before=before: stored_count(tmp_path) > before)
            time.sleep(moments.uniform(0, 0.4))
            workers = psutil.Process(process.pid).children()
            process.kill()
            wait_for(lambda: not any(each.is_running() and each.status() != "zombie" for each in workers))  # noqa: B023
    assert 0 < stored_count(tmp_path) < 24
    with started(*command) as one, started(*command) as other:
        for process in (one, other):
            out, err = process.communicate(timeout=PATIENCE_S)
            assert process.returncode == 0, err
            assert "cached" in {row["status"] for row in json.loads(out)["slides"]}
    assert contents(Project(tmp_path)) == undisturbed


def test_a_worker_process_writes_to_a_bucket_what_it_would_to_disk(
    slides, undisturbed, tmp_path, monkeypatch
):
    monkeypatch.setenv("PYTHONPATH", ENVIRONMENT["PYTHONPATH"])
    some = sorted(slides.glob("0[0-3].svs"))
    with s3_bucket() as url:
        project = Project(tmp_path, store=url)
        assert set(project.embed(some, encoder=TOY, features="f")["status"]) == {"written"}
        assert set(project.embed(some, encoder=TOY, features="f", workers=0)["status"]) == {"cached"}
        assert contents(project) == {file.stem: undisturbed[file.stem] for file in some}


def test_ctrl_c_stops_cleanly(slides, undisturbed, tmp_path):
    with started(slides / "job.py", 0.5, slides, "--project", tmp_path) as process:
        wait_for(lambda: stored_count(tmp_path))
        children = psutil.Process(process.pid).children()
        os.killpg(process.pid, signal.SIGINT)
        _, err = process.communicate(timeout=PATIENCE_S)
    assert process.returncode == 130
    assert [line for line in err.splitlines() if line and not line.startswith("Embedding")] == [
        "Interrupted. Finished work is kept: run the command again to go on."
    ]
    wait_for(lambda: not any(each.is_running() and each.status() != "zombie" for each in children))
    kept = contents(Project(tmp_path))
    assert 0 < len(kept) < 24
    assert kept.items() <= undisturbed.items()


def test_a_slide_that_crashes_its_worker_fails_alone(tmp_path, monkeypatch):
    def crash_on_dark_tiles(pixels, vectors):
        if pixels.mean() < -0.5:
            os.kill(os.getpid(), signal.SIGKILL)
        return vectors

    monkeypatch.setenv("PYTHONPATH", ENVIRONMENT["PYTHONPATH"])
    write_svs(tmp_path / "in/b.svs")
    Project(tmp_path).embed(tmp_path / "in", encoder=TOY, workers=0)
    for name in "abc":
        write_svs(
            tmp_path / f"in/{name}.svs", tissue(colour=(130, 40, 130) if name == "b" else (200, 120, 180))
        )
    table = Project(tmp_path).embed(tmp_path / "in", encoder=toy_encoder(after=crash_on_dark_tiles))
    assert table["status"].tolist() in (["written", "failed", "written"], ["cached", "failed", "written"])
    assert "crashed its worker" in table["reason"][1]
    assert Project(tmp_path).features("toy").record("b").status == "stale"


def test_a_cluster_that_loses_a_worker_in_the_middle_of_a_slide(slides, undisturbed, tmp_path):
    file = tmp_path / "scheduler.json"
    loopback = (
        "--host",
        "127.0.0.1",
        "--no-dashboard",
        "--dashboard-address",
        "127.0.0.1:0",
        "--scheduler-file",
        file,
    )
    worker = ("-m", "dask", "worker", "--no-nanny", "--nthreads", 1, *loopback)

    def build(request):
        with (tmp_path / "loads").open("a") as loads:
            print(os.getpid(), file=loads)
        return toy_encoder(after=die_once).build(request)

    def die_once(pixels, vectors):
        if len(pixels) > 1 and stored_count(tmp_path) > 10:
            try:
                (tmp_path / "died").touch(exist_ok=False)
                os.kill(os.getpid(), signal.SIGKILL)
            except FileExistsError:
                pass
        time.sleep(0.1)
        return vectors

    def unlike_on_the_other_worker(request):
        try:
            (tmp_path / "first").touch(exist_ok=False)
        except FileExistsError:
            return toy_encoder(seed=1).build(request)
        return TOY.build(request)

    with (
        started("-m", "dask", "scheduler", "--port", 0, *loopback),
        started(*worker) as one,
        started(*worker) as other,
    ):
        with Client(scheduler_file=str(file), timeout=PATIENCE_S, set_as_default=False) as client:
            client.wait_for_workers(2, timeout=PATIENCE_S)
            with pytest.raises(InputError, match=r"does not make the features.*weights_digest"):
                Project(tmp_path).embed(
                    slides,
                    encoder=toy_encoder(build=unlike_on_the_other_worker),
                    features="g",
                    scheduler=client,
                )
            address = client.scheduler.address
        table = Project(tmp_path, scheduler=address).embed(
            slides, encoder=toy_encoder(build=build), features="f"
        )
        assert sorted([one.poll() or 0, other.poll() or 0]) == [-signal.SIGKILL, 0]
    assert set(table["status"]) == {"written"}
    assert sorted(map(int, (tmp_path / "loads").read_text().split())) == sorted([one.pid, other.pid])
    assert contents(Project(tmp_path)) == undisturbed


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_a_lost_scheduler_is_one_message(slides, tmp_path, ending):
    file = tmp_path / "scheduler.json"
    with (
        started("-m", "dask", "scheduler", "--port", 0, *LOOPBACK, "--scheduler-file", file) as scheduler,
        started("-m", "dask", "worker", "--no-nanny", "--nthreads", 1, *LOOPBACK, "--scheduler-file", file),
    ):
        address = address_in(file)
        with started(
            slides / "job.py", 0.2, slides, "--project", tmp_path, "--scheduler", address
        ) as process:
            wait_for(lambda: stored_count(tmp_path))
            scheduler.send_signal(ending)
            _, err = process.communicate(timeout=PATIENCE_S)
    assert process.returncode == 2
    assert "The connection to the cluster was lost" in err
    assert "Traceback" not in err


@pytest.mark.parametrize("aggregator", ["linear", "abmil"], ids=["while pooling", "while fitting"])
def test_a_scheduler_lost_during_training_is_one_message(tmp_path, monkeypatch, aggregator):
    project, table = toy_project(tmp_path / "vault", patients=24)
    file = tmp_path / "scheduler.json"
    with (
        started("-m", "dask", "scheduler", "--port", 0, *LOOPBACK, "--scheduler-file", file) as scheduler,
        Client(address_in(file), set_as_default=False) as onlooker,
        ThreadPoolExecutor() as threads,
    ):
        monkeypatch.setattr(cluster, "CONNECT_TIMEOUT_S", 3)
        train = trainer(Project(project.path, scheduler=address_in(file)), table)
        training = threads.submit(train, aggregator=aggregator, folds=2)
        wait_for(
            lambda: (
                training.done() or onlooker.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks))
            )
        )
        onlooker.close()
        scheduler.kill()
        with pytest.raises(InputError, match="The connection to the cluster was lost"):
            training.result(PATIENCE_S)


def listening(processes):
    return {each.laddr for one in processes for each in one.net_connections() if each.status == "LISTEN"}


def is_refused(address, context):
    """Dask greets whom it accepts."""
    with socket.create_connection(address, PATIENCE_S) as plain:
        try:
            if context is None:
                plain.sendall(b"GET /health HTTP/1.0\r\n\r\n")
                return plain.recv(1) in (b"", b"\x15")  # the second starts a TLS alert
            with context.wrap_socket(plain) as secured:
                return not secured.recv(1)
        except (ssl.SSLError, ConnectionError):
            return True


def test_local_workers_let_in_nobody_without_the_jobs_key(tmp_path):
    this = psutil.Process()
    before = listening([this, *this.children(recursive=True)])
    keyless = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    other_key = cluster._temporary_security().get_connection_args("client")["ssl_context"]
    for context in (keyless, other_key):
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    with cluster.connect(None, [{}]) as client:
        ports = listening([this, *this.children(recursive=True)]) - before
        assert [port.ip for port in ports] == ["127.0.0.1"] * 3  # the scheduler, the nanny and the worker
        for port in ports:
            assert all(is_refused(port, context) for context in (None, keyless, other_key))
            assert not is_refused(port, client.connection_args["ssl_context"])
        (scratch,) = client.run(lambda dask_worker: dask_worker.local_directory).values()
        assert Path(scratch).parents[1].stat().st_mode & 0o077 == 0


def test_working_in_this_process_opens_no_port(slides, tmp_path, monkeypatch):
    monkeypatch.setattr(socket.socket, "listen", lambda *_: pytest.fail("a port was opened"))
    assert Project(tmp_path).embed(slides / "00.svs", encoder=TOY, workers=0)["status"].item() == "written"
    assert trainer(*toy_project(tmp_path / "vault", patients=24))(folds=2).version == 1


def test_a_scheduler_without_the_plugin_is_one_message(slides, tmp_path, monkeypatch):
    (tmp_path / "only_here.py").write_text("def build(request): ...")
    monkeypatch.syspath_prepend(tmp_path)
    encoder, file = toy_encoder(build=import_module("only_here").build), tmp_path / "scheduler.json"
    with started("-m", "dask", "scheduler", "--port", 0, *LOOPBACK, "--scheduler-file", file):
        project = Project(tmp_path, scheduler=address_in(file))
        with pytest.raises(InputError, match="same histovault and plugins for the scheduler"):
            project.embed(slides, encoder=encoder)
