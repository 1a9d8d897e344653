"""The examples in the README and the manual."""

import re
import runpy
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, *languages):
    fenced = re.findall(
        r"^```([^\n]*)\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE
    )
    return [text for language, text in fenced if language in languages]


def commands(page):
    """The arguments of each histovault command, with the exit status that its comment promises."""
    lines = "".join(blocks(page, "sh", "bash", "console")).replace("\\\n", " ").splitlines()
    return [
        (shlex.split(line, comments=True)[1:], int(line[-1]) if "# exits with" in line else 0)
        for line in lines
        if line.startswith("histovault ")
    ]


def run_example(text, folder, **names):
    (folder / "example.py").write_text(text, encoding="utf-8")
    return runpy.run_path(str(folder / "example.py"), names)
