"""Writes a small working plugin package."""

import keyword
import re
from importlib.util import find_spec
from pathlib import Path
from string import Template

from histovault.errors import InputError, unknown_name
from histovault.plugin.catalogue import Catalogue

TEMPLATES = Path(__file__).parent / "templates"
# What `--kind` takes, and the catalogue's name for it.
NEW_KINDS = {
    "encoder": "encoder",
    "aggregator": "aggregator",
    "analysis": "analysis",
    "tissue": "tissue finder",
}
FOLDER_NAME = re.compile(r"[A-Za-z][A-Za-z0-9]*([-_. ][A-Za-z0-9]+)*")


def write_package(folder: Path, kind: str, catalogue: Catalogue) -> dict[str, str]:
    """Fill a new folder, and return the names of its package, module and plugin."""
    if kind not in NEW_KINDS:
        raise unknown_name("kind of new plugin", kind, NEW_KINDS)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} is already there. Name a new or empty folder.")
    names = _names(folder.name, kind, catalogue)
    places = {
        "pyproject.toml": "pyproject.toml",
        "README.md": "README.md",
        "test_plugin.py": f"tests/test_{names['module']}.py",
    }
    for template in [*(TEMPLATES / "common").glob("*.txt"), *(TEMPLATES / kind).glob("*.txt")]:
        file = folder / places.get(template.stem, f"src/{names['module']}/{template.stem}")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(Template(template.read_text("utf-8")).substitute(names), "utf-8")
    return names


def _names(folder_name: str, kind: str, catalogue: Catalogue) -> dict[str, str]:
    remedy = f"Choose another folder name, such as my-{kind}."
    if not FOLDER_NAME.fullmatch(folder_name):
        raise InputError(f"'{folder_name}' cannot name a package: use ASCII letters, digits and -. {remedy}")
    package = re.sub(r"[_. ]", "-", folder_name.lower())
    module, name = package.replace("-", "_"), package.removeprefix("histovault-")
    # A plain folder on the path is found too, but has no origin.
    if keyword.iskeyword(module) or getattr(find_spec(module), "origin", None):
        raise InputError(f"Python already has the name '{module}'. {remedy}")
    if (NEW_KINDS[kind], name) in catalogue.entries:
        article = "a" if kind == "tissue" else "an"
        raise InputError(f"There is already {article} {NEW_KINDS[kind]} '{name}'. {remedy}")
    return {"package": package, "module": module, "name": name, "kind": NEW_KINDS[kind]}
