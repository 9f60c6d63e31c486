"""A result as a notebook shows it: no script, and colours that follow the notebook's own."""

from __future__ import annotations

from collections.abc import Sequence

from gradsan._report.html.markup import Markup, asset, prose, tag


def card(
    headline: str,
    facts: Sequence[tuple[str, str]],
    figure: Markup | None,
    rows: Sequence[Sequence[str]] = (),
    caption: str = "",
) -> str:
    def table(classes: str, cells: list[list[Markup]]) -> Markup | None:
        return tag("table", classes, *(tag("tr", "", *row) for row in cells)) if cells else None

    return str(
        tag(
            "div",
            "gradsan",
            tag("style", "", asset("figure.css")),
            tag("p", "headline", prose(headline)),
            table("sizes", [[tag("td", "", cell) for cell in row] for row in rows]),
            table("facts", [[tag("th", "", title), tag("td", "", prose(words))] for title, words in facts]),
            tag("p", "", prose(caption)) if caption else None,
            figure,
        )
    )
