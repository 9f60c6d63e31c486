"""The JSON report, schema 1. Fields may be added; the meaning of a field never changes."""

from __future__ import annotations

import functools
import json
import math
import reprlib
from collections.abc import Callable
from dataclasses import asdict
from types import UnionType
from typing import Any, Literal, TypeVar, get_args, get_origin, get_type_hints

from gradsan import _reading
from gradsan._errors import UsageError
from gradsan._findings import (
    SEVERITIES,
    Event,
    Finding,
    Fix,
    ParameterRow,
    Place,
    Rejection,
    Repair,
    Replacement,
    Report,
    Trials,
)

SCHEMA = 1
# A finding takes 2 to 20 kB, with its picture, so this is room for 50,000 or more.
LARGEST = 1000 * _reading.MB
_LARGEST_NUMBER = 2**63  # far beyond any count, and small enough for sums that can still be printed

Record = TypeVar("Record")


def render(report: Report) -> str:
    document = {
        "schema": SCHEMA,
        "findings": [_finding_data(finding) for finding in report.findings],
        "notes": report.notes,
        "summary": report.summary,
        "parameters": [asdict(row) for row in report.parameters],
    }
    return json.dumps(document, indent=2, allow_nan=False) + "\n"


def read(path: str) -> Report:
    try:
        return parse(_reading.read_file(path, LARGEST, path), path)
    except OSError as error:
        raise UsageError(f"cannot open {path}: {error.strerror}") from None
    except MemoryError:
        raise UsageError(f"{path}: there is not enough memory to read it") from None


def parse(text: str | bytes, origin: str) -> Report:
    """Read back what `render` wrote. Fields that this release does not know are passed over."""
    try:
        document = json.loads(text, parse_float=_finite, parse_constant=_finite)
        _reading.check_nesting(document, origin)
        if document["schema"] != SCHEMA:
            schema = reprlib.repr(document["schema"])
            raise UsageError(f"{origin} has schema {schema}, and this release reads schema {SCHEMA}")
        findings = [_finding(data) for data in document["findings"]]
        rows = [_record(ParameterRow, data) for data in document.get("parameters", ())]
        return _record(Report, document | {"findings": findings, "parameters": rows})
    except UsageError:
        raise
    except RecursionError:
        raise _reading.too_deep(origin) from None
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UsageError(f"{origin} is not a gradsan report ({type(error).__name__}: {error})") from None


def is_count(value: object) -> bool:
    return type(value) is int and abs(value) < _LARGEST_NUMBER


def _finite(text: str) -> float:
    """Python reads NaN and infinity, which JSON lacks and which `render` could not write again."""
    number = float(text)
    if not math.isfinite(number):
        raise ValueError("it holds a number that is not finite")
    return number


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
    if finding.former_kind is None:
        del data["former_kind"]
    if finding.trials is None:
        del data["trials"]
    return data


def _finding(data: dict[str, Any]) -> Finding:
    if data["severity"] not in SEVERITIES:
        raise ValueError(f"`severity` must be one of {', '.join(SEVERITIES)}")
    parts = {
        "location": _record(Place, data["location"]) if data.get("location") else None,
        "events": [_record(Event, {**event, "place": _record(Place, event)}) for event in data.get("events", ())],
        "fix": _record(Fix, data["fix"]) if data.get("fix") else None,
        "alternatives": [_record(Fix, fix) for fix in data.get("alternatives", ())],
        "trials": _trials(data["trials"]) if data.get("trials") else None,
    }
    return _record(Finding, data | parts)


def _trials(data: dict[str, Any]) -> Trials:
    repairs = [_repair(repair) for repair in data.get("repairs", ())]
    rejected = [_record(Rejection, rejection) for rejection in data.get("rejected", ())]
    return _record(Trials, data | {"repairs": repairs, "rejected": rejected})


def _repair(data: dict[str, Any]) -> Repair:
    replacements = [_record(Replacement, replacement) for replacement in data.get("replacements", ())]
    return _record(Repair, data | {"fix": _record(Fix, data["fix"]), "replacements": replacements})


def _record(kind: type[Record], data: dict[str, Any]) -> Record:
    """An instance of the dataclass, from those of its fields that `data` has. Each must have its declared type."""
    values = {}
    for name, hint in _field_types(kind).items():
        if name in data:
            values[name] = tuple(data[name]) if isinstance(data[name], list) else data[name]
            if not _has_type(values[name], hint):
                raise TypeError(f"`{name}` has the wrong form")
    return kind(**values)


_field_types: Callable[[type], dict[str, Any]] = functools.cache(get_type_hints)


def _has_type(value: object, hint: Any) -> bool:
    generic = get_origin(hint)
    if generic is UnionType:
        return any(_has_type(value, option) for option in get_args(hint))
    if generic is tuple:
        item_type = get_args(hint)[0]
        return isinstance(value, tuple) and all(_has_type(item, item_type) for item in value)
    if generic is Literal:
        return isinstance(value, str)  # a later release may know more words
    if hint is float:
        return type(value) is float or is_count(value)
    if hint is int:
        return is_count(value)
    return isinstance(value, generic or hint)
