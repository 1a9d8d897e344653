"""Small bags, and an S3 server on loopback."""

import os
import secrets
from contextlib import contextmanager
from unittest import mock

import numpy as np

from histovault_stores.bag import Bag
from histovault_stores.recipe import Recipe

RECIPE = Recipe(
    encoder="toy",
    weights_digest="abc",
    preprocessing={"mean": (0.5, 0.5, 0.5), "size": 224},
    tile_um=128,
    tile_px=256,
    stride_um=128,
    tissue={"finder": "otsu"},
    width=8,
    probe=(1, 2, 3),
)


def bag(tiles=5, seed=0, width=8):
    """A bag with every array. Its coordinates tell its seed too, so that a mixture of two bags shows."""
    rng = np.random.default_rng(seed)
    return Bag(
        rng.normal(size=(tiles, width)).astype(np.float16),
        x=np.arange(tiles) * 256 + seed,
        y=rng.integers(0, 100_000, tiles),
        tissue_fraction=rng.random(tiles, np.float32),
        mask_preview=rng.random((3, 4)) < 0.5,
    )


def same_bag(first, second):
    return all(np.array_equal(values, getattr(second, name)) for name, values in vars(first).items())


@contextmanager
def s3_bucket():
    """A new bucket on a server in this process. Child processes find it through the environment."""
    import fsspec
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    others = {name: value for name, value in os.environ.items() if not name.startswith(("AWS_", "FSSPEC_"))}
    settings = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "no_proxy": "127.0.0.1",
    }
    s3 = fsspec.get_filesystem_class("s3")
    try:
        with mock.patch.dict(os.environ, others | settings, clear=True):
            s3.clear_instance_cache()
            name = f"bucket-{secrets.token_hex(4)}"
            s3().mkdir(name)
            yield f"s3://{name}"
    finally:
        s3.clear_instance_cache()
        server.stop()
