from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from histovault import DamagedError, InputError
from histovault.cohort.folds import balanced_folds, inner_parts, linked_groups
from histovault_stores.bag import Bag, SlideRecord
from support.training import RECIPE, WIDTH


@given(st.lists(st.integers(0, 3), min_size=10, max_size=80), st.integers(2, 6), st.integers(0, 99))
def test_folds_differ_by_at_most_one_patient_of_each_class(strata, count, seed):
    folds = balanced_folds(np.array(strata), np.arange(len(strata)), count, np.random.default_rng(seed))
    counts = pd.crosstab(folds, np.array(strata)).reindex(range(count), fill_value=0)
    assert (counts.max() - counts.min()).max() <= 1
    assert counts.sum(axis=1).min() > 0


@given(st.lists(st.tuples(st.integers(0, 1), st.integers(0, 9)), min_size=10, max_size=80))
def test_groups_stay_whole_in_folds_and_in_validation(patients):
    strata, groups = np.array(patients).T
    random = np.random.default_rng(0)
    for folds in (
        balanced_folds(strata, groups, 3, random),
        inner_parts(strata, groups, np.zeros(len(groups), bool), random),
    ):
        assert pd.Series(folds).groupby(groups).nunique().max() == 1


def test_groups_link_by_way_of_others():
    assert linked_groups([["a"], ["b"], ["c"], ["a", "b"], []]).tolist() == [0, 0, 1, 0, 2]


def test_real_sites_give_folds_of_like_size_and_prevalence(data):
    patients = pd.read_csv(data / "tcga" / "brca.csv").drop_duplicates("patient").dropna(subset="ER")
    sites = pd.factorize(patients["site"])[0]
    by_fold = patients["ER"].groupby(
        balanced_folds(patients["ER"].to_numpy(), sites, 4, np.random.default_rng(0))
    )
    assert np.ptp(by_fold.mean()) < 0.03
    assert np.ptp(by_fold.size()) < 20


def test_hold_out_keeps_each_site_in_one_fold(train, table):
    folds = train(hold_out="site").predictions["fold"]
    assert folds.groupby(table.groupby("patient")["site"].first()).nunique().max() == 1
    assert folds.nunique() == 4
    assert train(hold_out="stain").predictions["fold"].nunique() == 2
    with pytest.raises(InputError, match="3 folds need 3 groups of 'stain'"):
        train(hold_out="stain", folds=3)


def test_own_folds_are_used_and_a_patient_cannot_be_in_two(train, table):
    assert train(fold_column="Fold").predictions["fold"].tolist() == [
        str(fold) for fold in table.groupby("patient")["fold"].first()
    ]
    table.loc[table["slide"] == "010.1", "fold"] = 3
    with pytest.raises(InputError, match=r"disagree on 'fold'.*010"):
        train(cohort=table, fold_column="fold")


def test_patho_bench_splits_may_overlap_and_leave_patients_untested(train, table, tmp_path):
    number = table["patient"].astype(int)
    splits = pd.DataFrame({"case_id": table["patient"], "slide_id": table["slide"], "task": table["tumour"]})
    splits["fold_0"] = np.where(number < 30, "test", "train")
    splits["fold_1"] = np.select([number.between(20, 49), number > 79], ["test", "val"], "train")
    splits.to_csv(path := tmp_path / "k=all.tsv", sep="\t", index=False)
    own, beside = train("task", cohort=path), train(cohort=table.drop(columns="fold"), splits=path)
    assert own.predictions.index.tolist() == [f"{n:03d}" for n in range(50)]
    assert own.saved.splits["1"].value_counts().to_dict() == {"train": 50, "test": 30, "val": 16}
    assert own.metrics["auroc"] == beside.metrics["auroc"] > 0.95


def test_nothing_about_test_patients_reaches_their_fold(project, train, table):
    """Other labels and features for a fold's test patients leave its weights as they were, bit for bit."""
    toy, other = project.store.open("toy"), project.store.create("other", RECIPE)
    changed = table.assign(tumour=np.where(table["fold"] == 0, table["noise"], table["tumour"]))
    for slide, fold in zip(table["slide"], table["fold"], strict=True):
        other.write(slide, Bag(toy.read(slide).features * (1 if fold else 3)))
    options = {"aggregator": "blend", "fold_column": "fold", "adjust_for": "stain", "settings": {"epochs": 1}}
    first, second = train(**options), train(cohort=changed, features="other", **options)

    def same(name):
        return (first.saved.folder / name).read_bytes() == (second.saved.folder / name).read_bytes()

    assert same("fold-0.safetensors")
    assert not same("fold-1.safetensors")


def test_one_slide_under_two_names_never_crosses_a_split(project, train, table):
    toy = project.store.open("toy")
    for number in range(8):
        # The same features, or the same file embedded with other rounding.
        bag, record = toy.read(f"{number:03d}.0"), SlideRecord(fingerprint=f"of {number:03d}.0")
        toy.write(f"copy{number}", *((bag,) if number % 2 else (Bag(bag.features + 0.01), record)))
    copies = table[table["slide"].str.match(r"00[0-7]\.0")].assign(
        slide=[f"copy{n}" for n in range(8)], patient=[f"twin{n}" for n in range(8)], fold=1
    )
    cohort = pd.concat([table, copies])
    folds = train(cohort=cohort).predictions["fold"]
    assert all(folds[f"{number:03d}"] == folds[f"twin{number}"] for number in range(8))
    with pytest.raises(InputError, match=r"both sides of a split: 000 = twin0"):
        train(cohort=cohort, fold_column="fold")


def test_lost_patients_are_listed_with_reasons(project, train, table, caplog):
    project.store.open("toy").write("blank", Bag(np.empty((0, WIDTH))), SlideRecord(reason="no tissue"))
    table["tumour"] = table["tumour"].map({0: "Negative", 1: "positive "})
    table.loc[table["patient"] == "001", "tumour"] = ""
    table.loc[table["patient"] == "002", "slide"] = "blank"
    table.loc[table["patient"] == "003", "slide"] = "never embedded"
    table.loc[table["slide"] == "010.1", "slide"] = "also missing"
    result = train(cohort=table)
    assert dict(result.lost.to_numpy()) == {
        "001": "no label for tumour",
        "002": "no tiles: no tissue",
        "003": "no slide in the feature set",
    }
    assert (len(result.predictions), len(result.saved.cohort)) == (93, 96)
    assert result.saved.targets[0].positive == "positive"
    assert "3 of 96 patients are left out" in caplog.text


def test_a_damaged_slide_stops_the_run(project, train, table):
    toy, broken = project.store.open("toy"), project.store.create("broken", RECIPE)
    for slide in table["slide"][:30]:
        broken.write(slide, toy.read(slide))
    next(Path(broken.url("005.0"), "features").rglob("c/0/0")).write_bytes(b"rot")
    with pytest.raises(DamagedError, match=r"005\.0"):
        train(aggregator="abmil", features="broken")
