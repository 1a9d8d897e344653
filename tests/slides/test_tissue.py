import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from histovault import InputError
from histovault.plugin import TissueMask
from histovault.plugin.catalogue import Catalogue
from histovault.slides.grid import Tiling, lay_grid
from histovault.slides.opening import open_slide
from support.slides import GLASS, on_glass, tissue, write_svs

USUAL = Tiling(tile_um=128, tile_px=256, stride_um=128, min_tissue=0.4)


def mask_of(slide, finder="otsu", **settings):
    spec = Catalogue().tissue_finder(finder)
    return spec.find(slide, {**spec.settings, **settings})


def corners(slide, finder="otsu", **settings):
    grid = lay_grid(slide, mask_of(slide, finder, **settings), USUAL)
    return set(zip(grid.x.tolist(), grid.y.tolist(), strict=True))


@pytest.mark.parametrize(
    ("pixels", "tiles"),
    [
        (np.full((1024, 1024, 3), GLASS, np.uint8), 0),
        (np.full((1024, 1024, 3), (236, 232, 222), np.uint8), 0),
        (np.zeros((1024, 1024, 3), np.uint8), 0),
        (on_glass(tissue(200, 200)), 0),
        (tissue(), 16),
        (on_glass(tissue(512, 768)), 6),
        (on_glass((GLASS - (GLASS - tissue(512, 768).astype(int)) * 0.2).astype(np.uint8)), 6),
        (tissue(colour=(225, 205, 222)), 16),
    ],
    ids=["blank", "tinted", "black", "speck", "all-tissue", "block", "pale-block", "all-pale"],
)
def test_tiles_of_plain_cases(tmp_path, pixels, tiles):
    assert len(corners(open_slide(write_svs(tmp_path / "s.svs", pixels)))) == tiles


@pytest.mark.parametrize("mpp", [0.25, 0.29, 0.5, 1.0])
def test_the_same_tissue_gets_the_same_tiles_at_any_pixel_size(tmp_path, mpp):
    picture = Image.fromarray(on_glass(tissue(512, 768)))
    pixels = np.asarray(picture.resize([round(side * 0.5 / mpp) for side in picture.size]))
    slide = open_slide(write_svs(tmp_path / "s.svs", pixels, mpp, factors=(1, 2, 4)))
    grid = lay_grid(slide, mask_of(slide), USUAL)
    assert grid.tile_level0_px * mpp == pytest.approx(128, abs=0.5)
    assert grid.x * mpp == pytest.approx([128, 256, 384] * 2, abs=1)
    assert grid.level == (mpp == 0.25)


def test_a_slide_whose_size_is_no_multiple_of_the_stride_is_covered_to_its_far_corner(tmp_path):
    slide = open_slide(write_svs(tmp_path / "s.svs", tissue(400, 700)))
    assert corners(slide) == {(x, y) for x in (0, 256, 700 - 256) for y in (0, 400 - 256)}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return open_slide(write_svs(tmp_path_factory.mktemp("plain") / "s.svs", on_glass(tissue(512, 512))))


