"""SARIF 2.1.0, for code scanning and for editors."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path
from typing import Any
from urllib.parse import quote

import gradsan
from gradsan._findings import KINDS, Finding, Place, Report

_SCHEMA = "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
_LEVELS = {"error": "error", "warning": "warning", "advice": "note"}


def render(report: Report) -> str:
    kinds = list(dict.fromkeys(finding.kind for finding in report.findings))
    listed = report.summary.get("problems")
    problems = listed if isinstance(listed, list) else []
    notices = [("error", text) for text in problems] + [("note", text) for text in report.notes]
    run = {
        "tool": {"driver": {"name": "gradsan", "version": gradsan.__version__, "rules": [*map(_rule, kinds)]}},
        "columnKind": "unicodeCodePoints",
        "invocations": [
            {
                "executionSuccessful": not problems,
                "toolExecutionNotifications": [{"level": level, "message": _message(text)} for level, text in notices],
            }
        ],
        "results": [_result(finding, kinds.index(finding.kind)) for finding in report.findings],
    }
    return json.dumps({"$schema": _SCHEMA, "version": "2.1.0", "runs": [run]}, indent=2) + "\n"


def _rule(kind: str) -> dict[str, Any]:
    return {
        "id": kind,
        "shortDescription": {"text": KINDS.get(kind, kind)},
        "help": {"text": f"Run `gradsan explain {kind}`."},
    }


def _message(text: str) -> dict[str, str]:
    """In a SARIF message, square brackets make a link and braces a placeholder."""
    return {"text": re.sub(r"[\\\[\]]", r"\\\g<0>", text).replace("{", "{{").replace("}", "}}")}


def _result(finding: Finding, rule: int) -> dict[str, Any]:
    place, fix = finding.location, finding.fix
    lines = [_in_cell(place) + finding.message, *(f"note: {note}" for note in finding.notes)]
    lines += [f"help: {fix.action or fix.kind}", f"why: {fix.why}"] if fix else []
    properties = {"name": finding.name, "fix": fix.kind if fix else None, "ranks": list(finding.ranks) or None}
    return {
        "ruleId": finding.kind,
        "ruleIndex": rule,
        "level": _LEVELS[finding.severity],
        "message": _message("\n".join(lines)),
        "locations": [_location(place)] if place else [],
        "relatedLocations": [
            {
                "id": index,
                **_location(event.place),
                "message": _message(_in_cell(event.place) + (event.label or event.role)),
            }
            for index, event in enumerate(finding.events)
        ],
        "occurrenceCount": max(1, finding.count),
        "properties": {key: value for key, value in properties.items() if value is not None},
    }


def _in_cell(place: Place | None) -> str:
    return f"cell {place.cell}, line {place.line}: " if place and place.cell is not None else ""


def _location(place: Place) -> dict[str, Any]:
    absolute = os.path.isabs(place.file)
    uri = Path(place.file).as_uri() if absolute else quote(os.fsencode(place.file.replace(os.sep, "/")))
    if place.cell is not None:  # a region would count the lines of the notebook's JSON
        return {
            "physicalLocation": {"artifactLocation": {"uri": uri}, "region": {"startLine": 1}},
            "properties": {"cell": place.cell, "line": place.line, "column": place.column},
        }
    region = {
        "startLine": max(1, place.line),
        "startColumn": place.column,
        "endLine": place.end_line,
        "endColumn": place.end_column,
    }
    physical: dict[str, Any] = {"artifactLocation": {"uri": uri}, "region": {k: v for k, v in region.items() if v}}
    return {"physicalLocation": physical}
