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
