import json
from types import SimpleNamespace

import numpy as np
import pytest
import tifffile
import torch
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st
from PIL import Image
from skimage.data import immunohistochemistry

from histovault import InputError
from histovault.plugin import TissueMask
from histovault.plugin.catalogue import Catalogue
from histovault.slides.grid import Tiling, lay_grid
from histovault.slides.opening import open_slide
from support.slides import GLASS, on_glass, tissue, write_svs

CATALOGUE = Catalogue()
USUAL = Tiling(tile_um=128, tile_px=256, stride_um=128, min_tissue=0.4)


def mask_of(slide, finder="otsu", **settings):
    spec = CATALOGUE.tissue_finder(finder)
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


H_AND_E = (1, (0.65, 0.7, 0.29)), (1, (0.07, 0.99, 0.11))
STAINS = {
    "pale counterstain": ((0.35, (0.65, 0.7, 0.29)), (0, (1, 1, 1))),
    "blue counterstain": ((1, (0.8, 0.55, 0.22)), (0, (1, 1, 1))),
    "blue trichrome": ((0.6, (0.3, 0.8, 0.5)), (1.5, (0.85, 0.5, 0.17))),
    "green trichrome": ((0.6, (0.3, 0.8, 0.5)), (1.5, (0.85, 0.25, 0.45))),
    "PAS": ((0.7, (0.65, 0.7, 0.29)), (1, (0.18, 0.97, 0.15))),
    "Alcian blue": ((0.8, (0.21, 0.85, 0.48)), (1.2, (0.87, 0.46, 0.16))),
    "Giemsa": ((1.3, (0.83, 0.51, 0.2)), (0.6, (0.6, 0.7, 0.3))),
    "silver": ((1.3, (1, 1, 1)), (0.5, (1, 1, 1))),
}
ROWS, COLUMNS = np.indices((128, 128))
SECTION = np.hypot(ROWS - 64, (COLUMNS - 56) * 1.3) < 52


@pytest.fixture(scope="module")
def skin(data):
    return open_slide(data / "slides/CMU-1-Small-Region.svs").overview(2)[0]


def densities(*stains):
    return np.array([strength * np.array(colour) / np.linalg.norm(colour) for strength, colour in stains])


def section(stains=H_AND_E, glass=(GLASS,) * 3):
    """An oval section at 8 mpp by Beer and Lambert's law: stroma, with an epithelium rich in nuclei."""
    amounts = np.random.default_rng(0).lognormal(0, 0.35, (128, 128, 2)) * SECTION[..., None]
    amounts *= np.where((ROWS < 56)[..., None], (1.1, 0.4), (0.3, 0.6))
    return glass * np.exp(-amounts @ densities(*stains))


def found_in(pixels):
    overview = pixels.round().astype(np.uint8)
    return mask_of(SimpleNamespace(mpp=8, overview=lambda mpp: (overview, 1))).pixels


def dice(one, other):
    return 2 * (one & other).sum() / (one.sum() + other.sum())


def three(low, high):
    return st.tuples(*[st.floats(low, high)] * 3)


@hypothesis_settings(max_examples=100)
@given(three(190, 255), st.floats(0.35, 1.5), three(0.1, 1), st.floats(0, 1.5), three(0.1, 1))
def test_the_mask_is_that_of_the_plain_slide_for_any_tint_and_stain(glass, nuclear, first, other, second):
    plain = found_in(section())
    assert dice(plain, SECTION) > 0.98
    assert dice(found_in(section(((nuclear, first), (other, second)), glass)), plain) >= 0.9


@pytest.mark.parametrize("padding", [0, 250, 255])
@pytest.mark.parametrize("glass", [(238, 230, 208), (215, 228, 240), (170, 170, 170), (255, 255, 255)])
def test_tinted_glass_and_the_padding_beside_it_are_no_tissue(glass, padding):
    margins = ((0, 100), (200, 0))
    padded = np.pad(section(glass=glass), (*margins, (0, 0)), constant_values=padding)
    assert dice(found_in(padded), np.pad(SECTION, margins)) > 0.98
    padded[:128, 200:] = glass
    assert not found_in(padded).any()
    assert found_in(section(glass=glass)[40:90, 35:75]).all()


def test_a_yellowed_corner_of_the_glass_is_no_tissue():
    pixels = np.pad(section(), ((0, 0), (0, 80), (0, 0)), constant_values=GLASS)
    pixels[:, 140:] = (238, 230, 208)
    assert not found_in(pixels)[:, 128:].any()


@pytest.mark.parametrize("pen", [(40, 70, 190), (40, 150, 90), (35, 35, 40), (235, 50, 60)])
@pytest.mark.parametrize("stain", STAINS)
def test_every_stain_is_kept_and_pen_on_it_is_left_out(stain, pen):
    pixels = section(STAINS[stain], (238, 230, 208))
    assert dice(found_in(pixels), SECTION) > 0.97
    pixels[70:90] *= np.array(pen) / GLASS
    found = found_in(pixels)
    # Red on a blue stain, and blue on a red one, can be the purple of nuclei, so only glass is checked.
    purple = pen[0] > 200 or (stain == "PAS" and pen[2] > 150)
    judged = ~SECTION[70:90] if purple else slice(None)
    assert found[70:90][judged].mean() < 0.05 and found[:55][SECTION[:55]].mean() > 0.95


