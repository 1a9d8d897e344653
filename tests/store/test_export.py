import h5py
import numpy as np
import pytest
import torch

import histovault as hv
from histovault_stores.bag import Bag, SlideRecord
from support.stores import bag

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
    again = cli("export", "set", "out", "--format", "trident")
    assert again.status == 2 and "--overwrite" in again.err
    assert cli("export", "set", "out", "--format", "trident", "--overwrite").status == 0
    assert "Did you mean 'trident'" in cli("export", "set", "new", "--format", "tridnet").err
