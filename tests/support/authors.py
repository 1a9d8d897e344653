"""What a plugin's author does at a shell."""

import os
import subprocess
import sys


def python(*arguments, cwd, site):
    """Run Python with `site` on its path, and return what it printed."""
    environment = {**os.environ, "PYTHONPATH": str(site), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, *map(str, arguments)]
    run = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=600)
    assert run.returncode == 0, run.stdout + run.stderr
    return run.stdout


def pip_install(*folders, site):
    """Build and install packages into `site`, offline, and leave the tests' own environment alone."""
    offline = ("--no-deps", "--no-index", "--no-build-isolation", "--disable-pip-version-check")
    python("-m", "pip", "install", *offline, "--target", site, *folders, cwd=site.parent, site=site)
