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
    spelled = "".join(
        f' {key.replace("_", "-")}="{escaped(f"{value:.5g}" if isinstance(value, float) else str(value))}"'
        for key, value in pairs.items()
        if value is not None
    )
    return Markup(f"<{name}{spelled}>{joined(children)}</{name}>")


def prose(text: str) -> Markup:
    """A sentence whose `names` are set as code."""
    pieces = re.split("`([^`]+)`", text)
    return joined(tag("code", "", piece) if index % 2 else piece for index, piece in enumerate(pieces))


def width(text: str) -> int:
    """In characters of monospace type."""
    text = visible(text)
    return len(text) if text.isascii() else sum(1 + (unicodedata.east_asian_width(char) in "WF") for char in text)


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
