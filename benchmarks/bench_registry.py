"""A query over 5,000 audited versions, and what `predict` adds to embedding a slide."""

import sqlite3
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from shutil import copytree

import pandas as pd

from harness import QUICK, Row, best_seconds, main
from histovault import Project
from histovault_registry.records import AuditRecord, Finding, ModelFacts, TargetFacts
from slide_files import Scan

VERSIONS = 50 if QUICK else 5000
NEW_SLIDE_UM = 400 if QUICK else 4400
VARIABLES = ("site", "grade", "stage", "TMB", "sex")
QUESTION = "target == 'MSI' and worst_stratum.grade > 0.5"


def many_versions(path: Path) -> Project:
    """Register two audited versions, one clear, and repeat their rows and files under new ids."""
    project = Project(path)
    facts = ModelFacts(
        targets=[TargetFacts("MSI", "binary", {"auroc": 0.85})],
        aggregator="clam",
        encoder="resnet50",
        feature_set="r50",
    )
    originals = []
    with tempfile.TemporaryDirectory() as folder:
        for name in (
            "model.json",
            "cohort.json",
            "predictions.json",
            *(f"fold{n}.safetensors" for n in range(4)),
        ):
            Path(folder, name).write_bytes(bytes(1000))
        for verdict in ("clear", "confounded"):
            findings = [
                Finding("MSI", by, verdict, 500, 0.85, 0.8, 0.75, 0, 0.1, 0.5, "x" * 100) for by in VARIABLES
            ]
            record = AuditRecord(findings=findings, required=[("MSI", by) for by in VARIABLES])
            version = project.registry.register(verdict, Path(folder), facts, {"patient": ["slide"]})
            originals.append(project.registry.record_audit(version, record))
    with closing(sqlite3.connect(path / "registry" / "mlflow.db")) as database, database:
        for original in originals:
            ids = original.run_id, original.audits[0].run_id
            rows = {
                table: database.execute(f"SELECT * FROM {table} WHERE run_uuid IN (?, ?)", ids).fetchall()
                for table in ("runs", "tags", "params", "metrics", "latest_metrics")
            } | {
                table: database.execute(f"SELECT * FROM {table} WHERE name = ?", [original.name]).fetchall()
                for table in ("model_versions", "model_version_tags")
            }
            for number in range(2, VERSIONS // 2 + 1):
                new = uuid.uuid4().hex, uuid.uuid4().hex
                for table, own in rows.items():
                    at = {"model_versions": 1, "model_version_tags": 3}.get(table)
                    copies = [
                        [
                            number
                            if column == at
                            else cell.replace(ids[0], new[0]).replace(ids[1], new[1])
                            if isinstance(cell, str)
                            else cell
                            for column, cell in enumerate(row)
                        ]
                        for row in own
                    ]
                    database.executemany(
                        f"INSERT INTO {table} VALUES ({','.join('?' * len(own[0]))})", copies
                    )
                copytree(original.folder, str(original.folder).replace(ids[0], new[0]))
    return project


def run_by_run(project: Project) -> int:
    """MLflow's client: one search for the versions, then each one's run and its audit's run."""
    count = 0
    with project.registry.backend.writing() as client:
        for version in client.search_model_versions(max_results=2 * VERSIONS):
            audits = [key.rpartition(".")[2] for key in version.tags if ".audit." in key]
            runs = [client.get_run(run_id) for run_id in (version.run_id, *audits)]
            count += (
                runs[0].data.params["target"] == "MSI"
                and runs[1].data.metrics["adjusted_auroc.MSI.grade"] > 0.5
            )
    return count


def queries(scratch: Path) -> Iterator[Row]:
    project = many_versions(scratch / "many")
    found = project.models(QUESTION)
    assert len(found) == VERSIONS and (found["verdict"] == "clear").sum() == VERSIONS // 2
    ours_s = best_seconds(lambda: Project(project.path).models(QUESTION))
    started_s = time.perf_counter()
    assert run_by_run(project) == VERSIONS
    theirs_s = time.perf_counter() - started_s
    work = f"Query {VERSIONS:,} versions with their audits"
    yield Row(work, f"{ours_s:.2f} s", f"{theirs_s:.1f} s, MLflow run by run", theirs_s / ours_s)
    whole_s = command_seconds("models", "list", "--where", QUESTION, "--project", project.path)
    yield Row("The same as a command, with start-up", f"{whole_s:.2f} s")


def command_seconds(*arguments: object) -> float:
    command = [sys.executable, "-m", "histovault", *map(str, arguments)]
    return best_seconds(lambda: subprocess.run(command, check=True, capture_output=True), repeats=1)


def prediction(scratch: Path) -> Row:
    """Both commands meet the slide for the first time, in turns, on copies of one project."""
    scan, project = Scan(0.5, 256, "JPEG"), Project(scratch / "trained")
    (scratch / "small").mkdir()
    for number in range(16):
        scan.write(scratch / "small" / f"s{number}.svs", 300, number)
    project.embed(scratch / "small", encoder="resnet50", features="r50")
    cohort = pd.DataFrame({"slide": [f"s{number}" for number in range(16)], "y": [0, 1] * 8})
    project.train(cohort, features="r50", target="y", aggregator="clam", audit=False)
    slide = scan.write(scratch / "new.svs", NEW_SLIDE_UM)
    times_s = {("embed", slide, "--features", "r50"): [], ("predict", "y", slide): []}
    for turn in range(1 if QUICK else 3):
        for command, own in times_s.items():
            copy = copytree(project.path, scratch / f"{command[0]}-{turn}")
            own.append(command_seconds(*command, "--project", copy))
    embed_s, predict_s = map(min, times_s.values())
    ours = f"{predict_s:.1f} s ({predict_s / embed_s - 1:+.0%})"
    return Row(
        "`predict` on a new slide, as a command", ours, f"{embed_s:.1f} s, `embed` alone", embed_s / predict_s
    )


def run(scratch: Path) -> Iterator[Row]:
    yield from queries(scratch)
    yield prediction(scratch)


if __name__ == "__main__":
    main(run)
