"""Heat maps."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from histovault.reports.svg import FAINT, INK, MUTED, RULE, Canvas, shade, text_width

MOST_LABELS = 36
LONGEST_NAME_PX = 150
ODDS_LIMIT = 6


class Grid(Canvas):
    """A canvas that knows the height of its rows."""

    row_px = 0.0


def heat_map(
    values: np.ndarray, marks: np.ndarray, rows: Sequence[str], columns: Sequence[str], width: float = 960
) -> Grid:
    """Cells coloured by values from −1 to 1, grey where NaN, and each with its mark."""
    left, longest = (
        min(max(text_width(name, 11) for name in names), LONGEST_NAME_PX) + 8 for names in (rows, columns)
    )
    widest = max(text_width(mark, 10) for mark in marks.ravel())
    step = min((width - left) / len(columns), max(widest + 12, 24, longest if longest < 70 else 0))
    upright, height = longest > step + 6, min(step, 24)
    top = longest if upright else 18
    canvas = Grid(left + step * len(columns) + 1, top + height * len(rows) + 1)
    canvas.row_px = height
    for index, name in enumerate(columns):
        x = left + step * (index + 0.5)
        if upright:
            canvas.text(
                0,
                0,
                name,
                room=LONGEST_NAME_PX,
                transform=f"translate({x:.1f} {top - 5:.1f}) rotate(-90)",
                font_size=11,
            )
        else:
            canvas.text(x, 8, name, "middle", font_size=11)
    for row, name in enumerate(rows):
        y = top + height * row
        canvas.text(left - 6, y + height / 2, name, "end", LONGEST_NAME_PX, font_size=11)
        for column, (value, mark) in enumerate(zip(values[row], marks[row], strict=True)):
            x, colour = left + step * column, RULE if np.isnan(value) else shade(value)
            canvas.add("rect", x=x, y=y, width=step - 1, height=height - 1, fill=colour)
            if mark:
                ink = "#fff" if abs(value) > 0.6 else INK
                size = min(10, 10 * (step - 2) / widest)
                canvas.text(x + step / 2 - 0.5, y + height / 2, mark, "middle", fill=ink, font_size=size)
    return canvas


def most_linked(pairs: pd.DataFrame, names: Sequence[str]) -> list[str]:
    """The labels of the most significant pairs, as many as a heat map can show, in their own order."""
    chosen = set(pd.unique(pairs[["first", "second"]].to_numpy().ravel())[:MOST_LABELS])
    return [name for name in names if name in chosen]


def odds_map(pairs: pd.DataFrame, column: str, shares: pd.Series, alpha: float) -> Canvas:
    """The heat map of Dawood et al.: log₂ odds of the labels in `shares`, and how common each is."""
    names = pd.Index(shares.index)
    first, second = names.get_indexer(pairs["first"]), names.get_indexer(pairs["second"])
    shown = (first >= 0) & (second >= 0)
    values, marks = np.full((len(names),) * 2, np.nan), np.full((len(names),) * 2, "", object)
    for cells in ((first[shown], second[shown]), (second[shown], first[shown])):
        values[cells] = pairs[column][shown] / ODDS_LIMIT
        marks[cells] = np.where(pairs["q"][shown] < alpha, "*", "")
    canvas = heat_map(values, marks, list(names), list(names), 800)
    left, bottom, step = canvas.width + 8, canvas.height - 1, canvas.row_px
    canvas.text(left, bottom - step * len(names) - 9, "positive", fill=MUTED, font_size=11)
    for index, share in enumerate(shares):
        y = bottom - step * (len(names) - index)
        canvas.add("rect", x=left, y=y + 3, width=max(70 * share, 1), height=step - 7, fill=FAINT)
        canvas.text(left + 70 * share + 4, y + step / 2, f"{share:.0%}", fill=MUTED, font_size=10)
    canvas.text(0, bottom + 20, "log₂ odds ratio", fill=MUTED, font_size=11)
    for index, value in enumerate(range(-ODDS_LIMIT, ODDS_LIMIT + 1, 2)):
        canvas.add(
            "rect", x=85 + 24 * index, y=bottom + 12, width=23, height=16, fill=shade(value / ODDS_LIMIT)
        )
        ink = "#fff" if abs(value) > 3 else INK
        canvas.text(96.5 + 24 * index, bottom + 20, str(value), "middle", fill=ink, font_size=10)
    canvas.width, canvas.height = max(canvas.width + 115, 260), canvas.height + 30
    return canvas
