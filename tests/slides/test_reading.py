"""OpenSlide is the oracle for the direct decoder."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import imagecodecs
import numpy as np
import openslide
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from histovault import InputError
from histovault.slides.opening import open_slide
from histovault.slides.openslide_decoder import OpenSlideDecoder
from histovault.slides.pixels import Box, DamagedPixels
from histovault.slides.tiff_tiles import StoredTiles
from support.slides import spoil_stored_tiles, tissue, write_svs

PIXELS = tissue(700, 900)
BOXES = [Box(0, 0, 256, 256), Box(201, 333, 300, 111), Box(800, 600, 256, 256)]


def read(decoder, box, level=0):
    return decoder.plan(level, [box])(box)


def oracle(path, box, level=0):
    with openslide.OpenSlide(path) as slide:
        corner = [round(value * slide.level_downsamples[level]) for value in box[:2]]
        region = slide.read_region(corner, level, box[2:])
    return np.asarray(Image.alpha_composite(Image.new("RGBA", region.size, "white"), region))[..., :3]


def assert_like_openslide(path, boxes=BOXES, most_difference=0):
    with open_slide(path, 0.5) as slide, openslide.OpenSlide(path) as reference:
        assert slide.decoder.name == "tiff"
        assert [level.downsample for level in slide.decoder.levels] == pytest.approx(
            reference.level_downsamples
        )
        for box in boxes:
            difference = read(slide.decoder, box).astype(int) - oracle(path, box)
            assert np.abs(difference).max() <= most_difference


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"tile": 256, "subsampling": (1, 1)},
        {"compressionargs": {"outcolorspace": "rgb"}, "subsampling": (1, 1)},
        {"compression": 33005, "compressionargs": {"codecformat": "j2k"}},
        {"compression": "lzw", "tile": 64},
    ],
    ids=["ycbcr-420", "ycbcr-444", "rgb", "jpeg2000", "lzw"],
)
def test_aperio_pixels_are_openslides(tmp_path, options):
    assert_like_openslide(write_svs(tmp_path / "s.svs", PIXELS, **options))


@pytest.mark.parametrize("name", ["CMU-1-Small-Region.svs", "tcga-cr-7395-01a-01-ts1.svs", "boxes.tiff"])
def test_real_pixels_are_openslides(data, name):
    assert_like_openslide(
        data / "slides" / name, [*BOXES, Box(1000, 1200, 512, 512), Box(2100, 2800, 256, 256)]
    )


@pytest.mark.parametrize("subsampled", [False, True])
def test_jpeg2000_in_ycbcr(tmp_path, subsampled):
    if subsampled:
        stream = (Path(__file__).parent / "tissue_ycbcr_422.j2k").read_bytes()
    else:
        planes = np.asarray(Image.fromarray(tissue(64, 64)).convert("YCbCr"))
        stream = imagecodecs.jpeg2k_encode(planes, codecformat="j2k", mct=False, reversible=True)
    path = tmp_path / "s.svs"
    tifffile.imwrite(
        path,
        iter([stream]),
        shape=(64, 64, 3),
        dtype="uint8",
        tile=(64, 64),
        compression=33003,
        photometric="rgb",
        metadata=None,
        description="Aperio Image Library\n|MPP = 0.5",
    )
    assert_like_openslide(path, [Box(0, 0, 64, 64)], most_difference=2)


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    path = write_svs(tmp_path_factory.mktemp("uneven") / "s.svs", tissue(1363, 1363), tile=48)
    with open_slide(path) as slide:
        yield path, slide


@given(st.integers(0, 1400), st.integers(0, 1400), st.integers(1, 200), st.integers(1, 200))
def test_any_box_is_openslides(uneven, x, y, width, height):
    path, slide = uneven
    box = Box(x, y, width, height)
    assert np.array_equal(read(slide.decoder, box), oracle(path, box))


def test_a_level_with_an_uneven_downsample_is_chosen_and_not_blurred(uneven):
    path, slide = uneven
    assert slide.decoder.levels[1].downsample != 4
    assert slide.best_level(3.99) == 1
    box = Box(150, 170, 128, 128)
    direct = read(slide.decoder, box, 1).astype(int)
    assert np.abs(direct - read(OpenSlideDecoder(path), box, 1)).mean() < 2
    assert np.array_equal(direct, tifffile.imread(path, key=1)[170:298, 150:278])


def test_each_stored_tile_is_decoded_once_and_then_let_go(tmp_path, monkeypatch):
    decoded, decode = Counter(), StoredTiles.decode
    monkeypatch.setattr(StoredTiles, "decode", lambda self, n: (decoded.update([n]), decode(self, n))[1])
    boxes = [Box(x, y, 256, 256) for y in range(0, 1024, 100) for x in range(0, 1024, 100)]
    with open_slide(write_svs(tmp_path / "s.svs")) as slide, ThreadPoolExecutor(4) as threads:
        reader = slide.decoder.plan(0, boxes)
        list(threads.map(reader, boxes))
    assert decoded == dict.fromkeys(range(25), 1)
    assert not reader._decoded


@pytest.mark.parametrize("layout", ["interleaved", "planes", "channels", "jpeg-planes"])
def test_ome_pyramids(tmp_path, layout):
    path = tmp_path / "x.ome.tif"
    size = {"PhysicalSizeX": 250, "PhysicalSizeY": 250, "PhysicalSizeXUnit": "nm", "PhysicalSizeYUnit": "nm"}
    axes, options = {
        "interleaved": ("YXS", {"photometric": "rgb"}),
        "planes": ("SYX", {"photometric": "rgb", "planarconfig": "separate"}),
        "channels": ("CYX", {"photometric": "minisblack"}),
        "jpeg-planes": ("CYX", {"photometric": "minisblack", "compression": "jpeg"}),
    }[layout]
    arrange = (lambda pixels: pixels) if axes == "YXS" else (lambda pixels: pixels.transpose(2, 0, 1))
    with tifffile.TiffWriter(path, ome=True) as tiff:
        tiff.write(arrange(PIXELS), tile=(128, 128), subifds=1, metadata={"axes": axes, **size}, **options)
        tiff.write(arrange(PIXELS[::2, ::2]), tile=(128, 128), subfiletype=1, **options)
        tiff.write(PIXELS[:90, :90], photometric="rgb", metadata={"Name": "label"})
    with open_slide(path) as slide:
        assert (slide.id, slide.mpp, len(slide.decoder.levels)) == ("x", 0.25, 2)
        for level, pixels in enumerate((PIXELS, PIXELS[::2, ::2])):
            difference = (
                read(slide.decoder, Box(100, 50, 200, 200), level).astype(int) - pixels[50:250, 100:300]
            )
            assert np.abs(difference).mean() <= (2 if "jpeg" in layout else 0)


def test_an_ome_file_of_several_scans_is_refused(tmp_path):
    with tifffile.TiffWriter(tmp_path / "x.ome.tif", ome=True) as tiff:
        for _ in range(2):
            tiff.write(PIXELS, photometric="rgb", tile=(256, 256))
    with pytest.raises(InputError, match="several scans"):
        open_slide(tmp_path / "x.ome.tif", 0.5)


def test_a_tiff_in_strips(tmp_path):
    tifffile.imwrite(
        tmp_path / "s.tif", PIXELS, rowsperstrip=33, resolution=(2e4, 2e4), resolutionunit="centimeter"
    )
    with open_slide(tmp_path / "s.tif") as slide:
        assert slide.mpp == 0.5
        assert np.array_equal(slide.read(444, 444, 256, 256), PIXELS[444:, 444:700])


def test_fluorescence_is_refused(tmp_path):
    tifffile.imwrite(tmp_path / "s.tif", PIXELS[..., 0].astype(np.uint16), tile=(256, 256))
    with pytest.raises(InputError, match="not 8-bit RGB"):
        open_slide(tmp_path / "s.tif", 0.5)


def test_dicom_is_the_same_tissue_as_its_aperio_original(data):
    with (
        open_slide(data / "slides" / "CMU-1-Small-Region-dicom") as dicom,
        open_slide(data / "slides" / "CMU-1-Small-Region.svs") as aperio,
    ):
        assert (dicom.decoder.name, dicom.mpp) == ("openslide", 0.499)
        # The copy was compressed again, so single pixels differ.
        assert np.abs(dicom.read(900, 900, 256, 32).astype(int) - aperio.read(900, 900, 256, 32)).mean() < 2


def test_missing_and_transparent_pixels_are_background(tmp_path):
    tile = PIXELS[:256, :256]
    tifffile.imwrite(
        tmp_path / "sparse.tif", iter([tile, None]), shape=(256, 512, 3), dtype="u1", tile=(256, 256)
    )
    clear = np.dstack([np.hstack([tile, tile * 0]), np.repeat([[255] * 256 + [0] * 256], 256, 0)]).astype(
        "u1"
    )
    tifffile.imwrite(
        tmp_path / "alpha.tif", clear, tile=(256, 256), photometric="rgb", extrasamples=["unassalpha"]
    )
    Image.fromarray(clear).save(tmp_path / "alpha.png")
    decoders = [open_slide(tmp_path / name, 0.5).decoder for name in ("sparse.tif", "alpha.tif", "alpha.png")]
    for decoder in [*decoders, OpenSlideDecoder(tmp_path / "sparse.tif")]:
        region = read(decoder, Box(0, 0, 600, 256))
        assert np.array_equal(region[:, :256], tile)
        assert (region[:, 256:] == 255).all()


def test_a_corrupt_tile_raises_and_its_neighbours_still_read(tmp_path):
    path = write_svs(tmp_path / "s.svs")
    good = oracle(path, Box(500, 500, 99, 99))
    spoil_stored_tiles(path, [0])
    for decoder in (open_slide(path).decoder, OpenSlideDecoder(path)):
        with pytest.raises(DamagedPixels):
            read(decoder, Box(0, 0, 99, 99))
        assert np.array_equal(read(decoder, Box(500, 500, 99, 99)), good)


def test_an_overview_goes_round_a_damaged_level(tmp_path):
    path = write_svs(tmp_path / "s.svs")
    whole, _ = open_slide(path).overview(8)
    spoil_stored_tiles(path, [0], page=1)
    assert np.abs(open_slide(path).overview(8)[0].astype(int) - whole).mean() < 2


@pytest.mark.parametrize("kept_share", [0, 0.0001, 0.01, 0.5])
def test_a_truncated_file_is_refused(tmp_path, kept_share):
    path = write_svs(tmp_path / "s.svs")
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept_share)])
    with pytest.raises(InputError, match=r"again"):
        open_slide(path)


@pytest.mark.parametrize(
    ("mpp", "power", "complaint"),
    [
        (None, 40, "no pixel size"),
        (352.8, None, "no scanner"),
        (2.5, 40, "no scanner"),
        (0.025, 40, "no scanner"),
        (2, 50, "50×"),
    ],
)
def test_a_pixel_size_is_never_guessed(tmp_path, mpp, power, complaint):
    path = write_svs(tmp_path / "s.svs", PIXELS, mpp, power)
    with pytest.raises(InputError, match=f"{complaint}.*--slide-mpp.*`mpp` column"):
        open_slide(path)
    assert open_slide(path, 0.3).mpp == 0.3


def test_a_plausible_pixel_size_wins_over_magnification_and_over_the_option(tmp_path):
    assert open_slide(write_svs(tmp_path / "s.svs", PIXELS, 0.25, power=20), 0.5).mpp == 0.25


@pytest.mark.parametrize(
    ("content", "complaint"), [(b"", "is empty"), (b"II*\0\0\0\1\0" + bytes(92), "cut short at 100 bytes")]
)
def test_a_file_that_ends_before_its_directory_says_so(tmp_path, content, complaint):
    (tmp_path / "s.svs").write_bytes(content)
    with pytest.raises(InputError, match=complaint):
        open_slide(tmp_path / "s.svs")


@pytest.mark.parametrize(
    ("tag", "value", "options"),
    [
        ("TileOffsets", (-8,) * 12, {"dtype": "i"}),
        ("TileByteCounts", (1.5,) * 12, {"dtype": "f"}),
        ("TileWidth", (256, 256), {}),
        ("TileLength", 2**31, {"dtype": "I"}),
        ("ImageLength", 0, {}),
        ("SamplesPerPixel", 60_000, {}),
    ],
)
def test_a_damaged_tag_gets_one_message(tmp_path, tag, value, options):
    path = write_svs(tmp_path / "s.svs", PIXELS, factors=[1])
    with tifffile.TiffFile(path, mode="r+") as tiff:
        tiff.pages[0].tags[tag].overwrite(value, **options)
    with pytest.raises(InputError, match=r"[Cc]onvert it|Save it"):
        open_slide(path)


def test_endless_pages_are_refused(tmp_path):
    description = tifffile.OmeXml()
    description.addimage("u1", (8, 8, 3), (1, 1, 1, 8, 8, 3), axes="YXS")
    endless = description.tostring().replace('SizeZ="1"', 'SizeZ="2000000000"')
    tifffile.imwrite(tmp_path / "declared.tif", PIXELS[:8, :8], description=endless, metadata=None)
    tifffile.imwrite(tmp_path / "circle.tif", PIXELS[:8, :8], metadata=None)
    with tifffile.TiffFile(tmp_path / "circle.tif") as tiff, (tmp_path / "circle.tif").open("r+b") as file:
        file.seek(tiff.pages.next_page_offset)
        file.write(tiff.pages[0].offset.to_bytes(4, "little"))
    for path in tmp_path.iterdir():
        with pytest.raises(InputError, match="may have 2,000 pages"):
            open_slide(path, 0.5)


@pytest.mark.parametrize(
    ("compression", "marker", "gap"), [("jpeg", b"\xff\xc0", 5), (33005, b"\xff\x51", 8)]
)
def test_a_stream_that_claims_a_huge_size_is_not_decoded(tmp_path, compression, marker, gap):
    path = write_svs(tmp_path / "s.svs", PIXELS, compression=compression)
    with tifffile.TiffFile(path) as tiff, path.open("r+b") as file:
        file.seek(path.read_bytes().index(marker, tiff.pages[0].dataoffsets[0]) + gap)
        file.write(b"\xf0\0" * 2)
    with open_slide(path) as slide, pytest.raises(DamagedPixels, match="larger than the header"):
        slide.read(0, 0, 64, 64)


def test_a_box_wholly_past_the_edge_is_background(tmp_path):
    with open_slide(write_svs(tmp_path / "s.svs", PIXELS)) as slide:
        assert (slide.read(910, 0, 64, 64) == 255).all()
