import re

import numpy as np
import pytest
import simplejpeg
from PIL import Image
from scipy.ndimage import gaussian_filter
from skimage.data import immunohistochemistry

from histovault import Project
from histovault.demo.drawing import _draw
from histovault.embedding.engine import Engine
from histovault.slides.focus import MIN_SHARPNESS, sharpness, shows_structure
from histovault.slides.opening import open_slide
from support.slides import GLASS, TOY, on_glass, tissue, write_svs

IHC = immunohistochemistry()


def blurred(pixels, sigma_px=4):
    return gaussian_filter(pixels, (sigma_px, sigma_px, 0))


def reduced(pixels, factor):
    return np.asarray(Image.fromarray(pixels).reduce(factor))


@pytest.fixture
def embed(tmp_path):
    project = Project(tmp_path / "vault")

    def run(pixels, name="s", scan_mpp=0.5, **settings):
        file = write_svs(tmp_path / f"{name}.svs", pixels, scan_mpp)
        return project.embed(file, encoder=TOY, features="f", workers=0, **settings).iloc[0]

    run.project = project
    return run


def test_sharpness_falls_with_blur_as_the_gaussians_own_spectrum_says():
    # A Gaussian of sigma s leaves exp(-2 (pi s f)²) of a wave of frequency f. The bands are near these two.
    for sigma_um in (0.5, 1, 1.5):
        fine, coarse = np.exp(-2 * (np.pi * sigma_um * np.array([0.195, 0.047])) ** 2)
        left = sharpness(blurred(IHC, sigma_um / 0.5), 0.5) / sharpness(IHC, 0.5)
        assert left == pytest.approx(fine / coarse, abs=0.04)


def test_sharpness_does_not_depend_on_contrast_or_colour():
    pale = (255 - (255 - IHC) * 0.25).astype(np.uint8)
    for other in (pale, IHC[..., ::-1].copy(), IHC[..., [1, 1, 1]]):
        assert sharpness(other, 0.5) == pytest.approx(sharpness(IHC, 0.5), rel=0.2)


@pytest.mark.parametrize(("noise", "quality"), [(0, 30), (4, 70), (8, 100)])
@pytest.mark.parametrize("sigma_px", [4, 12])
def test_noise_and_jpeg_do_not_pass_for_detail(sigma_px, noise, quality):
    grain = np.random.default_rng(0).normal(0, noise, (*IHC.shape[:2], 1))
    noisy = (blurred(IHC, sigma_px) + grain).clip(0, 255).astype(np.uint8)
    stored = simplejpeg.decode_jpeg(simplejpeg.encode_jpeg(noisy, quality))
    assert sharpness(stored, 0.5) < 0.7 * MIN_SHARPNESS and shows_structure(stored, 0.5)


@pytest.mark.parametrize("factor", [1, 2, 3, 4])
def test_the_same_tissue_is_as_sharp_at_other_pixel_sizes(factor):
    assert sharpness(reduced(IHC, factor), factor / 2) == pytest.approx(sharpness(IHC, 0.5), rel=0.2)
    assert sharpness(reduced(blurred(IHC), factor), factor / 2) < MIN_SHARPNESS / 2


def test_tiny_and_flat_pictures_say_nothing_about_focus():
    for pixels in (IHC[:1, :1], IHC[:40, :300], np.full_like(IHC, GLASS), np.zeros_like(IHC), tissue()):
        assert sharpness(pixels, 0.5) < MIN_SHARPNESS and not shows_structure(pixels, 0.5)
    assert shows_structure(blurred(IHC[..., [1, 1, 1]]), 0.5)


def test_a_blurred_slide_fails_unless_it_is_kept(embed):
    assert embed(on_glass(IHC), "sharp").tolist() == ["sharp", "written", 4, ""]
    failed = embed(blurred(on_glass(IHC)))
    assert failed.status == "failed" and "100% of its tissue is out of focus" in failed.reason
    assert "--keep-blurred" in failed.reason and list(embed.project.features("f").records()) == ["sharp"]
    kept = embed(blurred(on_glass(IHC)), keep_blurred=True)
    assert kept.tolist() == ["s", "written", 4, "100% of its tissue is out of focus."]


