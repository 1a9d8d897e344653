"""Planes, scenes, channels and light: what a file holds is read rightly, or refused by name."""

import struct

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image
from scipy.ndimage import gaussian_filter

from histovault import InputError
from histovault.slides.brightfield import check_brightfield
from histovault.slides.opening import open_slide
from support.marked import SCN
from support.slides import GLASS, pyramid, tissue, write_dicom

SHARP = tissue(320, 384)
BLURRED = gaussian_filter(SHARP, (4, 4, 0))
TAGS = {"tile": (64, 64), "resolution": (2e4, 2e4), "resolutionunit": "centimeter"}


def whole(path, mpp=0.5):
    with open_slide(path) as slide:
        assert slide.mpp == pytest.approx(mpp)
        return slide.overview(mpp)[0]


def write_pages(path, pages, ome=False):
    with tifffile.TiffWriter(path, ome=ome) as tiff:
        for pixels, options in pages:
            tiff.write(pixels, **{"metadata": {} if ome else None, **TAGS, **options})
    return path


def write_channels(path, pixels, channels, **options):
    described = {"axes": "CYX", "PhysicalSizeX": 0.5, "Channel": channels}
    tifffile.imwrite(path, pixels.transpose(2, 0, 1), photometric="minisblack", metadata=described, **options)
    return path


def write_ndpi(path, planes, filter_set=""):
    """Hamamatsu's TIFF, whose offsets have eight bytes. `planes` are by their distance from the focus."""
    content = bytearray(b"II*\0" + bytes(8))
    link = 4

    def stored(data):
        content.extend(data + bytes(len(data) % 2))
        return len(content) - len(data) - len(data) % 2

    for offset_nm, pixels in planes.items():
        jpeg = imagecodecs.jpeg8_encode(pixels, 95, subsampling="444")
        numbers = {256: pixels.shape[1], 257: len(pixels), 259: 7, 262: 6, 273: stored(jpeg), 277: 3}
        numbers |= {278: len(pixels), 279: len(jpeg), 296: 3, 65420: 1}
        tags = [(code, 4, 1, number) for code, number in numbers.items()]
        tags += [(code, 5, 1, stored(struct.pack("<II", 20_000, 1))) for code in (282, 283)]
        tags += [(258, 3, 3, stored(struct.pack("<3H", 8, 8, 8))), (65421, 11, 1, 0x41A00000)]
        tags += [(65424, 9, 1, offset_nm), (271, 2, 10, stored(b"Hamamatsu\0"))]
        tags += [(65434, 2, 16, stored(filter_set.encode().ljust(16, b"\0")))]
        struct.pack_into("<Q", content, link, len(content))
        content += struct.pack("<H", len(tags)) + b"".join(struct.pack("<HHIi", *tag) for tag in sorted(tags))
        link = len(content)
        content += bytes(8 + 4 * len(tags))
    path.write_bytes(content)
    return path


@pytest.mark.parametrize("in_focus", [0, 1, 2])
@pytest.mark.parametrize("kind", ["aperio", "plain", "imagej", "ome", "ome channels", "ndpi"])
def test_the_plane_in_focus_is_read(tmp_path, kind, in_focus):
    stack, path = np.roll([SHARP, BLURRED, BLURRED], in_focus, axis=0), tmp_path / "s.tif"
    if kind == "imagej":
        tifffile.imwrite(path, stack, imagej=True, resolution=(2, 2), metadata={"axes": "ZYXS", "unit": "um"})
    elif kind == "ome":
        write_pages(path, [(stack, {"metadata": {"axes": "ZYXS"}})], ome=True)
    elif kind == "ome channels":
        options = {"metadata": {"axes": "CZYX"}, "photometric": "minisblack"}
        write_pages(path, [(stack.transpose(3, 0, 1, 2), options)], ome=True)
    elif kind == "ndpi":
        path = write_ndpi(tmp_path / "s.ndpi", dict(zip((-1000, 0, 1000), stack, strict=True)))
    else:
        note = {"description": "Aperio Image Library\n|MPP = 0.5"} if kind == "aperio" else {}
        write_pages(path, [(level, note) for plane in stack for level in pyramid(plane, (1, 2))])
        with open_slide(path) as slide:
            assert len(slide.decoder.levels) == 2
            assert np.array_equal(slide.overview(1)[0], pyramid(SHARP, [2])[0])
    assert np.abs(whole(path).astype(int) - SHARP).mean() <= (1.5 if kind == "ndpi" else 0)


@pytest.mark.parametrize("ome", [False, True])
@pytest.mark.parametrize("size", [(320, 384), (320, 300), (160, 192), (100, 130), (400, 200)])
def test_a_second_scene_is_not_passed_over(tmp_path, size, ome):
    path = write_pages(tmp_path / "s.tif", [(SHARP, {}), (tissue(*size, seed=1), {})], ome)
    with pytest.raises(InputError, match="several scans"):
        open_slide(path)


