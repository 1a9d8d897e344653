import secrets

import fsspec
import pytest

from histovault_stores.store import FeatureStore
from support.stores import RECIPE, s3_bucket


@pytest.fixture(scope="module")
def bucket():
    with s3_bucket() as url:
        yield url


@pytest.fixture(params=["disk", "s3"])
def store(request, tmp_path):
    """An empty store, once on disk and once on an S3 server."""
    if request.param == "disk":
        return FeatureStore(tmp_path / "store")
    return FeatureStore(f"{request.getfixturevalue('bucket')}/{secrets.token_hex(4)}")


@pytest.fixture
def files(store):
    """The store's files, reached without histovault."""
    return fsspec.core.url_to_fs(store.url, use_listings_cache=False)[0]


@pytest.fixture
def local(tmp_path):
    """An empty feature set in the default project of the `cli` fixture."""
    return FeatureStore(tmp_path / "vault" / "features").create("set", RECIPE)
