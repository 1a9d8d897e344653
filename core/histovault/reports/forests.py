"""Figures of AUROCs: what remains after each variable, the strata as a forest, and as doughnuts."""

from collections.abc import Sequence
from math import floor, isnan, pi

import numpy as np

from histovault.auditing.verdict import Row
from histovault.auditing.wording import level_name
from histovault.reports.page import number, p_value
from histovault.reports.svg import (
    BLUE,
    FAINT,
    INK,
    MUTED,
    RED,
    TONES,
    Canvas,
    Scale,
    scale,
    text_width,
    ticks,
)

WIDTH = 960
SLOTS = 13
"""Doughnuts in a row."""


def _lowest(values: Sequence[float]) -> float:
    """A round start for an axis that ends at 1 and shows chance."""
    return max(0, floor(10 * min([0.45, *(value for value in values if not isnan(value))])) / 10)


def _axis(canvas: Canvas, low: float, left: float, right: float, top: float, bottom: float) -> Scale:
    x = scale(low, 1, left, right)
    canvas.grid(ticks(low, 1, 10), x, top, bottom, upright=True)
    canvas.line([(x(0.5), top), (x(0.5), bottom)], FAINT)
    return x


def _headings(canvas: Canvas, columns: dict[str, int]) -> None:
    for heading, x in columns.items():
        canvas.text(x, 10, heading, "end", fill=MUTED, font_size=11)


def _cross(canvas: Canvas, x: float, y: float) -> None:
    for slant in (-4, 4):
        canvas.line([(x - 4, y - slant), (x + 4, y + slant)], MUTED, stroke_width=1.6)


def _interval(canvas: Canvas, x: Scale, low: float, high: float, y: float, tone: str, width: float) -> None:
    """A bar, with an arrowhead where it goes past the start of the axis."""
    canvas.line([(x(low), y), (x(high), y)], tone, stroke_width=width)
    if x(low) == x(low + 1e-6):
        canvas.line([(x(low) + 6, y - 4), (x(low) - 1, y), (x(low) + 6, y + 4)], tone, tone)


def remaining(rows: Sequence[tuple[str, Row]], metric: str, adjusted_for: str) -> Canvas:
    """For each named finding: the pooled value, the adjusted one with its interval, and the baseline's."""
    top, step = 26, 24
    bottom = top + step * len(rows)
    canvas = Canvas(WIDTH, bottom + 38)
    left = min(max(text_width(name, 13) for name, _ in rows), 200) + 24
    low = _lowest([row[key] for _, row in rows for key in ("auroc", "adjusted_auroc", "baseline_auroc")])
    x = _axis(canvas, low, left, 640, top, bottom)
    canvas.text(
        (left + 640) / 2, bottom + 29, f"{metric} (0.5 is chance)", "middle", fill=MUTED, font_size=11
    )
    columns = {"overall": 705, "adjusted": 770, "alone": 830}
    _headings(canvas, columns)
    canvas.dot(left + 5, 10, INK, hollow=True)
    canvas.text(left + 15, 10, "overall", fill=MUTED, font_size=11)
    canvas.dot(left + 72, 10, INK)
    canvas.text(left + 82, 10, f"adjusted for {adjusted_for}", room=155, fill=MUTED, font_size=11)
    _cross(canvas, left + 250, 10)
    canvas.text(left + 260, 10, f"{adjusted_for} alone", room=130, fill=MUTED, font_size=11)
    for index, (name, row) in enumerate(rows):
        y, tone = top + step * (index + 0.5), TONES[row["verdict"]] if row["decides"] else FAINT
        canvas.text(0, y, name, room=left - 16, font_size=13)
        if not isnan(row["baseline_auroc"]):
            _cross(canvas, x(row["baseline_auroc"]), y)
        if not isnan(row["adjusted_low"]):
            _interval(canvas, x, row["adjusted_low"], row["adjusted_high"], y, tone, 2)
        if not isnan(row["auroc"]):
            canvas.dot(x(row["auroc"]), y, INK, hollow=True, radius=5.5)
        if not isnan(row["adjusted_auroc"]):
            canvas.dot(x(row["adjusted_auroc"]), y, tone, radius=3.5)
        for key, at in zip(("auroc", "adjusted_auroc", "baseline_auroc"), columns.values(), strict=True):
            canvas.text(at, y, number(row[key]), "end")
        canvas.text(
            858, y, row["verdict"] if row["decides"] else "near-synonym", fill=tone, font_weight="bold"
        )
    return canvas


