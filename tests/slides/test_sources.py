import os

import pandas as pd
import pytest

from histovault import InputError
from histovault.cohort.ids import SlideIndex
from histovault.importing.sources import find_sources
from histovault.slides.sources import SLIDE_EXTENSIONS, find_slides


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)


def test_ids_lose_the_extension_only(tmp_path):
    touch(
        tmp_path,
        "a.1.svs",
        "a.2.svs",
        "x.ome.tif",
        "S.SVS",
        "deep/er/007.ndpi",
        "notes.txt",
        "._a.1.svs",
        "S.png",
    )
    assert [slide.id for slide in find_slides(tmp_path)] == ["007", "S", "a.1", "a.2", "x"]


def test_pictures_are_slides_when_named_or_alone(tmp_path):
    touch(tmp_path, "mixed/a.svs", "mixed/b.png", "plain/c.JPG")
    assert [slide.id for slide in find_slides([tmp_path / "mixed/b.png", tmp_path / "plain"])] == ["b", "c"]


@pytest.mark.parametrize("names", [("s.svs", "s.tiff"), ("one/s.svs", "two/s.svs")])
def test_two_files_with_one_id_are_refused_by_name(tmp_path, names):
    touch(tmp_path, *names)
    with pytest.raises(InputError) as error:
        find_slides(tmp_path)
    assert all(str(tmp_path / name) in str(error.value) for name in names)


def test_one_file_named_twice_or_through_a_looping_link_is_one_slide(tmp_path):
    touch(tmp_path, "s.svs")
    (tmp_path / "loop").symlink_to(tmp_path)
    assert len(find_slides([tmp_path, tmp_path / "s.svs"])) == 1


def test_files_of_several_parts_are_one_slide_whose_every_part_counts(tmp_path):
    touch(tmp_path, "m.mrxs", "m/Slidedat.ini", "m/Data0000.dat", "d/1.dcm", "d/2.dcm", "v-0.jpg")
    (tmp_path / "v.vms").write_text("[Virtual Microscope Specimen]\nImageFile=v-0.jpg\nNoLayers=1\n")
    slides = find_slides(tmp_path)
    assert [(slide.id, len(slide.parts())) for slide in slides] == [("d", 2), ("m", 3), ("v", 2)]
    for slide in slides:
        before = slide.fingerprint()
        slide.parts()[-1].write_text("changed")
        assert slide.fingerprint() != before


