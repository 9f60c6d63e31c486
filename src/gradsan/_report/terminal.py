"""The report that people read. Colour only repeats what the text says."""

from __future__ import annotations

import os
import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TextIO

from gradsan._findings import Finding, Fix, Place, Report
from gradsan._report import long_paths, parameters
from gradsan._report.wording import CONTEXT_BEFORE_MARK, marked_span, notes_of, severity_counts
from gradsan._words import listed

Line = list[tuple[str, str]]  # pieces of text, each with a rich style

_WIDTH = 100  # This is fixed, so that a report is the same on every terminal.
_TABLE_LINES = 36  # With its headings and the closing lines, the table of parameters then fits a screen.
_LONGEST_SOURCE = 160  # A longer line, which is usually generated, would fill the screen.
# Code in backticks, which must run as it is printed, and a noun with its number are never broken over two lines.
_UNBREAKABLE = re.compile(r"`[^`]+`|\b(?:line|iteration|cell) \d")
_COLOURS = {"error": "bold red", "warning": "bold yellow", "advice": "bold cyan"}
_GUTTER = "bold blue"
_CONTROL = re.compile("[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
# GitHub Actions obeys a line of the log that starts with `::name`, and `##[name]` anywhere in a line.
_WORKFLOW_COMMAND = re.compile(r"^(\s*)::(?=\w)")


@dataclass(frozen=True)
class _Mark:
    place: Place
    label: str
    primary: bool


def render(report: Report) -> str:
    return _plain(report_lines(report))


def render_finding(finding: Finding) -> str:
    return _plain(list(finding_lines(finding))).rstrip("\n")


def show(lines: list[Line], stream: TextIO) -> None:
    """Write the lines, in colour where the stream is a terminal."""
    text = _plain(lines)
    if _shows_colour(stream):
        from rich.style import Style

        text = ""
        for line in lines:
            text += "".join(Style.parse(style or "none").render(visible(piece)) for piece, style in line) + "\n"
    encoding = getattr(stream, "encoding", None) or "utf-8"
    stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
    stream.flush()


def _shows_colour(stream: TextIO) -> bool:
    if not stream.isatty() or os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb":
        return False
    from rich.console import detect_legacy_windows

    return not detect_legacy_windows()  # The old console of Windows would print the escape codes.


def visible(text: str) -> str:
    """Users' text, with undecodable bytes and the characters that would steer a terminal spelled out."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def log_line(text: str) -> str:
    """A whole line of output, which neither a terminal nor GitHub Actions takes for a command."""
    line = visible(text).replace("##[", r"##\x5b")
    return _WORKFLOW_COMMAND.sub(r"\1:\\x3a", line).rstrip() + "\n"


def where(place: Place) -> str:
    cell = f":cell {place.cell}" if place.cell is not None else ""
    column = f":{place.column}" if place.column is not None else ""
    return f"{place.file}{cell}:{place.line}{column}"


def report_lines(report: Report) -> list[Line]:
    lines = [line for finding in report.findings for line in (*finding_lines(finding), [])]
    return lines + summary_lines(report)


def parameter_lines(report: Report) -> list[Line]:
    """The table of parameters, with an empty line on each side."""
    if not report.parameters:
        return []
    table = [parameters.HEADINGS, *parameters.folded(report.parameters, _TABLE_LINES)]
    table = [tuple(map(visible, cells)) for cells in table]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    texts = ["  ".join(cell.ljust(width) for cell, width in zip(cells, widths, strict=True)) for cells in table]
    return [[], [(texts[0], "bold")], *([(text, "")] for text in texts[1:]), [(parameters.LEGEND, "")], []]


def summary_lines(report: Report) -> list[Line]:
    lines = [[("gradsan: ", "bold"), (note, "")] for note in report.notes]
    if report.findings:
        found = listed(list(severity_counts(report).values()))
        closing = f"{found}; to learn more, run `gradsan explain {report.findings[0].kind}`"
        lines.append([("gradsan: ", "bold"), (closing, "")])
    return lines


def finding_lines(finding: Finding) -> Iterator[Line]:
    finding = long_paths.shortened(finding)
    colour = _COLOURS[finding.severity]
    yield [(f"{finding.severity}[{finding.kind}]", colour), (f": {finding.message}", "bold")]
    marks = _marks(finding)
    margin = " " * max((len(str(mark.place.line)) for mark in marks), default=1)
    units: dict[tuple[str, int | None], list[_Mark]] = {}
    for mark in marks:
        units.setdefault((mark.place.file, mark.place.cell), []).append(mark)
    for index, here in enumerate(units.values()):
        arrow = "-->" if index == 0 else ":::"
        yield [(f"{margin}{arrow} ", _GUTTER), (where(here[0].place), "")]
        yield [(f"{margin} |", _GUTTER)]
        yield from _excerpt(here, margin, colour)
        yield [(f"{margin} |", _GUTTER)]
    for note in notes_of(finding):
        yield from _paragraph(f"{margin} = note: ", _GUTTER, note)
    if finding.fix:
        yield from _help("help: ", finding.fix)
    for fix in finding.alternatives:
        yield from _help("  or: ", fix)


def _marks(finding: Finding) -> list[_Mark]:
    """The location first. An event at the location shares its mark."""
    marks = [_Mark(event.place, event.label or event.role, False) for event in finding.events]
    if finding.location is None:
        return marks
    same = [mark.label for mark in marks if mark.place == finding.location]
    label = "; ".join(dict.fromkeys(filter(None, [finding.label, *same])))
    return [_Mark(finding.location, label, True), *(mark for mark in marks if mark.place != finding.location)]


def _excerpt(marks: list[_Mark], margin: str, colour: str) -> Iterator[Line]:
    by_line: dict[int, list[_Mark]] = {}
    for mark in dict.fromkeys(marks):
        by_line.setdefault(mark.place.line, []).append(mark)
    previous = None
    for number, here in sorted(by_line.items()):
        if previous is not None and number > previous + 1:
            yield [("...", _GUTTER)]
        previous = number
        yield from _marked_line(here, margin, colour)


def _marked_line(marks: list[_Mark], margin: str, colour: str) -> Iterator[Line]:
    """One line of source, and below it an underline for each of its marks."""
    place = marks[0].place
    source = (place.source or "").rstrip()
    skipped = 0
    if len(source) > _LONGEST_SOURCE:
        skipped = max(0, (place.column or 1) - CONTEXT_BEFORE_MARK)
    shown = source[skipped : skipped + _LONGEST_SOURCE]
    lead = "..." if skipped else ""
    tail = "..." if len(source) > skipped + _LONGEST_SOURCE else ""
    yield [(f"{place.line:>{len(margin)}} | ", _GUTTER), (lead + shown.replace("\t", "    ") + tail, "")]
    for mark in marks:
        start, end = (max(0, column - skipped) for column in marked_span(mark.place, source))
        indent = " " * _cells(lead + shown[:start])
        stroke = "^" if mark.primary else "-"
        underline = stroke * max(1, _cells(shown[start:end]))
        pointer = f"{indent}{underline} {mark.label}".rstrip()
        yield [(f"{margin} | ", _GUTTER), (pointer, colour if mark.primary else _GUTTER)]


def _cells(text: str) -> int:
    """How many columns of a terminal the text takes."""
    text = visible(text.replace("\t", "    "))
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def _help(title: str, fix: Fix) -> Iterator[Line]:
    yield from _paragraph(title, "bold green", fix.action or fix.kind)
    if fix.why:
        yield from _paragraph("      why: ", "green", fix.why)


def _paragraph(title: str, style: str, text: str) -> Iterator[Line]:
    unbroken = _UNBREAKABLE.sub(lambda match: match[0].replace(" ", "\0"), visible(text))
    rows = textwrap.wrap(unbroken, _WIDTH - len(title), break_long_words=False, break_on_hyphens=False)
    for index, row in enumerate(rows):
        margin = title if index == 0 else " " * len(title)
        yield [(margin, style), (row.replace("\0", " "), "")]


def _plain(lines: list[Line]) -> str:
    return "".join(log_line("".join(piece for piece, _ in line)) for line in lines)
