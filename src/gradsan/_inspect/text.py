"""Wording and layout that descriptions and traces share."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Sequence

from gradsan._report.terminal import visible

_WIDTH = 100
_NARROWEST = 40  # However long its title is, a paragraph gets this many columns.


def paragraph(title: str, text: str) -> str:
    width = max(_NARROWEST, _WIDTH - len(title))
    rows = textwrap.wrap(visible(text), width, break_long_words=False, break_on_hyphens=False)
    return (title + f"\n{' ' * len(title)}".join(rows)).rstrip()


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    cells = [[visible(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [("  " + "  ".join(map(str.ljust, row, widths))).rstrip() for row in cells]


def shape_text(shape: Sequence[int] | None) -> str:
    return "" if shape is None else str(list(shape))


def dot(nodes: Iterable[tuple[Sequence[str], str]], edges: Iterable[tuple[int, int]]) -> str:
    """A Graphviz graph. Each node has the lines of its label, and further attributes."""
    lines = ["digraph {", '  node [shape=box, style=rounded, fontname="Helvetica"];']
    for index, (label, attributes) in enumerate(nodes):
        text = "\\n".join(_escaped(line) for line in label if line)
        further = f", {attributes}" if attributes else ""
        lines.append(f'  n{index} [label="{text}"{further}];')
    lines += [f"  n{start} -> n{end};" for start, end in edges]
    return "\n".join([*lines, "}", ""])


def _escaped(text: str) -> str:
    """Graphviz reads backslash escapes and HTML entities in a label."""
    return visible(text).replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")
