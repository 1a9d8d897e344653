import csv
import gzip
import io
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from histovault import InputError
from histovault.cohort import labels, layout
from histovault.cohort.columns import find_column
from histovault.cohort.tables import read_table, write_table

PLAIN = "patient,site,ER,TMB\n007,05,Positive,1.25\n7,NA,,1234.5\n1e5,5,Negative,\n"
EXPECTED = {
    "patient": ["007", "7", "1e5"],
    "site": ["05", "NA", "5"],
    "ER": ["Positive", None, "Negative"],
    "TMB": ["1.25", "1234.5", None],
}
EUROPEAN = PLAIN.replace(",", ";").replace(".", ",")
VARIANTS = {
    "plain": PLAIN,
    "tabs": PLAIN.replace(",", "\t"),
    "bars": PLAIN.replace(",", "|"),
    "decimal commas": EUROPEAN,
    "thousands points": EUROPEAN.replace("1234", "1.234"),
    "thousands commas": PLAIN.replace("1234.5", '"1,234.5"'),
    "quoted decimal commas": PLAIN.replace("1.25", '"1,25"').replace("1234.5", '"1234,5"'),
    "one cell typed with a comma": PLAIN.replace("1.25", '"1,25"'),
    "separator line": "sep=;\n" + EUROPEAN,
    "byte-order mark and CRLF": "\ufeff" + PLAIN.replace("\n", "\r\n"),
    "old Mac lines": PLAIN.replace("\n", "\r"),
    "no last newline": PLAIN.strip(),
    "titles": "Breast cohort, final\nExported by,the lab\n\n" + PLAIN,
    "padded title": "Breast cohort;;;\n;;;\n" + EUROPEAN,
    "group headings": "Who,,Markers,\n" + PLAIN,
    "comments": "# a, b, c, d, e\n" + PLAIN.replace("\n7,", "\n# checked, twice\n7,"),
    "commented header": "#" + PLAIN,
    "empty rows": "\n\n" + PLAIN.replace("\n", "\n\n,,,\n"),
    "empty columns": "".join(f",{line},,\n" for line in PLAIN.splitlines()),
    "stray spaces": PLAIN.replace(",", " ,\xa0"),
    "spaces before quotes": PLAIN.replace(",Positive", ', "Positive"'),
    "short row": PLAIN.replace("Negative,", "Negative"),
    "header again": PLAIN.replace("\n7,", "\npatient,site,ER,TMB\n7,"),
    "notes below": PLAIN + "\nTotal,,,1235.75\nSource: the registry,,,\n",
    "words for missing": PLAIN.replace(",,", ",[Not Available],").replace(",\n", ",NA\n"),
    "more words for missing": PLAIN.replace(",,", ",'--,").replace(",\n", ",#N/A\n"),
    "text kept by a formula": PLAIN.replace("007", '="007"'),
    "wide digits": PLAIN.replace("1.25", "\uff11\uff0e\uff12\uff15"),
}


