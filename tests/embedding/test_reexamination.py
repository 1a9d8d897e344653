"""Sets from before the reading version. Other pixels than the file's stand in for a faulty reader."""

import errno
from dataclasses import replace

import numpy as np
from PIL import Image, ImageFilter
from skimage.data import immunohistochemistry

from histovault import Project
from histovault.embedding import reexamination
from histovault.embedding.reuse import READING_VERSION
from histovault.slides.sources import SlideFile
from histovault.slides.tiff_decoder import TiffDecoder
from support.slides import GLASS, TOY, on_glass, spoil_stored_tiles, tissue, write_svs

BLOCK = on_glass(tissue(768, 1024))
BLANK = np.full_like(BLOCK, GLASS)


def painted(pixels, rows, columns, colour=GLASS):
    pixels = pixels.copy()
    pixels[rows, columns] = colour
    return pixels


def blurred(pixels):
    return np.array(Image.fromarray(pixels).filter(ImageFilter.GaussianBlur(6)))


def with_bulge(width_px):
    """One more tile beside the block is tissue for this width."""
    return painted(BLOCK, slice(512, 768), slice(1280, 1280 + width_px), BLOCK[512:768, 300 : 300 + width_px])


def old_set(folder, slides, **settings):
    """`slides` gives for each name the pixels as they were read then, and as they are read now."""
    project = Project(folder, plugins=[TOY])
    for name, (then, _) in slides.items():
        write_svs(folder / f"in/{name}.svs", then, compression="zlib", compressionargs={"level": 1})
    project.embed(folder / "in", encoder=TOY, features="f", workers=0, keep_blurred=True, **settings)
    for name, (then, now) in slides.items():
        if now is not then:
            write_svs(folder / f"in/{name}.svs", now, compression="zlib", compressionargs={"level": 1})
    return made_old(project)


def made_old(project):
    features = project.features("f")
    for name, record in features.records().items():
        file = SlideFile(name, project.path / f"in/{name}.svs")
        facts = {"stamp": file.stamp(), "fingerprint": file.fingerprint()}
        old = replace(record, reading_version=None, blurred_share=None, **facts)
        features.write(name, replace(features.read(name), sharpness=None), old)
    return project


def embed(project, **settings):
    return project.embed(project.path / "in", features="f", workers=0, **settings).set_index("slide")


def test_sound_slides_stay_spoiled_ones_are_done_again_and_none_is_examined_twice(tmp_path, monkeypatch):
    large, fuzzy = tissue(1536, 2048), blurred(on_glass(immunohistochemistry()))
    sound = {"same": (BLOCK, BLOCK), "edge": (with_bulge(112), with_bulge(92)), "blank": (BLANK, BLANK)}
    spoiled = {
        "channels": (BLOCK[..., ::-1], BLOCK),
        "half-lost": (painted(BLOCK, slice(None), slice(768, None)), BLOCK),
        "taken-for-empty": (BLANK, BLOCK),
        "one-wrong-tile": (painted(large, slice(256, 512), slice(512, 768), (150, 60, 150)), large),
    }
    project = old_set(tmp_path, {**sound, **spoiled, "glass": (BLOCK, BLANK), "blurred": (fuzzy, fuzzy)})
    features = project.features("f")
    before = features.records()
    table, after = embed(project), features.records()
    assert table["status"].to_dict() == {
        **dict.fromkeys(spoiled, "written"),
        **{"same": "cached", "edge": "cached", "blank": "empty", "glass": "empty", "blurred": "failed"},
    }
    assert all(before[name].features_digest == after[name].features_digest for name in [*sound, "blurred"])
    assert table.loc[list(spoiled), "tiles"].tolist() == [12, 12, 12, 48]
    assert table.loc[[*spoiled, "glass"], "reason"].str.contains("an earlier version read it").all()
    assert "it has 12 tiles where 6 were stored" in table.loc["half-lost", "reason"]
    assert "vectors differ" in table.loc["channels", "reason"]
    assert "out of focus" in after["blurred"].stale

    kept = embed(project, keep_blurred=True).loc["blurred"]
    assert (kept["status"], kept["reason"]) == ("cached", "100% of its tissue is out of focus.")
    assert features.record("blurred").features_digest == before["blurred"].features_digest
    assert {record.reading_version for record in features.records().values()} == {READING_VERSION}
    monkeypatch.delattr(reexamination, "Reexamination")
    assert set(embed(project)["status"]) == {"cached", "empty"}


def test_given_pixel_sizes_dropped_tiles_and_another_precision_are_no_spoilage(tmp_path):
    project = Project(tmp_path, plugins=[TOY])
    write_svs(tmp_path / "in/option.svs", mpp=None)
    write_svs(tmp_path / "in/column.svs")
    spoil_stored_tiles(write_svs(tmp_path / "in/dropped.svs", tile=256), [5])
    (tmp_path / "list.csv").write_text("path,mpp\nin/option.svs,\nin/column.svs,0.25\nin/dropped.svs,\n")
    project.embed(tmp_path / "list.csv", encoder=TOY, features="f", workers=0, slide_mpp=0.5)
    table = embed(made_old(project), precision="float32")
    assert (table["status"].tolist(), table["tiles"].tolist()) == (["cached"] * 3, [4, 15, 16])


def test_a_fault_of_the_machine_puts_the_examination_off(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(errno.EIO, "Input/output error")

    project = old_set(tmp_path, {"s": (BLOCK, BLOCK)})
    monkeypatch.setattr(TiffDecoder, "plan", fail)
    assert embed(project).loc["s", "status"] == "failed"
    record = project.features("f").record("s")
    assert (record.status, record.reading_version) == ("stored", None)
