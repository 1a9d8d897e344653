import hashlib
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch

import histovault as hv
from histovault.importing import stamp_names
from histovault_stores.bag import Bag, SlideRecord
from support.stores import RECIPE, bag

BAG = bag(6)
COORDS = np.column_stack([BAG.x, BAG.y])


@pytest.fixture
def project(local, tmp_path):
    local.write("a.1", BAG, SlideRecord(mpp=0.2527, tile_level0_px=507, width_px=9000, height_px=7000))
    local.write("blank", Bag(np.empty((0, 8))), SlideRecord(reason="no tissue"))
    return hv.Project(tmp_path / "vault")


def test_trident_layout(project, tmp_path):
    assert project.export_features("set", tmp_path, "trident")["status"].tolist() == ["written", "empty"]
    with h5py.File(tmp_path / "a.1.h5") as file:
        assert file["features"].dtype == np.float32 and file["features"].attrs["encoder"] == "toy"
        assert file["coords"].dtype == np.int64 and np.array_equal(file["coords"], COORDS)
        tiling = dict(file["coords"].attrs)
    expected = {
        "patch_size": 256,
        "patch_size_level0": 507,
        "overlap": 0,
        "level0_width": 9000,
        "name": "a.1",
    }
    assert tiling.items() >= {**expected, "level0_magnification": 40, "target_magnification": 20}.items()


def test_clam_layout(project, tmp_path):
    project.export_features("set", tmp_path, "clam")
    tensor = torch.load(tmp_path / "pt_files" / "a.1.pt", weights_only=True)
    assert tensor.dtype == torch.float32 and np.array_equal(tensor, BAG.features)
    with h5py.File(tmp_path / "h5_files" / "a.1.h5") as file:
        assert np.array_equal(file["features"], BAG.features) and np.array_equal(file["coords"], COORDS)


def test_stamp_layout(project, tmp_path):
    project.export_features("set", tmp_path, "stamp")
    with h5py.File(tmp_path / "a.1.h5") as file:
        assert file["feats"].dtype == np.float16 and np.allclose(file["coords"], COORDS * 0.2527)
        expected = {
            "unit": "um",
            "tile_size_um": 128,
            "tile_size_px": 256,
            "extractor": "toy",
            "feat_type": "tile",
        }
        assert dict(file.attrs).items() >= expected.items()


def test_a_round_trip_through_every_format_keeps_features_and_coordinates(project, tmp_path):
    name = "set"
    for layout in ("trident", "stamp", "clam"):
        project.export_features(name, tmp_path / layout, layout)
        assert project.import_features(tmp_path / layout, layout)["status"].tolist() == ["written"]
        name = layout
    stored = project.features("clam").read("a.1")
    assert np.array_equal(stored.features, BAG.features)
    assert np.array_equal(np.column_stack([stored.x, stored.y]), COORDS)


def test_the_real_trident_file_comes_back_with_its_attributes(project, data, tmp_path):
    original = data / "features" / "trident_resnet50_CMU-1-Small-Region.h5"
    project.import_features(original, "real")
    project.export_features("real", tmp_path, "trident")
    with h5py.File(original) as before, h5py.File(tmp_path / original.name) as after:
        np.testing.assert_allclose(after["features"], before["features"], rtol=1e-3, atol=1e-7)
        assert np.array_equal(after["coords"], before["coords"])
        for name in before["coords"].attrs.keys() - {"name", "savetodir"}:
            assert after["coords"].attrs[name] == before["coords"].attrs[name]


def test_microns_are_never_written_as_pixels(cli, data, tmp_path):
    cli("import", data / "features" / "stamp_legacy.h5", "--features", "old")
    refused = cli("export", "old", "out", "--format", "trident")
    assert refused.status == 1 and "--slide-mpp" in refused.out and not list(tmp_path.glob("out/*"))
    assert cli("export", "old", "out", "--format", "trident", "--slide-mpp", 0.25).status == 0
    with h5py.File(tmp_path / "out" / "stamp_legacy.h5") as file:
        assert file["coords"][0].tolist() == [0, 1024] and file["coords"].attrs["patch_size_level0"] == 1024


