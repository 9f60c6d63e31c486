"""Shorten the long paths of attributes and files in a finding's sentences, so that each is printed whole only once."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import replace

from gradsan._findings import Finding, Fix

# A longer path takes most of a line.
_LONGEST = 60
_SHORT = 40
_STEP = r"\.\w+|\[[^][`]*\]"
_QUOTED_PATH = re.compile(rf"`(\w+(?:{_STEP})+)`")
_FILE_STEP = r"[/\\][^/\\]+"


def shortened(finding: Finding) -> Finding:
    """A file stays whole above its excerpt, and an attribute in code that is to be typed, or else in a note."""
    places = [finding.location, *(event.place for event in finding.events)]
    for file in dict.fromkeys(place.file for place in places if place is not None and len(place.file) > _LONGEST):
        finding = _replaced(finding, f" of {file}", f" of ...{_ending(file, _FILE_STEP)}")
    text = "\n".join(_sentences(finding))
    paths = [path for path in dict.fromkeys(_QUOTED_PATH.findall(text)) if len(path) > _LONGEST]
    short_forms = list(map(_short_form, paths))
    for path, short in zip(paths, short_forms, strict=True):
        mentions = text.count(f"`{path}`")
        is_in_code = len(re.findall(rf"{re.escape(path)}(?!\w)", text)) > mentions
        is_wanted = mentions > 1 or is_in_code or f"`{path}`" in finding.message
        if is_wanted and short_forms.count(short) == 1 and len(short) < len(path):
            finding = _replaced(finding, f"`{path}`", f"`{short}`")
            if not is_in_code:
                finding = replace(finding, notes=(*finding.notes, f"`{short}` is `{path}`"))
    return finding


def _short_form(path: str) -> str:
    """`model...decoder.weight`."""
    root = re.split(r"[.\[]", path)[0]
    return f"{root}...{_ending(path, _STEP).removeprefix('.')}"


def _ending(path: str, step: str) -> str:
    """The last step, and as many before it as fit."""
    *earlier, ending = re.findall(step, path) or [path]
    while earlier and len(earlier[-1] + ending) <= _SHORT:
        ending = earlier.pop() + ending
    return str(ending)


def _sentences(finding: Finding) -> list[str]:
    fixes = [fix for fix in (finding.fix, *finding.alternatives) if fix is not None]
    labels = [finding.label, *(event.label for event in finding.events)]
    return [finding.message, *labels, *finding.notes, *(part for fix in fixes for part in (fix.action, fix.why))]


def _replaced(finding: Finding, old: str, new: str) -> Finding:
    def edit(sentence: str) -> str:
        return sentence.replace(old, new)

    return replace(
        finding,
        message=edit(finding.message),
        label=edit(finding.label),
        events=tuple(replace(event, label=edit(event.label)) for event in finding.events),
        notes=tuple(map(edit, finding.notes)),
        fix=_edited(finding.fix, edit) if finding.fix else None,
        alternatives=tuple(_edited(fix, edit) for fix in finding.alternatives),
    )


def _edited(fix: Fix, edit: Callable[[str], str]) -> Fix:
    return replace(fix, action=edit(fix.action), why=edit(fix.why))
