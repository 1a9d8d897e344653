import base64
import io
import re
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from histovault import InputError, Project, StoreError
from histovault.embedding import job
from histovault.embedding.engine import Engine
from histovault.embedding.settings import EmbedSettings
from support.slides import GLASS, TOY, on_glass, spoil_stored_tiles, tissue, toy_encoder, write_svs


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path / "vault", plugins=[TOY])


@pytest.fixture
def embed(project, tmp_path):
    def run(slides=tmp_path / "in", encoder=TOY, **settings):
        return project.embed(slides, encoder=encoder, features="f", workers=0, **settings).set_index("slide")

    return run


def test_fluorescence_and_unreadable_formats_fail_alone(embed, tmp_path):
    write_svs(tmp_path / "in/good.svs")
    write_svs(tmp_path / "in/dapi.svs", tissue(colour=(0, 0, 160)))
    (tmp_path / "in/philips.isyntax").write_text("pixels")
    table = embed()
    assert table["status"].to_dict() == {"dapi": "failed", "good": "written", "philips": "failed"}
    assert "not brightfield" in table.loc["dapi", "reason"]
    assert "not readable" in table.loc["philips", "reason"]


def test_each_slide_gets_its_outcome_and_a_rerun_does_nothing_twice(embed, project, tmp_path):
    write_svs(tmp_path / "in/007.1.svs")
    write_svs(tmp_path / "in/blank.svs", np.full((600, 600, 3), GLASS, np.uint8))
    write_svs(tmp_path / "in/no-mpp.svs", mpp=None)
    (tmp_path / "in/junk.svs").write_text("not a slide")
    first = embed()
    assert first["status"].to_dict() == {
        "007.1": "written",
        "blank": "empty",
        "junk": "failed",
        "no-mpp": "failed",
    }
    assert "--slide-mpp" in first.loc["no-mpp", "reason"]
    assert project.features("f")["007.1"]["features"].sizes == {"tile": 16, "dim": 8}

    second = embed(slide_mpp=0.25)
    assert second["status"].to_dict() == {
        "007.1": "cached",
        "blank": "empty",
        "junk": "failed",
        "no-mpp": "written",
    }
    assert second["tiles"].tolist() == [16, 0, 0, 4]
    assert embed().loc["no-mpp", "status"] == "cached"
    assert embed(slide_mpp=0.5).loc["no-mpp", ["status", "tiles"]].tolist() == ["written", 16]


def test_each_vector_belongs_to_its_coordinates(embed, project, tmp_path):
    pixels = np.vstack([tissue(256, 1280, row, (200, 60 + 30 * row, 180)) for row in range(3)])
    embed(
        write_svs(tmp_path / "s.svs", pixels, compression="zlib"),
        overlap=0.5,
        min_tissue=1,
        precision="float32",
    )
    bag = project.features("f").read("s")
    assert len(bag) == 9 * 5
    tiles = [pixels[y : y + 256, x : x + 256].copy() for x, y in zip(bag.x, bag.y, strict=True)]
    np.testing.assert_allclose(bag.features, Engine(TOY, precision="float32").embed(tiles), rtol=1e-3)


def test_a_column_overrides_the_slides_own_pixel_size(embed, project, tmp_path):
    write_svs(tmp_path / "s.svs")
    (tmp_path / "list.csv").write_text("path,mpp\ns.svs,0.25\ngone.svs,\n")
    table = embed(tmp_path / "list.csv")
    assert table["tiles"].to_dict() == {"gone": 0, "s": 4}
    assert "There is no file" in table.loc["gone", "reason"]
    assert project.features("f").record("s").mpp_source == "column"


