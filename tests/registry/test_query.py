import sqlite3

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from histovault import InputError
from histovault.query import select

TABLE = pd.DataFrame(
    {
        "id": ["007", "7", "1e5", "a", "b"],
        "grade": ["1", "2.0", "10", "", None],
        "stage": ["1", "2", "X", "2", None],
        "age": [40.0, 55.0, np.nan, 70.0, 61.0],
        "ER+": ["Positive", "positive ", "Negative", None, "=1+1"],
        "O'Brien (site 2)": ["O'Brien", "x", "x", "x", "胃癌"],
        "smoker": ["yes", "No", "1", "0", None],
        "tags": [["a", "b"], [], ["b"], ["c"], []],
        "date": ["2025-12-31", "2026-01-01", "2026-03-01", None, None],
    },
    index=[4, 4, 2, 1, 0],
)


@pytest.mark.parametrize(
    ("expression", "ids"),
    [
        ("id == '007'", "007"),
        ("id in ('7', '1e5',)", "7 1e5"),
        ("grade == 2", "7"),
        ("grade > 2", "1e5"),
        ("grade > '2'", "1e5"),
        ("grade != 2", "007 1e5"),
        ("not grade == 2", "007 1e5"),
        ("GRADE in [1, 2]", "007 7"),
        ("grade not in (1, 2)", "1e5"),
        ("grade is missing", "a b"),
        ("grade is not missing and age is missing", "1e5"),
        ("stage != 2", "007 1e5"),
        ("40 < age <= 61", "7 b"),
        ("age > grade", "007 7"),
        ("age > 60 or grade = 10", "1e5 a b"),
        ("age < 50 or age > 60 and grade is missing", "007 a b"),
        ("(age < 50 OR age > 60) AND grade is missing", "a b"),
        ("`ER+` == 'positive'", "007 7"),
        ("`ER+` not in ('positive', 'negative')", "b"),
        ("`ER+` == '=1+1'", "b"),
        ("`O'Brien (site 2)` in (\"O'Brien\", '胃癌')", "007 b"),
        ("`O'Brien (site 2)` == 'O''Brien'", "007"),
        ("smoker", "007 1e5"),
        ("not smoker", "7 a"),
        ("smoker == false", "7 a"),
        ("'b' in tags", "007 1e5"),
        ("'b' not in tags", "7 a b"),
        ("tags in ('a', 'c')", "007 a"),
        ("tags != 'a'", "7 1e5 a b"),
        ("not tags", "7 b"),
        ("tags is missing", "7 b"),
        ("date >= 2026-01-01", "7 1e5"),
    ],
)
def test_chooses_rows(expression, ids):
    assert TABLE["id"][select(TABLE, expression)].tolist() == ids.split()
    assert select(TABLE.iloc[:0], expression).empty


@pytest.mark.parametrize(
    ("expression", "words"),
    [
        ("gade == 2", "Did you mean 'grade'"),
        ("nothing == 2", "id, grade, stage"),
        ("id == MSI", "Text goes in quotes"),
        ("stage > 1", "holds 'X'"),
        ("`ER+` == 1", "holds 'Positive'"),
        ("age == 'old'", "Give a number"),
        ("age", "not just true or false"),
        ("age >", "at its end"),
        ("", "at its end"),
        ("(age > 1", "expected ')'"),
        ("id == 'a", "cannot be read"),
        ("1 == 1", "needs a field"),
        ("'a' in id", "list in brackets"),
        ("age > 1 & age < 2", "'and', 'or'"),
        ("print('x')", "no field 'print'"),
        ("(" * 5000 + "smoker" + ")" * 5000, "nests"),
        ("smoker or " * 20_000, "longer than"),
    ],
    ids=lambda value: value[:20],
)
def test_refuses_with_a_remedy(expression, words):
    with pytest.raises(InputError) as refusal:
        select(TABLE, expression)
    assert words in str(refusal.value)


conditions = st.one_of(
    st.builds(
        "{} {} {}".format,
        st.sampled_from("ab"),
        st.sampled_from(["==", "!=", "<", ">="]),
        st.sampled_from("ab012"),
    ),
    st.builds("{} {} (0, 2)".format, st.sampled_from("ab"), st.sampled_from(["in", "not in"])),
    st.builds("{} is {}missing".format, st.sampled_from("ab"), st.sampled_from(["", "not "])),
)
expressions = st.recursive(
    conditions,
    lambda inner: (
        st.builds("not {}".format, inner)
        | st.builds("({})".format, inner)
        | st.builds("{} {} {}".format, inner, st.sampled_from(["and", "or"]), inner)
    ),
    max_leaves=6,
)


@given(expressions)
def test_agrees_with_sql_on_numbers_and_on_text_cells(expression):
    numbers = pd.DataFrame([(a, b) for a in (0, 1, 2, None) for b in (0, 1, 2, None)], columns=["a", "b"])
    database = sqlite3.connect(":memory:")
    numbers.to_sql("t", database)
    rows = database.execute(f"SELECT `index` FROM t WHERE {expression.replace('missing', 'null')}")
    expected = sorted(row for (row,) in rows)
    database.close()
    for table in (numbers, numbers.astype("Int64").astype("string")):
        assert np.flatnonzero(select(table, expression)).tolist() == expected


@given(
    st.lists(
        st.sampled_from([*TABLE, *"()[],'`=<", "in", "not", "is", "and", "1", "'a'", "missing"]), max_size=6
    )
)
def test_any_expression_gives_rows_or_a_message(words):
    try:
        assert len(select(TABLE, " ".join(words))) == len(TABLE)
    except InputError as error:
        assert "--where" in str(error) or "no field" in str(error)
