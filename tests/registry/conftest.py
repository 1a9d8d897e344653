import pytest

from histovault import Project
from support.registries import ready_project


@pytest.fixture
def project(tmp_path):
    """The project that the `cli` fixture works on, with an empty registry."""
    return Project(ready_project(tmp_path / "vault"))


@pytest.fixture
def registry(project):
    return project.registry