@pytest.mark.parametrize("size", [(320, 300), (160, 192)])
def test_a_second_scene_of_a_dicom_series_is_not_taken_for_a_level(tmp_path, size):
    write_dicom(tmp_path / "0.dcm", SHARP)
    with pytest.raises(InputError, match="several scans"):
        open_slide(write_dicom(tmp_path / "1.dcm", tissue(*size, seed=1)))


def test_the_thumbnail_of_a_tiny_aperio_slide_is_no_plane(tmp_path):
    note = {"description": "Aperio Image Library\n|MPP = 0.5"}
    pages = [(BLURRED, note), (SHARP, {**note, "tile": None})]
    assert np.array_equal(whole(write_pages(tmp_path / "s.svs", pages)), BLURRED)


@pytest.mark.parametrize("ome", [False, True])
def test_labels_and_reduced_copies_are_no_scenes(tmp_path, ome):
    label = {"metadata": {"Name": "label"}} if ome else {"description": "label"}
    photograph = {"tile": None, "resolution": (72, 72), "resolutionunit": "inch"}
    pages = [(SHARP, {}), (SHARP[::2, ::2], {}), (SHARP[::4, ::4], {"tile": None})]
    pages += [(tissue(300, 300, 1), label), (tissue(100, 300, 2), photograph)]
    assert np.array_equal(whole(write_pages(tmp_path / "s.tif", pages, ome)), SHARP)


def test_stacks_that_cannot_be_chosen_from_are_refused(tmp_path):
    stack = np.stack([BLURRED, SHARP])
    for number, plane in enumerate(stack):
        write_dicom(tmp_path / "files" / f"{number}.dcm", plane)
    write_dicom(tmp_path / "frames" / "0.dcm", SHARP, extra=[(0x48, 0x303, "UL", 2)])
    leica = SCN.format(1_000_000, 384, 320, 192_000, 160_000, 0, 0)
    leica = leica.replace("</pixels>", '<dimension sizeX="384" sizeY="320" r="0" z="1" ifd="1"/></pixels>')
    write_pages(tmp_path / "s.scn", [(plane, {"description": leica}) for plane in stack])
    tifffile.imwrite(tmp_path / "virtual.tif", stack, imagej=True, truncate=True, metadata={"axes": "ZYXS"})
    tifffile.imwrite(tmp_path / "time.ome.tif", stack, metadata={"axes": "TYXS"})
    tifffile.imwrite(tmp_path / "volume.tif", stack, volumetric=True, tile=(1, 64, 64))
    for path in tmp_path.iterdir():
        with pytest.raises(InputError, match=r"the (plane|image) in focus"):
            open_slide(path, 0.5)


@pytest.mark.parametrize(
    "channels",
    [
        {"Name": ["Blue", "Red", "Green"]},
        {"Name": ["TL_B", "TL_R", "TL_G"]},
        {"Color": [65535, -16776961, 16711935]},
    ],
)
def test_channels_are_read_in_their_named_order(tmp_path, channels):
    assert np.array_equal(
        whole(write_channels(tmp_path / "s.ome.tif", SHARP[..., [2, 0, 1]], channels)), SHARP
    )


@pytest.mark.parametrize("planar", [False, True])
def test_bioformats_jpeg2000_is_not_ycbcr(tmp_path, planar):
    options = {"compression": 33003, "compressionargs": {"codecformat": "j2k", "mct": False}}
    path = tmp_path / "s.ome.tif"
    if planar:
        write_channels(path, SHARP, {}, **options)
    else:
        write_pages(path, [(SHARP, options)], ome=True)
    assert np.array_equal(whole(path), SHARP)


@pytest.mark.parametrize(("unit", "per_unit"), [("um", 4), ("micron", 4), ("\\u00B5m", 4), ("mm", 4000)])
def test_imagej_states_its_unit_in_words(tmp_path, unit, per_unit):
    tifffile.imwrite(
        tmp_path / "s.tif", SHARP, imagej=True, resolution=(per_unit,) * 2, metadata={"unit": unit}
    )
    assert np.array_equal(whole(tmp_path / "s.tif", 0.25), SHARP)


@pytest.mark.parametrize("order", [[0, 1, 2], [2, 0, 1]])
def test_an_imagej_composite_is_read_by_its_colour_tables(tmp_path, order):
    tables = [np.outer(np.eye(3)[colour], np.arange(256)).astype("u1") for colour in order]
    stack = np.stack([BLURRED, SHARP])[..., order].transpose(0, 3, 1, 2)
    described = {"axes": "ZCYX", "unit": "um", "mode": "composite", "LUTs": tables}
    tifffile.imwrite(tmp_path / "s.tif", stack, imagej=True, resolution=(2, 2), metadata=described)
    assert np.array_equal(whole(tmp_path / "s.tif"), SHARP)


