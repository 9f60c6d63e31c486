"""What the pictures have in common."""

from __future__ import annotations

from typing import Any

from gradsan._findings import Place
from gradsan._folding import VERSION
from gradsan._model.sites import Site
from gradsan._source.naming import Naming

Picture = dict[str, Any]
Line = tuple[str, int] | None  # a file and a line, where they are known
# More characters would not fit a cell.
_LONGEST_TEXT = 120


def picture(kind: str, data: dict[str, Any]) -> Picture:
    return {"version": VERSION, "type": kind, **data}


def place_data(place: Place | None) -> dict[str, Any] | None:
    if place is None:
        return None
    source = shortened((place.source or "").strip())
    return {"file": place.file, "cell": place.cell, "line": place.line, "source": source}


def shortened(text: str | None) -> str | None:
    return None if text is None else text[:_LONGEST_TEXT]


def line_at(names: Naming, place: Place | None) -> Line:
    if place is None:
        return None
    return names.source.files.get((place.file, place.cell), place.file), place.line


def site_line(names: Naming, site: Site | None) -> Line:
    return next(((spot.code.co_filename, spot.line) for spot in names.own_spots(site)), None)
