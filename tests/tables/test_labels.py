import numpy as np
import pandas as pd
import pytest

from histovault import InputError, TableOptions
from histovault.cohort import labels
from histovault.cohort.loading import load_cohort


def column(values, name="label", **options):
    table = pd.DataFrame({"patient": [f"p{at:02}" for at in range(len(values))], name: values})
    return load_cohort(table, TableOptions(**options)).column(name)


@pytest.mark.parametrize(
    ("values", "positive"),
    [
        ([1, 0, None, 1], "1"),
        (["1.0", "0", "", "1"], "1"),
        ([True, False, None, True], "True"),
        (["Positive", "NEGATIVE", "[Not Evaluated]", "positive "], "Positive"),
        (["MSI/dMMR", "MSS/pMMR", "NA", "MSI/dMMR"], "MSI/dMMR"),
        (["MSI-H", "non-MSI-H", "n/a", "MSI-H"], "MSI-H"),
        (["ER+", "ER-", "?", "ER+"], "ER+"),
        (["+", "-", "", "+"], "+"),
        (["high", "low", "-", "high"], "high"),
        (["1:DECEASED", "0:LIVING", "", "1:DECEASED"], "1:DECEASED"),
        (["E542K M1004I", "WT", "NP", "X571_splice"], "mutated"),
    ],
)
def test_binary_labels_as_people_write_them(values, positive):
    parsed = labels.binary(column(values))
    np.testing.assert_array_equal(parsed.values, [1, 0, np.nan, 1])
    assert (parsed.positive, parsed.classes[1], parsed.blanks) == (positive, positive, 1)
    assert labels.kind_of(column(values)) == "binary"


@pytest.mark.parametrize(
    "values", [["IDC", "ILC"], ["1", "2"], ["M", "F"], ["阳性", "阴性"], ["MSI-H", "MSI-L"]]
)
def test_the_positive_class_is_never_taken_from_the_alphabet(values):
    with pytest.raises(InputError, match="--positive"):
        labels.binary(column(values))
    assert labels.binary(column(values), values[0].lower()).values.tolist() == [1, 0]


def test_the_positive_class_can_be_set():
    assert labels.binary(column([0, 1]), "0.0").values.tolist() == [1, 0]
    against_the_rest = labels.binary(column(["G1", "G2", "G3"]), "G3")
    assert (against_the_rest.values.tolist(), against_the_rest.classes) == ([0, 0, 1], ("not G3", "G3"))
    with pytest.raises(InputError, match=r"no class 'yes'.*'0' \(1\)"):
        labels.binary(column([0, 1]), "yes")


@pytest.mark.parametrize(
    "values",
    [
        ["Positive", "Negative", "Equivocal"],
        ["Positive", "Negative", "Postive"],
        ["1", "0", "x"],
        ["MSI", "MSS", "Indeterminate"],
        ["R175H", "WT", "Equivocal", "R248Q"],
    ],
)
def test_a_third_value_is_asked_about(values):
    for parse in (labels.kind_of, labels.binary, lambda cells: labels.binary(cells, values[0])):
        with pytest.raises(InputError, match=f"--missing '{values[2]}'"):
            parse(column(values))
    parsed = labels.binary(column(values, missing=[values[2].upper()]))
    np.testing.assert_array_equal(parsed.values[:3], [1, 0, np.nan])


def test_two_codings_in_one_column_are_not_four_classes():
    with pytest.raises(InputError, match="several ways"):
        labels.kind_of(column(["yes", "no", "1", "0"]))


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        ([0, 1, 2], "classes"),
        (["0", "1+", "2+", "3+"], "classes"),
        (["low", "intermediate", "high"], "classes"),
        (["05", "5", "06"], "classes"),
        ([0.5, 1, 2], "numbers"),
        (list(range(40, 80)), "numbers"),
    ],
)
def test_kinds(values, kind):
    assert labels.kind_of(column(values)) == kind


def test_classes_come_in_natural_order():
    parsed = labels.classes(column(["G10", "G2", None, "g2", "G2", "G1"]))
    assert parsed.classes == ("G1", "G2", "G10")
    np.testing.assert_array_equal(parsed.values, [2, 1, np.nan, 1, 1, 0])


