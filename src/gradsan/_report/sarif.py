"""SARIF 2.1.0, for code scanning and for editors."""

from __future__ import annotations

import json
import os
import re
import textwrap
from pathlib import Path
from typing import Any
from urllib.parse import quote

import gradsan
from gradsan._findings import Finding, Place, Repair, Replacement, Report
from gradsan._kinds.registry import KINDS, page_of
from gradsan._report.repository import Repository
from gradsan._report.wording import line_counting

_SCHEMA = "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
_LEVELS = {"error": "error", "warning": "warning", "advice": "note"}
_LONGEST_DESCRIPTION = 1024  # characters: GitHub's limit for a rule's short and full description
_ROOT = "%SRCROOT%"  # the customary name for the root of the source tree


def render(report: Report, folder: str | None = None) -> str:
    """The report's relative paths start from `folder`, which by default is the working folder."""
    repository = Repository(report, folder)
    kinds = list(dict.fromkeys(finding.kind for finding in report.findings))
    rule_numbers = {kind: number for number, kind in enumerate(kinds)}
    listed = report.summary.get("problems")
    problems = listed if isinstance(listed, list) else []
    notices = [("error", text) for text in problems] + [("note", text) for text in report.notes]
    run: dict[str, Any] = {
        "tool": {"driver": {"name": "gradsan", "version": gradsan.__version__, "rules": [*map(_rule, kinds)]}},
        "columnKind": "unicodeCodePoints",
        "newlineSequences": ["\r\n", "\n", "\r"],
        "invocations": [
            {
                "executionSuccessful": not problems,
                "toolExecutionNotifications": [{"level": level, "message": _message(text)} for level, text in notices],
            }
        ],
        "results": [_result(finding, rule_numbers[finding.kind], repository) for finding in report.findings],
    }
    edits = [edit for finding in report.findings for repair in _repairs(finding) for edit in repair.replacements]
    if edits:  # Whoever applies a fix must write its text in the file's encoding.
        encodings = {edit.file: edit.encoding for edit in edits}
        run["artifacts"] = [
            {"location": _artifact(file, repository), "encoding": encoding} for file, encoding in encodings.items()
        ]
    if repository.root is not None:  # An editor needs this to find the files.
        run["originalUriBaseIds"] = {_ROOT: {"uri": repository.root.as_uri().removesuffix("/") + "/"}}
    return json.dumps({"$schema": _SCHEMA, "version": "2.1.0", "runs": [run]}, indent=2) + "\n"


def _rule(kind: str) -> dict[str, Any]:
    """GitHub requires both descriptions and the help text, and none of them may be empty."""
    if kind in KINDS:
        page = page_of(kind)
        _title, definition, *_sections = page.split("\n\n")
    else:
        page = definition = "A kind of fault that this release of gradsan does not know."
    summary = KINDS[kind].summary if kind in KINDS else definition
    return {
        "id": kind,
        "shortDescription": {"text": textwrap.shorten(summary, _LONGEST_DESCRIPTION)},
        "fullDescription": {"text": textwrap.shorten(definition, _LONGEST_DESCRIPTION)},
        "help": {"text": page, "markdown": page},
    }


def _message(text: str) -> dict[str, str]:
    """In a SARIF message, square brackets make a link and braces a placeholder."""
    return {"text": re.sub(r"[\\\[\]]", r"\\\g<0>", text).replace("{", "{{").replace("}", "}}")}


def _result(finding: Finding, rule: int, repository: Repository) -> dict[str, Any]:
    place = finding.location
    fix = finding.fix
    if place is None and finding.events:  # GitHub shows only results that have a location.
        place = finding.events[-1].place
    notes = [*finding.notes, *line_counting(finding)]
    lines = [_in_cell(place) + finding.message, *(f"note: {note}" for note in notes)]
    if fix:
        lines += [f"help: {fix.action or fix.kind}", f"why: {fix.why}"]
    properties = {"name": finding.name, "fix": fix.kind if fix else None, "ranks": list(finding.ranks) or None}
    result = {
        "ruleId": finding.kind,
        "ruleIndex": rule,
        "level": _LEVELS[finding.severity],
        "message": _message("\n".join(lines)),
        "locations": [_location(place, repository)] if place else [],
        "relatedLocations": [
            {
                "id": index,
                **_location(event.place, repository),
                "message": _message(_in_cell(event.place) + (event.label or event.role)),
            }
            for index, event in enumerate(finding.events)
        ],
        "occurrenceCount": max(1, finding.count),
        "properties": {key: value for key, value in properties.items() if value is not None},
    }
    fixes = [_fix(repair, repository) for repair in _repairs(finding)]
    if fixes:
        result["fixes"] = fixes
    return result


def _repairs(finding: Finding) -> list[Repair]:
    """The repairs that edit the user's files. The one that `fix` takes comes first, where editors preselect."""
    repairs = finding.trials.repairs if finding.trials else ()
    return sorted((one for one in repairs if one.replacements), key=lambda one: one.status == "offered")


def _fix(repair: Repair, repository: Repository) -> dict[str, Any]:
    description = repair.title
    if repair.includes_others:
        description += ", with the other repairs that it was checked with"
    if repair.status == "offered":
        description += f" (left to the author's choice: {repair.fix.action or repair.fix.kind})"
    elif repair.status == "written":
        description += " (`--write` has already applied this)"
    by_file: dict[str, list[dict[str, Any]]] = {}
    for edit in repair.replacements:
        by_file.setdefault(edit.file, []).append(_replacement(edit))
    changes = [
        {"artifactLocation": _artifact(file, repository), "replacements": replacements}
        for file, replacements in by_file.items()
    ]
    return {"description": _message(description), "artifactChanges": changes}


def _replacement(edit: Replacement) -> dict[str, Any]:
    region = {"startLine": edit.line, "startColumn": 1, "endLine": edit.end_line, "endColumn": edit.end_column}
    return {"deletedRegion": region, "insertedContent": {"text": edit.text}}


def _in_cell(place: Place | None) -> str:
    return f"cell {place.cell}, line {place.line}: " if place and place.cell is not None else ""


def _artifact(file: str, repository: Repository) -> dict[str, str]:
    path = repository.from_root(file)
    if path is not None:
        return {"uri": quote(os.fsencode(path)), "uriBaseId": _ROOT}
    name = repository.outside(file)
    try:
        if Path(name).is_absolute():
            return {"uri": Path(name).as_uri()}
        return {"uri": quote(os.fsencode(name.replace(os.sep, "/")))}
    except UnicodeEncodeError:  # A stored report may name a file that this system could not have.
        return {"uri": quote(name, errors="backslashreplace")}


def _location(place: Place, repository: Repository) -> dict[str, Any]:
    artifact = _artifact(place.file, repository)
    if place.cell is not None:  # A region would count the lines of the notebook's JSON, not those of the cell.
        return {
            "physicalLocation": {"artifactLocation": artifact, "region": {"startLine": 1}},
            "properties": {"cell": place.cell, "line": place.line, "column": place.column},
        }
    region = {
        "startLine": max(1, place.line),
        "startColumn": place.column,
        "endLine": place.end_line,
        "endColumn": place.end_column,
    }
    physical: dict[str, Any] = {"artifactLocation": artifact, "region": {k: v for k, v in region.items() if v}}
    return {"physicalLocation": physical}
