"""The HTML report: one page that needs no network, and no script to be read."""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Iterator

from gradsan._findings import Finding, Fix, Place, Report
from gradsan._kinds.registry import KINDS
from gradsan._report import parameters
from gradsan._report.html.drawings import drawing
from gradsan._report.html.markup import Markup, asset, class_list, joined, prose, tag
from gradsan._report.html.repairs import trial_blocks
from gradsan._report.terminal import where
from gradsan._report.wording import CONTEXT_BEFORE_MARK, marked_span, notes_of, severity_counts
from gradsan._words import listed

# The page should stay under a megabyte. Drawings get what the text leaves of that, the gravest finding's first.
_PAGE_BYTES = 900_000
_TEXT_BYTES_PER_FINDING = 3_000
_LEAST_DRAWING_BYTES = 100_000
_TABLE_LINES = 200  # of the table of parameters, which then takes some 40 kB
_LONGEST_SOURCE = 200  # A longer line, which is usually generated, would swamp its excerpt.


def render(report: Report) -> str:
    counts = severity_counts(report)
    badges = [tag("span", f"badge {severity}", words) for severity, words in counts.items()]
    header = tag(
        "header",
        "",
        tag("h1", "", "gradsan"),
        *(badges or [tag("span", "badge", "no findings")]),
        tag("ul", "", *(tag("li", "", prose(note)) for note in report.notes)) if report.notes else None,
    )
    script = asset("page.js")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; img-src data:; script-src 'sha256-{digest}'"
    head = [
        Markup('<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'),
        Markup(f'<meta http-equiv="Content-Security-Policy" content="{policy}"><link rel="icon" href="data:,">'),
        tag("title", "", f"gradsan: {listed(list(counts.values())) or 'no findings'}"),
        tag("style", "", asset("page.css"), asset("figure.css")),
    ]
    main = tag("main", "", _contents(report), *_sections(report), _parameters(report))
    body = tag("body", "gradsan", header, main, tag("script", "", script))
    return f"<!doctype html>\n{tag('html', '', tag('head', '', *head), body, lang='en')}\n"


def _contents(report: Report) -> Markup | None:
    if len(report.findings) < 2:
        return None
    entries = []
    for number, finding in enumerate(report.findings, 1):
        link = tag("a", "", tag("b", "", finding.kind), prose(finding.message), href=f"#f{number}")
        entries.append(tag("li", finding.severity, link))
    return tag("nav", "", tag("ol", "", *entries), aria_label="findings")


def _parameters(report: Report) -> Markup | None:
    if not report.parameters:
        return None
    headings = tag("tr", "", *(tag("th", "", heading) for heading in parameters.HEADINGS))
    lines = parameters.folded(report.parameters, _TABLE_LINES)
    rows = [tag("tr", "", *(tag("td", "", cell) for cell in cells)) for cells in lines]
    table = tag("div", "parameters", tag("table", "", headings, *rows))
    return tag("aside", "", tag("h2", "", "Parameters"), table, tag("p", "hint", parameters.LEGEND), id="parameters")


def _sections(report: Report) -> Iterator[Markup]:
    room = max(_LEAST_DRAWING_BYTES, _PAGE_BYTES - _TEXT_BYTES_PER_FINDING * len(report.findings))
    for number, finding in enumerate(report.findings, 1):
        figure = drawing(finding) if room > 0 else tag("p", "hint", "The drawing is left out, to keep this page small.")
        room -= len((figure or "").encode())
        yield _section(number, finding, figure)


def _section(number: int, finding: Finding, figure: Markup | None) -> Markup:
    notes = notes_of(finding)
    lesson = f"to learn more, run `gradsan explain {finding.kind}`" if finding.kind in KINDS else ""
    return tag(
        "section",
        finding.severity,
        tag("p", "kind", tag("span", f"badge {finding.severity}", finding.severity), finding.kind),
        tag("h2", "", prose(finding.message)),
        *_excerpts(finding),
        figure,
        tag("ul", "notes", *(tag("li", "", prose(note)) for note in notes)) if notes else None,
        *_advice(finding),
        *(trial_blocks(finding.trials) if finding.trials else ()),
        tag("p", "hint", prose(lesson)) if lesson else None,
        id=f"f{number}",
    )


def _advice(finding: Finding) -> Iterator[Markup]:
    """Repairs of the user's files that have been tried take the place of the finding's own advice."""
    if finding.trials and any(repair.status != "library" for repair in finding.trials.repairs):
        return
    if finding.fix:
        yield _help("help", finding.fix)
    for fix in finding.alternatives:
        yield _help("or", fix)


def _help(title: str, fix: Fix) -> Markup:
    why = tag("p", "why", prose(fix.why)) if fix.why else None
    return tag(
        "div", f"fix {title}", tag("b", "", title), tag("div", "", tag("p", "", prose(fix.action or fix.kind)), why)
    )


def _excerpts(finding: Finding) -> Iterator[Markup]:
    """For each file or cell, the lines that the finding points at, each with its remarks."""
    marks = [(finding.location, finding.label)] if finding.location else []
    marks += [(event.place, event.label or event.role) for event in finding.events]
    units: dict[tuple[str, int | None], dict[int, list[tuple[Place, str]]]] = {}
    for place, label in marks:
        lines = units.setdefault((place.file, place.cell), {})
        lines.setdefault(place.line, []).append((place, label))
    for lines in units.values():
        rows = [_line(here, finding.location) for _, here in sorted(lines.items())]
        first_line = next(iter(lines.values()))
        first_place, _ = first_line[0]
        title = tag("p", "file", where(first_place))
        yield tag("div", "excerpt", title, tag("table", "", *rows))


def _line(marks: list[tuple[Place, str]], location: Place | None) -> Markup:
    place, _ = marks[0]
    remarks = "; ".join(dict.fromkeys(label for _, label in marks if label))
    cells = [tag("th", "", place.line), tag("td", "code", _marked_source(place)), tag("td", "", prose(remarks))]
    return tag("tr", class_list(primary=place == location), *cells)


def _marked_source(place: Place) -> Markup:
    """The line without its indent, cut down to the part around the mark if it is too long."""
    source = (place.source or "").rstrip()
    indent = len(source) - len(source.lstrip())
    start, end = marked_span(place, source)
    start = max(indent, start)
    first = indent
    if len(source) - indent > _LONGEST_SOURCE:
        first = max(indent, start - CONTEXT_BEFORE_MARK)
    last = first + _LONGEST_SOURCE
    end = max(start, min(end, last))
    lead = "…" if first > indent else ""
    tail = "…" if len(source) > last else ""
    mark = tag("mark", "", source[start:end]) if source[start:end] else None
    return joined([lead + source[first:start], mark, source[end:last] + tail])
