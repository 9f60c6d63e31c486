"""What drawings are made of, and the pieces of SVG that they share."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from gradsan._report.html.markup import CHARACTER, Markup, clipped, joined, tag, width

# Labels are cut to so many characters, which leaves most of the width to the drawing.
_WIDEST_TEXT = 48
_WIDEST_NUMBER = 18
# Shrunk to less than this share of its size, a drawing's type is no longer legible.
_SMALLEST_SCALE = 0.78


@dataclass(frozen=True)
class Row:
    """The label at the left: a line's number and source, or an operation."""

    number: str
    text: str


@dataclass
class Box:
    """`style` is live, freed, leaf, fault, event or alarm. `details` are shown when the box is selected."""

    row: int
    column: int
    title: str
    caption: str
    style: str
    details: list[str] = field(default_factory=list)
    blamed: bool = False


@dataclass(frozen=True)
class Link:
    """From one box to another, by their positions. `style` is flow, crossing or then."""

    start: int
    end: int
    style: str = "flow"


@dataclass
class Chart:
    columns: list[str] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)
    boxes: list[Box] = field(default_factory=list)
    links: list[Link] = field(default_factory=list)


@dataclass(frozen=True)
class Level:
    """The gradient's size at one step, which comes `skipped` steps after the one shown before."""

    row: Row
    name: str
    size: float | None
    skipped: int = 0
    mark: str = ""
    details: tuple[str, ...] = ()
    named: bool = True  # whether `name` is the program's, not an operation's


class Margin:
    """The labels of a drawing's rows."""

    def __init__(self, rows: Sequence[Row], room: int = _WIDEST_TEXT) -> None:
        self._room = room
        longest_number = max((width(row.number) for row in rows), default=0)
        longest_text = max((width(row.text) for row in rows), default=0)
        self._numbers = 10 + CHARACTER * min(_WIDEST_NUMBER, longest_number)  # where the line numbers end
        self.width = self._numbers + 26 + CHARACTER * min(room, longest_text)

    def label(self, row: Row, y: float) -> Markup:
        number = row.number if width(row.number) <= _WIDEST_NUMBER else "…" + row.number[1 - _WIDEST_NUMBER :]
        return joined(
            [
                tag("text", "number", number, x=self._numbers, y=y + 4) if number else None,
                tag("text", "source", clipped(row.text, self._room), x=self._numbers + 12, y=y + 4),
            ]
        )


def part(classes: str, details: Sequence[str], *shapes: object) -> Markup:
    """Something that can be selected. Its details are its tooltip, from which the page's script reads them."""
    if not details:
        return tag("g", classes, *shapes)
    return tag("g", f"part {classes}", tag("title", "", joined(details, "\n")), *shapes, tabindex=0, role="button")


def canvas(wide: float, high: float, label: str, shapes: Iterable[object]) -> Markup:
    """It shrinks to fit as long as it stays legible, and scrolls from there on."""
    size = f"0 0 {wide:.0f} {high:.0f}"
    limits = f"width:100%;max-width:{wide:.0f}px;min-width:{wide * _SMALLEST_SCALE:.0f}px"
    return tag("div", "scroll", tag("svg", "", *shapes, viewBox=size, style=limits, role="group", aria_label=label))
