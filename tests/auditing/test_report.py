"""The pages, as files and in a browser."""

import json
import re
import shutil
import subprocess
from html import unescape
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest

import histovault as hv
from support.audits import QUICK, predictions

ODD = [
    "MSI/dMMR",
    "O'Brien (site 2)",
    "=1+1",
    "肿瘤分级",
    "$x_$ {{ 7*7 }}",
    "<script>alert(1)</script>",
    "../a:b",
    "W" * 90,
]
OVERLAPS = """<script>
const faults = [];
for (const svg of document.querySelectorAll("svg")) {
  const frame = svg.getBoundingClientRect();
  const boxes = [...svg.querySelectorAll("text")].filter(text => text.textContent.trim())
    .map(text => [text.textContent, text.getBoundingClientRect()]);
  boxes.forEach(([name, a], index) => {
    if (a.left < frame.left - 1 || a.right > frame.right + 1 || a.top < frame.top - 2) faults.push([name]);
    for (const [other, b] of boxes.slice(index + 1))
      if (Math.min(a.right, b.right) - Math.max(a.left, b.left) > 1
          && Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top) > 4) faults.push([name, other]);
  });
}
const sideways = document.documentElement.scrollWidth > innerWidth;
const figures = document.querySelectorAll("svg").length;
document.body.textContent = JSON.stringify({faults, sideways, figures});
</script>"""


def odd_audit(folder, variables):
    table, random = predictions(site_effect=1.5).rename(columns={"y": "ER+"}), np.random.default_rng(0)
    table["site"] = table["site"] + " hospital " + random.integers(20, size=800).astype(str)
    for index in range(variables - 1):
        table[(ODD + [f"gene {index}"] * 40)[index]] = random.choice(
            ODD[index % 6 :][:3] if index < 8 else [0, 1], 800
        )
    by = ["site", *table.columns[5:]]
    return hv.audit(table, "ER+", "P_y", by, report=folder, **QUICK)


@pytest.fixture(scope="module")
def forty(tmp_path_factory):
    return odd_audit(tmp_path_factory.mktemp("forty"), 40)


def test_odd_names_stay_text(forty):
    page, folder = forty.report.read_text(encoding="utf-8"), forty.report.parent
    assert "<script" not in page + forty._repr_html_()
    assert all(name in unescape(page) for name in ODD)
    assert not re.search(r"""(src|href)=["'](?!#|data:)""", page)
    figures = list(folder.glob("figures/*"))
    assert len(figures) == page.count("<svg") and all(
        re.fullmatch(r"[\w-]+\.svg", file.name) for file in figures
    )
    texts = {element.text for file in figures for element in ElementTree.parse(file).iter()}
    assert texts >= set(ODD[:5])
    written = pd.read_csv(folder / "strata.csv", encoding="utf-8-sig")
    assert "'=1+1" in set(written["by"]) & set(written["level"]) and "肿瘤分级" in set(written["by"])
    assert set(hv.read_audit(folder).findings["by"]) >= set(ODD)


def test_the_first_screen_says_what_remains(forty):
    first = re.sub(
        r"<[^>]+>", "", forty.report.read_text(encoding="utf-8").partition("<main>")[2].split("<h2")[0]
    )
    for words in (
        "Confounded by site; signal: independent",
        "800 patients",
        "Audited on",
        "weakest subgroup",
    ):
        assert words in first
    assert f"is {forty.joint['joint_auroc'][0]:.2f}." in first
    assert sum("gene " in line for line in first.splitlines()) == 1


def test_long_names_stay_apart_and_cut_intervals_are_marked(tmp_path):
    table = predictions()
    table["site"] = (
        "University Hospital of the Northern Region, ward " + (table.index % 4).astype(str) + " (main)"
    )
    table.loc[:9, ["site", "y", "P_y"]] = [["small", at % 2, at // 2 / 5] for at in range(10)]
    hv.audit(table, "y", "P_y", "site", report=tmp_path, **QUICK)
    figure = ElementTree.parse(tmp_path / "figures/strata-site-y.svg")
    names = [text.text for text in figure.findall("{*}text") if text.find("{*}title") is not None]
    assert len(set(names)) == 4 and all(name.startswith("Univ") for name in names)
    assert sum(line.get("fill") != "none" for line in figure.findall("{*}polyline")) == 1


def test_no_file_names_a_patient(forty):
    files = [file for file in forty.report.parent.rglob("*") if file.is_file()]
    assert not any(b"p000" in file.read_bytes() for file in files)


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_in_a_browser_no_label_overlaps_or_is_cut_off(forty, tmp_path):
    pages = [forty.report, odd_audit(tmp_path / "one", 1).report]
    pages.append(hv.Project().screen(forty.subject.cohort.table, report=tmp_path / "screen").report)
    joined = "".join(re.sub("<meta http-equiv.*", "", page.read_text(encoding="utf-8")) for page in pages)
    (tmp_path / "all.html").write_text(joined + OVERLAPS, encoding="utf-8")
    flags = "--headless --no-sandbox --disable-gpu --disable-background-networking --window-size=1100,900"
    command = [
        "chromium",
        *flags.split(),
        "--dump-dom",
        f"--user-data-dir={tmp_path / 'profile'}",
        (tmp_path / "all.html").as_uri(),
    ]
    shown = subprocess.run(command, capture_output=True, text=True, timeout=300, check=True).stdout
    found = json.loads(unescape(re.search(r'\{"faults".*\}', shown)[0]))
    assert found["figures"] > 50
    assert found["faults"] == [] and not found["sideways"]
