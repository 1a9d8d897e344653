import json
import subprocess
import sys
from types import SimpleNamespace

import pytest

from histovault import InputError, Project
from histovault.plugin import AggregatorSpec, hookimpl

HEADER = "from histovault.plugin import *\n"
GOOD = (
    "@hookimpl\ndef register_aggregators():\n    return [AggregatorSpec(name='fine', summary='<b>x</b>')]\n"
)
BROKEN = {
    "import failure": ("import no_such_library", "No module named 'no_such_library'"),
    "syntax error": ("def (", "SyntaxError"),
    "exit on import": ("raise SystemExit(4)", "SystemExit"),
    "misspelt hook": (GOOD.replace("aggregators", "agregators"), "Did you mean 'register_aggregators'"),
    "unmarked hook": (GOOD.replace("@hookimpl", ""), "Put @hookimpl above it"),
    "no hook": ("", "implements no hook"),
    "hook with an argument": (GOOD.replace("()", "(config)"), "config"),
    "hook that raises": (GOOD.replace("return", "raise OSError('no licence server');"), "no licence server"),
    "forgotten return": (GOOD.replace("return", ""), "Return a list of AggregatorSpec"),
    "wrong kind": (GOOD.replace("aggregators", "encoders"), "Return a list of EncoderSpec"),
    "taken name": (GOOD.replace("fine", "CHIEF"), "'CHIEF' belongs to histovault"),
    "untypable name": (GOOD.replace("fine", "a,b"), "cannot be typed"),
    "newer contract": (f"NEEDS_CONTRACT = 99\n{GOOD}", "needs plugin contract 99"),
    "newer name": ("from histovault.plugin import TomorrowSpec", "newer histovault"),
}


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Lays out a distribution as pip would."""
    site = tmp_path / "site"
    site.mkdir()
    monkeypatch.syspath_prepend(site)

    def write(module, code):
        (site / f"{module}.py").write_text(HEADER + code)
        (record := site / f"{module}-2.5.dist-info").mkdir()
        (record / "METADATA").write_text(f"Name: {module}-pkg\nVersion: 2.5\nLicense-Expression: MIT\n")
        (record / "entry_points.txt").write_text(f"[histovault]\n{module} = {module}\n")

    return write


@pytest.mark.parametrize("fault", BROKEN)
def test_a_broken_plugin_is_reported_by_name_and_stops_nothing_else(fault, install, cli):
    code, reason = BROKEN[fault]
    install("a_broken", code)
    install("b_sound", GOOD.replace("fine", "sound"))
    listed = cli("plugins", "list", "--json")
    assert listed.status == 0
    (problem,) = listed.json["problems"]
    assert (problem["plugin"], problem["package"]) == ("a_broken", "a_broken-pkg")
    assert reason in problem["reason"]
    assert "a_broken" in listed.err
    packages = {row["name"]: row["package"] for row in listed.json["plugins"]}
    assert (packages["sound"], packages["chief"]) == ("b_sound-pkg", "histovault")
    checked = cli("plugins", "check", "a_broken")
    assert checked.status == 1
    assert reason in checked.out


def test_asking_for_what_a_broken_plugin_would_give_names_it(install):
    install("a_broken", BROKEN["import failure"][0])
    with pytest.raises(InputError, match=r"no aggregator 'fine'.*'a_broken' did not load.*no_such_library"):
        Project().catalogue.aggregator("fine")


def test_the_list_gives_package_version_licence_and_gating(install, cli):
    install("mine", f"print('hello')\n{GOOD}")
    rows = {row["name"]: row for row in cli("plugins", "list", "--json").json["plugins"]}
    assert [rows["fine"][key] for key in ("kind", "package", "version", "licence")] == [
        "aggregator",
        "mine-pkg",
        "2.5",
        "MIT",
    ]
    assert {row["kind"] for row in rows.values()} == {"encoder", "aggregator", "analysis", "tissue finder"}
    assert [rows[name]["gated"] for name in ("uni", "titan", "resnet50")] == [True, True, False]
    (line,) = (line for line in cli("plugins", "list").out.splitlines() if " titan " in line)
    assert "gated, remote code" in line
    found = Project().plugins()
    assert list(found.table["name"]) == list(rows)
    assert "&lt;b&gt;x" in found._repr_html_()


def test_listing_imports_nothing_heavy_and_makes_no_project(tmp_path):
    script = (
        "import json, sys; from histovault.cli.main import main; main(['plugins', 'list']);"
        "print(json.dumps(list(sys.modules)))"
    )
    run = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    modules = set(json.loads(run.stdout.splitlines()[-1]))
    assert "histovault_plugins.aggregators.specs" in modules
    assert not modules & {"torch", "mlflow", "pandas", "numpy", "sklearn", "dask"}
    assert not any(tmp_path.iterdir())


def test_specs_and_objects_with_hooks_can_be_passed_in():
    first, second = AggregatorSpec(name="first"), AggregatorSpec(name="second")
    holder = SimpleNamespace(register_aggregators=hookimpl(lambda: [second]))
    catalogue = Project(plugins=[first, holder]).catalogue
    assert catalogue.aggregator("First") is first
    assert catalogue.aggregator("second") is second
    assert catalogue.origin("aggregator", "first").package == "(not packaged)"
