"""From dates as ISO 8601 text to the numbers of `tables.date_parts`, as ONNX nodes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from onnx import TensorProto

from unskew.data.tables.date_parts import DAY, EPOCH_WEEKDAY, PARTS
from unskew.data.tables.times.stand_ins import NO_DATES
from unskew.trained.nodes import Nodes

_ISO = (
    r"\d{4}-(0[1-9]|1[0-2])-(0[1-9]|[12]\d|3[01])"
    r"([ T]([01]\d|2[0-3]):[0-5]\d(:[0-5]\d(\.\d+)?)?({})?)?"
)
_GAP = rf"\D*|({NO_DATES.replace(' ', '|')}|(0001|4712|9999)-\d\d-\d\d)([ T]00:00(:00)?)?"
_ANY_ZONE = r"Z|[+-]\d\d(:?\d\d)?"


def _zones(trained: Sequence[str] | None) -> str:
    """The graph reads the clock as written, so it takes only the offsets that training had."""
    if not trained:
        return _ANY_ZONE
    offsets = ["+00:00" if name == "UTC" else name for name in trained if name != "none"]
    forms = [f"[{name[0]}]{name[1:3]}(:?{name[4:]})" + "?" * (name[4:] == "00") for name in offsets]
    return "|".join([*forms, *["Z"] * ("+00:00" in offsets)])


class DateInput:
    """Text with no digit is a gap, as is 1900-01-01. Any other form stops the runtime."""

    def __init__(self, graph: Nodes, name: str, zones: Sequence[str] | None) -> None:
        self.graph = graph
        text = graph.input(
            name, TensorProto.STRING, doc="2024-01-31 or 2024-01-31 14:05:00; empty if missing"
        )
        self.absent = graph.op("RegexFullMatch", text, pattern=_GAP)
        other = graph.op("Where", self.absent, self._text("1970-01-01"), self._text("not ISO 8601"))
        text = graph.op(
            "Where", graph.op("RegexFullMatch", text, pattern=_ISO.replace("{}", _zones(zones))), text, other
        )
        date, clock = self._split(text, "T", 2)
        date, clock = self._split(self._joined(date, clock, " 00:00"), None, 2)
        for zone in "Z+-":
            (clock,) = self._split(clock, zone, 1)
        year, month, day = map(self._double, self._split(date, "-", 3))
        clock = graph.op("StringConcat", clock, self._text(":0"))
        hour, minute, second = map(self._double, self._split(clock, ":", 3))
        seconds = self._sum((hour, 3600), (minute, 60), (graph.op("Floor", second), 1))
        days, one = self._days(year, month, day), self._number(1)
        self.moment = self._sum((days, DAY), (seconds, 1))
        shifted = graph.op("Add", days, self._number(EPOCH_WEEKDAY))
        self.cycles = {
            "day of year": graph.op("Sub", days, self._days(year, one, one)),
            "weekday": self._sum((shifted, 1), (self._quotient(shifted, 7), -7)),
            "hour": graph.op("Div", seconds, self._number(3600)),
        }

    def value(self, part: str | None) -> str:
        if part is None:
            return self.moment
        value, wave = self.cycles[PARTS[part].cycle], PARTS[part].wave
        if wave is None:
            return value
        angle = self._sum((value, PARTS[part].radians))
        if wave == "cos":  # runtimes have a sine of doubles, but not always a cosine
            angle = self.graph.op("Add", angle, self._number(np.pi / 2))
        return self.graph.op("Sin", angle)

    def _days(self, year: str, month: str, day: str) -> str:
        """Since 1970. The years begin in March, so that a leap day comes last."""
        early = self._quotient(self.graph.op("Sub", self._number(14), month), 12)
        year = self.graph.op("Sub", year, early)
        month_start = self._quotient(
            self._sum((month, 153), (early, 12 * 153), (self._number(2 - 3 * 153), 1)), 5
        )
        leaps = [(self._quotient(year, every), sign) for every, sign in ((4, 1), (100, -1), (400, 1))]
        return self._sum((year, 365), *leaps, (month_start, 1), (day, 1), (self._number(-719_469), 1))

    def _split(self, text: str, delimiter: str | None, count: int) -> list[str]:
        """The first pieces. Padding gives every batch enough of them."""
        padded = self.graph.op("StringConcat", text, self._text((delimiter or "") * count))
        pieces = self.graph.op("StringSplit", padded, **({"delimiter": delimiter} if delimiter else {}))
        self.graph.nodes[-1].output.append(f"{pieces}/count")
        return [
            self.graph.op("Gather", pieces, self.graph.constant(n, np.int64), axis=1) for n in range(count)
        ]

    def _joined(self, first: str, second: str, end: str) -> str:
        for piece in (self._text(" "), second, self._text(end)):
            first = self.graph.op("StringConcat", first, piece)
        return first

    def _sum(self, *terms: tuple[str, float]) -> str:
        total, *others = (self.graph.op("Mul", value, self._number(factor)) for value, factor in terms)
        for other in others:
            total = self.graph.op("Add", total, other)
        return total

    def _quotient(self, value: str, divisor: int) -> str:
        """Rounded down. The half keeps a runtime that multiplies by the inverse on the right side."""
        nudged = self.graph.op("Add", value, self._number(0.5))
        return self.graph.op("Floor", self.graph.op("Div", nudged, self._number(divisor)))

    def _double(self, text: str) -> str:
        return self.graph.op("Cast", text, to=TensorProto.DOUBLE)

    def _number(self, value: float) -> str:
        return self.graph.constant(value, np.float64)

    def _text(self, value: str) -> str:
        return self.graph.constant([value], object)
