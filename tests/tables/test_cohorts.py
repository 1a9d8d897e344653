import io
import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from histovault import InputError, TableOptions
from histovault.cohort import labels
from histovault.cohort.cohort import Cohort
from histovault.cohort.ids import patient_key
from histovault.cohort.loading import load_cohort
from histovault.query import select

SLIDES = [
    "TCGA-AA-0001-01Z-00-DX1.aaa",
    "TCGA-AA-0001-06Z-00-DX1.bbb",
    "TCGA-AA-0001-11A-01-TS1.ccc",
    "TCGA-NA-0002-01Z-00-DX1",
]


def table(text):
    return pd.read_csv(io.StringIO(text.replace(" / ", "\n")), dtype=str, keep_default_na=False)


def test_ids_named_as_a_variable_are_not_called_absent():
    with pytest.raises(InputError, match=r"'Patient' stands for ids.*site"):
        load_cohort(table("patient,site / 007,05 / 7,5")).column("Patient")


def test_ids_are_text_and_distinct():
    cohort = load_cohort(table("slide,site / 007,05 / 7,5 / 1e5,NA / 100000,NA")).match(["007", "7", "1e5"])
    assert cohort.slides == {"007": ("007",), "100000": (), "1e5": ("1e5",), "7": ("7",)}
    assert cohort.column("site").tolist() == ["05", "NA", "NA", "5"]
    assert (
        "each counts as a patient" in cohort.notes[0] and "match no stored slide: 100000" in cohort.notes[1]
    )


@pytest.mark.parametrize(
    "header", ["case_id,slide_id", "PATIENT,FILENAME", "Patient ID,Slide Name", "subject,wsi"]
)
def test_usual_headings_and_slide_names_with_or_without_extension(header):
    rows = f"{header} / p,a.1.svs / p,a.2 / q,/data/x.ome.tif / q,D:\\scans\\S.SVS / r,lower.h5"
    cohort = load_cohort(table(rows)).match(["a.1", "a.2", "a", "x", "S", "LOWER"])
    assert cohort.slides == {"p": ("a.1", "a.2"), "q": ("S", "x"), "r": ("LOWER",)}
    assert cohort.notes == ("1 stored slides match no row of the table: a.",)


def test_unusual_headings_need_the_option_that_the_message_names():
    rows = table("Fall,Schnitt,ER / p,a,1 / p,b,1")
    with pytest.raises(InputError, match="--slide-column"):
        load_cohort(rows).match(["a", "b"])
    assert load_cohort(rows, TableOptions("fall", "schnitt")).slides == {"p": ("a", "b")}
    with pytest.raises(InputError, match="Did you mean 'Fall'"):
        load_cohort(rows, TableOptions("Fal"))


def test_a_label_with_the_name_of_an_id_stays_a_label():
    rows = pd.DataFrame({"slide": list("abcdefgh"), "case": [0, 1] * 4, "path": ["IDC", "ILC"] * 4})
    assert list(load_cohort(rows).table.columns) == ["case", "path"] and len(load_cohort(rows)) == 8


def test_separate_tables_are_joined_in_any_order_and_report_what_did_not_match():
    slides, clinical = table("FILENAME,PATIENT / a.h5,p / b.h5,p / c.h5,q"), table("patient,ER / p,1 / r,0")
    scanners = table("slide,scanner / c.svs,Leica")
    cohorts = [load_cohort(order) for order in ([slides, clinical, scanners], [scanners, clinical, slides])]
    assert cohorts[0].digest == cohorts[1].digest
    assert cohorts[0].match(list("abc")).slides == {"p": ("a", "b"), "q": ("c",), "r": ()}
    assert cohorts[0].table.fillna("").to_dict("list") == {"ER": ["1", "", "0"], "scanner": ["", "Leica", ""]}
    assert [note.partition("patients: ")[2] for note in cohorts[0].notes] == ["r.", "q.", "p, r."]