def test_a_change_that_keeps_size_and_mtime_changes_the_stamp(tmp_path):
    touch(tmp_path, "s.svs")
    (slide,), stat = find_slides(tmp_path), (tmp_path / "s.svs").stat()
    before = slide.stamp()
    while slide.path.stat().st_ctime_ns == stat.st_ctime_ns:
        slide.path.write_text("S.SVS")
        os.utime(slide.path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert slide.stamp() != before


@pytest.mark.parametrize(
    "text",
    [
        "path,mpp\nin/a.svs,0.25\nin/b.svs,\n",
        "File,Slide MPP (µm)\nin/a.svs,0.25\nin/b.svs,\n",
        "\ufeffPath ; MPP\r\nin/a.svs;0,25\r\n\r\nin/b.svs;NA\r\n",
        "Slides of 2024\n\nslide\tmpp\nin/a.svs\t0.25\nin/b.svs\t\n",
    ],
)
def test_a_table_of_paths(tmp_path, text):
    touch(tmp_path, "in/a.svs", "in/b.svs")
    (tmp_path / "list.csv").write_text(text, encoding="utf-8")
    found = [(slide.id, slide.path, slide.mpp) for slide in find_slides(tmp_path / "list.csv")]
    assert found == [("a", tmp_path / "in/a.svs", 0.25), ("b", tmp_path / "in/b.svs", None)]


def test_a_bare_list_of_paths_keeps_its_first_line(tmp_path):
    touch(tmp_path, "a, b.svs", "c.svs")
    (tmp_path / "list.txt").write_text("a, b.svs\n\nc.svs\n")
    assert [slide.id for slide in find_slides(tmp_path / "list.txt")] == ["a, b", "c"]


@pytest.mark.parametrize(
    ("text", "complaint"), [("name,age\na,3\n", "Head it `path`"), ("path,mpp\na.svs,20x\n", "'20x'")]
)
def test_bad_tables_name_the_remedy(tmp_path, text, complaint):
    (tmp_path / "list.csv").write_text(text)
    with pytest.raises(InputError, match=complaint):
        find_slides(tmp_path / "list.csv")


@pytest.mark.parametrize(("find", "extension"), [(find_slides, b".svs"), (find_sources, b".h5")])
def test_a_name_that_is_not_utf8_is_refused_by_name(tmp_path, find, extension):
    (tmp_path / os.fsdecode(b"caf\xe9" + extension)).touch()
    with pytest.raises(InputError, match=r"caf\\xe9\.\w+ is not UTF-8"):
        find([tmp_path])


def test_every_file_that_looks_like_a_slide_is_listed(tmp_path):
    touch(tmp_path, "a.qptiff", "b.tf8", "c.vsi", "_c_/stack1/frame_t.ets", "d.isyntax", "e.czi", "f.ome.tf2")
    touch(tmp_path, "g.ome.zarr/0/0.0", "notes")
    assert [slide.id for slide in find_slides(tmp_path)] == list("abcdefg")


def test_a_converted_copy_stands_for_its_unreadable_original(tmp_path):
    touch(tmp_path, "a.vsi", "converted/a.ome.tif")
    assert [slide.path.name for slide in find_slides(tmp_path)] == ["a.ome.tif"]


def test_dicom_files_need_no_ending(tmp_path):
    touch(tmp_path, "case/README")
    for name in ("DICOMDIR", "case/IM0", "case/1.2.840.5"):
        (tmp_path / name).write_bytes(bytes(128) + b"DICM")
    for given in (tmp_path, tmp_path / "case/IM0"):
        (slide,) = find_slides(given)
        assert (slide.id, [part.name for part in slide.parts()]) == ("case", ["1.2.840.5", "IM0"])


@pytest.mark.parametrize(
    "name", ["list.parquet", "list.csv.gz", "list.CSV.bz2", "list.xlsx", "list.xlsx#Sheet1"]
)
def test_a_list_of_slides_is_any_table(tmp_path, name):
    table = pd.DataFrame({"path": ["a.svs", "b.svs"], "mpp": [0.25, None]})
    write = table.to_parquet if "parquet" in name else table.to_excel if "xlsx" in name else table.to_csv
    write(tmp_path / name.partition("#")[0], index=False)
    assert [(slide.id, slide.mpp) for slide in find_slides(tmp_path / name)] == [("a", 0.25), ("b", None)]


def test_a_cohort_may_name_a_slide_with_any_ending():
    assert all(SlideIndex(["x"]).find(f"x{ending}") for ending in (".avs", *SLIDE_EXTENSIONS))


@pytest.mark.parametrize("named", [False, True])
def test_pipes_and_broken_links_fail_alone(tmp_path, named):
    touch(tmp_path, "a.svs", "e/1.dcm")
    for name in ("b.svs", "c.vms", "e/2.dcm", "pipe"):
        os.mkfifo(tmp_path / name)
    (tmp_path / "d.svs").symlink_to("d.svs")
    (tmp_path / "loop").symlink_to("loop")
    good, *bad = find_slides([tmp_path, *(tmp_path.glob("*.*") if named else ())])
    assert good.parts() == [tmp_path / "a.svs"]
    for slide, complaint in zip(bad, ("a pipe", "a pipe", "leads to no file", "a pipe"), strict=True):
        for ask in (slide.stamp, slide.fingerprint):
            with pytest.raises(InputError, match=complaint):
                ask()
