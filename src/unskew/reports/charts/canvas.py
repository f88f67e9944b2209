"""Matplotlib figures as inline SVG whose colours come from the page's style sheet."""

from __future__ import annotations

import hashlib
import io
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib
from markupsafe import Markup, escape
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from unskew.base.text import printable

# Each of the style sheet's colours is drawn in a near-black stand-in, which `Canvas.svg` swaps for it.
_NAMES = ("ink", "muted", "rule", "paper", *(f"c{index}" for index in range(8)))
COLOUR = {name: f"#0101{index:02x}" for index, name in enumerate(_NAMES)}
HALF, FULL = 480, 1000  # widths, in CSS pixels
CHAR = 7  # about the width of a character
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 12,
    "text.color": COLOUR["ink"],
    "axes.edgecolor": COLOUR["rule"],
    "axes.labelcolor": COLOUR["muted"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": COLOUR["rule"],
    "xtick.labelcolor": COLOUR["muted"],
    "ytick.labelcolor": COLOUR["muted"],
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    "xtick.major.pad": 6,
    "ytick.major.pad": 6,
    "lines.linewidth": 2,
    "lines.markersize": 5,
    "lines.scale_dashes": False,
}


@dataclass(frozen=True)
class Pen:
    """How one series is drawn, in a chart and in the legend beside it."""

    label: str
    colour: str = "c0"
    dashes: tuple[int, ...] = ()

    @property
    def style(self) -> dict[str, Any]:
        return {"color": COLOUR[self.colour], "linestyle": (0, self.dashes) if self.dashes else "-"}


@dataclass(frozen=True)
class Chart:
    title: str
    svg: Markup
    caption: str = ""
    wide: bool = False


class Canvas:
    """One pair of axes. Sizes are in CSS pixels, and the margins are fixed, which spares a layout pass."""

    def __init__(self, title: str, width: int, height: int, left: int, bottom: int) -> None:
        self._title, self._width = title, width
        self._figure = Figure((width / 72, height / 72), dpi=72)
        box = (left / width, bottom / height, (width - left - 22) / width, (height - bottom - 10) / height)
        self.axes: Axes = self._figure.add_axes(box)

    def chart(self, caption: str = "") -> Chart:
        return Chart(self._title, self.svg(), caption, self._width > HALF)

    def svg(self) -> Markup:
        buffer = io.StringIO()
        self._figure.savefig(buffer, format="svg", transparent=True)
        text = buffer.getvalue()
        box = re.findall(r'viewBox="[^"]*"', text)[0]
        body = text[text.index("</metadata>") + len("</metadata>") :]
        body = re.sub(r"<style.*?</style>|<!--.*?-->", "", body, flags=re.DOTALL)
        # Matplotlib has escaped the labels, so all that is between angle brackets is its own.
        body = re.sub(r"<[^>]+>", lambda tag: _restyled(tag[0]), re.sub(r">\s*\n\s*<", "><", body))
        size = f"max-width:{self._width * 1.1:.0f}px"
        return Markup(f'<svg role="img" aria-label="{escape(self._title)}" style="{size}" {box}>{body}')


def _restyled(tag: str) -> str:
    tag = re.sub(r"#0101(0[0-9a-f])(?=[;\"])", lambda found: f"var(--{_NAMES[int(found[1], 16)]})", tag)
    tag = re.sub(r'^<g id="[^"]*"', "<g", tag)  # every figure numbers its groups from 1
    return re.sub(r"\s+", " ", re.sub(r"font-family: [^;\"]*;?", "", tag))


@contextmanager
def canvas(
    title: str, width: int = HALF, height: int = 280, left: int = 52, bottom: int = 46
) -> Iterator[Canvas]:
    """Draw with our settings, whatever the user's matplotlibrc says. A page's titles must differ."""
    with matplotlib.rc_context(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser has the fonts
        matplotlib.rcdefaults()
        salt = hashlib.sha256(title.encode()).hexdigest()
        matplotlib.rcParams.update(_STYLE | {"svg.hashsalt": salt})
        yield Canvas(title, width, height, left, bottom)


def shortened(names: Sequence[str], most: int) -> list[str]:
    """Long names lose their middle, since they tend to differ at one end."""
    shown = [printable(name) for name in names]
    return [n if len(n) <= most else f"{n[: most // 2]}…{n[-((most - 1) // 2) :]}" for n in shown]


def room_for(labels: Sequence[str]) -> int:
    """The margin that the longest label needs. Beyond the Latin scripts, a character is about square."""
    return 14 + max(sum(CHAR if ord(char) < 0x2E80 else 12 for char in label) for label in labels)