@pytest.mark.parametrize(
    ("name", "found"),
    [
        ("TCGA-AA-0001", SLIDES[:2]),
        ("tcga.aa.0001", SLIDES[:2]),
        ("TCGA-AA-0001-01", SLIDES[:1]),
        ("TCGA-AA-0001-11", SLIDES[2:3]),
        ("TCGA-AA-0001-06Z-00-DX1", SLIDES[1:2]),
    ],
)
@pytest.mark.parametrize("heading", ["Patient ID", "SAMPLE_ID", "slide", "anything"])
def test_tcga_barcodes_find_their_slides(heading, name, found):
    cohort = load_cohort(table(f"{heading},ER / {name},1 / TCGA-NA-0002-01Z-00-DX1.ddd.svs,0")).match(SLIDES)
    assert cohort.slides == {"TCGA-AA-0001": tuple(found), "TCGA-NA-0002": (SLIDES[3],)}


def test_rows_that_agree_are_merged_and_others_named():
    rows = table("patient,ER,TMB,site / p,Yes,0.5,05 / p,yes ,0.50,5 / p,,,5 / q,Yes,1,5 / q,No,1.0,5")
    cohort = load_cohort(rows)
    assert labels.numbers(cohort.column("TMB")).tolist() == [0.5, 1]
    for name, named in (("ER", "q has No, Yes"), ("site", "p has 05, 5")):
        with pytest.raises(InputError, match=f"{named}.*--skip-conflicts"):
            cohort.column(name)
    skipped = load_cohort(rows, TableOptions(skip_conflicts=True))
    assert skipped.column("ER").fillna("").tolist() == ["Yes", ""] and "q has No, Yes" in skipped.notes[0]


def test_scores_of_several_slides_are_one_patient():
    cohort = load_cohort(
        table("patient,ER,P / p,1,0.5 / p,1,1 / p,1, / q,0,0.1 / q,0,0.1 / q,0,0.1"), average=["p"]
    )
    assert labels.numbers(cohort.column("P")).tolist() == [0.75, 0.1]


@pytest.mark.parametrize(
    ("tables", "cause"),
    [
        (["slide,patient / a,p / a,q"], "belongs to both 'p' and 'q'"),
        (["slide,patient / a.svs,p / a,q"], "belongs to both 'p' and 'q'"),
        (["slide,patient / a,p / b,"], "Row 2 .* no patient"),
        (["patient,ER / 007,1", "patient,age / 7,50"], "shares no patient.* 007.* 7"),
        (["patient,ER / p,1", "age,sex / 50,F"], "cannot be joined"),
        (["slide,ER / other,1"], "Nothing .* matches"),
        (["slide,ER / bb,1"], "could be any of BB, Bb"),
    ],
)
def test_what_cannot_be_joined_is_refused(tables, cause):
    with pytest.raises(InputError, match=cause):
        load_cohort([table(text) for text in tables]).match(["a", "BB", "Bb"])


def test_a_cohort_is_saved_without_loss_and_can_gain_columns(tmp_path):
    cohort = load_cohort(table("slide,patient,site,=1+1 / a,007,NA,阳性 / b,007,NA,x / c,7,05,"))
    cohort.save(tmp_path / "c.json")
    loaded = Cohort.load(tmp_path / "c.json")
    pd.testing.assert_frame_equal(loaded.table, cohort.table)
    assert {**vars(loaded), "table": 0} == {**vars(cohort), "table": 0} and loaded.digest == cohort.digest
    wider = load_cohort([loaded, table("slide,grade / c,G1")])
    assert wider.slides == cohort.slides and wider.column("grade")["7"] == "G1" and "=1+1" in wider.conflicts
    assert len({wider.digest, cohort.digest, cohort.subset(["7"]).digest}) == 3


@given(st.lists(st.tuples(st.sampled_from("pqr"), st.sampled_from(["a", "b", ""])), min_size=1, max_size=8))
def test_merging_agrees_with_pandas_whatever_the_order(rows):
    frame = pd.DataFrame(rows, columns=["patient", "x"])
    values = frame.groupby("patient")["x"].agg(lambda cells: "".join(sorted(set(cells))))
    cohort = load_cohort(frame)
    assert cohort.table["x"].fillna("").to_dict() == values.replace("ab", "").to_dict()
    assert ("x" in cohort.conflicts) == (values == "ab").any()
    assert load_cohort(frame[::-1]).digest == cohort.digest


