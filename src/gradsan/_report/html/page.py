"""The HTML report: one page that needs no network, and no script to be read."""

from __future__ import annotations

import base64
import hashlib
from collections import Counter
from collections.abc import Iterator

from gradsan._findings import KINDS, SEVERITIES, Finding, Fix, Place, Report
from gradsan._report.html.drawings import drawing
from gradsan._report.html.markup import Markup, asset, joined, prose, tag
from gradsan._report.terminal import where
from gradsan._words import counted, listed

# In bytes. Drawings get what the findings' text leaves of the page, the gravest first.
_PAGE, _TEXT, _LEAST_FOR_DRAWINGS = 900_000, 3_000, 100_000
_LONGEST_SOURCE = 200
_NOUNS = {"error": ("error",), "warning": ("warning",), "advice": ("piece of advice", "pieces of advice")}


def render(report: Report) -> str:
    tally = Counter(finding.severity for finding in report.findings)
    counts = {severity: counted(tally[severity], *_NOUNS[severity]) for severity in SEVERITIES if tally[severity]}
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
    main = tag("main", "", _contents(report), *_sections(report))
    body = tag("body", "gradsan", header, main, tag("script", "", script))
    return f"<!doctype html>\n{tag('html', '', tag('head', '', *head), body, lang='en')}\n"


def _contents(report: Report) -> Markup | None:
    if len(report.findings) < 2:
        return None
    entries = (
        tag(
            "li", finding.severity, tag("a", "", tag("b", "", finding.kind), prose(finding.message), href=f"#f{number}")
        )
        for number, finding in enumerate(report.findings, 1)
    )
    return tag("nav", "", tag("ol", "", *entries), aria_label="findings")


def _sections(report: Report) -> Iterator[Markup]:
    room = max(_LEAST_FOR_DRAWINGS, _PAGE - _TEXT * len(report.findings))
    for number, finding in enumerate(report.findings, 1):
        figure = drawing(finding) if room > 0 else tag("p", "hint", "The drawing is left out, to keep this page small.")
        room -= len((figure or "").encode())
        yield _section(number, finding, figure)


def _section(number: int, finding: Finding, figure: Markup | None) -> Markup:
    notes = list(finding.notes)
    if finding.count > 1:
        notes.append(f"seen {finding.count:,} times")
    if finding.ranks:
        notes.append(f"seen on rank{'s' * (len(finding.ranks) > 1)} {listed([str(r) for r in finding.ranks], 16)}")
    lesson = f"to learn more, run `gradsan explain {finding.kind}`" if finding.kind in KINDS else ""
    return tag(
        "section",
        finding.severity,
        tag("p", "kind", tag("span", f"badge {finding.severity}", finding.severity), finding.kind),
        tag("h2", "", prose(finding.message)),
        *_excerpts(finding),
        figure,
        tag("ul", "notes", *(tag("li", "", prose(note)) for note in notes)) if notes else None,
        _help("help", finding.fix) if finding.fix else None,
        *(_help("or", fix) for fix in finding.alternatives),
        tag("p", "hint", prose(lesson)) if lesson else None,
        id=f"f{number}",
    )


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
        units.setdefault((place.file, place.cell), {}).setdefault(place.line, []).append((place, label))
    for lines in units.values():
        rows = [_line(here, here[0][0] == finding.location) for _, here in sorted(lines.items())]
        title = tag("p", "file", where(next(iter(lines.values()))[0][0]))
        yield tag("div", "excerpt", title, tag("table", "", *rows))


def _line(marks: list[tuple[Place, str]], primary: bool) -> Markup:
    place = marks[0][0]
    source = (place.source or "").rstrip()
    indent = len(source) - len(source.lstrip())
    start = max(indent, place.column - 1 if place.column else 0)
    end = place.end_column - 1 if place.end_column and place.end_line in (None, place.line) else len(source)
    first = indent if len(source) - indent <= _LONGEST_SOURCE else max(indent, start - 40)
    last = first + _LONGEST_SOURCE
    end = max(start, min(end, last))
    code = [
        "…" * (first > indent) + source[first:start],
        tag("mark", "", source[start:end]) if source[start:end] else None,
        source[end:last] + "…" * (len(source) > last),
    ]
    remarks = "; ".join(dict.fromkeys(label for _, label in marks if label))
    cells = [tag("th", "", place.line), tag("td", "code", joined(code)), tag("td", "", prose(remarks))]
    return tag("tr", "primary" * primary, *cells)
