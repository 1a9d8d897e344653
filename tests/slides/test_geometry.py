"""A tile's stored coordinates say where its pixels are, whatever the pyramid looks like."""

import numpy as np
import openslide
import pytest
import tifffile
from PIL import Image

from histovault.plugin import TissueMask
from histovault.slides.grid import Tiling, lay_grid
from histovault.slides.opening import open_slide
from histovault.slides.pixels import Box
from support.slides import GLASS, pyramid, tissue, write_dicom

LOSSLESS = [None, "zlib", "lzw", "zstd", "png", "jpeg2000", 33003]
PHILIPS = """<?xml version="1.0"?><DataObject ObjectType="DPUfsImport">
<Attribute Name="PIM_DP_SCANNED_IMAGES">
<Array><DataObject><Attribute Name="PIM_DP_IMAGE_TYPE">WSI</Attribute>
<Attribute Name="PIIM_PIXEL_DATA_REPRESENTATION_SEQUENCE"><Array>{}</Array></Attribute>
</DataObject></Array></Attribute></DataObject>"""
PHILIPS_LEVEL = """<DataObject ObjectType="PixelDataRepresentation">
<Attribute Name="DICOM_PIXEL_SPACING">"{0}" "{0}"</Attribute></DataObject>"""


def write_levels(path, levels, factors=(), tile=(64, 64), layout="interleaved", ome=False, **options):
    """A TIFF pyramid, which states each level's spacing if `factors` are given."""
    axes = {"planes": "SYX", "channels": "CYX", "bgr": "CYX"}.get(layout, "YXS")
    options |= {"photometric": "minisblack" if axes == "CYX" else "rgb", "tile": tile}
    if options.get("compression") == "jpeg" and axes == "YXS":
        options["subsampling"] = (1, 1)
    if layout == "planes":
        options["planarconfig"] = "separate"
    with tifffile.TiffWriter(path, ome=ome) as tiff:
        for number, level in enumerate(levels):
            own = {"metadata": None, "subfiletype": int(number > 0)}
            if ome and not number:
                names = {"Channel": {"Name": ["Blue", "Green", "Red"]}} if layout == "bgr" else {}
                own = {"subifds": len(levels) - 1, "metadata": {"axes": axes, **names}}
            if factors:
                own |= {"resolution": (2e4 / factors[number],) * 2, "resolutionunit": "centimeter"}
            if layout == "alpha":
                level, own["extrasamples"] = np.dstack([level, level[..., 0] | 255]), ["unassalpha"]
            level = level[..., ::-1] if layout == "bgr" else level
            level = level.astype("u2") * 257 if layout == "16 bits" else level
            tiff.write(level if axes == "YXS" else level.transpose(2, 0, 1), **own, **options)
    return path


def read_level(slide, number):
    level = slide.decoder.levels[number]
    box = Box(0, 0, level.width_px, level.height_px)
    return slide.decoder.plan(number, [box])(box)


def random_slide(folder, random):
    """Its path, its scan, the corner of a green mark, its level factors, and whether it is lossless."""
    factors = [(1, 2, 4, 8), (1, 4), (1, 3), (1, 2, 6), (1, 5), (1, 3, 9), (1, 2, 3)][random.integers(7)]
    tile = 16 * int(random.integers(2, 9))
    pad_px = int(random.choice([1, tile, tile, 2 * tile, random.integers(2, tile)]))
    (scan,) = pyramid(tissue(*random.integers(330, 560, 2), seed=random.integers(999)), [1], pad_px)
    mark = random.integers(20, 270, 2)
    scan[mark[1] : mark[1] + 24, mark[0] : mark[0] + 24] = (0, 250, 0)
    levels = pyramid(scan, factors, pad_px, fill=random.choice([0, GLASS]))
    kind = random.choice(["tiff", "unstated", "ome", "dicom"], p=[0.25, 0.35, 0.25, 0.15])
    if kind == "dicom" and len({level.shape for level in levels}) == len(levels):
        for factor, level in zip(factors, levels, strict=True):
            write_dicom(folder / "d" / f"IM{factor}", level, 0.5 * factor, tile)
        return folder / "d", scan, mark, factors, True
    layout = random.choice(
        ["interleaved", "planes", "alpha", "16 bits"] + ["channels", "bgr"] * 2 * (kind == "ome")
    )
    codecs = LOSSLESS + ["jpeg"] * 3 * (layout in ("interleaved", "channels", "bgr"))
    codec = codecs[random.integers(len(codecs))]
    # Without padding or a stated spacing, a level is placed as OpenSlide places it: to a pixel or two.
    stated = factors if kind != "unstated" or pad_px < 32 else ()
    shape = (tile, 48 if stated and random.random() < 0.5 else tile)
    path = write_levels(folder / "s.tif", levels, stated, shape, layout, kind == "ome", compression=codec)
    return path, scan, mark, factors, codec != "jpeg"


