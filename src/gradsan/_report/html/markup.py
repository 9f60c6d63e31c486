"""Building HTML and SVG so that text stays text: whatever is not `Markup` is escaped."""

from __future__ import annotations

import functools
import html
import re
import unicodedata
from collections.abc import Iterable
from importlib import resources

from gradsan._report.terminal import visible

CHARACTER = 7.3  # the width of one in a drawing's 12px monospace type
_UNWRITABLE = re.compile("[\ufffe\uffff]")


class Markup(str):
    """Text that `tag` has built."""

    __slots__ = ()


def escaped(text: object) -> str:
    if isinstance(text, Markup):
        return text
    return html.escape(_UNWRITABLE.sub(lambda match: ascii(match[0])[1:-1], visible(str(text))))


def joined(children: Iterable[object], between: str = "") -> Markup:
    return Markup(between.join(escaped(child) for child in children if child is not None))


def tag(name: str, classes: str = "", /, *children: object, **attributes: object) -> Markup:
    """An element. `aria_label` stands for `aria-label`; children and attributes that are None are left out."""
    pairs = {"class": classes or None, **attributes}
    spelled = "".join(_attribute(key, value) for key, value in pairs.items() if value is not None)
    return Markup(f"<{name}{spelled}>{joined(children)}</{name}>")


def _attribute(key: str, value: object) -> str:
    text = f"{value:.5g}" if isinstance(value, float) else str(value)
    return f' {key.replace("_", "-")}="{escaped(text)}"'


def class_list(*always: str, **optional: bool) -> str:
    """The classes of an element: those in `always`, and the name of each option that is true."""
    return " ".join([*always, *(name for name, applies in optional.items() if applies)])


def prose(text: str) -> Markup:
    """A sentence whose `names` are set as code."""
    pieces = re.split("`([^`]+)`", text)  # Every second piece stood between backticks.
    return joined(tag("code", "", piece) if index % 2 else piece for index, piece in enumerate(pieces))


def width(text: str) -> int:
    """In characters of monospace type."""
    text = visible(text)
    if text.isascii():
        return len(text)
    return sum(2 if unicodedata.east_asian_width(char) in ("W", "F") else 1 for char in text)


def clipped(text: str, room: int) -> str:
    text = visible(text[: room + 1].replace("\t", " "))
    if width(text) <= room:
        return text
    while width(text) >= room:
        text = text[:-1]
    return text + "…"


@functools.cache
def asset(name: str) -> Markup:
    return Markup(resources.files(__package__).joinpath(name).read_text(encoding="utf-8"))