@pytest.fixture
def read(tmp_path):
    def from_text(text, name="table.csv"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_table(tmp_path / name)

    return from_text


def cells(table):
    return {name: [None if pd.isna(cell) else cell for cell in column] for name, column in table.items()}


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_way_of_saving_a_table_reads_alike(read, variant):
    assert cells(read(VARIANTS[variant])) == EXPECTED


def test_other_containers(read, tmp_path):
    frame = pd.DataFrame(EXPECTED).astype({"TMB": float})
    frame.to_parquet(tmp_path / "t.parquet")
    tables = [
        frame,
        frame.set_index("patient"),
        tmp_path / "t.parquet",
        read(gzip.compress(PLAIN.encode()), "t.csv.gz"),
    ]
    assert [cells(read_table(table)) for table in tables] == [EXPECTED] * 4


def test_workbooks(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["About this file"])
    sheet = book.create_sheet("Cohort")
    rows = [
        ["Title"],
        [],
        list(EXPECTED),
        [7, "05", "Positive ", 1.25],
        [7, "NA", "#N/A", 1234.5],
        ["1e5", 5.0, "Negative"],
    ]
    for row in rows:
        sheet.append(row)
    sheet["A4"].number_format = "000"
    book.create_sheet("Other").append(["patient", "x"])
    book["Other"].append(["p", 1])
    book.save(tmp_path / "b.xlsx")
    table = read_table(tmp_path / "b.xlsx")
    assert cells(table) == EXPECTED and table.index.tolist() == [4, 5, 6]
    assert cells(read_table(f"{tmp_path}/b.xlsx#Other")) == {"patient": ["p"], "x": ["1"]}
    with pytest.raises(InputError, match="no sheet 'Cohrt'"):
        read_table(f"{tmp_path}/b.xlsx#Cohrt")


@pytest.mark.parametrize(
    ("text", "days"),
    [
        ("id;p;days\na;0,5;1.520\nb;0,25;87\n", [1520, 87]),
        ("id;p;days\na;0.5;1.520\nb;0.25;87\n", [1.52, 87]),
        ("id;days\na;1,520\nb;87\n", [1.52, 87]),
        ("id\tp\tdays\na\t0,5\t1,520\nb\t0,25\t87\n", [1.52, 87]),
        ('id,p,days\na,0.5,"1,520"\nb,0.25,87\n', [1520, 87]),
        ("id,days\na,1 520\nb,\u221287\n", [1520, -87]),
        ("id;days\na;12,5 %\nb;87%\n", [0.125, 0.87]),
    ],
)
def test_separators_of_thousands_follow_the_tables_other_numbers(read, text, days):
    assert labels.numbers(read(text)["days"]).tolist() == days


def test_a_number_that_could_be_either_is_asked_about(read):
    with pytest.raises(InputError, match=r"row 2 has '1,520'.*Write it as"):
        labels.numbers(read("id\tdays\na\t1,520\nb\t87\n")["days"])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Nr,group\nA,control\nB,case\n", {"Nr": ["A", "B"], "group": ["control", "case"]}),
        (
            "path,mpp\nC:\\a.svs,\nmy own slide.svs,\n",
            {"path": ["C:\\a.svs", "my own slide.svs"], "mpp": [None] * 2},
        ),
        ("slide\na b.svs\n#2.svs\n", {"slide": ["a b.svs", "#2.svs"]}),
        ("id,ER\n#1,+\n#2,-\n", {"id": ["#1", "#2"], "ER": ["+", "-"]}),
        ("id,composite\nNA,NA\nb,-\n", {"id": ["NA", "b"], "composite": [None, None]}),
        (",ER\na,1\nb,0\n", {"column 1": ["a", "b"], "ER": ["1", "0"]}),
        ('"ER"\t"PR"\n"a"\t1\t0\n', {"column 1": ["a"], "ER": ["1"], "PR": ["0"]}),
        ('id,size\na,5" wide\nb,"two\nlines"\n', {"id": ["a", "b"], "size": ['5" wide', "two lines"]}),
    ],
)
def test_data_is_not_taken_for_layout(read, text, expected):
    assert cells(read(text)) == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is empty"),
        ("patient,ER\n", "no rows"),
        ("patient,ER\nMüller,1\n".encode("cp1252"), r"not UTF-8 text \(line 2\)"),
        (PLAIN.encode("utf-16-le"), "not UTF-8"),
        ("patient,TMB\na,1,25\nb,2,5\n", "Row 2 .* has 3 cells"),
        ('patient,ER\na,1\nb,"0\nc,1\n', "Row 3 .* quotation mark"),
        ("patient,ER,ER\na,1,0\n", "two different columns named 'ER'"),
    ],
)
def test_what_cannot_be_read_is_refused_with_its_place(read, text, cause):
    with pytest.raises(InputError, match=cause):
        read(text)


@pytest.mark.parametrize("name", ["t.xlsx", "t.xls", "t.parquet", "t.csv.gz"])
def test_a_file_that_is_not_what_it_is_called_is_refused(read, name):
    with pytest.raises(InputError, match="Save it"):
        read(PLAIN, name)


def test_tables_past_the_limits_are_refused(read, tmp_path, monkeypatch):
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(layout.MAX_TEXT_MB * 10**6 + 1)
    with pytest.raises(InputError, match="the limit"):
        read_table(tmp_path / "huge.csv")
    with pytest.raises(InputError, match="The limits are 50,000 columns"):
        read("id" + ",x" * 50_000 + "\n" + "1," * 50_000 + "1\n")
    monkeypatch.setattr(layout, "MAX_TEXT_MB", 1)
    with pytest.raises(InputError, match="the limit"):
        read(gzip.compress(b"id\n" * 10**6), "packed.csv.gz")


