import pytest

from support.training import toy_project, trainer


@pytest.fixture(scope="package")
def toy(tmp_path_factory):
    return toy_project(tmp_path_factory.mktemp("toy"))


@pytest.fixture
def project(toy):
    return toy[0]


@pytest.fixture
def table(toy):
    return toy[1].copy()


@pytest.fixture
def train(toy):
    return trainer(*toy)
