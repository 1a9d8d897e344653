"""Questions that people ask of the registry."""

import csv

import pytest

from histovault import InputError, Project
from histovault_registry.records import TargetFacts
from support.registries import finding, ready_project, record, register

ODD = ["ER+", "MSI/dMMR", "O'Brien (site 2)", "=1+1", "胃癌"]


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    project = Project(ready_project(tmp_path_factory.mktemp("lab")))
    registry = project.registry

    def add(name, auroc, worst, elsewhere=None, site="clear", **facts):
        version = register(registry, name, auroc=auroc, **facts)
        grade = finding("grade", worst_stratum=worst, gain=auroc - 0.7, adjusted_auroc=auroc - 0.01)
        registry.record_audit(
            version, record(grade, finding("site", site, adjusted_auroc=0.8, worst_stratum=0.6))
        )
        if elsewhere:
            external = record(finding("grade", worst_stratum=elsewhere), external=True, auroc={"MSI": 0.83})
            registry.record_audit(version, external)

    add("sound", 0.88, 0.84, elsewhere=0.82, licence="BSD")
    add("unchecked", 0.90, 0.86, aggregator="abmil", patients={"007": ["007.1"]}, feature_set="uni")
    add("weak", 0.86, 0.71, elsewhere=0.85, site="confounded")
    add("slips", 0.87, 0.85, elsewhere=0.66, parent="unchecked@1")
    targets = [TargetFacts("MSI", "binary", {"auroc": 0.6}), TargetFacts("OS", "survival", {"c_index": 0.9})]
    register(registry, "both", targets=targets, patients={"7": ["7.1"], "TCGA-AA-0001": ["t"]})
    registry.promote("sound", "production")
    return project


@pytest.mark.parametrize(
    ("where", "names"),
    [
        ("target == 'MSI' and worst_stratum.grade > 0.8 and external", "sound"),
        ("worst_stratum > 0.8", ""),
        ("not worst_stratum.Grade > 0.8", "slips weak"),
        ("verdict == 'clear' and auroc > 0.875", "sound unchecked"),
        ("verdict.site != 'clear'", "weak"),
        ("verdict.site is missing and task == 'survival'", "both"),
        ("'site' in confounded_by", "weak"),
        ("alias == 'production'", "sound"),
        ("gain > 0.19 or licence == 'bsd'", "sound unchecked"),
        ("adjusted_auroc.grade > 0.88 and adjusted_auroc < 0.81", "unchecked"),
        ("aggregator in ('abmil', 'toad') and encoder == 'resnet50' and date > 2025-01-01", "unchecked"),
        ("target == 'MSI' and (c_index > 0.5 or external_auroc < 0.8)", ""),
    ],
)
def test_queries(lab, where, names):
    assert lab.models(where)["name"].tolist() == names.split()


@pytest.mark.parametrize(
    "where", ["verdict == 'clean'", "'clean' != Verdict", "verdict.grade in ('clear', 'clean')"]
)
def test_a_misspelt_verdict_is_refused_and_not_taken_for_no_match(lab, where):
    with pytest.raises(InputError, match="Did you mean 'clear'"):
        lab.models(where=where)


def test_sorting(lab):
    assert lab.models("external", "-auroc")["name"].tolist() == ["sound", "slips", "weak"]
    names = lab.models("target == 'MSI'", ["verdict", "-worst_stratum.grade"])["name"].tolist()
    assert names == ["unchecked", "sound", "slips", "both", "weak"]


def test_the_command(lab, cli):
    where = "worst_stratum.grade > 0.8 and external"
    (row,) = cli("models", "list", "--where", where, "--json", "--project", lab.path).json["models"]
    expected = {"name": "sound", "version": 1, "aliases": ["production"], "target": "MSI", "auroc": 0.88}
    assert row | expected | {"encoder": "resnet50", "aggregator": "clam", "verdict": "clear"} == row
    printed = cli("models", "list", "--where", where, "--project", lab.path).out
    assert "0.820" in printed and "of grade, site" in printed
    for option, text, words in [
        ("--where", "aurock > 1", "name, version, aliases"),
        ("--where", "verdict.stage == 'clear'", "audited by: grade, site"),
        ("--sort", "best", "no field 'best'"),
    ]:
        outcome = cli("models", "list", option, text, "--project", lab.path)
        assert outcome.status == 2 and words in outcome.err


def test_findings(lab, cli):
    assert len(lab.findings()) == 11
    caught = lab.findings("verdict == 'confounded'")
    assert caught[["name", "by", "adjusted_auroc", "counts"]].to_numpy().tolist() == [
        ["weak", "site", 0.8, True]
    ]
    assert len(cli("models", "findings", "--where", "external", "--project", lab.path).out.splitlines()) == 4


def test_lineage_from_a_patient_slide_or_feature_set(lab, cli):
    def names(*options):
        listed = cli("models", "lineage", *options, "--json", "--project", lab.path).json["models"]
        return {row["name"] for row in listed}

    assert names("--patient", "007") == names("--slide", "007.1.svs") == {"unchecked", "slips"}
    assert names("--patient", "7") == names("--patient", "TCGA-AA-0001-01A") == {"both"}
    assert names("--features", "uni") == {"unchecked", "slips"}
    assert names("--patient", "p2", "--slide", "s1") == set()
    assert cli("models", "lineage").status == 2


def test_odd_names_stay_text(project, cli, tmp_path):
    for name in ODD:
        version = register(project.registry, name, target=name)
        project.registry.record_audit(version, record(*(finding(by, target=name) for by in ODD)))
        assert cli("models", "promote", name, "最佳").status == 0
        where = f'target == "{name}" and verdict.`{name}` == "clear" and "{name}" in tested'
        assert (
            project.models(where)["name"].tolist()
            == [project.registry.resolve(f"{name}@最佳").name]
            == [name]
        )
    assert cli("models", "list", "--csv", "models.csv").status == 0
    with (tmp_path / "models.csv").open(encoding="utf-8-sig") as file:
        assert {row["target"] for row in csv.DictReader(file)} == {*ODD, "'=1+1"} - {"=1+1"}
