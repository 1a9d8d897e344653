"""Many jobs at once, and jobs that are killed."""

import os
import subprocess
import sys

import pytest

from histovault import Project
from support import jobs
from support.marked import stored_cohort


@pytest.fixture
def run_jobs(tmp_path):
    """Runs them in a project that has features, but no registry yet."""
    project = Project(tmp_path / "vault")
    stored_cohort(project).drop(columns="marker").to_csv(tmp_path / "cohort.csv", index=False)

    def run(kind):
        command = [sys.executable, jobs.__file__, kind, "vault", "cohort.csv"]
        environment = {**os.environ, "OMP_NUM_THREADS": "1"}
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=900
        )
        assert done.returncode == 0 and "mlflow" not in done.stderr.lower(), done.stderr
        assert sorted(path.name for path in tmp_path.iterdir()) == ["cohort.csv", "vault"]
        return project, done.stdout

    return run


def test_eight_processes_train_into_one_new_project(run_jobs):
    project, printed = run_jobs("race")
    versions = project.registry.versions()
    assert printed.split() == ["0"] * 8
    assert [version.number for version in versions] == list(range(1, 9))
    assert sorted(version.facts.settings["seed"] for version in versions) == list(range(8))
    for version in versions:
        assert project.registry.resolve(str(version)).verdict == "clear"
        assert [project.registry.audit_report(audit).exists() for audit in version.audits] == [True]


def test_a_job_killed_at_any_write_leaves_nothing_half_registered(run_jobs):
    project, printed = run_jobs("kill")
    assert list(dict.fromkeys(printed.splitlines())) == [
        *("register -9", "register 0 unaudited"),
        *(
            "record_audit -9 unaudited unaudited",
            "record_audit -9 unaudited clear",
            "record_audit 0 unaudited clear",
        ),
    ]
    assert printed.count("-9") >= 12
    for version in project.registry.versions():
        assert project.predict(str(version), "p001").slides["score"].item() > 0.5
        assert all(project.registry.audit_report(audit) for audit in version.audits)
        assert version.verdict == ("clear" if version.audits else "unaudited")
