"""The screen's report."""

import os
from pathlib import Path

from histovault.auditing.screening import ALPHA, ScreenResult
from histovault.reports import grids
from histovault.reports.bundle import Bundle


def write_screen(result: ScreenResult, path: str | os.PathLike[str]) -> Path:
    """Write the page, with its tables and heat maps."""
    bundle, figures = Bundle(path), {}
    for name in ("labels", "pairs", "balance", "ties", "changes"):
        if (table := getattr(result, name)) is not None:
            bundle.table(name, table)
    if result.site:
        bundle.table("sites", result.site.sites)
    shares = result.labels.set_index("label")["share"]
    for column, pairs in (("log2_odds", result.pairs), ("change", result.changes)):
        if pairs is not None and len(pairs):
            shown = shares[grids.most_linked(pairs, list(shares.index))]
            figures[column] = bundle.figure(column, grids.odds_map(pairs, column, shown, ALPHA))
    title = f"Screen of {result.title}"
    return bundle.finish(
        "screen.html", title=title, result=result, figures=figures, alpha=ALPHA, most=grids.MOST_LABELS
    )
