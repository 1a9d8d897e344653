"""ROC, calibration and Kaplan–Meier curves."""

from collections.abc import Mapping, Sequence

import numpy as np

from histovault import stats
from histovault.reports.page import number
from histovault.reports.svg import BLUE, FAINT, INK, MUTED, RED, SERIES, Canvas, scale, ticks

WIDTH, LEFT, RIGHT, TOP, BOTTOM = 300, 46, 290, 28, 240
MOST_POINTS = 150
Groups = Mapping[str, np.ndarray]
"""Masks of patients, by name."""


class _Panel:
    """Axes that rise from 0 to 1, with the legend below them, where it covers nothing."""

    def __init__(self, title: str, x_name: str, y_name: str, x_end: float = 1) -> None:
        self.canvas = canvas = Canvas(WIDTH, BOTTOM + 40)
        self.x, self.y = scale(0, x_end, LEFT, RIGHT), scale(0, 1, BOTTOM, TOP)
        canvas.grid(ticks(0, x_end, 5) if x_name else [], self.x, TOP, BOTTOM, upright=True)
        canvas.grid(ticks(0, 1, 5), self.y, LEFT, RIGHT, upright=False)
        canvas.text(LEFT, 11, title, room=RIGHT - LEFT, font_weight="bold")
        canvas.text((LEFT + RIGHT) / 2, BOTTOM + 28, x_name, "middle", fill=MUTED, font_size=11)
        turn = f"translate(9 {(TOP + BOTTOM) / 2}) rotate(-90)"
        canvas.text(0, 0, y_name, "middle", transform=turn, fill=MUTED, font_size=11)

    def diagonal(self) -> None:
        self.canvas.line([(LEFT, BOTTOM), (RIGHT, TOP)], FAINT, stroke_dasharray="4 3")

    def curve(self, xs: np.ndarray, ys: np.ndarray, colour: str, name: str, figure: str) -> None:
        self.canvas.line(zip(map(self.x, xs), map(self.y, ys), strict=True), colour, stroke_width=1.8)
        self.legend(colour, name, figure)

    def legend(self, colour: str, name: str, figure: str) -> None:
        canvas, row = self.canvas, self.canvas.height + 7
        canvas.line([(LEFT, row), (LEFT + 16, row)], colour, stroke_width=3)
        canvas.text(LEFT + 22, row, name, room=140, font_size=11)
        canvas.text(RIGHT, row, figure, "end", font_size=11)
        canvas.height += 16


def _colours(groups: Groups) -> Sequence[str]:
    return SERIES[: len(groups)] if len(groups) > 1 else [INK]


def _thinned(count: int) -> np.ndarray:
    return np.unique(np.linspace(0, count - 1, MOST_POINTS).round().astype(int))


def roc(scores: np.ndarray, labels: np.ndarray, groups: Groups) -> Canvas:
    """The ROC curve of each group."""
    panel = _Panel("ROC curve", "1 − specificity", "sensitivity")
    panel.diagonal()
    for (name, mask), colour in zip(groups.items(), _colours(groups), strict=True):
        ranks = np.unique(-scores[mask], return_inverse=True)[1]
        false, true = (
            np.r_[0, np.bincount(ranks, side).cumsum() / side.sum()] for side in (~labels[mask], labels[mask])
        )
        kept = _thinned(len(true))
        panel.curve(
            false[kept], true[kept], colour, name, f"AUROC {number(stats.auroc(scores[mask], labels[mask]))}"
        )
    return panel.canvas


def calibration(scores: np.ndarray, labels: np.ndarray, groups: Groups) -> Canvas:
    """The share of positives against the mean probability, in bins of equal size."""
    panel = _Panel("Calibration", "predicted probability", "share that is positive")
    panel.diagonal()
    for (name, mask), colour in zip(groups.items(), _colours(groups), strict=True):
        own, count = scores[mask], int(np.clip(mask.sum() // 40, 3, 10))
        bins = np.unique(
            np.searchsorted(np.quantile(own, np.arange(1, count) / count), own), return_inverse=True
        )[1]
        expected, observed = (np.bincount(bins, values) / np.bincount(bins) for values in (own, labels[mask]))
        panel.curve(expected, observed, colour, name, f"Brier {number(np.mean((own - labels[mask]) ** 2))}")
        for x, y in zip(expected, observed, strict=True):
            panel.canvas.dot(panel.x(x), panel.y(y), colour, radius=2)
    return panel.canvas


def kaplan_meier(title: str, high: np.ndarray, events: np.ndarray, times: np.ndarray, end: float) -> Canvas:
    """Survival of the patients at low and at high risk."""
    panel = _Panel(title, "time", "share without an event", end or 1)
    for name, mask, colour in (("low risk", ~high, BLUE), ("high risk", high, RED)):
        if mask.any():
            curve = stats.kaplan_meier(events[mask], times[mask])
            kept = _thinned(len(curve.times))
            xs, ys = np.r_[0, curve.times[kept].repeat(2)], np.r_[1, curve.survival[kept]].repeat(2)[:-1]
            panel.curve(xs, ys, colour, name, f"{events[mask].sum():,} events in {mask.sum():,}")
    return panel.canvas


def score_ranges(scores: np.ndarray, labels: np.ndarray, groups: Groups) -> Canvas:
    """The median and middle half of each group's scores, as ranks, among the negatives and the positives."""
    panel = _Panel("Scores by true label", "", "rank of the score among all")
    ordered = np.sort(scores)
    ranks = (np.searchsorted(ordered, scores) + np.searchsorted(ordered, scores, "right")) / (2 * len(scores))
    for index, ((name, mask), colour) in enumerate(zip(groups.items(), _colours(groups), strict=True)):
        for side, centre in ((~labels, 0.25), (labels, 0.75)):
            x = panel.x(centre + 0.07 * (index - (len(groups) - 1) / 2))
            low, median, high = map(panel.y, np.quantile(ranks[mask & side], [0.25, 0.5, 0.75]))
            panel.canvas.line([(x, low), (x, high)], colour, stroke_width=10, stroke_opacity=0.45)
            panel.canvas.dot(x, median, colour, radius=3)
        panel.legend(colour, name, f"{mask.sum():,} patients")
    for name, centre in (("negative", 0.25), ("positive", 0.75)):
        panel.canvas.text(panel.x(centre), BOTTOM + 11, name, "middle", fill=MUTED, font_size=11)
    return panel.canvas
