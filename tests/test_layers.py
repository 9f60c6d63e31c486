"""Imports follow the one-way flow of docs/architecture.md, and no files import each other in a circle."""

import ast
import graphlib
import re
from pathlib import Path

import forks

import gradsan
from gradsan._rules.catalogue import RULES

ROOT = Path(gradsan.__file__).parent
# Each part may import those of the layers before its own.
LAYERS = [
    {"_errors", "_words", "_findings", "_folding", "_deep", "_progress"},
    {"_model", "_ownership", "_reading"},
    {"_source", "_torch"},
    {"_engine", "_primitives", "_notebook"},
    {"_kinds", "_watch"},
    {"_rules", "_adapters", "_report", "_settings", "_program"},
    {"_session", "_static", "_inspect"},
    {"_api", "_repair", "_integrations"},
    {"_verify"},
    {"_cli", "__init__", "lightning", "transformers"},
    {"__main__"},
]
# These import neither torch nor any part that does.
WITHOUT_TORCH = {
    *LAYERS[0],
    *LAYERS[1],
    "_source",
    "_notebook",
    "_engine",
    "_kinds",
    "_rules",
    "_report",
    "_settings",
    "_static",
}
# A string of this many words in a row is a sentence.
SENTENCE = re.compile(r"[a-z]+ [a-z]+ [a-z]+")


def files_of(parts):
    return [path for path in sorted(ROOT.rglob("*.py")) if part_of(path) in parts]


def part_of(path):
    return path.relative_to(ROOT).parts[0].removesuffix(".py")


def tree_of(path):
    return ast.parse(path.read_text(encoding="utf-8"))


def imported_parts(path):
    for node in ast.walk(tree_of(path)):
        if isinstance(node, ast.ImportFrom) and str(node.module).startswith("gradsan"):
            yield from (f"{node.module}.{alias.name}".split(".")[1] for alias in node.names)


def imported_packages(path):
    for node in ast.walk(tree_of(path)):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield str(node.module).partition(".")[0]


def test_no_part_imports_one_beside_or_above_it():
    height = {part: number for number, layer in enumerate(LAYERS) for part in layer}
    wrong = set()
    for path in ROOT.rglob("*.py"):
        part = part_of(path)
        others = set(imported_parts(path)) - {part, "__version__"}
        wrong |= {(part, path.name, other) for other in others if height[other] >= height[part]}
    assert wrong == set()


def test_the_rules_and_what_they_build_on_import_no_torch():
    for path in files_of(WITHOUT_TORCH):
        assert "torch" not in set(imported_packages(path)), path
        assert set(imported_parts(path)) <= {*WITHOUT_TORCH, "__version__"}, path


def test_the_rules_load_where_there_is_no_torch(tmp_path):
    program = "import sys; sys.modules['torch'] = None; from gradsan._rules.catalogue import RULES; print(len(RULES))"
    done = forks.fresh("-c", program, cwd=tmp_path)
    assert done.out == f"{len(RULES)}\n", done.err


def test_the_rules_word_nothing():
    """The pictures are the exception, since their labels are part of a stored format."""
    sentences = set()
    for path in [*files_of({"_rules"}), *ROOT.glob("_static/rules/*.py")]:
        if "pictures" in path.parts:
            continue
        nodes = list(ast.walk(tree_of(path)))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        constants = [node.value for node in nodes if isinstance(node, ast.Constant) and node not in docstrings]
        sentences |= {(path.name, text) for text in constants if isinstance(text, str) and SENTENCE.search(text)}
    assert sentences == set()


def module_name(path):
    return ".".join(["gradsan", *path.relative_to(ROOT).with_suffix("").parts]).removesuffix(".__init__")


def modules_imported(path, known):
    """Imports for type checking, and those inside functions, count too."""
    for node in ast.walk(tree_of(path)):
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