def test_each_tiles_sharpness_is_stored(embed):
    pixels = IHC.copy()
    pixels[256:, :256] = blurred(IHC)[256:, :256]
    assert "% of its tissue is out of focus" in embed(pixels).reason
    features = embed.project.features("f")
    bag = features.read("s")
    assert (bag.sharpness < MIN_SHARPNESS).tolist() == [False, False, True, False]
    assert np.array_equal(features["s"]["sharpness"], bag.sharpness)
    assert features.record("s").blurred_share == pytest.approx(0.25, abs=0.06)


@pytest.mark.parametrize(("blurred_rows", "status"), [(512, "failed"), (192, "written")])
def test_a_blurred_slide_stops_early_but_a_blurred_start_stops_nothing(
    embed, blurred_rows, status, monkeypatch
):
    seen, run = [], Engine.run
    monkeypatch.setattr(Engine, "run", lambda engine, tiles: seen.append(len(tiles)) or run(engine, tiles))
    pixels = np.tile(IHC, (1, 8, 1))
    pixels[:blurred_rows] = np.tile(blurred(IHC), (1, 8, 1))[:blurred_rows]
    assert embed(pixels, tile_px=64, min_tissue=0).status == status
    assert (sum(seen) < 8 * 64) == (status == "failed")


@pytest.mark.parametrize(("scan_mpp", "mpp"), [(0.5, 0.25), (0.5, 0.5), (0.5, 1), (1, 0.5), (2, 0.5), (2, 4)])
def test_drawn_slides_and_coarse_scans_are_not_taken_for_blurred(embed, scan_mpp, mpp):
    row = embed(np.asarray(_draw(0, "north", False))[256:768, 256:768], scan_mpp=scan_mpp, mpp=mpp)
    assert row.status == "written" and "focus" not in row.reason, row.reason


def test_real_tissue_is_in_focus_fat_and_mucus_included(data):
    for file in sorted(set((data / "tiles").glob("*/*.png")) - set((data / "tiles").glob("empty/*"))):
        pixels = np.asarray(Image.open(file).convert("RGB"))
        assert sharpness(blurred(pixels), 0.495) < MIN_SHARPNESS < sharpness(pixels, 0.495), file.name
    for name in ("CMU-1-Small-Region.svs", "OS-1-detail.ome.tif", "tcga-cr-7395-01a-01-ts1.svs"):
        with open_slide(data / "slides" / name, 0.25) as slide:
            pixels = slide.read(slide.width_px // 2 - 256, slide.height_px // 2 - 256, 512, 512)
            assert sharpness(pixels, slide.mpp) > 2 * MIN_SHARPNESS, name


def test_the_contact_sheet_puts_doubtful_slides_first_and_says_why(embed, monkeypatch):
    large = np.tile(IHC, (2, 2, 1))
    for name, pixels in {
        "a": large,
        "b": large,
        "c": large,
        "d": IHC[:256, :256],
        "e": blurred(large),
    }.items():
        embed(pixels, name, keep_blurred=True)
    embed(np.full_like(IHC, GLASS), "f")

    def cards():
        page = embed.project.contact_sheet("f").read_text(encoding="utf-8")
        assert "Doubtful slides come first: 3 of 6." in page
        return dict(re.findall(r"<b>(\w)</b>(.*?)</figcaption>", page, re.DOTALL))

    shown = cards()
    assert list(shown) == list("fedabc") and "doubt" not in shown["a"]
    assert "No tissue" in shown["f"] and "out of focus" in shown["e"] and "few tiles" in shown["d"]
    monkeypatch.setattr("histovault.reports.contact_sheet.MAX_SLIDES", 3)
    monkeypatch.setattr("histovault.reports.contact_sheet.MIN_ORDINARY_SLIDES", 1)
    assert list(cards()) == list("fea")
