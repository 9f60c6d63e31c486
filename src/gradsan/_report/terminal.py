"""The report that people read. Colour only repeats what the text says."""

from __future__ import annotations

import os
import re
import textwrap
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TextIO

from gradsan._findings import SEVERITIES, Finding, Fix, Place, Report
from gradsan._words import counted, listed

Line = list[tuple[str, str]]  # pieces of text, each with a rich style

_WIDTH = 100
_LONGEST_SOURCE = 160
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

        painted = ([Style.parse(style or "none").render(visible(piece)) for piece, style in line] for line in lines)
        text = "".join("".join(line) + "\n" for line in painted)
    encoding = getattr(stream, "encoding", None) or "utf-8"
    stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
    stream.flush()


def _shows_colour(stream: TextIO) -> bool:
    if not stream.isatty() or os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb":
        return False
    from rich.console import detect_legacy_windows

    return not detect_legacy_windows()  # the old console of Windows would print the escape codes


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


def summary_lines(report: Report) -> list[Line]:
    lines = [[("gradsan: ", "bold"), (note, "")] for note in report.notes]
    if report.findings:
        tally = Counter(finding.severity for finding in report.findings)
        nouns = {"error": ("error",), "warning": ("warning",), "advice": ("piece of advice", "pieces of advice")}
        found = listed([counted(tally[severity], *nouns[severity]) for severity in SEVERITIES if tally[severity]])
        closing = f"{found}; to learn more, run `gradsan explain {report.findings[0].kind}`"
        lines.append([("gradsan: ", "bold"), (closing, "")])
    return lines


def finding_lines(finding: Finding) -> Iterator[Line]:
    colour = _COLOURS[finding.severity]
    yield [(f"{finding.severity}[{finding.kind}]", colour), (f": {finding.message}", "bold")]
    marks = _marks(finding)
    margin = " " * max((len(str(mark.place.line)) for mark in marks), default=1)
    units: dict[tuple[str, int | None], list[_Mark]] = {}
    for mark in marks:
        units.setdefault((mark.place.file, mark.place.cell), []).append(mark)
    for index, here in enumerate(units.values()):
        yield [(f"{margin}{':::' if index else '-->'} ", _GUTTER), (where(here[0].place), "")]
        yield [(f"{margin} |", _GUTTER)]
        yield from _excerpt(here, margin, colour)
        yield [(f"{margin} |", _GUTTER)]
    notes = list(finding.notes)
    if finding.count > 1:
        notes.append(f"seen {finding.count:,} times")
    if finding.ranks:
        notes.append(f"seen on rank{'s' * (len(finding.ranks) > 1)} {listed([str(r) for r in finding.ranks], 16)}")
    for note in notes:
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
        source = (here[0].place.source or "").rstrip()
        skip = max(0, (here[0].place.column or 1) - 40) if len(source) > _LONGEST_SOURCE else 0
        shown, lead = source[skip : skip + _LONGEST_SOURCE], "..." * bool(skip)
        tail = "..." * (len(source) > skip + _LONGEST_SOURCE)
        yield [(f"{number:>{len(margin)}} | ", _GUTTER), (lead + shown.replace("\t", "    ") + tail, "")]
        for mark in here:
            start, end = (max(0, column - skip) for column in _span(mark.place, source))
            rule = ("^" if mark.primary else "-") * max(1, _cells(shown[start:end]))
            pointer = f"{' ' * _cells(lead + shown[:start])}{rule} {mark.label}".rstrip()
            yield [(f"{margin} | ", _GUTTER), (pointer, colour if mark.primary else _GUTTER)]


def _span(place: Place, source: str) -> tuple[int, int]:
    start = place.column - 1 if place.column else len(source) - len(source.lstrip())
    one_line = place.end_column is not None and place.end_line in (None, place.line)
    return start, place.end_column - 1 if one_line and place.end_column else len(source)


def _cells(text: str) -> int:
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
    unbroken = re.sub(
        r"`[^`]{1,80}`|\b(?:line|iteration|cell) \d", lambda match: match[0].replace(" ", "\0"), visible(text)
    )
    rows = textwrap.wrap(unbroken, _WIDTH - len(title), break_long_words=False, break_on_hyphens=False)
    for index, row in enumerate(rows):
        yield [(" " * len(title) if index else title, style), (row.replace("\0", " "), "")]


def _plain(lines: list[Line]) -> str:
    return "".join(log_line("".join(piece for piece, _ in line)) for line in lines)