def test_columns_are_found_whatever_their_case_and_spaces(read):
    table = read("Patient ID, er  status ,ER+,ER-\na,1,1,0\n")
    assert [find_column(table, name) for name in ("ER_Status", "er+")] == ["er status", "ER+"]
    with pytest.raises(InputError, match="Did you mean 'er status'"):
        find_column(table, "er staus")


WORDS = st.text("abÜ切,;\t|\"'=+@#<", min_size=1, max_size=6).map(lambda text: f"x{text}x".replace("\t", " "))


@given(st.lists(st.tuples(WORDS, WORDS), min_size=1, max_size=5), st.sampled_from(layout.DELIMITERS))
def test_whatever_the_csv_module_writes_comes_back(tmp_path_factory, rows, delimiter):
    rows = [[" ".join(cell.split()) for cell in row] for row in rows]
    text, path = io.StringIO(), tmp_path_factory.getbasetemp() / "written.csv"
    csv.writer(text, delimiter=delimiter).writerows([["patient", "note"], *rows])
    path.write_bytes(text.getvalue().encode())
    assert read_table(path).to_numpy().tolist() == rows


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1, max_size=5))
def test_floats_pass_through_text_unchanged(values):
    assert labels.numbers(read_table(pd.DataFrame({"score": values}))["score"]).tolist() == values


def test_written_text_stays_text_and_reads_back(tmp_path):
    table = pd.DataFrame(
        {"=name": ["=1+1", "@x", "-2.5", "阳性", None], "n": [-1.5, 2, 3, 4, np.nan], "id": list("abcde")}
    )
    write_table(table, tmp_path / "t.csv")
    lines = (tmp_path / "t.csv").read_text("utf-8-sig").splitlines()
    assert lines[:4] == ["'=name,n,id", "'=1+1,-1.5,a", "'@x,2.0,b", "-2.5,3.0,c"]
    assert cells(read_table(tmp_path / "t.csv"))["=name"] == ["=1+1", "@x", "-2.5", "阳性", None]


@pytest.mark.parametrize(
    ("part", "old", "new"),
    [
        ("[Content_Types].xml", b"sheet.main", b"other"),
        ("xl/workbook.xml", b'r:id="rId1"', b""),
        ("xl/worksheets/sheet1.xml", b'<c r="A2"', b'<c r="A2" s="99"'),
        ("xl/worksheets/sheet1.xml", b'<row r="2"', b'<row r="9999999999"'),
    ],
)
def test_a_damaged_workbook_gets_one_message(tmp_path, monkeypatch, part, old, new):
    monkeypatch.setattr(layout, "MAX_SHEET_ROWS", 1000)
    pd.DataFrame({"patient": [7]}).to_excel(sound := tmp_path / "sound.xlsx", index=False)
    with zipfile.ZipFile(sound) as source, zipfile.ZipFile(tmp_path / "t.xlsx", "w") as damaged:
        for name in source.namelist():
            content = source.read(name)
            damaged.writestr(name, content.replace(old, new) if name == part else content)
    with pytest.raises(InputError, match="no readable workbook"):
        read_table(tmp_path / "t.xlsx")


@pytest.mark.parametrize(
    ("old", "new"), [(b"first", b"fir\xfft"), (b"numpy_type", b"numpy_tape"), (b"PAR1\x15", b"PAR1\xff")]
)
def test_a_damaged_parquet_file_gets_one_message(tmp_path, old, new):
    table = pa.Table.from_pandas(pd.DataFrame({"patient": ["first", "second"]}))
    with pyarrow.parquet.ParquetWriter(
        tmp_path / "t.parquet", table.schema, compression=None, store_schema=False
    ) as file:
        file.write(table)
        file.add_key_value_metadata(table.schema.metadata)
    (tmp_path / "t.parquet").write_bytes((tmp_path / "t.parquet").read_bytes().replace(old, new))
    with pytest.raises(InputError, match="no readable Parquet"):
        read_table(tmp_path / "t.parquet")


def test_a_table_of_empty_cells_is_refused(read):
    with pytest.raises(InputError, match="no rows"):
        read("\r,\r\r,\r")