def test_a_label_of_one_class_and_text_among_numbers_are_refused():
    with pytest.raises(InputError, match="only '1'"):
        labels.binary(column([1, 1, None]))
    for wrong in (">90", "inf"):
        with pytest.raises(InputError, match=f"patient p01 has '{wrong}'"):
            labels.numbers(column(["50", wrong]))


def test_survival():
    parsed = labels.survival(column([10, 2.5, None, 4]), column(["Dead", "Alive", "Dead", None]))
    np.testing.assert_array_equal(parsed, [[10, 1], [2.5, 0], [np.nan] * 2, [np.nan] * 2])
    with pytest.raises(InputError, match="negative for p01"):
        labels.survival(column([1, -7]), column([1, 0]))
    with pytest.raises(InputError, match="1 may mean censored"):
        labels.survival(column([1, 2]), column([1, 0], "censorship"))
    assert labels.survival(column([1, 2]), column([1, 0], "censorship"), "0")["event"].tolist() == [0, 1]


def follow_up(death, contact, status="vital_status", words=("Alive", "Dead")):
    """Every third patient died, on day 100 + their number. Half of the dead have an earlier last contact."""
    number = np.arange(60)
    dead = number % 3 == 0
    return pd.DataFrame(
        {
            "patient": [f"p{at:02}" for at in number],
            "age_years": 40 + number % 7,
            status: np.take(words, dead.astype(int)),
            death: np.where(dead, (100 + number).astype(str), "'--"),
            contact: np.where(dead, np.where(number % 2, "5", "[Not Available]"), (100 + number).astype(str)),
        }
    )


def survival_of(rows, time, event="vital_status"):
    cohort = load_cohort(rows)
    return labels.survival(cohort.column(time), cohort.column(event), None, cohort.table)


@pytest.mark.parametrize(
    "headings",
    [
        ("demographic.days_to_death", "diagnoses.days_to_last_follow_up", "demographic.vital_status"),
        ("demographic.days_to_death", "follow_ups.days_to_follow_up", "demographic.vital_status"),
        ("days_to_death", "days_to_last_followup", "vital_status"),
        ("death_days_to", "last_contact_days_to", "vital_status"),
        ("DAYS_TO_DEATH", "DAYS_LAST_FOLLOWUP", "OS_STATUS", ("0:LIVING", "1:DECEASED")),
        ("death_days_to", "last_contact_days_to", "OS", ("0", "1")),
    ],
)
def test_the_times_of_the_dead_and_of_the_living_are_both_used(headings):
    for time in headings[:2]:
        parsed = survival_of(follow_up(*headings), time, headings[2])
        assert parsed.to_numpy().tolist() == [[100 + at, at % 3 == 0] for at in range(60)]


@pytest.mark.parametrize(
    "headings",
    [
        ("Tod", "Kontakt", "vital_status"),
        ("days_to_death", "months_to_last_followup", "vital_status"),
        ("days_to_death", "days_to_last_followup", "recurred", ("no", "yes")),
    ],
)
def test_times_that_one_outcome_lacks_are_refused_whatever_the_headings(headings):
    rows = follow_up(*headings)
    rows.loc[[1, 2], headings[0]] = "7"
    with pytest.raises(InputError, match=f"38 of the 40 patients without an event.* in '{headings[1]}'"):
        survival_of(rows, headings[0], headings[2])


def test_blank_times_pass_where_they_do_not_follow_the_outcome(caplog):
    rows = follow_up("a", "b").assign(time=[None, None, None, 1, 2, 3] * 10)
    assert survival_of(rows, "time")["time"].count() == 30 and not caplog.text
    rows["time"] = [None if at % 3 == 0 and at < 21 else at for at in range(60)]
    assert survival_of(rows, "time")["time"].count() == 53
    assert "7 of the 20 patients with an event, and for 0 of the other 40" in caplog.text


def test_blank_events_of_the_living_are_refused():
    with pytest.raises(InputError, match="marks only events, and is blank for 40"):
        survival_of(follow_up("a", "b", words=("", "Dead")).assign(time=5), "time")


def test_gdc_biotab_times(data):
    path = data / "tables" / "gdc_biotab_brca_first200.txt"
    rows = pd.read_csv(path, sep="\t", skiprows=[1, 2], index_col=1).sort_index()
    days = rows["death_days_to"].where(rows["vital_status"] == "Dead", rows["last_contact_days_to"])
    np.testing.assert_array_equal(survival_of(path, "death_days_to")["time"], pd.to_numeric(days, "coerce"))