@given(st.integers(0, 99), st.integers(5, 300), st.floats(0, 1))
def test_tissue_fractions_are_the_masks_mean(plain, seed, stride_px, least):
    coarse = np.random.default_rng(seed).random((16, 16)) < 0.5
    fine = np.pad(np.kron(coarse, np.ones((64, 64), bool)), (0, 256))
    grid = lay_grid(plain, TissueMask(coarse, 64), Tiling(128, 256, stride_px / 2, least))
    for row in range(0, len(grid.x), 1 + len(grid.x) // 20):
        x, y = grid.x[row], grid.y[row]
        assert grid.tissue_fraction[row] == pytest.approx(fine[y : y + 256, x : x + 256].mean(), abs=1e-4)
    assert (grid.tissue_fraction >= least - 1e-3).all()


@pytest.mark.parametrize("mpp", [0.5, 2])
@pytest.mark.parametrize("name", ["no-tissue-green-pen", "no-tissue-red-pen", "no-tissue-line"])
def test_marks_on_bare_glass_get_no_tiles(data, name, mpp):
    assert not corners(open_slide(data / "pen" / f"{name}.png", mpp))


@pytest.mark.parametrize(
    ("name", "mpp", "left_out", "kept"),
    [
        ("tcga-red-pen", 4, (30, 150, 130, 300), (250, 100, 450, 400)),
        ("medium-nuclei-score-green-pen-level1", 2, (150, 0, 500, 220), (320, 330, 500, 500)),
        ("high-nuclei-score-red-pen-level1", 2, (100, 265, 140, 280), (0, 350, 400, 500)),
        ("wsi-blue-pen", 60, (155, 100, 162, 130), (85, 25, 97, 45)),
        ("diagnostic-slide-thumb-rgb", 30, (80, 115, 86, 140), (270, 215, 340, 245)),
    ],
)
def test_ink_and_folds_on_tissue_are_left_out(data, name, mpp, left_out, kept):
    mask = mask_of(open_slide(data / "pen" / f"{name}.png", mpp))
    shares = []
    for box in (left_out, kept):
        left, top, right, bottom = (round(value / mask.downsample) for value in box)
        shares.append(mask.pixels[top:bottom, left:right].mean())
    assert shares[0] < 0.15
    assert shares[1] > 0.9


@pytest.mark.parametrize("kind", ["complex", "debris", "lympho", "mucosa", "stroma", "tumor"])
def test_dark_and_bloody_tissue_is_kept(data, tmp_path, kind):
    for file in sorted((data / "tiles" / kind).glob("*.png")):
        Image.fromarray(np.tile(Image.open(file).convert("RGB"), (4, 4, 1))).save(
            tmp_path / "s.bmp.png", compress_level=0
        )
        assert mask_of(open_slide(tmp_path / "s.bmp.png", 0.495)).pixels.mean() > 0.6, file.name


def test_tissue_from_a_site_with_strong_eosin_is_not_taken_for_red_ink(data, tmp_path):
    tiles = [
        np.asarray(Image.open(file).convert("RGB")) for file in sorted((data / "tiles/stroma").glob("*.png"))
    ]
    light = np.vstack([np.hstack(tiles[row : row + 5]) for row in range(0, 20, 5)]) / GLASS
    pixels = (GLASS * light ** np.array([0.72, 1, 1.3])).clip(0, 255).astype(np.uint8)
    assert mask_of(open_slide(write_svs(tmp_path / "s.svs", pixels))).pixels.mean() > 0.98


def square(left, top, side):
    return [[left, top], [left + side, top], [left + side, top + side], [left, top + side], [left, top]]


def annotation(name, *rings):
    properties = {"classification": {"name": name}}
    return {
        "type": "Feature",
        "geometry": {"type": "Polygon", "coordinates": rings},
        "properties": properties,
    }


def test_geojson_with_holes_classes_and_an_origin(tmp_path):
    slide = open_slide(write_svs(tmp_path / "s.svs"))
    features = [
        annotation("Tumor", square(0, 0, 768), square(256, 256, 256)),
        annotation("Stroma", square(768, 768, 256)),
        annotation("Ignore*", square(0, 0, 256)),
    ]
    (tmp_path / "s.geojson").write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    ring = {(x, y) for x in (0, 256, 512) for y in (0, 256, 512)} - {(0, 0), (256, 256)}
    assert corners(slide, "masks", folder=tmp_path) == ring | {(768, 768)}
    assert corners(slide, "masks", folder=tmp_path, classes="tumor") == ring
    with pytest.raises(InputError, match=r"Its classes: ignore\*, stroma, tumor"):
        corners(slide, "masks", folder=tmp_path, classes="tumour")
    slide.origin_px = (256, 0)
    assert corners(slide, "masks", folder=tmp_path, classes="tumor") == {(x + 256, y) for x, y in ring}


def test_mask_images(plain, tmp_path):
    with pytest.raises(InputError, match=r"no mask.*Add s\.geojson"):
        corners(plain, "masks", folder=tmp_path)
    Image.fromarray(np.eye(4, dtype=np.uint8)).save(tmp_path / "s.png")
    assert corners(plain, "masks", folder=tmp_path) == {(n, n) for n in range(0, 1024, 256)}
    Image.new("L", (100, 30)).save(tmp_path / "s.png")
    with pytest.raises(InputError, match="not the shape of the slide"):
        corners(plain, "masks", folder=tmp_path)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("classes", [1, 2])
def test_a_network_segments_across_its_patches(plain, tmp_path, classes):
    network = torch.nn.Conv2d(3, classes, 1).requires_grad_(False)
    network.weight.zero_()[-1, 1] = -1  # tissue is what lacks green
    network.bias.zero_()[-1] = 0.8
    torch.onnx.export(network, (torch.zeros(1, 3, 32, 32),), tmp_path / "net.onnx", dynamo=False)
    found = corners(plain, "network", model=tmp_path / "net.onnx", patch_px=32)
    assert found == {(x, y) for x in (256, 512) for y in (256, 512)}
    with pytest.raises(InputError, match="patch_px"):
        corners(plain, "network", model=tmp_path / "net.onnx")


def test_a_pickled_network_is_refused(plain, tmp_path):
    torch.save(torch.nn.Conv2d(3, 1, 1), tmp_path / "net.pt")
    with pytest.raises(InputError, match=r"torch\.onnx\.export"):
        corners(plain, "network", model=tmp_path / "net.pt")