@pytest.mark.parametrize("seed", range(40))
def test_a_mark_is_in_the_tile_whose_coordinates_cover_it(tmp_path, seed):
    path, scan, mark, factors, lossless = random_slide(tmp_path, np.random.default_rng(seed))
    with open_slide(path, 0.5) as slide:
        everywhere = TissueMask(np.ones(scan.shape[:2], bool), 1)
        for factor in factors:
            grid = lay_grid(slide, everywhere, Tiling(16 * factor, 32, 16 * factor, 0.5))
            x, y = mark + 12
            side = grid.tile_level0_px
            row = np.flatnonzero((grid.x <= x) & (x < grid.x + side) & (grid.y <= y) & (y < grid.y + side))[0]
            tile = slide.decoder.plan(grid.level, grid.boxes)(grid.boxes[row]).astype(int)
            left, top = grid.x[row], grid.y[row]
            drawn = np.asarray(Image.fromarray(scan[top : top + side, left : left + side]).reduce(factor))
            assert slide.decoder.levels[grid.level].downsample == factor
            assert np.abs(tile - drawn).mean() <= (0 if lossless else 8)
            red, green, _ = tile[(y - top) // factor, (x - left) // factor]
            assert green > red + 50


@pytest.fixture(scope="module")
def corner_of_tissue():
    scan = np.full((27 * 32, 27 * 32, 3), GLASS, np.uint8)
    scan[608:800, 640:800] = tissue(192, 160)
    return scan


@pytest.mark.parametrize("kind", ["stated", "unstated", "dicom", "dicom without links", "philips"])
def test_padded_levels_show_the_tissue_where_it_is(tmp_path, monkeypatch, corner_of_tissue, kind):
    factors, path = (1, 2, 4, 8, 16), tmp_path / "s.tif"
    levels = pyramid(corner_of_tissue, factors, 32)
    if "dicom" in kind:
        for factor, level in zip(factors, levels, strict=True):
            path = write_dicom(tmp_path / "d" / f"{factor}.dcm", level, 0.5 * factor, 32)
    elif kind == "philips":
        described = PHILIPS.format("".join(PHILIPS_LEVEL.format(0.0005 * factor) for factor in factors))
        write_levels(path, levels, tile=(32, 32), software="Philips DP v1.0", description=described)
    else:
        write_levels(path, levels, factors if kind == "stated" else (), (32, 32))
    if "without links" in kind:
        monkeypatch.setattr(type(path), "symlink_to", lambda *_: (_ for _ in ()).throw(PermissionError()))
    with open_slide(path, 0.5) as slide:
        assert [(level.width_px, level.downsample) for level in slide.decoder.levels] == [
            (864 // factor, factor) for factor in factors
        ]
        for number, truth in enumerate(pyramid(corner_of_tissue, factors)):
            assert np.array_equal(read_level(slide, number), truth)


def test_openslides_own_downsample_gives_exact_pixels(tmp_path):
    levels = pyramid(tissue(403, 611), (1, 4))
    described = PHILIPS.format("".join(PHILIPS_LEVEL.format(mm) for mm in (0.0005, 0.002)))
    path = write_levels(tmp_path / "s.tif", levels, software="Philips DP v1.0", description=described)
    with open_slide(path, 0.5) as slide, openslide.OpenSlide(path) as reference:
        assert (reference.level_downsamples[1], reference.level_dimensions[1]) == (4, (152, 100))
        assert np.array_equal(slide.read(400, 240, 128, 32), levels[1][60:92, 100:132])


def test_a_long_strip_is_not_placed_by_its_short_side(tmp_path):
    with open_slide(write_levels(tmp_path / "s.tif", pyramid(tissue(65, 4000), (1, 8))), 0.5) as slide:
        assert slide.decoder.levels[1].downsample == 8


@pytest.mark.parametrize("stated", [(1, 1), (1, 2), (1, 8), (1, 0.25)])
def test_a_false_spacing_is_not_believed(tmp_path, stated):
    with open_slide(write_levels(tmp_path / "s.tif", pyramid(tissue(512, 512), (1, 4)), stated)) as slide:
        assert slide.decoder.levels[1].downsample == 4


def test_a_factor_that_is_not_whole(tmp_path):
    scan = tissue(480, 600)
    path = write_levels(tmp_path / "s.tif", [scan, np.asarray(Image.fromarray(scan).resize((240, 192)))])
    with open_slide(path, 0.5) as slide:
        assert slide.decoder.levels[1].downsample == 2.5


@pytest.mark.parametrize("missing_in", [0, 1])
def test_aperios_missing_tiles_are_redrawn_as_openslide_does(tmp_path, missing_in):
    levels, path = pyramid(tissue(512, 512), (1, 2, 4)), tmp_path / "s.svs"
    with tifffile.TiffWriter(path) as tiff:
        for number, level in enumerate(levels):
            tiles = [
                level[y : y + 64, x : x + 64].copy()
                for y in range(0, len(level), 64)
                for x in range(0, len(level), 64)
            ]
            if number == missing_in:
                tiles[-1] = None
            elif number > missing_in:
                tiles[-1][-4:, -4:] = 0
            options = {"shape": level.shape, "dtype": "u1", "tile": (64, 64), "compression": "zlib"}
            tiff.write(iter(tiles), description="Aperio Image Library\n|MPP = 0.5", metadata=None, **options)
    with open_slide(path) as slide, openslide.OpenSlide(path) as reference:
        for number, level in enumerate(levels):
            region = reference.read_region((0, 0), number, level.shape[:2])
            drawn = Image.alpha_composite(Image.new("RGBA", region.size, "white"), region).convert("RGB")
            ours = read_level(slide, number).astype(int)
            assert ours.min() > 50
            assert np.abs(ours - drawn).mean() < 1.5
