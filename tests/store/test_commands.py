from pathlib import Path
from types import SimpleNamespace

import numpy as np

import histovault as hv
from histovault_stores.bag import Bag, SlideRecord
from support.stores import bag


def test_list_and_show(cli, local):
    local.write("a", bag(5), SlideRecord(mpp=0.5, tile_level0_px=256, mask_downsample=512))
    local.write("blank", Bag(np.empty((0, 8))), SlideRecord(reason="no tissue"))
    [row] = cli("features", "list", "--json").json["features"]
    assert (row["name"], row["slides"], row["empty"], row["tiles"], row["encoder"]) == ("set", 2, 1, 5, "toy")
    assert "toy" in cli("features", "list").out
    shown = cli("features", "show", "set", "--json").json
    assert shown["recipe"]["tile_um"] == 128 and Path(shown["contact_sheet"]).is_file()
    assert [(slide["slide"], slide["status"]) for slide in shown["slides"]] == [
        ("a", "stored"),
        ("blank", "empty"),
    ]
    text = cli("features", "show", "set", "--slide", "blank").out
    assert "no tissue" in text and "finder=otsu" in text and "stored" not in text


def test_looking_makes_no_project_and_unknown_names_list_the_known(cli, tmp_path):
    assert cli("features", "list", "--json").json == {"features": []}
    assert "no feature sets" in cli("features", "list").out
    for verb in ("show", "verify", "remove"):
        outcome = cli("features", verb, "nope")
        assert outcome.status == 2 and "no feature set 'nope'" in outcome.err
    assert not list(tmp_path.iterdir())


def test_verify_names_the_damaged_slide_and_exits_1(cli, local):
    local.write("a", bag())
    local.write("b", bag())
    assert cli("features", "verify", "set").status == 0
    Path(local.url("b"), "y/c/0").write_bytes(b"")
    outcome = cli("features", "verify", "set", "--json")
    assert (outcome.status, outcome.json["damaged"]) == (1, ["b"])
    assert "y/c/0 is missing, cut short" in cli("features", "verify", "set").out
    assert cli("features", "list", "--json").json["features"][0]["damaged"] == 1
    Path(local.backend.url, "featureset.json").unlink()
    assert cli("features", "verify", "set").status == 1
    assert "featureset.json" in cli("features", "list").out


def test_remove_spares_a_set_that_a_model_uses(cli, local, monkeypatch):
    local.write("a", bag())
    local.write("b", bag())
    assert cli("features", "remove", "set", "--slide", "c").status == 2
    assert cli("features", "remove", "set", "--slide", "a").status == 0
    monkeypatch.setattr(hv.Project, "registry", SimpleNamespace(versions_using=lambda name: ["er@1"]))
    refused = cli("features", "remove", "set")
    assert refused.status == 2 and "er@1" in refused.err and "--force" in refused.err
    assert local.slides() == ["b"]
    assert cli("features", "remove", "set", "--force").status == 0
    assert cli("features", "list", "--json").json == {"features": []}


def test_the_commands_work_on_s3(cli, bucket, tmp_path, monkeypatch):
    monkeypatch.setenv("HISTOVAULT_STORE", f"{bucket}/lab")
    np.save(tmp_path / "s.npy", bag().features)
    statuses = [cli("import", "s.npy", "--features", "f", "--json").json["slides"][0]["status"] for _ in "12"]
    assert statuses == ["written", "cached"]
    assert np.array_equal(hv.Project().features("f")["s"].features, bag().features)
    assert [cli("features", verb, "f").status for verb in ("show", "verify", "remove", "verify")] == [
        0,
        0,
        0,
        2,
    ]
    assert not (tmp_path / "vault").exists()


def test_a_sheet_of_some_slides_spares_the_others(cli, local):
    for slide in "ab":
        local.write(slide, bag())
    choices = ([], ["--slide", "a"], ["--slide", "b"])
    sheets = [cli("features", "show", "set", *choice, "--json").json["contact_sheet"] for choice in choices]
    assert [Path(sheet).read_text().count("<figure>") for sheet in sheets] == [2, 1, 1]
    assert len(set(sheets)) == 3 and Path(sheets[0]).name == "set.html"
