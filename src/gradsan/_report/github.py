"""Workflow commands, which GitHub Actions shows as annotations on the lines of a change."""

from __future__ import annotations

import os

from gradsan._findings import Finding, Report
from gradsan._report.repository import Repository
from gradsan._report.terminal import visible, where

_COMMANDS = {"error": "error", "warning": "warning", "advice": "notice"}


def render(report: Report) -> str:
    repository = Repository(report)
    commands = [_annotation(finding, repository) for finding in report.findings]
    problems = report.summary.get("problems")
    if isinstance(problems, list):
        commands += [_command("error", {"title": "gradsan"}, [text]) for text in problems]
    return "".join(commands)


def _annotation(finding: Finding, repository: Repository) -> str:
    properties: dict[str, object] = {"title": f"gradsan ({finding.kind})"}
    place = finding.location
    if place:
        properties["file"] = repository.from_root(place.file) or repository.outside(place.file).replace(os.sep, "/")
    if place and place.cell is None:  # GitHub counts the lines of a notebook's JSON, not of its cells.
        properties |= {"line": place.line, "endLine": place.end_line}
        if place.end_line in (None, place.line):  # GitHub refuses columns on a span of several lines.
            properties |= {"col": place.column, "endColumn": place.end_column}
    lines = [f"{where(place)}: {finding.message}" if place else finding.message]
    lines += [f"{where(event.place)}: {event.label or event.role}" for event in finding.events if event.place != place]
    lines += [f"note: {note}" for note in finding.notes]
    if finding.fix:
        lines.append(f"help: {finding.fix.action or finding.fix.kind}")
    return _command(_COMMANDS[finding.severity], properties, lines)


def _command(name: str, properties: dict[str, object], lines: list[str]) -> str:
    written = (f"{key}={_property(str(value))}" for key, value in properties.items() if value is not None)
    return f"::{name} {','.join(written)}::{'%0A'.join(map(_text, lines))}\n"


def _text(text: str) -> str:
    return visible(text.replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A"))


def _property(text: str) -> str:
    return _text(text).replace(":", "%3A").replace(",", "%2C")
