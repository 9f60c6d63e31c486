"""The JSON report, schema 1. Fields may be added; the meaning of a field never changes."""

from __future__ import annotations

import json
from dataclasses import asdict, fields
from typing import Any

from gradsan._errors import UsageError
from gradsan._findings import Event, Finding, Fix, Place, Report

SCHEMA = 1


def render(report: Report) -> str:
    document = {
        "schema": SCHEMA,
        "findings": [_finding_data(finding) for finding in report.findings],
        "notes": report.notes,
        "summary": report.summary,
    }
    return json.dumps(document, indent=2, allow_nan=False) + "\n"


def parse(text: str | bytes, origin: str) -> Report:
    """Read back what `render` wrote. Fields that this release does not know are passed over."""
    try:
        document = json.loads(text)
        if document["schema"] != SCHEMA:
            raise UsageError(f"{origin} has schema {document['schema']}, and this release reads schema {SCHEMA}")
        findings = tuple(_finding(data) for data in document["findings"])
        return Report(findings, tuple(document.get("notes", ())), document.get("summary", {}))
    except UsageError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UsageError(f"{origin} is not a gradsan report ({type(error).__name__}: {error})") from None


def _place_data(place: Place) -> dict[str, Any]:
    return {key: value for key, value in asdict(place).items() if value is not None}


def _finding_data(finding: Finding) -> dict[str, Any]:
    data = asdict(finding)
    data["location"] = _place_data(finding.location) if finding.location else None
    data["events"] = [
        {"role": event.role, **_place_data(event.place), "iteration": event.iteration, "label": event.label}
        for event in finding.events
    ]
    if not finding.ranks:
        del data["ranks"]
    if finding.picture is None:
        del data["picture"]
    return data


def _known(kind: type[Any], data: dict[str, Any]) -> dict[str, Any]:
    values = {field.name: data[field.name] for field in fields(kind) if field.name in data}
    return {key: tuple(value) if isinstance(value, list) else value for key, value in values.items()}


def _finding(data: dict[str, Any]) -> Finding:
    values = _known(Finding, data)
    values["location"] = Place(**_known(Place, data["location"])) if data.get("location") else None
    values["events"] = tuple(
        Event(place=Place(**_known(Place, event)), **_known(Event, event)) for event in data.get("events", ())
    )
    values["fix"] = Fix(**_known(Fix, data["fix"])) if data.get("fix") else None
    values["alternatives"] = tuple(Fix(**_known(Fix, fix)) for fix in data.get("alternatives", ()))
    return Finding(**values)
