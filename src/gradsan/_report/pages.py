"""The page of each kind of fault, which lies beside the code of its rule."""

from __future__ import annotations

from importlib import resources


def page_of(kind: str) -> str:
    """The page as Markdown: a title, a paragraph that defines the fault, and then its sections."""
    return (resources.files("gradsan") / "_rules" / f"{kind.replace('-', '_')}.md").read_text("utf-8")
