import errno
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import torch

import histovault as hv
from histovault_stores.foreign import parts
from support.stores import bag

VECTORS = bag(6).features.astype(np.float32)
COORDS = np.array([[0, 0], [224, 0], [448, 0], [0, 224], [224, 448], [672, 672]])


@pytest.fixture
def project(tmp_path):
    return hv.Project(tmp_path / "vault")


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "in").mkdir()
    return tmp_path / "in"


def h5(path, arrays, **attributes):
    """Attributes are given for `root` or for an array."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file.update(arrays)
        for name, values in attributes.items():
            (file if name == "root" else file[name]).attrs.update(values)


def trident(path, encoder="uni", features=VECTORS, magnification=20):
    tiling = {"patch_size": 256, "patch_size_level0": 512, "target_magnification": magnification}
    h5(
        path,
        {"features": features, "coords": COORDS[: len(features)]},
        features={"encoder": encoder},
        coords=tiling,
    )


def statuses(table):
    return dict(zip(table["slide"], table["status"], strict=True))


def coordinates(stored):
    return np.column_stack([stored.x, stored.y])


def test_the_real_trident_file(project, data):
    path = data / "features" / "trident_resnet50_CMU-1-Small-Region.h5"
    project.import_features(path, "f")
    features = project.features("f")
    stored, record = features.read(path.stem), features.record(path.stem)
    with h5py.File(path) as file:
        assert np.array_equal(stored.features, file["features"][:].astype(np.float16))
        assert np.array_equal(coordinates(stored), file["coords"])
    assert (features.recipe.encoder, features.recipe.tile_px, features.recipe.tile_um) == (
        "resnet50",
        256,
        None,
    )
    assert (record.mpp, record.tile_level0_px, record.width_px, record.coordinate_unit) == (
        None,
        256,
        2220,
        "px",
    )


def test_the_real_old_stamp_file(project, data):
    project.import_features(data / "features" / "stamp_legacy.h5", "f")
    features = project.features("f")
    with h5py.File(data / "features" / "stamp_legacy.h5") as file:
        assert np.array_equal(features.read("stamp_legacy").features, file["feats"])
        assert np.allclose(coordinates(features.read("stamp_legacy")), file["coords"][:] / 224 * 256)
    assert features.record("stamp_legacy").coordinate_unit == "um" and features.recipe.tile_um == 256


def test_the_real_tensor_is_imported_and_the_checkpoint_is_not(cli, project, data):
    paths = sorted((data / "features").glob("*.pt"))
    outcome = cli("import", *paths, "--features", "f", "--json")
    assert outcome.status == 1
    assert [(row["slide"], row["status"], row["tiles"]) for row in outcome.json["slides"]] == [
        (paths[0].stem, "written", 36),
        ("chief_survival_rcc", "failed", 0),
    ]
    expected = torch.load(paths[0], weights_only=True).numpy()
    np.testing.assert_allclose(
        project.features("f").read(paths[0].stem).features, expected, rtol=1e-3, atol=1e-6
    )


def test_the_real_archive_of_bags(project, data):
    table = project.import_features(data / "tcga" / "bags_crc.npz", "f")
    archive = np.load(data / "tcga" / "bags_crc.npz")
    assert table["status"].tolist() == ["written"] * 588
    assert np.array_equal(project.features("f").to_xarray(archive["slide_id"]).features, archive["features"])


def test_clam_folders(project, folder):
    h5(folder / "h5_files" / "a.1.h5", {"features": VECTORS, "coords": COORDS})
    h5(
        folder / "patches" / "a.1.h5",
        {"coords": COORDS},
        coords={"patch_size": 256, "patch_level": 1, "downsample": [4.0, 4.0]},
    )
    (folder / "pt_files").mkdir()
    torch.save(torch.from_numpy(VECTORS), folder / "pt_files" / "a.1.pt")
    (folder / "process_list.csv").write_text("slide_id\na.1\n")
    assert statuses(project.import_features(folder, "f")) == {"a.1": "written"}
    assert np.array_equal(coordinates(project.features("f").read("a.1")), COORDS)
    assert project.features("f").record("a.1").tile_level0_px == 1024


def test_stamp_files(project, folder):
    facts = {"unit": "um", "tile_size_um": 256.0, "tile_size_px": 224, "extractor": "x", "feat_type": "tile"}
    h5(folder / "new.h5", {"feats": VECTORS, "coords": COORDS / 3}, root=facts)
    h5(
        folder / "old.h5",
        {"feats": VECTORS, "coords": COORDS, "augmented": np.arange(6) > 3},
        root={"extractor": "x"},
    )
    h5(folder / "unitless.h5", {"feats": VECTORS, "coords": COORDS * 1.1}, root={"extractor": "x"})
    table = project.import_features(folder, "f")
    assert table["tiles"].tolist() == [6, 4, 0] and "no unit" in table["reason"][2]
    assert np.array_equal(coordinates(project.features("f").read("new")), COORDS / 3)
    assert project.features("f").read("old").x.tolist() == [0, 256, 512, 0]


def test_slide2vec_folders(project, folder):
    for name in ("tile_embeddings", "tiles"):
        (folder / name).mkdir()
    torch.save(torch.from_numpy(VECTORS), folder / "tile_embeddings" / "a.pt")
    np.savez(folder / "tile_embeddings" / "b.npz", features=VECTORS, tile_index=np.arange(6))
    notes = {"encoder_name": "uni", "requested_tile_size_px": 224, "requested_spacing_um": 0.5}
    tiling = {"tiling": {"tile_size_lv0": 448, "effective_spacing_um": 0.504, "effective_tile_size_px": 224}}
    for slide in "ab":
        (folder / "tile_embeddings" / f"{slide}.meta.json").write_text(json.dumps(notes))
        (folder / "tiles" / f"{slide}.coordinates.meta.json").write_text(json.dumps(tiling))
        np.savez(
            folder / "tiles" / f"{slide}.coordinates.npz",
            x=COORDS[:, 0],
            y=COORDS[:, 1],
            tissue_fractions=np.ones(6),
        )
    assert statuses(project.import_features(folder, "f")) == {"a": "written", "b": "written"}
    features = project.features("f")
    assert (features.recipe.encoder, features.recipe.tile_um) == ("uni", 112)
    assert features.record("b").mpp == pytest.approx(0.252) and features.record("b").tile_level0_px == 448
    assert (
        np.array_equal(coordinates(features.read("a")), COORDS) and features.read("a").tissue_fraction.all()
    )


def test_bare_arrays_in_their_usual_shapes(project, folder):
    tensor = torch.from_numpy(VECTORS)
    torch.save(tensor[None].clone().requires_grad_(), folder / "batched.pt")
    torch.save({"features": tensor, "coords": torch.from_numpy(COORDS), "name": "x"}, folder / "named.PT")
    torch.save(tensor.bfloat16(), folder / "brain.pt")
    np.save(folder / "S.svs.npy", np.asfortranarray(VECTORS.astype(">f8")))
    np.savez(folder / "lone.npz", VECTORS)
    np.savez(folder / "extras.npz", features=VECTORS, coords=COORDS, notes=np.array({}, object))
    (folder / "._batched.pt").write_text("a Mac's resource fork")
    table = project.import_features(folder, "f")
    assert statuses(table) == dict.fromkeys(["S", "batched", "brain", "extras", "lone", "named"], "written")
    for slide in table["slide"]:
        expected = tensor.bfloat16().float() if slide == "brain" else VECTORS
        assert np.array_equal(project.features("f").read(slide).features, expected)
        assert project.features("f").record(slide).has_coordinates == (slide in ("named", "extras"))


def test_one_vector_for_each_slide(project, folder):
    table = pd.DataFrame(VECTORS[:3], columns=[f"f{at}" for at in range(8)]).assign(ER=[0, 1, 1], site="A")
    table.insert(0, "Slide ID", ["007.svs", "7.svs", "holed.svs"])
    table.loc[2, "f3"] = np.nan
    table[sorted(table.columns, reverse=True)].to_csv(folder / "v.csv", sep=";", decimal=",", index=False)
    np.savez(folder / "v.npz", slide_id=["x", "y"], features=VECTORS[3:5])
    np.save(folder / "z.npy", VECTORS[5])
    outcome = project.import_features([folder / "v.csv", folder], "f")
    assert statuses(outcome) == {**dict.fromkeys(["007", "7", "x", "y", "z"], "written"), "holed": "failed"}
    assert project.features("f").recipe.level == "slide"
    np.testing.assert_allclose(project.features("f").pooled(), VECTORS[[0, 1, 3, 4, 5]], rtol=1e-6)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_bad_files_fail_alone_each_with_its_cause(project, folder, tmp_path):
    for number in range(12):
        trident(folder / f"good{number}.h5")
    trident(folder / "a_narrow.h5", features=VECTORS[:, :4])
    trident(folder / "encoder.h5", encoder="virchow")
    trident(folder / "magnified.h5", magnification=10)
    trident(folder / "nan.h5", features=VECTORS * np.nan)
    trident(folder / "no_tiles.h5", features=np.empty(0))
    h5(folder / "uneven.h5", {"features": VECTORS, "coords": COORDS[:2]})
    with h5py.File(folder / "unwritten.h5", "w") as file:
        file.create_dataset("features", (6, 8), "f4", chunks=(1, 8))[:3] = 1
    torch.save(Trap(tmp_path / "sprung"), folder / "pickle.pt")
    np.save(folder / "objects.npy", np.array(Trap(tmp_path / "sprung")))
    np.savez(folder / "zipped_objects.npz", features=np.array(Trap(tmp_path / "sprung")))
    np.save(folder / "image.npy", np.zeros((2, 3, 4)))
    (folder / "link.h5").symlink_to(folder / "nowhere")
    causes = {
        "a_narrow": "width: 4, not 8",
        "encoder": "encoder: virchow, not uni",
        "magnified": "magnification: 10, not 20",
        "nan": "NaN or infinite",
        "uneven": "6 vectors, and coordinates",
        "unwritten": "never written",
        "pickle": "could run code",
        "objects": "pickle",
        "zipped_objects": "could run code",
        "image": "shape (2, 3, 4)",
        "link": "cannot be read",
    }
    table = project.import_features(folder, "f").set_index("slide")
    assert table["status"].value_counts().to_dict() == {"written": 12, "failed": len(causes), "empty": 1}
    for slide, cause in causes.items():
        assert cause in table["reason"][slide]
    assert not (tmp_path / "sprung").exists() and len(project.features("f")) == 13


@pytest.mark.parametrize("suffix", [".h5", ".pt", ".npy", ".npz"])
def test_files_cut_short_fail_and_make_no_set(project, folder, tmp_path, suffix):
    whole = tmp_path / f"whole{suffix}"
    save = {".h5": lambda path, _: trident(path), ".pt": lambda path, x: torch.save(torch.tensor(x), path)}
    {**save, ".npy": np.save, ".npz": np.savez}[suffix](whole, VECTORS)
    content = whole.read_bytes()
    for length in (0, 1, 5, 40, 130, len(content) // 2, len(content) - 30):
        (folder / f"{length}{suffix}").write_bytes(content[:length])
    table = project.import_features(folder, "f")
    assert set(table["status"]) == {"failed"} and table["reason"].str.contains(str(folder), regex=False).all()
    assert project.store.names() == []


def test_an_array_past_the_limit_is_refused_unread(project, folder):
    with h5py.File(folder / "huge.h5", "w") as file:
        file.create_dataset("features", (10**8, 1024), "f4", chunks=(1, 1024))
    assert f"the limit is {parts.MAX_ARRAY_GB} GB" in project.import_features(folder, "f")["reason"][0]


def test_values_that_float16_would_damage_stay_float32(project, folder):
    for name, scale in (("huge", 1e6), ("tiny", 1e-9)):
        np.save(folder / f"{name}.npy", VECTORS * np.float32(scale))
    project.import_features(folder, "f")
    for name in ("huge", "tiny"):
        assert np.array_equal(project.features("f").read(name).features, np.load(folder / f"{name}.npy"))


def test_a_rerun_does_only_what_changed_or_is_damaged(project, folder):
    for slide in "abc":
        np.save(folder / f"{slide}.npy", VECTORS)
    project.import_features(folder, "f")
    np.save(folder / "b.npy", VECTORS[:2])
    Path(project.features("f").url("c"), "features/c/0/0").unlink()
    project.verify_features("f")
    table = project.import_features(folder, "f")
    assert statuses(table) == {"a": "cached", "b": "written", "c": "written"}
    assert table["tiles"].tolist() == [6, 2, 6] and set(project.verify_features("f")["status"]) == {"stored"}


def test_one_id_for_two_slides_is_refused(project, folder):
    for lab, rows in (("one", 6), ("two", 3), ("copy", 6)):
        (folder / lab).mkdir()
        np.save(folder / lab / "1.npy", VECTORS[:rows])
    with pytest.raises(hv.InputError, match=r"one/1\.npy and .*two/1\.npy"):
        project.import_features(folder, "f")
    assert project.store.names() == []
    outcomes = [project.import_features(folder / lab, "f")["status"][0] for lab in ("one", "two", "copy")]
    assert outcomes == ["written", "failed", "written"] and len(project.features("f").read("1")) == 6


def test_options_fill_gaps_and_never_overrule(cli, project, folder):
    trident(folder / "a.h5")
    assert cli("import", folder, "--features", "f", "--mpp", 0.5, "--slide-mpp", 0.25).status == 0
    record = project.features("f").record("a")
    assert (project.features("f").recipe.tile_um, record.mpp, record.mpp_source) == (128, 0.25, "option")
    wrong = cli("import", folder, "--features", "g", "--encoder", "other")
    assert wrong.status == 1 and "encoder: uni, not other" in wrong.out
    assert cli("import", folder, "--features", "f", "--mpp", 1).status == 2
    assert cli("import", folder, "--features", "g", "--slide-mpp", 0).status == 2


def test_unknowns_equal_nothing_but_by_the_users_word(project, folder, local):
    np.save(folder / "a.npy", VECTORS)
    for name in ("first", "second"):
        project.import_features(folder, name)
    project.import_features(folder, "vouched", same_recipe_as="first")
    first, second, vouched = (project.features(name).recipe for name in ("first", "second", "vouched"))
    assert first.differences(second) and not first.differences(vouched) and "user's word" in vouched.source
    with pytest.raises(hv.InputError, match="--same-recipe-as 'set'"):
        project.import_features(folder, "set")
    trident(folder / "t" / "b.h5", encoder="another tool's name for it")
    assert statuses(project.import_features(folder / "t", "set", same_recipe_as="set")) == {"b": "written"}
    np.save(folder / "wide.npy", np.ones((2, 9)))
    with pytest.raises(hv.InputError, match="width: 9, not 8"):
        project.import_features(folder / "wide.npy", "new", same_recipe_as="set")


@pytest.mark.parametrize(
    ("name", "cause"), [("in", "no feature files"), ("x.h5", "not exist"), ("s.svs", "embed")]
)
def test_wrong_inputs_exit_2(cli, folder, name, cause):
    (folder.parent / "s.svs").touch()
    outcome = cli("import", name, "--features", "f")
    assert outcome.status == 2 and cause in outcome.err


def test_two_imports_at_once_share_one_new_set(project, folder):
    for number in range(20):
        np.save(folder / f"{number}.npy", bag(seed=number).features)
    with ThreadPoolExecutor(2) as threads:
        tables = list(threads.map(project.import_features, [folder] * 2, ["f"] * 2))
    assert all(set(table["status"]) <= {"written", "cached"} for table in tables)
    assert project.verify_features("f")["status"].tolist() == ["stored"] * 20


def test_slideflow_bags_get_their_corners(project, folder, tmp_path):
    for slide in "ab":
        torch.save(torch.from_numpy(VECTORS), folder / f"{slide}.pt")
        np.savez(folder / f"{slide}.index.npz", COORDS + 112)
    assert statuses(project.import_features(sorted(folder.iterdir()), "bare")) == dict.fromkeys(
        "ab", "written"
    )
    assert np.array_equal(coordinates(project.features("bare").read("a")), COORDS + 112)
    assert "centres" in project.export_features("bare", tmp_path / "refused", "trident")["reason"][0]
    (folder / "bags_config.json").write_text(json.dumps({"tile_px": 224, "tile_um": 112, "normalizer": None}))
    (folder / "a.pt").touch()
    assert statuses(project.import_features(folder, "bare")) == {"a": "written", "b": "cached"}
    project.import_features(folder, "sized")
    project.export_features("sized", tmp_path / "out", "trident", slide_mpp=0.5)
    with h5py.File(tmp_path / "out" / "a.h5") as file:
        assert np.array_equal(file["coords"], COORDS)
    project.import_features(folder, "sized", slide_mpp=0.5)
    assert np.array_equal(coordinates(project.features("sized").read("a")), COORDS)
    np.savez(folder / "a.index.npz", COORDS[:2])
    np.savez(folder / "lost.index.npz", COORDS)
    table = project.import_features(folder, "sized")
    assert statuses(table) == {"a": "failed", "b": "cached", "lost.index": "failed"}
    assert "coordinates and no features" in table["reason"][2]


def test_one_slide_in_the_shapes_that_scripts_save(project, folder, tmp_path):
    tensor = torch.from_numpy(VECTORS)
    np.save(folder / "stacked.npy", VECTORS[:, None])
    np.save(folder / "pooled.npy", VECTORS[:, :, None, None])
    np.save(folder / "pooled_coords.npy", COORDS)
    torch.save(list(tensor[:, None]), folder / "listed.pt")
    torch.save({"features": tensor, "coords": [tuple(pair) for pair in COORDS]}, folder / "pairs.pt")
    names = np.array(["a", None])
    torch.save(
        {"feats": np.asfortranarray(VECTORS, ">f8"), "coords": COORDS, "names": names}, folder / "numpy.pt"
    )
    table = project.import_features(folder, "f")
    assert statuses(table) == dict.fromkeys(["listed", "numpy", "pairs", "pooled", "stacked"], "written")
    for slide in table["slide"]:
        stored = project.features("f").read(slide)
        assert np.array_equal(stored.features, VECTORS)
        assert slide in ("listed", "stacked") or np.array_equal(coordinates(stored), COORDS)
    torch.save({"features": np.array([Trap(tmp_path / "sprung")])}, folder / "trap.pt")
    torch.save({"features": names}, folder / "objects.pt")
    failed = project.import_features([folder / "objects.pt", folder / "trap.pt"], "f")["reason"]
    assert "array of object" in failed[0] and "could run code" in failed[1]
    assert not (tmp_path / "sprung").exists() and np.ndarray not in torch.serialization.get_safe_globals()


def test_a_table_without_ids_is_one_slide(project, folder):
    frame = pd.DataFrame(VECTORS)
    frame.to_csv(folder / "dsmil.csv", index=False)
    frame.to_csv(folder / "indexed.csv")
    frame.set_axis(frame.index * 1.0).to_excel(folder / "book.xlsx")
    frame.add_prefix("f").assign(x=COORDS[:, 0], y=COORDS[:, 1]).to_csv(folder / "placed.csv.gz", sep=";")
    frame.set_axis(pd.Index(list("uvwxyz"), name="Patch name")).to_csv(folder / "named.csv")
    table = project.import_features([folder, *folder.glob("[bnp]*")], "f")
    assert statuses(table) == dict.fromkeys(["book", "dsmil", "indexed", "named", "placed"], "written")
    assert all(
        np.array_equal(project.features("f").read(slide).features, VECTORS) for slide in table["slide"]
    )
    assert np.array_equal(coordinates(project.features("f").read("placed")), COORDS)


def test_ids_are_told_from_row_numbers(project, folder):
    frame, path = pd.DataFrame(VECTORS[:3]), folder / "v.csv"
    for ids in (["007", "008", "009"], [1001, 1002, 1003], ["0.svs", "1.svs", "b.svs"]):
        frame.set_axis(ids).to_csv(path)
        assert project.import_features(path, "f")["slide"].tolist() == [
            str(i).removesuffix(".svs") for i in ids
        ]
    frame.set_axis(pd.Index(list("abc"), name="name")).reset_index().to_csv(path)
    assert project.import_features(path, "f")["slide"].tolist() == list("abc")
    for write, cause in (
        (frame.set_axis([1, 2, 3]).to_csv, "may number its rows or name its slides"),
        (lambda path: frame.rename(columns={0: ""}).to_csv(path, index=False), "no column of slide ids"),
        (frame.assign(label=1).to_csv, "no column of slide ids"),
        (lambda path: frame.set_axis(list("abc")).to_csv(path, header=False), "Add a header"),
    ):
        write(path)
        with pytest.raises(hv.InputError, match=cause):
            project.import_features(path, "new")


def test_no_file_that_looks_like_features_is_passed_over_in_silence(cli, folder):
    np.save(folder / "a.npy", VECTORS)
    for name in (
        "b.pkl",
        "c.safetensors",
        "d.csv",
        "e.h5.gz",
        "patches/f.h5",
        "patches/a_patches.h5",
        "log.txt",
    ):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).touch()
    outcome = cli("import", folder, "--features", "f")
    named = {path.name for path in folder.rglob("*.*") if str(path) in outcome.err}
    assert outcome.status == 0 and named == {"b.pkl", "c.safetensors", "d.csv", "e.h5.gz", "f.h5"}


def test_a_set_is_extended_by_its_own_facts(project, folder):
    np.save(folder / "a.npy", VECTORS)
    project.import_features(folder, "f", encoder="uni", tile_px=256, mpp=0.5, slide_mpp=0.25)
    np.save(folder / "b.npy", VECTORS)
    assert statuses(project.import_features(folder, "f")) == {"a": "cached", "b": "written"}
    np.save(folder / "a.npy", VECTORS[:2])
    trident(folder / "c.h5", encoder="virchow")
    table = project.import_features(folder, "f", mpp=0.5)
    assert statuses(table) == {"a": "written", "b": "cached", "c": "failed"}
    assert (project.features("f").record("a").mpp, project.features("f").record("a").tile_level0_px) == (
        0.25,
        512,
    )


def test_a_file_overwritten_by_a_bad_one_makes_its_slides_stale(project, folder, monkeypatch):
    for slide in ("cut", "nan", "narrow", "unmounted", "unreadable"):
        np.save(folder / f"{slide}.npy", VECTORS)
    np.savez(folder / "many.npz", slide_id=list("xxxyyy"), features=VECTORS)
    project.import_features(folder, "f")
    (folder / "cut.npy").write_bytes(b"\x93NUMPY")
    (folder / "many.npz").write_bytes(b"PK")
    np.save(folder / "nan.npy", VECTORS * np.nan)
    np.save(folder / "narrow.npy", VECTORS[:, :4])
    (folder / "unmounted.npy").unlink()
    (folder / "unmounted.npy").symlink_to(folder / "mount" / "unmounted.npy")
    (folder / "unreadable.npy").touch()
    real_open = Path.open

    def failing_open(path, *arguments, **options):
        if path.name == "unreadable.npy":
            raise OSError(errno.EIO, "Input/output error")
        return real_open(path, *arguments, **options)

    monkeypatch.setattr(Path, "open", failing_open)
    assert project.import_features(folder, "f")["status"].tolist() == ["failed"] * 8
    stale = [slide for slide, record in project.features("f").records().items() if record.stale]
    assert stale == ["cut", "nan", "narrow", "x", "y"]
    np.save(folder / "cut.npy", VECTORS)
    assert statuses(project.import_features(folder, "f"))["cut"] == "written"
    assert np.array_equal(project.features("f").read("cut").features, VECTORS)


def test_a_table_overwritten_by_a_bad_one_makes_its_slides_stale(project, folder, tmp_path):
    for slide in "ab":
        pd.DataFrame(VECTORS).to_csv(folder / f"{slide}.csv", index=False)
    pd.DataFrame(VECTORS[:2], index=["x", "y"]).to_csv(tmp_path / "vectors.csv")
    for name, named, spoiled, stale in (
        ("tiles", folder, folder / "a.csv", ["a"]),
        ("vectors", tmp_path / "vectors.csv", tmp_path / "vectors.csv", ["x", "y"]),
    ):
        project.import_features(named, name)
        spoiled.write_text("")
        assert "is empty" in project.import_features(named, name).set_index("slide")["reason"][stale[0]]
        assert [slide for slide, record in project.features(name).records().items() if record.stale] == stale
