"""A report's files: one HTML page, and beside it the tables as CSV and the figures as SVG."""

import base64
import io
import logging
import os
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd
from markupsafe import Markup

from histovault.cohort.tables import write_table
from histovault.reports.page import render
from histovault.reports.svg import Canvas

LONGEST_STEM = 60
logger = logging.getLogger(__name__)


class Bundle:
    """Writes into a folder, which gets `report.html`, or beside `NAME.html` into `NAME_files`."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        path = Path(path).expanduser().absolute()
        is_page = path.suffix.lower() in (".html", ".htm")
        self.page = path if is_page else path / "report.html"
        self.folder = path.with_name(f"{path.stem}_files") if is_page else path
        (self.folder / "figures").mkdir(parents=True, exist_ok=True)
        self._taken: set[str] = set()

    def _file(self, title: str, suffix: str) -> str:
        """A name of letters and digits that no other file has, even where letter case does not count."""
        stem = "-".join(re.findall(r"[^\W_]+", title.casefold()))[:LONGEST_STEM] or "untitled"
        name, number = f"{stem}{suffix}", 1
        while name in self._taken:
            number += 1
            name = f"{stem}-{number}{suffix}"
        self._taken.add(name)
        return name

    def table(self, title: str, table: pd.DataFrame) -> None:
        """Keep a table."""
        write_table(table, self.folder / self._file(title, ".csv"))

    def _keep(self, title: str, svg: str) -> None:
        (self.folder / "figures" / self._file(title, ".svg")).write_text(svg, encoding="utf-8")

    def figure(self, title: str, canvas: Canvas) -> Markup:
        """Keep a figure, and give it back for the page."""
        self._keep(title, svg := str(canvas))
        return Markup(svg)

    def plugin_figure(self, title: str, draw: Callable[[Any], object]) -> Markup:
        """The same for a function that draws on matplotlib axes. One that raises costs only its figure."""
        import matplotlib
        from matplotlib.figure import Figure

        svg = io.StringIO()
        style: Any = {"svg.fonttype": "none", "text.parse_math": False, "svg.hashsalt": "histovault"}
        try:
            with matplotlib.rc_context(style), warnings.catch_warnings(action="ignore"):
                figure = Figure(figsize=(5, 3.2), layout="constrained")
                draw(figure.add_subplot())
                figure.savefig(svg, format="svg", metadata={"Date": None})
        except Exception as error:
            logger.warning("The figure '%s' could not be drawn: %r", title, error)
            return Markup("<p>This figure could not be drawn: {!r}</p>").format(error)
        self._keep(title, svg.getvalue())
        data = base64.b64encode(svg.getvalue().encode()).decode()
        return Markup('<img alt="{}" src="data:image/svg+xml;base64,{}">').format(title, data)

    def finish(self, template: str, **context: Any) -> Path:
        """Write the page."""
        self.page.write_text(render(template, **context), encoding="utf-8")
        return self.page
