import errno
import functools
import json
import shutil
from pathlib import Path

import google_crc32c
import numpy as np
import pytest

from histovault import DamagedError
from histovault_stores import arrays, group
from histovault_stores.bag import Bag
from histovault_stores.store import FeatureStore
from support.stores import RECIPE, bag, same_bag


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(arrays, "CHUNK_BYTES", 48)


def flipped(content, bit):
    return (int.from_bytes(content, "little") ^ 1 << bit).to_bytes(len(content), "little")


@pytest.mark.parametrize("harm", ["removed", "cut short", "one bit"])
def test_harm_to_any_file_is_noticed(store, files, harm):
    features = store.create("set", RECIPE)
    # Each request to the S3 server is slow, so that bag has fewer files.
    features.write("s", bag() if "://" not in store.url else Bag(bag().features))
    paths = files.find(f"{store.url}/set/slides")
    assert len(paths) >= 5
    for path in paths:
        content = files.cat_file(path)
        if harm == "removed":
            files.rm_file(path)
        else:
            files.pipe_file(path, content[:-1] if harm == "cut short" else flipped(content, len(content) * 4))
        assert [(slide, record.status) for slide, record in features.verify()] == [("s", "damaged")], path
        for read in (features.read, lambda slide: features[slide].compute()):
            with pytest.raises(DamagedError, match="Slide 's' of the feature set 'set' is damaged"):
                read("s")
        files.pipe_file(path, content)
    assert features.records()["s"].status == "stored"


def test_every_byte_of_every_file_is_covered(local, monkeypatch):
    local.write("s", Bag(bag().features, bag().x, bag().y))
    monkeypatch.setattr(type(local.backend), "put", lambda *_: None)
    for path in [path for path in Path(local.url("s")).rglob("*") if path.is_file()]:
        content = path.read_bytes()
        for byte in range(len(content)):
            with path.open("r+b") as file:
                file.write(flipped(content, byte * 8 + byte % 8))
            with pytest.raises(DamagedError):
                local.read("s")
        path.write_bytes(content + b"\n")
        with pytest.raises(DamagedError):
            local.read("s")
        path.write_bytes(content)
    assert len(local.read("s")) == 5


def test_sound_files_in_the_wrong_place_are_noticed(local, tmp_path):
    local.write("s", bag(6))
    chunks = Path(local.url("s"), "features", "c")
    shutil.copy(chunks / "0" / "0", chunks / "1" / "0")
    with pytest.raises(DamagedError, match="features/c/1/0 fails its checksum"):
        local.read("s")
    other = FeatureStore(tmp_path / "other").create("set", type(RECIPE)(width=8))
    other.write("t", bag())
    shutil.copytree(other.url("t"), chunks.parents[2] / "t.zarr")
    shutil.copytree(other.url("t"), chunks.parents[2] / "u.zarr")
    assert "another recipe" in local.records()["t"].damage
    assert "holds the slide 't'" in local.records()["u"].damage


def test_non_finite_values_with_a_right_checksum_are_refused(local, monkeypatch):
    monkeypatch.setattr(group, "storable", lambda features, narrow: features)
    local.write("s", Bag(np.full((2, 8), np.inf, np.float16)))
    with pytest.raises(DamagedError, match="NaN or infinite"):
        local.read("s")


def test_a_bad_sector_costs_one_slide(local, monkeypatch):
    local.write("bad", bag())
    local.write("good", bag())
    real_open = Path.open

    def failing_open(path, *arguments, **options):
        if "bad.zarr" in path.parts:
            raise OSError(errno.EIO, "Input/output error")
        return real_open(path, *arguments, **options)

    monkeypatch.setattr(Path, "open", failing_open)
    assert [record.status for record in local.records().values()] == ["damaged", "stored"]