def test_another_recipe_is_refused_with_the_difference(embed, project, tmp_path):
    write_svs(tmp_path / "in/s.svs")
    embed(tile_px=128)
    with pytest.raises(StoreError, match="tile_px: 128, not 256"):
        embed()
    with pytest.raises(StoreError, match="weights_digest"):
        embed(encoder=toy_encoder(seed=1), tile_px=128)
    with pytest.raises(StoreError, match="probe"):
        embed(encoder=toy_encoder(after=lambda pixels, vectors: vectors.flip(1)), tile_px=128)
    write_svs(tmp_path / "in/t.svs")
    assert embed(encoder=None, precision="float32")["tiles"].tolist() == [64, 64]


def test_a_models_recipe_is_repeated_or_refused(embed, project, tmp_path):
    slide = write_svs(tmp_path / "in/s.svs")
    embed(tile_px=128, min_tissue=1)
    recipe = project.features("f").recipe
    assert project.embed_like(recipe, slide, "dense", overlap=0.5, workers=0)["tiles"].item() == 15 * 15
    with pytest.raises(InputError, match="weights_digest"):
        Project(project.path, plugins=[toy_encoder(seed=1)]).embed_like(recipe, slide, "other", workers=0)


def test_replaced_moved_and_namesake_slides(embed, project, tmp_path):
    write_svs(tmp_path / "in/s.svs")
    embed()
    write_svs(tmp_path / "in/s.svs", tissue(512, 512))
    assert embed().loc["s"].tolist() == ["written", 4, ""]
    shutil.move(tmp_path / "in", tmp_path / "moved")
    assert embed(tmp_path / "moved").loc["s", "status"] == "cached"
    namesake = write_svs(tmp_path / "other/s.svs")
    assert "--replace" in embed(namesake).loc["s", "reason"]
    assert project.features("f").record("s").tiles == 4
    assert embed(namesake, replace=True).loc["s", "tiles"] == 16


def test_a_slide_found_damaged_is_embedded_again(embed, project, tmp_path, cli):
    write_svs(tmp_path / "in/s.svs")
    embed()
    before = project.features("f").read("s").features
    next(project.path.glob("**/s.zarr/features/c/0/0")).unlink()
    assert cli("features", "verify", "f").status == 1
    assert embed().loc["s", "status"] == "written"
    assert np.array_equal(project.features("f").read("s").features, before)


@pytest.mark.parametrize("factors", [(1, 4), (1,)], ids=["pyramid", "flat"])
def test_tiles_on_corrupt_data_are_dropped_and_counted(embed, project, tmp_path, factors):
    for name, spoilt in (("few", [0]), ("many", range(10))):
        spoil_stored_tiles(write_svs(tmp_path / f"in/{name}.svs", tile=256, factors=factors), spoilt)
    table = embed()
    assert table.loc["few"].tolist() == ["written", 15, "1 tiles could not be decoded and were dropped."]
    assert table.loc["many", "reason"].startswith("10 of its 16 tiles cannot be decoded")
    bag = project.features("f").read("few")
    assert (bag.x + bag.y).min() == 256
    assert project.features("f").slides() == ["few"]


@pytest.mark.parametrize(("factor", "cause"), [(float("nan"), "NaN"), (1e7, "overflow float16")])
def test_values_that_cannot_be_stored_fail_their_slide(embed, project, tmp_path, factor, cause):
    def spoil_dark_tiles(pixels, vectors):
        return vectors * torch.where(pixels.mean((1, 2, 3)) < -0.5, factor, 1.0)[:, None]

    write_svs(tmp_path / "in/dark.svs", tissue(colour=(130, 40, 130)))
    write_svs(tmp_path / "in/usual.svs")
    assert cause in embed(encoder=toy_encoder(after=spoil_dark_tiles)).loc["dark", "reason"]
    assert project.features("f").slides() == ["usual"]