@pytest.mark.parametrize("name", ["tags.ome.tif", "s.qptiff", "s.tf8"])
def test_a_pixel_size_in_the_tags_alone(tmp_path, name):
    tifffile.imwrite(tmp_path / name, SHARP, **TAGS)
    assert np.array_equal(whole(tmp_path / name), SHARP)


@pytest.mark.parametrize(("bits", "stated"), [(16, 0), (14, 0), (12, 0), (10, 0), (8, 0), (11, 11), (16, 12)])
def test_any_number_of_bits_in_sixteen(tmp_path, bits, stated):
    deep = (SHARP * ((2**bits - 1) / 255)).round().astype(">u2")
    described = {"SignificantBits": stated} if stated else {}
    tifffile.imwrite(tmp_path / "s.ome.tif", deep, photometric="rgb", metadata=described, **TAGS)
    assert np.array_equal(whole(tmp_path / "s.ome.tif"), SHARP)


@pytest.mark.parametrize("name", ["s.vsi", "s.isyntax", "s.kfb", "s.czi", "s.mrxs"])
def test_a_preview_never_stands_for_an_unreadable_slide(tmp_path, name):
    Image.fromarray(SHARP).save(tmp_path / name, "JPEG" if name == "s.mrxs" else "TIFF")
    with pytest.raises(InputError, match=r"(not readable|cannot be read).*[Cc]onvert"):
        open_slide(tmp_path / name)


def test_fluorescence_is_refused_by_its_metadata(tmp_path):
    write_channels(tmp_path / "names.ome.tif", SHARP, {"Name": ["DAPI", "FITC", "TRITC"]})
    write_channels(
        tmp_path / "dyes.ome.tif", SHARP, {"Name": list("abc"), "Fluor": ["AF488", "Cy5", "Opal 570"]}
    )
    write_ndpi(tmp_path / "s.ndpi", {0: SHARP}, "DAPI 2 (387)")
    light = [(0x22, 0x16, "SQ", [(8, 0x104, "LO", "Epifluorescence illumination")])]
    write_dicom(tmp_path / "dicom" / "0.dcm", SHARP, extra=[(0x48, 0x105, "SQ", light)])
    leica = SCN.format(1_000_000, 384, 320, 192_000, 160_000, 0, 0).replace("brightfield", "fluorescence")
    write_pages(tmp_path / "s.scn", [(SHARP, {"description": leica})])
    for path in tmp_path.iterdir():
        with pytest.raises(InputError, match="not brightfield: its metadata names"):
            open_slide(path)


def test_a_brightfield_channel_under_a_fluorescent_lamp_is_read(tmp_path):
    channels = {"Name": ["TL Brightfield"] * 3, "IlluminationType": ["Epifluorescence"] * 3}
    assert np.array_equal(whole(write_channels(tmp_path / "s.ome.tif", SHARP, channels)), SHARP)


def islands(colour, ground):
    """Round-edged pieces of tissue."""
    field = gaussian_filter(np.random.default_rng(0).normal(size=(768, 768)), 40)
    return np.where(field[..., None] > field.std() / 2, tissue(768, 768, colour=colour), np.uint8(ground))


def padded(pixels, value=0):
    return np.pad(pixels, ((130, 500), (301, 200), (0, 0)), constant_values=value)


def checked(path, pixels):
    with open_slide(write_pages(path, [(pixels, {"compression": "jpeg"})])) as slide:
        check_brightfield(slide)
        return slide


@pytest.mark.parametrize(
    ("colour", "ground"),
    [((0, 0, 200), 0), ((90, 140, 110), 3), ((120, 120, 120), 20), ((8, 20, 12), 0), (None, 0)],
)
def test_fluorescence_is_refused_by_its_pixels(tmp_path, colour, ground):
    with pytest.raises(InputError, match="not brightfield: it shows light on a dark ground"):
        checked(tmp_path / "s.tif", islands(colour, ground) if colour else tissue(colour=(15, 15, 170)))


@pytest.mark.parametrize(
    "colour", [(200, 120, 180), (60, 20, 80), (90, 55, 30), (220, 20, 120), (30, 70, 160)]
)
def test_dark_tissue_and_black_padding_are_brightfield(tmp_path, colour):
    filling, on_glass = tissue(400, 400, colour=colour), islands(colour, GLASS)
    for pixels in (filling, padded(filling), padded(filling, 12), padded(on_glass), 0 * filling):
        assert not checked(tmp_path / "s.tif", pixels).blind_spots


def test_a_fluorescent_vsi_is_told_by_its_preview(tmp_path):
    Image.fromarray(islands((0, 90, 200), 0)).save(tmp_path / "s.vsi", "TIFF")
    with pytest.raises(InputError, match="not brightfield"):
        open_slide(tmp_path / "s.vsi")


@pytest.mark.parametrize("name", ["dapi.ndpi", "vsi-ets-test-jpg2k.vsi"])
def test_real_fluorescence_is_refused(data, name):
    with pytest.raises(InputError, match="not brightfield"):
        open_slide(data / "fluorescence" / name, 0.5)