def test_a_rerun_learns_of_damage_and_repairs_it(local):
    for slide in ("chunk", "record", "whole"):
        local.write(slide, bag())
    Path(local.url("chunk"), "features/c/0/0").unlink()
    Path(local.url("record"), "zarr.json").write_text("{")
    assert [record.status for record in local.records().values()] == ["stored", "damaged", "stored"]
    list(local.verify())
    assert [record.status for record in local.records().values()] == ["damaged", "damaged", "stored"]
    with pytest.raises(DamagedError):
        local.pooled()
    for slide in ("chunk", "record"):
        local.write(slide, bag())
    assert {record.status for record in local.records().values()} == {"stored"}
    assert same_bag(local.read("chunk"), bag())


@pytest.mark.parametrize(
    "harm", [Path.unlink, lambda path: path.write_bytes(flipped(path.read_bytes(), 900))]
)
def test_a_damaged_description_is_no_new_set(local, harm):
    local.write("s", bag())
    harm(Path(local.backend.url, "featureset.json"))
    store = FeatureStore(Path(local.backend.url).parent)
    for attempt in (lambda: store.open("set"), lambda: store.create("set", RECIPE)):
        with pytest.raises(DamagedError, match=r"featureset\.json"):
            attempt()
    store.remove("set")
    assert store.names() == []


def resealed(path, **changes):
    """Change attributes, as `name` or `name__member`, and give the file a right checksum again."""
    document = json.loads(path.read_bytes())
    del document["attributes"]["crc32c"]
    for name, value in changes.items():
        *parents, last = name.split("__")
        functools.reduce(dict.get, parents, document["attributes"])[last] = value
    body = json.dumps(document).encode()[:-2]
    path.write_bytes(body + b',"crc32c":"%08x"}}' % google_crc32c.value(body))


@pytest.mark.parametrize(
    "changes",
    [
        *({"tiles": value} for value in (None, "5", 4, -5, 5.0, 10**400)),
        *({"arrays__features__shape": value} for value in ([10**12, 8], [5, 10**12], [5], "58")),
        *({"arrays__features__dtype": value} for value in ("object", "int16", 3)),
        *({"arrays__x__chunk_rows": 0}, {"arrays__x__chunk_crc32c": []}, {"arrays__x__name": "y"}),
        *({"slide": value} for value in (None, 7, "\ud800")),
        *({"subgroup": value} for value in ("../t.zarr", "a\0b")),
        *({"arrays": {}}, {"has_coordinates": False}, {"coordinate_unit": "mm"}, {"origin_px": [[3]]}),
        *({"mpp": float("nan")}, {"format_version": float("inf")}, {"stale": ["why"]}, {"reason": "\ud800"}),
    ],
    ids=lambda changes: ascii(changes)[:40],
)
def test_a_wrong_record_with_a_right_checksum_is_damage(local, changes):
    local.write("s", bag())
    record = Path(local.url("s"), "zarr.json")
    resealed(record)
    assert same_bag(local.read("s"), bag())
    resealed(record, **changes)
    with pytest.raises(DamagedError, match="Embed or import it again"):
        local.read("s")
    assert local.table()["status"].tolist() == ["damaged"]


@pytest.mark.parametrize(
    "changes",
    [
        *({"recipe": value} for value in (None, [])),
        *({"recipe__width": value} for value in ("8", -1, 10**12)),
        *({"recipe__probe": [value]} for value in ("a", float("nan"), 10**400)),
        *({"recipe__level": "x"}, {"recipe__new": 1}, {"recipe__tile_um": "1"}),
    ],
    ids=lambda changes: ascii(changes)[:40],
)
def test_a_wrong_recipe_with_a_right_checksum_is_damage(local, changes):
    resealed(Path(local.backend.url, "featureset.json"), **changes)
    with pytest.raises(DamagedError, match="Restore it from a copy"):
        FeatureStore(Path(local.backend.url).parent).open("set")


def test_endless_nesting_is_damage(local):
    local.write("s", bag())
    Path(local.url("s"), "zarr.json").write_bytes(b"[" * 100_000)
    assert "cut short or changed" in local.records()["s"].damage
