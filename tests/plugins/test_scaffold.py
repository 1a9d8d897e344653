import re

import pytest

from support.authors import pip_install, python


def test_new_packages_install_and_pass_their_own_tests(cli, tmp_path):
    folders = {
        "encoder": "My Encoder",
        "aggregator": "histovault-pool.v2",
        "analysis": "lab_audit",
        "tissue": "stained",
    }
    made = [cli("plugins", "new", folder, "--kind", kind, "--json").json for kind, folder in folders.items()]
    assert [(each["package"], each["name"]) for each in made] == [
        ("my-encoder", "my-encoder"),
        ("histovault-pool-v2", "pool-v2"),
        ("lab-audit", "lab-audit"),
        ("stained", "stained"),
    ]
    site, paths = tmp_path / "site", [each["folder"] for each in made]
    pip_install(*paths, site=site)
    printed = python("-m", "pytest", "-q", *paths, cwd=tmp_path, site=site)
    assert int(re.search(r"(\d+) passed", printed)[1]) >= 27
    assert "skipped" not in printed


@pytest.mark.parametrize(
    ("folder", "kind", "message"),
    [
        ("2fast", "encoder", "cannot name a package"),
        ('a"b', "encoder", "cannot name a package"),
        ("json", "analysis", "Python already has"),
        ("class", "analysis", "Python already has"),
        ("histovault-chief", "aggregator", "already an aggregator 'chief'"),
        ("otsu", "tissue", "already a tissue finder 'otsu'"),
        ("mine", "agregator", "Did you mean 'aggregator'"),
    ],
)
def test_a_package_that_could_not_work_is_refused(folder, kind, message, cli, tmp_path):
    outcome = cli("plugins", "new", folder, "--kind", kind)
    assert outcome.status == 2
    assert message in outcome.err
    assert not any(tmp_path.iterdir())


def test_nothing_is_overwritten(cli, tmp_path):
    assert cli("plugins", "new", "mine", "--kind", "encoder").status == 0
    (file := tmp_path / "mine/src/mine/model.py").write_text("my work")
    assert cli("plugins", "new", "mine", "--kind", "encoder").status == 2
    assert file.read_text() == "my work"