def test_real_ihc_keeps_its_pale_stroma(tmp_path):
    slide = open_slide(write_svs(tmp_path / "s.svs", on_glass(immunohistochemistry())))
    assert mask_of(slide).pixels[16:48, 16:48].mean() > 0.95 and len(corners(slide)) == 4


@pytest.mark.parametrize("stain", ["H&E", *STAINS])
@pytest.mark.parametrize("glass", [(238, 230, 208), (215, 228, 240)])
def test_real_skin_keeps_its_tiles_on_any_glass_in_any_stain(skin, tmp_path, glass, stain):
    light = skin / np.float32(246)
    if stain in STAINS:
        amounts = (
            -np.log(light.clip(1 / 255, 1)) @ np.linalg.inv(densities(*H_AND_E, (1, (0.27, 0.57, 0.78))))
        ).clip(0)
        light = np.exp(-amounts[..., :2] @ densities(*STAINS[stain]))
    Image.fromarray((light * glass).clip(0, 255).astype(np.uint8)).save(tmp_path / "s.png", compress_level=0)
    tiles = len(corners(open_slide(tmp_path / "s.png", 0.499 * 4)))
    assert tiles == 42 if stain == "H&E" else abs(tiles - 42) <= 2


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


def cells(*numbers):
    """The corners of tiles of a 4 × 4 grid, counted row by row."""
    return {(256 * (number % 4), 256 * (number // 4)) for number in numbers}


@pytest.fixture
def drawn(plain, tmp_path):
    """Writes outlines, as GeoJSON features or as XML, and gives their tiles and the finder's note."""

    def run(content, **settings):
        file = tmp_path / ("s.xml" if str(content).startswith("<") else "s.geojson")
        file.write_text(content if isinstance(content, str) else json.dumps(content))
        note = mask_of(plain, "masks", folder=tmp_path, **settings).note
        return corners(plain, "masks", folder=tmp_path, **settings), note

    return run


@pytest.mark.parametrize("spell", [lambda names: {"names": names}, lambda names: {"name": ": ".join(names)}])
def test_derived_classes(drawn, spell):
    classes = [["Tumor"], ["Tumor", "Positive"], ["Stroma", "Positive"], ["Tumor", "Ignore*"]]
    features = [annotation("", square(256 * number, 0, 256)) for number in range(4)]
    for feature, names in zip(features, classes, strict=True):
        feature["properties"]["classification"] = spell(names)
    assert drawn(features) == (cells(0, 1, 2), "")
    assert drawn(features, classes="Tumor")[0] == cells(0, 1)
    assert drawn(features, classes="tumor: positive, Stroma")[0] == cells(1, 2)
    assert drawn(features, classes="Ignore*")[0] == cells(3)


def test_no_outline_is_passed_over_in_silence(drawn):
    parent = annotation("Region*", square(0, 0, 1024))
    parent["properties"]["childObjects"] = [annotation("Tumor", square(512, 0, 768))]
    line = {"type": "LineString", "coordinates": square(0, 512, 256)}
    tiles, note = drawn([parent, line, {"type": "Feature", "geometry": None}])
    assert tiles == cells(2, 3, 6, 7, 10, 11)
    assert "2 of its 4 outlines enclose nothing" in note and "33% of" in note and "Region*" in note
    assert drawn([annotation("Region*", square(-5000, -5000, 20_000))]) == (cells(*range(16)), "")
    assert drawn([]) == (set(), "s.geojson has no outlines.")


def asap(kind, group, points):
    corners = [f'<Coordinate Order="{n}" X="{x},0" Y="{y}.0"/>' for n, (x, y) in enumerate(points)]
    shuffled = "".join(corners[::2] + corners[1::2])
    return (
        f'<Annotation Type="{kind}" PartOfGroup="{group}"><Coordinates>{shuffled}</Coordinates></Annotation>'
    )


def test_asap_xml(drawn):
    outlines = [
        asap("Polygon", "ITC", square(0, 0, 512)[:4]),
        asap("Rectangle", "None", square(768, 768, 256)[:4]),
        asap("Spline", "Ignore*", square(0, 0, 256)[:4]),
        asap("PointSet", "ITC", square(512, 0, 512)[:4]),
    ]
    groups = '<AnnotationGroups><Group Name="ITC" PartOfGroup="Tumor"/></AnnotationGroups>'
    text = f"<ASAP_Annotations><Annotations>{''.join(outlines)}</Annotations>{groups}</ASAP_Annotations>"
    assert drawn(text) == (cells(1, 4, 5, 15), "1 of its 4 outlines enclose nothing, as points and lines do.")
    assert drawn(text, classes="tumor")[0] == cells(1, 4, 5)


def aperio(name, *regions):
    text = ""
    for kind, negative, points in regions:
        corners = "".join(f'<Vertex X="{x}" Y="{y}"/>' for x, y in points)
        text += f'<Region Type="{kind}" NegativeROA="{negative}"><Vertices>{corners}</Vertices></Region>'
    return f'<Annotation Name="{name}"><Regions><RegionAttributeHeaders/>{text}</Regions></Annotation>'


def test_aperio_xml(drawn, plain, tmp_path):
    tumour = aperio(
        "Tumor", (0, 0, square(0, 0, 512)), (1, 1, square(0, 0, 256)[:4]), (4, 0, [(0, 0), (9, 9)])
    )
    text = f"<Annotations>{tumour}{aperio('Node', (2, 0, [(1024, 512), (512, 1024)]))}</Annotations>"
    tiles, note = drawn(text)
    assert tiles == cells(1, 4, 5, 10, 11, 14, 15) and "1 of its 3 outlines" in note
    node = mask_of(plain, "masks", folder=tmp_path, classes="node").pixels
    assert node.mean() == pytest.approx(np.pi / 16, rel=0.02)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ([annotation("", square(40_000, 30_000, 512))], r"do not fit the slide.*\(40000, 30000\)"),
        ([annotation("", square(512, 512, 1024))], "do not fit the slide"),
        ([annotation("", square(0, 0, 900)), annotation("", square(2000, 0, 9))], "do not fit the slide"),
        ([{"type": "Point", "coordinates": [5, 5]}], "only points and lines"),
        ([annotation("Ignore*", square(0, 0, 512))], "only some to ignore"),
        ([annotation("", square(0, 0, float("inf")))], "not a number of pixels"),
        ([{"type": "Polygon"}], "is not GeoJSON"),
        ("[" * 100_000, "is not GeoJSON"),
        ('<!DOCTYPE a [<!ENTITY b "c">]><Annotations>&b;</Annotations>', "DOCTYPE"),
        ("<svg/>", "starts with <svg>"),
        (
            "<Annotations><Annotation><Coordinates/></Annotation></Annotations>",
            "no <Annotation> with <Regions>",
        ),
        ("<Annotations>", "is not the XML of"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_outlines_that_cannot_be_used_are_refused(drawn, content, message):
    with pytest.raises(InputError, match=message):
        drawn(content)


def test_empty_holes_and_crossed_outlines_are_read(drawn):
    assert drawn([annotation("", square(0, 0, 256), [])])[0] == cells(0)
    assert drawn([annotation("", [[0, 0], [512, 256], [512, 0], [0, 256], [0, 0]])])[0] == cells(0, 1)


@pytest.mark.parametrize("name", ["s.png", "s.tif"])
@pytest.mark.parametrize(
    ("ground", "paint"),
    [((255, 0, 0, 0), (255, 0, 0, 255)), ((0, 0, 0, 0), (0, 0, 0, 90)), ((0, 0, 0, 255), (9, 9, 9, 255))],
)
def test_what_is_transparent_is_no_tissue(plain, tmp_path, name, ground, paint):
    picture = Image.fromarray(np.where(np.eye(4, dtype=bool)[..., None], paint, ground).astype(np.uint8))
    for each in [picture, picture.quantize()][: 1 + (name == "s.png" and not ground[3])]:
        each.save(tmp_path / name)
        assert corners(plain, "masks", folder=tmp_path) == cells(0, 5, 10, 15)


@pytest.mark.parametrize(
    ("factors", "padding", "options", "downsample"),
    [
        ((1, 4, 16, 64), 0, {"tile": (128, 128)}, 16),
        ((1, 4, 16), 0, {"subifds": 2, "compression": "zlib"}, 16),
        ((1, 4), 48, {"tile": (48, 48)}, 4),
        ((1,), 0, {"rowsperstrip": 7}, 4),
    ],
    ids=["pages", "subifds", "padded", "strips"],
)
def test_tiff_masks_are_read_small(plain, tmp_path, monkeypatch, factors, padding, options, downsample):
    monkeypatch.setattr("histovault_plugins.tissue.masks.MAX_MASK_PIXELS", 256**2)
    full = np.zeros((1024, 1024), np.uint8)
    full[512:, 768:] = 1
    with tifffile.TiffWriter(tmp_path / "s_mask.tif") as tiff:
        for factor in factors:
            level = np.pad(full[::factor, ::factor], (0, padding * (factor > 1)))
            tiff.write(level, subfiletype=int(factor > 1), **options)
            options = {name: value for name, value in options.items() if name != "subifds"}
    mask = mask_of(plain, "masks", folder=tmp_path)
    assert mask.downsample == downsample and np.array_equal(mask.pixels, full[::downsample, ::downsample])


def test_pictures_that_cannot_be_used_are_refused(plain, tmp_path):
    tifffile.imwrite(tmp_path / "s.tif", np.ones((2, 8, 8), np.uint8))
    with pytest.raises(InputError, match="several masks"):
        mask_of(plain, "masks", folder=tmp_path)
    (tmp_path / "s.tif").write_bytes(b"not a picture")
    with pytest.raises(InputError, match="cannot be read as a picture"):
        mask_of(plain, "masks", folder=tmp_path)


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
