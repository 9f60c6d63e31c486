"""The questions about syntax that the watcher and `fix` share."""

import ast
import warnings

import forks
import pytest

from gradsan._findings import Place
from gradsan._repair.project import Project
from gradsan._source import syntax

PROGRAM = """\
@cached(size)
def total(rows):
    return [row.sum() for row in load(rows)]
"""


def kinds(chain):
    return " ".join(type(node).__name__ for node in chain)


@pytest.mark.parametrize(
    ("start", "end", "expected"),
    [
        ((1, 8), (1, 12), "Module FunctionDef Call Name"),
        ((3, 33), (3, 43), "Module FunctionDef Return ListComp comprehension Call"),
        ((9, 0), (9, 1), "Module"),
    ],
)
def test_the_chain_around_a_stretch(start, end, expected):
    assert list(map(kinds, syntax.chains_around(syntax.parse(PROGRAM), start, end))) == [expected]


def test_the_chain_around_a_line_ends_at_a_statement():
    assert kinds(syntax.chain_around_line(syntax.parse(PROGRAM), 3)) == "Module FunctionDef Return"


def test_a_repair_finds_code_inside_an_f_string(tmp_path):
    path = str(tmp_path.resolve() / "train.py")
    project = Project({path: b'print(f"loss {loss.item()} of {total}")\n'})
    assert syntax.text(project.at(Place(path, 1, 15, 1, 26))) == "loss.item()"


def test_parsing_is_quiet_and_leaves_the_filters_as_they_were():
    with warnings.catch_warnings(action="error"):
        before = list(warnings.filters)
        assert isinstance(syntax.parse(r"pattern = '\d'"), ast.Module)
        with pytest.raises(SyntaxError):
            syntax.parse("def")
        assert warnings.filters == before


def test_bytes_are_counted_as_characters():
    assert syntax.characters_before("größe = x", len("größe = ".encode())) == len("größe = ")


def test_the_model_of_source_does_not_import_torch(tmp_path):
    program = "import sys, gradsan._source.files, gradsan._source.stores; print('torch' in sys.modules)"
    assert forks.fresh("-c", program, cwd=tmp_path).out == "False\n"
