"""No command pays for a library that it does not need."""

import subprocess
import sys

import pytest

HEAVY = ("torch", "mlflow", "dask", "distributed", "pandas", "numba", "matplotlib", "sklearn", "scipy")
REPORT = f"""
import sys
from histovault.cli.main import main
status = main(sys.argv[1:])
print(status, *[name for name in {HEAVY} if name in sys.modules], file=sys.stderr)
"""


@pytest.mark.parametrize(
    ("command", "status", "allowed"),
    [
        ("--help", 0, ""),
        ("train --help", 0, ""),
        ("plugins list", 0, ""),
        ("features list", 0, "pandas"),
        ("models list", 0, "pandas"),
        ("embed missing.svs", 2, ""),
        ("predict missing slide.svs", 2, "pandas"),
        ("train missing.csv --features missing --target ER", 2, "pandas"),
        (
            "audit --predictions scores.csv --label y --score z --by site",
            0,
            "pandas numba scipy matplotlib sklearn",
        ),
    ],
)
def test_imports(tmp_path, command, status, allowed):
    rows = [f"p{row},{row % 2},{row % 2 + row % 7 / 5},{'AB'[row % 4 // 2]}" for row in range(60)]
    (tmp_path / "scores.csv").write_text("\n".join(["patient,y,z,site", *rows]))
    finished = subprocess.run(
        [sys.executable, "-c", REPORT, *command.split()], cwd=tmp_path, capture_output=True, text=True
    )
    got_status, *imported = finished.stderr.splitlines()[-1].split()
    assert got_status == str(status), finished.stderr
    assert set(imported) <= set(allowed.split())
