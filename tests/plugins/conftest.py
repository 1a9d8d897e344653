import sys

import pytest

from histovault.cluster import connect


@pytest.fixture(scope="module")
def worker():
    """One worker process for all of a file's checks that need one."""
    with connect(None, [{}]) as client:
        yield client


@pytest.fixture(autouse=True)
def _forget_written_modules(tmp_path):
    yield
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__") if module else "").startswith(str(tmp_path)):
            del sys.modules[name]
