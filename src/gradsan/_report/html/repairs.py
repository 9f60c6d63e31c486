"""What `gradsan fix` tried for a finding: each repair with its diff and checks, the rejected edits, and the choice."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from gradsan._findings import Repair, Trials
from gradsan._report.html.markup import Markup, joined, prose, tag

_STATUSES = {
    "written": "written",
    "chosen": "not written yet",
    "offered": "not taken",
    "library": "for the library's maintainers",
}
_ROW_CLASSES = {"--- ": "hunk", "+++ ": "hunk", "@@": "hunk", "-": "removed", "+": "added"}


def trial_blocks(trials: Trials) -> Iterator[Markup]:
    yield from map(_repair, trials.repairs)
    if trials.rejected:
        reasons = [f"{one.title}: {one.reason}" for one in trials.rejected]
        yield tag("div", "rejected", tag("b", "", "rejected"), _list(reasons))
    if trials.choice:
        has_repair = any(repair.status != "library" for repair in trials.repairs)
        yield tag("p", "", tag("b", "", "choice: " if has_repair else "no repair: "), prose(trials.choice))


def _repair(repair: Repair) -> Markup:
    label = f"repair {repair.number}: " if repair.number else "repair: "
    badge = tag("span", "badge", _STATUSES.get(repair.status, repair.status))
    reason = repair.fix.action if repair.number else repair.fix.why
    return tag(
        "div",
        f"repair {repair.status}" if repair.status in _STATUSES else "repair",
        tag("p", "", tag("b", "", label), prose(repair.title), badge),
        tag("p", "why", prose(reason)) if reason else None,
        _diff(repair.diff),
        tag("div", "", tag("b", "", "checked"), _list(repair.checks)) if repair.checks else None,
        tag("p", "", tag("b", "", "not known: "), prose(repair.doubt)) if repair.doubt else None,
    )


def _list(sentences: Iterable[str]) -> Markup:
    return tag("ul", "", *(tag("li", "", prose(sentence)) for sentence in sentences))


def _diff(text: str) -> Markup:
    rows = []
    for row in re.split(r"\r\n?|\n", text.removesuffix("\n").removesuffix("\r")):
        style = next((style for start, style in _ROW_CLASSES.items() if row.startswith(start)), "")
        rows.append(tag("span", style, row))
    return tag("pre", "diff", joined(rows, "\n"))
