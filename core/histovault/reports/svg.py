"""A canvas for the reports' figures.

They are written as SVG directly. A plotting library would take many times longer than the audit itself, and
would read users' names as formulas or lack their letters, which here stay text for the browser to set.
"""

import unicodedata
from collections.abc import Callable, Iterable, Sequence
from html import escape
from itertools import takewhile

import numpy as np

from histovault.errors import printable

INK, MUTED, RULE, FAINT = "#1c2430", "#5b6675", "#dde2e8", "#9aa4b1"
RED, BLUE = "#c0392f", "#2b6cb0"
TONES = {"confounded": "#b3261e", "inconclusive": "#a86f00", "clear": "#1b6e45"}
SERIES = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
FONT_PX = 12
Scale = Callable[[float], float]


def text_width(text: str, size: float = FONT_PX) -> float:
    """A generous estimate, in pixels."""

    def ems(letter: str) -> float:
        if letter in "MWmw%@…" or unicodedata.east_asian_width(letter) in "WF":
            return 1
        return 0.33 if letter in " .,:;'!|ijlft()/-" else 0.73 if letter.isupper() else 0.59

    return size * sum(map(ems, text))


def _shortened(text: str, others: Iterable[str], room: float, size: float) -> str:
    """Text cut to fit, keeping the place where it first differs from the most similar of the others."""

    def start_of(part: str, width: float) -> str:
        widths = np.cumsum([text_width(letter, size) for letter in part])
        return (
            part if widths[-1] <= width else part[: max(int(np.searchsorted(widths, width - size)), 1)] + "…"
        )

    shown = start_of(text, room)
    shared = max(
        (sum(takewhile(bool, map(str.__eq__, text, other))) for other in others if other != text), default=0
    )
    if shared < len(shown) - 2 or shared == len(text):
        return shown
    word = max(text.rfind(" ", 0, shared) + 1, shared - 4)
    head = start_of(text[:word], room / 3).removesuffix("…") + "…" if word and room > 8 * size else "…"
    return head + start_of(text[word:], room - text_width(head, size))


def _attribute(value: float | str) -> str:
    return escape(value) if isinstance(value, str) else f"{round(value, 2):g}"


def _element(tag: str, content: str, hint: str, attributes: dict[str, float | str]) -> str:
    pairs = "".join(f' {key.replace("_", "-")}="{_attribute(value)}"' for key, value in attributes.items())
    title = f"<title>{escape(printable(hint))}</title>" if hint else ""
    return f"<{tag}{pairs}>{escape(printable(content))}{title}</{tag}>"


def scale(low: float, high: float, start_px: float, end_px: float) -> Scale:
    """From values, cut to their range, to pixels."""
    return lambda value: start_px + (min(max(value, low), high) - low) / (high - low) * (end_px - start_px)


def ticks(low: float, high: float, most: int = 7) -> list[float]:
    """Round values within a range."""
    power = 10 ** np.floor(np.log10((high - low) / most))
    step = next(size * power for size in (1, 2, 5, 10) if (high - low) / (size * power) <= most)
    return (np.arange(np.ceil(low / step - 1e-9), np.floor(high / step + 1e-9) + 1) * step).round(9).tolist()


def shade(value: float) -> str:
    """Blue at −1, through white, to red at 1."""
    end = np.array([178, 24, 43] if value > 0 else [33, 102, 172])
    return "#" + bytes((250 + (end - 250) * min(abs(value), 1)).astype(np.uint8)).hex()


class Canvas:
    """Shapes in pixels from the top left. Keywords are SVG attributes, with `_` for `-`."""

    def __init__(self, width: float, height: float) -> None:
        self.width, self.height = width, height
        self._parts: list[str] = []
        self._too_long: list[tuple[str, float, float, dict[str, float | str]]] = []

    def add(self, tag: str, content: str = "", hint: str = "", **attributes: float | str) -> None:
        """Any element. The hint shows under the pointer."""
        self._parts.append(_element(tag, content, hint, attributes))

    def text(
        self, x: float, y: float, text: str, anchor: str = "start", room: float = np.inf, **style: float | str
    ) -> None:
        """Text centred on `y`, and cut short to fit `room`."""
        size = float(style.get("font_size", FONT_PX))
        attributes = {"x": x, "y": y + size * 0.35, "text_anchor": anchor, **style}
        size *= 1.08 if "font_weight" in style else 1
        if np.isfinite(room) and text_width(text, size) > room:
            # It is cut last, when the texts that it must not be mistaken for are known.
            self._too_long.append((text, room, size, attributes))
        else:
            self._parts.append(_element("text", text, "", attributes))

    def line(
        self, points: Iterable[Sequence[float]], colour: str = INK, fill: str = "none", **style: float | str
    ) -> None:
        """A line through points, or with a fill a polygon."""
        path = " ".join(dict.fromkeys(f"{x:.1f},{y:.1f}" for x, y in points))
        self.add("polyline", "", "", points=path, stroke=colour, fill=fill, **style)

    def dot(self, x: float, y: float, colour: str, hollow: bool = False, radius: float = 4) -> None:
        """A marker."""
        self.add(
            "circle", cx=x, cy=y, r=radius, fill="#fff" if hollow else colour, stroke=colour, stroke_width=1.5
        )

    def grid(self, values: Sequence[float], place: Scale, start: float, end: float, upright: bool) -> None:
        """Rules from `start` to `end`: upright ones labelled below, and level ones on the left."""
        for value in values:
            at = place(value)
            self.line([(at, start), (at, end)] if upright else [(start, at), (end, at)], RULE)
            x, y, anchor = (at, end + 11, "middle") if upright else (start - 6, at, "end")
            self.text(x, y, f"{value + 0.0:g}", anchor, fill=MUTED, font_size=11)

    def __str__(self) -> str:
        width, height = round(self.width), round(self.height)
        size = f'width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
        font = f'font-family="Helvetica, Arial, sans-serif" font-size="{FONT_PX}" fill="{INK}"'
        long_texts = {text for text, *_ in self._too_long}
        parts = self._parts + [
            _element("text", _shortened(text, long_texts, room, font_px), text, attributes)
            for text, room, font_px, attributes in self._too_long
        ]
        return f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>{"".join(parts)}</svg>'