def test_patho_bench_splits(tmp_path):
    rows = "case_id\tslide_id\tTP53_mutation\tfold_0\n01\ta\t1\ttrain\n01\tb\t1\ttrain\n02\tc\t0\ttest\n"
    (tmp_path / "k=all.tsv").write_text(rows)
    cohort = load_cohort(tmp_path / "k=all.tsv")
    assert cohort.slides == {"01": ("a", "b"), "02": ("c",)} and cohort.column("fold_0").tolist() == [
        "train",
        "test",
    ]


def test_cbioportal_mutations_join_real_slides(data):
    path = data / "tables" / "cbioportal_brca_mutations.csv"
    known = pd.read_csv(data / "tcga" / "brca.csv").dropna(subset="TP53")
    cohort = load_cohort(path).match(known["slide"])
    for gene, calls in pd.read_csv(path, index_col=0).sort_index().items():
        assert labels.binary(cohort.column(gene)).values.tolist() == (calls != "WT").tolist()
    # The table is about primary tumours, and one slide shows a metastasis.
    unmatched = set(known["slide"]).difference(*cohort.slides.values())
    assert [slide[:15] for slide in unmatched] == ["TCGA-E2-A15E-06"]


def test_cbioportal_samples(data):
    path = data / "tables" / "cbioportal_colon_sample.txt"
    expected = pd.read_csv(path, sep="\t", skiprows=4, index_col=0).sort_index()
    cohort = load_cohort(path)
    assert cohort.table.index.tolist() == expected.index.tolist() and cohort.column("GRADE").isna().all()
    np.testing.assert_allclose(
        labels.numbers(cohort.column("tmb nonsynonymous")), expected["TMB_NONSYNONYMOUS"]
    )


def test_gdc_biotab(data):
    path = data / "tables" / "gdc_biotab_brca_first200.txt"
    expected = pd.read_csv(path, sep="\t", skiprows=[1, 2], index_col=1).sort_index()
    with pytest.raises(InputError, match="--missing 'Equivocal' --missing 'Indeterminate'"):
        labels.binary(load_cohort(path).column("her2_status_by_ihc"))
    cohort = load_cohort(path, TableOptions(missing=["Equivocal", "Indeterminate"]))
    assert cohort.table.index.tolist() == expected.index.tolist()
    for name in ("er_status_by_ihc", "her2_status_by_ihc"):
        calls = expected[name].map({"Positive": 1, "Negative": 0})
        np.testing.assert_array_equal(labels.binary(cohort.column(name)).values, calls)


def test_a_workbook_with_repeated_rows(data):
    path = data / "tables" / "colon_grades.xlsx"
    expected = pd.read_excel(path, index_col=0).groupby(level=0).first()
    np.testing.assert_array_equal(
        labels.binary(load_cohort(path).column("histologic grade")).values, expected.iloc[:, 0]
    )


def test_chief_risk_scores(data):
    path = data / "tables" / "chief_rcc_risk.csv"
    expected, cohort = pd.read_csv(path).sort_values("patient_id"), load_cohort(path)
    np.testing.assert_allclose(
        labels.survival(cohort.column("time"), cohort.column("status")), expected[["time", "status"]]
    )


def test_the_papers_prediction_tables(data):
    paths = sorted((data / "paper" / "predictions").glob("*.csv"))
    assert len(paths) == 11
    for path in paths:
        expected = pd.read_csv(path, index_col=0).sort_index()
        cohort = load_cohort(path, average=["P_TP53"])
        assert cohort.table.index.tolist() == expected.index.tolist()
        np.testing.assert_allclose(labels.numbers(cohort.column("P_TP53")), expected["P_TP53"])
        np.testing.assert_array_equal(labels.binary(cohort.column("TP53")).values, expected["TP53"])


SPELLINGS = [
    ("PT-1", other)
    for other in (
        "pt-1",
        "PT–1",
        "PT−1",
        "PT_1",
        "PT 1",
        "PT1",
        "PT.1",
        "\uff30T\uff0d\uff11",
        "P\u200bT-\xad1",
        "\u0420\u0422-1",
    )
] + [
    ("1000", "1000.0"),
    ("1000", "10\u206000"),
    ("12-3", "12_3"),
    ("Müller", "Mu\u0308ller"),
    ("TCGA-AA-0001", "tcga–aa–0001–01"),
]


