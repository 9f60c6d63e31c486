"""Finds the kinds: each page in this folder has a module of the same name, which defines `KIND`."""

from __future__ import annotations

import importlib
from importlib import resources
from types import ModuleType

from gradsan._engine.diagnosis import Kind
from gradsan._engine.rule import Rule

_PACKAGE = "gradsan._kinds"


def _modules() -> list[ModuleType]:
    names = [file.name for file in resources.files(_PACKAGE).iterdir()]
    pages = [name.removesuffix(".md") for name in sorted(names) if name.endswith(".md")]
    modules = [importlib.import_module(f"{_PACKAGE}.{page}") for page in pages]
    return sorted(modules, key=lambda module: module.KIND.rank)


_MODULES = _modules()
KINDS: dict[str, Kind] = {module.KIND.name: module.KIND for module in _MODULES}
# A kind whose rule is short keeps it in its own module, as `RULE`.
OWN_RULES: list[type[Rule]] = [module.RULE for module in _MODULES if hasattr(module, "RULE")]


def page_of(kind: str) -> str:
    """The page as Markdown: a title, a paragraph that defines the fault, and then its sections."""
    return (resources.files(_PACKAGE) / f"{kind.replace('-', '_')}.md").read_text("utf-8")
