import re
from pathlib import Path

from histovault.plugin.catalogue import Catalogue
from histovault.plugin.spec import merge_settings


def test_the_manual_gives_every_built_in_with_its_defaults():
    lines = (Path(__file__).parents[2] / "docs" / "aggregators.md").read_text("utf-8").splitlines()
    for entry in Catalogue().entries.values():
        if entry.kind == "aggregator" and entry.origin.package == "histovault":
            spec = entry.spec
            row = next(line for line in lines if line.startswith(f"| `{spec.name}` |"))
            stated, defaults = dict(re.findall(r"`(\w+)=(.*?)`", row)), {**spec.settings, **spec.training}
            assert stated.keys() == defaults.keys(), spec.name
            assert merge_settings(spec.name, defaults, stated) == defaults
