"""Model cards, comparisons and lineage of really trained versions."""

import re
from html import unescape
from urllib.parse import unquote

import pytest
from scipy.stats import mannwhitneyu

from histovault import InputError, Project
from histovault.training.saved import SavedModel
from histovault_stores.bag import Bag
from support.marked import stored_cohort
from support.registries import ready_project

MARKUP = "<script>document.title='ran'</script>"
TARGET = "MSI/dMMR 胃癌"


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    project = Project(ready_project(tmp_path_factory.mktemp("lab")))
    table = stored_cohort(project).rename(columns={"marker": TARGET})
    table["site"] = table["site"].map({"A": "O'Brien (site 2)", "B": "=1+1"})
    options = {"features": "f", "aggregator": "linear"}
    project.train(table, target=TARGET, model="ER+", **options)
    project.promote("ER+", "research", accept=MARKUP)
    project.train(table[:100], target=TARGET, model="ER+", seed=1, audit=False, **options)
    project.train(table, target="y", model="y", audit=False, **options)
    project.train(table.assign(y=1 - table["y"]), target="y", model="flipped", audit=False, **options)
    return project


def test_the_card_in_the_terminal(lab, cli):
    printed = cli("models", "show", "ER+@research", "--project", lab.path).out
    for words in (
        "ER+@1 (research) is confounded by site",
        TARGET,
        "licence",
        "planted",
        MARKUP,
        "report.html",
    ):
        assert words in printed
    card = cli("models", "show", "ER+@1", "--json", "--project", lab.path).json
    (auroc,) = [row for row in card["metrics"] if row["metric"] == "auroc"]
    assert auroc["low"] < auroc["value"] < auroc["high"] and card["cohort"]["patients"] == 120
    assert MARKUP not in lab.model("ER+@1")._repr_html_()


def test_the_card_in_a_browser(lab, browse, tmp_path):
    path = lab.save_card(lab.model("ER+@1"), tmp_path / "card.html")
    page = browse(path.as_uri())
    assert "<title>ER+@1</title>" in page and "<script" not in page
    assert all(words in unescape(page) for words in ("Confounded by site", TARGET, MARKUP))
    (link,) = re.findall(r'href="([^"]+)"', page)
    assert "O'Brien (site 2)" in unescape((tmp_path / unquote(link)).resolve().read_text(encoding="utf-8"))


def test_the_card_names_the_worst_stratum_and_the_small_ones_that_it_leaves_out(lab, cli):
    table = lab.scores("y")[["patient"]].assign(CDH1=lambda rows: (rows.index < 6) * 1)
    (row,) = lab.audit("y", table, by="CDH1").findings.to_dict("records")
    printed = cli("models", "show", "y", "--project", lab.path).out
    assert f"{row['worst_auroc']:.3f} (0)" in printed and "Smaller ones are left out" in printed
    assert f"1, from {row['worst_unjudged_auroc']:.3f} (1)" in printed


def test_comparison_is_paired_on_shared_patients(lab, cli):
    outcome = cli("models", "compare", "ER+@1", "ER+@2", "--json", "--project", lab.path)
    (row,) = outcome.json["comparisons"]
    assert (row["n"], row["verdict_first"], row["verdict_second"]) == (100, "confounded", "unaudited")
    for side in ("first", "second"):
        scores = SavedModel.load(lab.registry.resolve(row[side]).folder, lab.catalogue).predictions.iloc[:100]
        negative, positive = (part[f"P_{TARGET}"] for _, part in scores.groupby(TARGET))
        expected = mannwhitneyu(positive, negative).statistic / len(positive) / len(negative)
        assert row[f"auroc_{side}"] == pytest.approx(expected)
    assert row["low"] < row["difference"] < row["high"] and 0 < row["p_delong"] <= 1
    assert "ER+@1 is confounded" in cli("models", "compare", "ER+@1", "ER+@2", "--project", lab.path).out


@pytest.mark.parametrize(
    ("models", "words"),
    [
        (["ER+@1", "ER+@research"], "two different"),
        (["ER+", "y"], "in common"),
        (["y", "flipped"], "different values"),
    ],
)
def test_comparisons_that_would_mislead_are_refused(lab, models, words):
    with pytest.raises(InputError, match=words):
        lab.compare_models(*models)


def test_lineage_tells_which_slides_have_changed(trained, cli):
    features = trained.features("toy")
    features.discard("004.1")
    features.write("005.1", Bag(features.read("006.1").features))
    found = cli("models", "lineage", "mark", "--json").json
    assert (found["features"], len(found["slides"])) == ("toy", 42)
    states = {row["slide"]: row["stored"] for row in found["slides"] if row["stored"] != "same"}
    assert states == {"004.1": "gone", "005.1": "changed"}
    assert trained.models_trained_on(patient="001", slide="001.2")["name"].tolist() == ["mark"]