@pytest.mark.parametrize(("first", "second"), SPELLINGS)
def test_spellings_of_an_id_are_one_patient(first, second):
    assert patient_key(first) == patient_key(second)
    cohort = load_cohort(table(f"slide,patient,ER / a,{second},1 / b,{first},1 / c,q,0"))
    assert len(cohort) == 2 and ("a", "b") in cohort.slides.values()
    assert repr(first) in cohort.notes[0] and repr(second) in cohort.notes[0]
    joined = load_cohort([table(f"patient,ER / {first},1"), table(f"patient,age / {second},50")])
    assert joined.table.to_numpy().tolist() == [["1", "50"]]


def test_ids_that_differ_stay_apart():
    ids = ["007", "7", "-7", "PT-01", "PT-1", "1-11", "11-1", "111", "1.1", "1.10", "11", "A+", "A", "-", "_"]
    assert len(load_cohort(pd.DataFrame({"patient": ids, "ER": 1}))) == len(ids)


@pytest.mark.parametrize("pair", [("S19-1234", "S191234"), ("1,000", "1000")])
def test_ids_that_may_be_one_patient_are_refused(pair):
    with pytest.raises(InputError, match=f"one patient or two: '{pair[0]}' and '{pair[1]}'"):
        load_cohort(pd.DataFrame({"patient": pair, "ER": 1}))


def test_a_patient_finds_the_slides_named_after_any_spelling():
    cohort = load_cohort(table("patient,ER / PT-1,1 / pt_1,1 / 1000.0,0 / 7,0"))
    assert cohort.match(["PT-1", "pt_1", "1000", "007"]).slides == {
        "1000.0": ("1000",),
        "7": (),
        "PT-1": ("PT-1", "pt_1"),
    }


def test_a_stored_cohort_keeps_its_ids(tmp_path):
    stored = {
        "table": {"source": "old.csv", "patients": ["pt-1", "pt_1", "pt-2"], "columns": {"ER": list("110")}},
        "slides": {"pt-1": ["a"], "pt_1": ["b"], "pt-2": ["c"]},
        **{"samples": {}, "conflicts": {}, "notes": [], "has_ids": True},
    }
    (tmp_path / "c.json").write_text(json.dumps(stored))
    cohort = Cohort.load(tmp_path / "c.json")
    wider = load_cohort([cohort, table("patient,age / pt_1,50 / PT-2,60")])
    assert wider.slides == cohort.slides and wider.sources == ("old.csv", "the table")
    assert wider.column("age").dropna().to_dict() == {"pt_1": "50", "pt-2": "60"}


@pytest.mark.parametrize(
    ("stored", "found"),
    [(["f1", "f2", "a"], ["f1", "f2"]), (["a", "b", "s1"], ["a", "b"]), (["s1", "s2", "1"], ["s1", "s2"])],
)
def test_the_column_that_matches_names_the_slides(stored, found):
    sheet = table("id,File ID,File Name,Case ID,Sample ID,ER / 1,f1,a.svs,p,s1,1 / 2,f2,b.svs,q,s2,0")
    assert load_cohort(sheet).match(stored).slides == {"p": (found[0],), "q": (found[1],)}
    with pytest.raises(InputError, match="Nothing"):
        load_cohort(sheet).match(["1", "2"])
    with pytest.raises(InputError, match="Nothing"):
        load_cohort(sheet, TableOptions(slide_column="File ID")).match(["a", "b"])


def test_a_table_is_known_by_its_path_whatever_that_holds(tmp_path):
    path = tmp_path / "Head and Neck" / "this and that.csv"
    path.parent.mkdir()
    path.write_text("patient,ER\np,1\n")
    load_cohort([path, table("patient,age / p,50")]).subset(["p"]).save(tmp_path / "c.json")
    assert Cohort.load(tmp_path / "c.json").sources == (str(path), "the table")


def test_where_finds_a_column_as_other_options_do():
    cohort = load_cohort(table("patient,ER Status / p,1 / q,0"))
    assert cohort.column("er_status").name == "ER Status"
    assert select(cohort.table, "er_status == 1").tolist() == [True, False]
