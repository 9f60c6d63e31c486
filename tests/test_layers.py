"""Imports follow the one-way flow of docs/architecture.md, and no files import each other in a circle."""

import ast
import graphlib
from pathlib import Path

import gradsan

ROOT = Path(gradsan.__file__).parent
BASE = {"_findings", "_kinds", "_errors", "_words", "_settings", "_notebook", "_folding", "_deep", "_reading"}
BASE |= {"_progress", "_model", "_source", "_ownership", "_torch"}
WATCHED = {"_watch", "_rules", "_adapters", "_report"}
MAY_IMPORT = {
    "_primitives": set(),
    "_static": set(),
    "_report": set(),
    "_watch": set(),
    "_program": {"_watch"},
    "_rules": {"_watch"},
    "_adapters": {"_watch", "_rules"},
    "_inspect": {"_watch", "_rules", "_report"},
    "_session": WATCHED,
    "_api": {"_session", "_watch"},
    "_repair": {"_session", "_program", *WATCHED},
    "_integrations": {"_session", "_program", *WATCHED},
    **{name: set() for name in BASE},
    "_model": {"_watch"},
    "_source": {"_watch"},
}


def imported(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and str(node.module).startswith("gradsan"):
            yield from (f"{node.module}.{alias.name}".split(".")[1] for alias in node.names)


def test_no_part_imports_one_above_it():
    wrong = set()
    for path in ROOT.rglob("*.py"):
        part = path.relative_to(ROOT).parts[0].removesuffix(".py")
        if part not in ("_cli", "__init__", "__main__", "lightning", "transformers"):
            allowed = {part, "__version__", *BASE, *MAY_IMPORT[part]}
            wrong |= {(part, path.name, other) for other in imported(path) if other not in allowed}
    assert wrong == set()


def module_name(path):
    return ".".join(["gradsan", *path.relative_to(ROOT).with_suffix("").parts]).removesuffix(".__init__")


def modules_imported(path, known):
    """Imports for type checking, and those inside functions, count too."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name in known)
        elif isinstance(node, ast.ImportFrom) and node.module in known:
            for alias in node.names:
                member = f"{node.module}.{alias.name}"
                yield member if member in known else node.module


def test_no_files_import_each_other_in_a_circle():
    paths = {module_name(path): path for path in ROOT.rglob("*.py")}
    del paths["gradsan"]  # it offers the public names, and holds the version
    graph = {name: set(modules_imported(path, {*paths, "gradsan"})) for name, path in paths.items()}
    order = list(graphlib.TopologicalSorter(graph).static_order())  # raises CycleError, with the circle
    assert set(order) >= set(paths)