def forest(finding: Row, strata: Sequence[Row], metric: str, alpha: float) -> Canvas:
    """Each stratum's value and interval, against the pooled value."""
    top, step = 22, 19
    bottom = top + step * len(strata)
    canvas = Canvas(WIDTH, bottom + 22)
    counted = "events" if metric == "concordance" else "positive"
    columns = {
        "patients": 222,
        counted: 276,
        f"{metric} (95%)": 790,
        "q": 860,
        "q, published test": WIDTH - 1,
    }
    _headings(canvas, columns)
    x = _axis(canvas, min(0.2, _lowest([row["auroc"] for row in strata])), 300, 660, top, bottom)
    canvas.line([(x(finding["auroc"]), top - 4), (x(finding["auroc"]), bottom)], INK, stroke_dasharray="4 3")
    canvas.text(x(finding["auroc"]), 10, "overall", "middle", fill=MUTED, font_size=11)
    for index, row in enumerate(strata):
        y = top + step * (index + 0.5)
        tone = FAINT if row["too_small"] else RED if row["q"] < alpha else INK
        value = number(row["auroc"])
        if not isnan(row["auroc_low"]):
            _interval(canvas, x, row["auroc_low"], row["auroc_high"], y, tone, 1.5)
            value += f" ({number(row['auroc_low'])}–{number(row['auroc_high'])})"
        canvas.dot(x(row["auroc"]), y, tone, hollow=row["too_small"], radius=3.5)
        ink = MUTED if row["too_small"] else tone
        canvas.text(0, y, level_name(row), room=170, fill=ink)
        cells = (
            f"{row['n']:,}",
            f"{row['positives']:,}",
            value,
            p_value(row["q"]),
            p_value(row["q_published"]),
        )
        for cell, at in zip(cells, columns.values(), strict=True):
            canvas.text(at, y, cell, "end", fill=ink)
    return canvas


def doughnuts(
    groups: Sequence[tuple[Row, Sequence[Row]]], draws: np.ndarray, metric: str, alpha: float
) -> Canvas:
    """The figure of Dawood et al.: a violin of the pooled bootstrap, and a doughnut for each stratum.

    Every stratum has a column of its own, so labels cannot overlap.
    """
    left, top, bottom, step = 46, 26, 206, (WIDTH - 46) / (SLOTS + 1)
    canvas = Canvas(WIDTH + 1, bottom + 72)
    right = left + step * (1 + sum(len(strata) for _, strata in groups))
    low = _lowest([row["auroc"] for _, strata in groups for row in strata])
    y = scale(low, 1, bottom, top)
    canvas.grid(ticks(low, 1), y, left, right, upright=False)
    canvas.text(
        0,
        0,
        metric,
        "middle",
        transform=f"translate(8 {(top + bottom) / 2}) rotate(-90)",
        fill=MUTED,
        font_size=11,
    )
    _violin(canvas, draws, left + step / 2, y)
    canvas.text(left + step / 2, bottom + 28, "All", "middle")
    start = left + step
    for finding, strata in groups:
        end = start + step * len(strata)
        canvas.line([(start + 4, bottom + 52), (end - 4, bottom + 52)], FAINT)
        canvas.text(
            (start + end) / 2, bottom + 63, finding["by"], "middle", end - start - 6, font_weight="bold"
        )
        canvas.line([(start, y(finding["auroc"])), (end, y(finding["auroc"]))], MUTED, stroke_dasharray="4 3")
        for index, row in enumerate(strata):
            centre = start + step * (index + 0.5)
            _doughnut(canvas, centre, y(row["auroc"]), row)
            if row["q"] < alpha and not row["too_small"]:
                canvas.text(centre, y(row["auroc"]) - 20, "*", "middle", font_size=17, font_weight="bold")
            canvas.text(centre, bottom + 28, row["level"], "middle", step - 3, font_size=11)
            canvas.text(
                centre, bottom + 42, f"{row['n'] / finding['n']:.0%}", "middle", fill=MUTED, font_size=10
            )
        start = end
    return canvas


def _violin(canvas: Canvas, draws: np.ndarray, centre: float, y: Scale) -> None:
    heights = np.linspace(draws.min() - 0.002, draws.max() + 0.002, 40)
    density = np.exp(-0.5 * ((heights[:, None] - draws) / max(0.3 * draws.std(), 1e-3)) ** 2).sum(axis=1)
    side = list(zip(22 * density / density.max(), map(y, heights), strict=True))
    outline = [(centre + reach, at) for reach, at in side] + [
        (centre - reach, at) for reach, at in side[::-1]
    ]
    canvas.line(outline, MUTED, MUTED)
    canvas.line([(centre - 12, y(draws.mean())), (centre + 12, y(draws.mean()))], "#fff", stroke_width=1.5)


def _doughnut(canvas: Canvas, x: float, y: float, row: Row) -> None:
    radius = 15
    ring = {
        "cx": x,
        "cy": y,
        "r": radius,
        "stroke_width": 6,
        "stroke_opacity": 0.35 if row["too_small"] else 1,
    }
    arc = f"{2 * pi * radius * row['positives'] / row['n']:.1f} 999"
    hint = f"{row['level']}: {row['positives']:,} of {row['n']:,}"
    canvas.add("circle", "", hint, **ring, fill="#fff", stroke=BLUE)
    canvas.add(
        "circle",
        "",
        hint,
        **ring,
        fill="none",
        stroke=RED,
        stroke_dasharray=arc,
        transform=f"rotate(-90 {x:.1f} {y:.1f})",
    )
    canvas.text(x, y, number(row["auroc"]), "middle", font_size=10)