def test_a_changed_mask_embeds_the_slide_again(embed, tmp_path):
    write_svs(tmp_path / "in/s.svs")
    masks = {"tissue": "masks", "tissue_settings": {"folder": tmp_path}}
    for pixels, expected in (
        (np.eye(4), ["written", 4]),
        (np.eye(4), ["cached", 4]),
        (np.tri(4), ["written", 10]),
    ):
        Image.fromarray(pixels.astype(np.uint8)).save(tmp_path / "s.png")
        assert embed(**masks).loc["s", ["status", "tiles"]].tolist() == expected


def test_shards_counted_from_0_or_1_cover_each_slide_once(embed, tmp_path):
    for number in range(7):
        write_svs(tmp_path / f"in/{number}.svs", tissue(256, 256))
    parts = [embed(shard=f"{part}/2").index.tolist() for part in range(3)]
    assert sorted(parts[0] + parts[1]) == list("0123456")
    assert parts[2] == parts[0] != []


def test_one_local_worker_for_each_gpu(monkeypatch):
    monkeypatch.setattr(job, "gpu_ids", lambda: ["GPU-a", "GPU-b"])
    monkeypatch.setattr(job, "core_count", lambda: 64)
    assert job.local_workers(EmbedSettings(), 99) == [
        {"HISTOVAULT_THREADS": "32", "CUDA_VISIBLE_DEVICES": name} for name in ("GPU-a", "GPU-b")
    ]
    assert job.local_workers(EmbedSettings(device="cpu"), 99) == [{"HISTOVAULT_THREADS": "16"}] * 4
    assert job.local_workers(EmbedSettings(device="cpu"), 1) == [{"HISTOVAULT_THREADS": "64"}]


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (["--encoder", "resnet5"], "Did you mean 'resnet50'"),
        (["--mpp", "0"], "--mpp is 0"),
        (["--overlap", "50"], "from 0 to 0.95"),
        (["--shard", "5/4"], "such as 3/10"),
        (["--tissue", "masks"], "--tissue-set folder=PATH"),
        (["--tissue-set", "remove_inc=no"], "Did you mean 'remove_ink'"),
        (["--weights", "gone.pt"], "no file gone.pt"),
        (["gone.svs"], "no file or folder"),
    ],
)
def test_bad_options_get_one_message_and_write_nothing(cli, tmp_path, options, complaint):
    outcome = cli("embed", write_svs(tmp_path / "s.svs"), *options)
    assert (outcome.status, outcome.err.count("\n")) == (2, 1)
    assert complaint in outcome.err
    assert not (tmp_path / "vault").exists()


def test_real_slides_finish_beside_those_without_a_pixel_size(cli, data):
    options = ("--encoder", "timm:resnet18.a1_in1k", "--mpp", 0.75, "--workers", 0, "--json")
    outcome = cli("embed", data / "slides", *options)
    assert (outcome.status, outcome.json["features"]) == (1, "timm-resnet18.a1_in1k")
    assert {row["slide"]: row["status"] for row in outcome.json["slides"]} == {
        **dict.fromkeys(["CMU-1-Small-Region", "CMU-1-Small-Region-dicom", "OS-1-detail"], "written"),
        **dict.fromkeys(["boxes", "tcga-cr-7395-01a-01-ts1"], "failed"),
    }
    assert all("--slide-mpp" in row["reason"] for row in outcome.json["slides"] if row["status"] == "failed")


def test_the_contact_sheet_outlines_the_tissue_and_keeps_names_as_text(embed, project, tmp_path):
    write_svs(tmp_path / "in/<i>.svs", on_glass(tissue(512, 512)))
    embed()
    page = project.contact_sheet("f").read_text(encoding="utf-8")
    assert "&lt;i&gt;" in page
    picture = np.asarray(
        Image.open(io.BytesIO(base64.b64decode(re.search(r'base64,([^"]+)', page)[1])))
    ).astype(int)
    rows, columns = np.nonzero(picture[..., 1] - picture[..., 0] > 40)
    assert [rows.min(), rows.max(), columns.min(), columns.max()] == pytest.approx([120, 360] * 2, abs=10)