@pytest.mark.parametrize("layout", ["trident", "clam", "stamp"])
def test_one_vector_a_slide_stays_one(project, tmp_path, layout):
    np.save(tmp_path / "s.npy", np.arange(8, dtype=np.float32) / 3)
    project.import_features(tmp_path / "s.npy", "vectors")
    project.export_features("vectors", tmp_path / "out", layout)
    project.import_features(tmp_path / "out", "back")
    assert project.features("back").recipe.level == "slide"
    assert np.array_equal(project.features("back").read("s").features[0], np.load(tmp_path / "s.npy"))


def test_export_stays_in_its_folder_and_spares_what_is_there(cli, project, local, tmp_path):
    local.write("../up", BAG)
    assert cli("export", "set", "out", "--format", "trident").status == 0
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["%2E.%2Fup.h5", "a.1.h5"]
    h5py.File(tmp_path / "out" / "a.1.h5", "w").close()
    again = cli("export", "set", "out", "--format", "trident")
    assert again.status == 2 and "--overwrite" in again.err
    assert cli("export", "set", "out", "--format", "trident", "--overwrite").status == 0
    assert "Did you mean 'trident'" in cli("export", "set", "new", "--format", "tridnet").err


@pytest.mark.parametrize(("layout", "finished"), [("trident", 1), ("stamp", 1), ("clam", 3)])
def test_an_export_that_was_killed_goes_on(project, local, tmp_path, monkeypatch, layout, finished):
    local.write("b", BAG, SlideRecord(mpp=0.5))
    project.export_features("set", tmp_path / "whole", layout)
    renames, rename = iter(range(finished)), Path.replace

    def dying(path, target):
        if next(renames, None) is None:
            path.rename(path.with_suffix(".12345"))  # as a process that is gone leaves it
            raise KeyboardInterrupt
        rename(path, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("histovault.importing.outcomes.DEFAULT_THREADS", 1)
        patch.setattr(Path, "replace", dying)
        project.export_features("set", tmp_path / "out", layout)
    resumed = project.export_features("set", tmp_path / "out", layout)
    assert resumed["status"].tolist() == ["cached", "written", "empty"]
    whole, out = (
        {path.name: path.read_bytes() for path in (tmp_path / name).rglob("*.*")} for name in ("whole", "out")
    )
    assert out == whole
    local.write("b", bag(seed=1), SlideRecord(mpp=0.5))
    with pytest.raises(hv.InputError, match=r"b\.h5 is there already"):
        project.export_features("set", tmp_path / "out", layout)


@pytest.mark.parametrize(
    ("encoder", "width", "weights", "word", "expected"),
    [
        ("conch-v1.5", 768, None, None, "conch1_5"),
        ("uni_v2", 1536, None, None, "uni2"),
        ("ctranspath", 768, None, None, "ctranspath"),
        ("ctranspath", 768, b"CHIEF", None, "chief-ctranspath"),
        ("ctranspath", 768, b"tuned", None, "histovault-ctranspath"),
        ("uni", 1024, b"local", "uni", "uni"),
        ("virchow2", 2560, None, None, "histovault-virchow2"),
        ("virchow2", 1280, None, None, "virchow2"),
        ("uni-tuned", 1024, None, None, "histovault-uni-tuned"),
    ],
)
def test_stamp_gets_its_own_name_only_for_its_own_features(
    project, tmp_path, monkeypatch, encoder, width, weights, word, expected
):
    monkeypatch.setitem(stamp_names.CHECKPOINTS, hashlib.sha256(b"CHIEF").hexdigest(), "chief-ctranspath")
    (tmp_path / "weights").write_bytes(weights or b"")
    recipe = replace(RECIPE, encoder=encoder, width=width, source=weights and f"file:{tmp_path}/weights")
    project.store.create("f", recipe).write("s", bag(width=width), SlideRecord(mpp=0.5))
    project.export_features("f", tmp_path / "out", "stamp", extractor=word)
    with h5py.File(tmp_path / "out" / "s.h5") as file:
        assert file.attrs["extractor"] == expected
    project.import_features(tmp_path / "out", "back")
    assert project.features("back").recipe.encoder == encoder
