"""A leak's memory and nodes, by iteration."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from gradsan._report.html.markup import Markup, joined, tag
from gradsan._report.html.parts import canvas, part
from gradsan._words import counted, size

# These lengths are in pixels.
_WIDE = 440  # of each of the two plots
_BETWEEN = 40
_TOP = 52  # where the tallest bar ends
_FLOOR = 176  # where the bars stand


def figure(samples: Sequence[tuple[int, int, int]]) -> Markup:
    """Each sample has the iterations since the first, the nodes and the bytes."""
    shapes = [
        *_bars(0, "memory held", samples, [nbytes for _, _, nbytes in samples], size),
        *_bars(_WIDE + _BETWEEN, "graph nodes held", samples, [nodes for _, nodes, _ in samples], "{:,}".format),
    ]
    plot = canvas(2 * _WIDE + _BETWEEN, _FLOOR + 42, "memory and graph nodes held, by iteration", shapes)
    keys = {"held": "held at the first measurement", "gained": "gained since"}
    return joined([plot, tag("div", "legend", *(tag("span", "", tag("i", key), words) for key, words in keys.items()))])


def _bars(
    left: int, title: str, samples: Sequence[tuple[int, int, int]], values: list[int], spelled: Callable[[int], str]
) -> Iterator[Markup]:
    pitch = _WIDE / len(samples)
    tallest = max(*values, 1)
    yield tag("text", "heading", title, x=left + _WIDE / 2, y=16)
    yield tag("path", "axis", d=f"M{left} {_FLOOR}h{_WIDE}")
    yield tag("text", "tick", "iterations since the first measurement", x=left + _WIDE / 2, y=_FLOOR + 36)
    for index, ((iteration, nodes, nbytes), value) in enumerate(zip(samples, values, strict=True)):
        x = left + pitch * (index + 0.5)
        tall = max(1.0, (_FLOOR - _TOP) * value / tallest)
        gained = (_FLOOR - _TOP) * max(0, value - values[0]) / tallest
        when = f"{counted(iteration, 'iteration')} after the first measurement" if index else "the first measurement"
        bar = {"x": x - pitch * 0.3, "width": pitch * 0.6}
        yield part(
            "level",
            [when, f"holds {size(nbytes)} in {counted(nodes, 'node')}"],
            tag("rect", "row", x=x - pitch / 2 + 2, y=_TOP - 24, width=pitch - 4, height=_FLOOR - _TOP + 46, rx=5),
            tag("rect", "bar", **bar, y=_FLOOR - tall + gained, height=tall - gained),
            tag("rect", "bar gained", **bar, y=_FLOOR - tall, height=gained),
            tag("text", "value centred", spelled(value), x=x, y=_FLOOR - tall - 6),
            tag("text", "tick", f"+{iteration:,}" if index else "0", x=x, y=_FLOOR + 16),
        )
