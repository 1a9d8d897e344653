"""Self-contained HTML pages. Templates extend `page.html`, and every value in them is escaped."""

import math
from functools import cache
from importlib import metadata
from typing import Any

import jinja2


def number(value: Any, digits: int = 2) -> str:
    """A number for people, or a dash where it is undefined."""
    if value is None or not math.isfinite(value):
        return "–"
    return f"{round(value, digits) + 0.0:,.{digits}f}".replace("-", "−")


def p_value(value: Any) -> str:
    """A p-value or q-value for people."""
    return "<0.001" if value is not None and value < 0.001 else number(value, 3)


def cell(value: Any) -> str:
    """Any table cell for people."""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:.1e}" if 0 < abs(value) < 0.001 else number(value, 3)
    return "–" if value is None or type(value).__name__ == "NAType" else str(value)


@cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("histovault.reports"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(number=number, p_value=p_value, cell=cell)
    templates.globals["histovault_version"] = metadata.version("histovault")
    return templates


def render(template: str, **context: Any) -> str:
    """Fill a file of `templates/`. Write the result as UTF-8."""
    return _templates().get_template(template).render(context)
