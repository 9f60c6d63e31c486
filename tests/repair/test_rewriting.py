"""An edit changes what it names, and no other byte."""

import ast
import os
import textwrap

import pytest

from gradsan._repair.edit import Edit, quote
from gradsan._repair.layout import CannotRewrite
from gradsan._repair.project import Project
from gradsan._repair.rewrite import rewritten

PATH = os.path.realpath("/project/train.py")


def edited(source, change):
    """`change` is given an edit, and a function that finds the statement or expression with some text."""
    project = Project({PATH: source if isinstance(source, bytes) else source.encode()})
    nodes = [node for node in ast.walk(project.file(PATH).tree) if isinstance(node, ast.stmt | ast.expr)]

    def find(code, kind=ast.stmt):
        return next(node for node in nodes if isinstance(node, kind) and ast.unparse(node).split("\n")[0] == code)

    edit = Edit(project)
    change(edit, find)
    data = rewritten(edit)[PATH]
    return data if isinstance(source, bytes) else data.decode()


def move(edit, find):
    edit.remove(find("a = f(é)")).before(find("g(a)"), quote(find("a = f(é)")))


BEFORE = "# café\nx = [1,\n       2]\n\n# why\na = f( é )  # note\nfor i in x:\n    g(a)\n\n\n# end"
AFTER = "# café\nx = [1,\n       2]\n\nfor i in x:\n    # why\n    a = f( é )  # note\n    g(a)\n\n\n# end"


@pytest.mark.parametrize(
    "form",
    [
        lambda text: text.encode(),
        lambda text: (text + "\n").encode(),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n    ", "\n\t").encode(),
        lambda text: text.replace("\n    ", "\n  ").encode(),
        lambda text: text.encode("utf-8-sig"),
        lambda text: ("# coding: latin-1\n" + text).encode("latin-1"),
    ],
    ids=["no last newline", "plain", "crlf", "tabs", "two spaces", "bom", "latin-1"],
)
def test_a_moved_statement_takes_its_comments_and_the_file_keeps_its_form(form):
    assert edited(form(BEFORE), move) == form(AFTER)


def test_new_lines_take_the_line_ends_and_tabs_of_the_file():
    source = b"import torch\r\nfor i in x:\r\n\tw = w - 1  # step\r\n"
    after = edited(source, lambda edit, find: edit.without_gradients([find("w = w - 1")], "w -= 1"))
    assert after == b"import torch\r\nfor i in x:\r\n\twith torch.no_grad():\r\n\t\tw -= 1  # step\r\n"


def test_mixed_line_ends_stay_mixed():
    source = b"a = 1\r\nb = f(a)\nc = 3\r\n"
    after = edited(
        source, lambda edit, find: edit.replace(find("f(a)", ast.expr), quote(find("f(a)", ast.expr)) + ".x")
    )
    assert after == b"a = 1\r\nb = f(a).x\nc = 3\r\n"


@pytest.mark.parametrize(
    ("source", "part", "expected"),
    [
        ("y = a + b\n", "a + b", "y = (a + b).detach()\n"),
        ("y = (a + b) * 2\n", "a + b", "y = (a + b).detach() * 2\n"),
        ("y = ('é', -a)\n", "-a", "y = ('é', (-a).detach())\n"),
        ("y = (\n    a  # one\n    + b\n)\n", "a + b", "y = (\n    a  # one\n    + b\n).detach()\n"),
        ("if c:\n    y = f(\n        a,\n    )\n", "f(a)", "if c:\n    y = f(\n        a,\n    ).detach()\n"),
        ("y = (  # why\n    a\n)\n", "a", "y = (  # why\n    a\n).detach()\n"),
    ],
)
def test_parentheses_come_where_they_are_needed(source, part, expected):
    def change(edit, find):
        edit.replace(find(part, ast.expr), f"{quote(find(part, ast.expr))}.detach()")

    assert edited(source, change) == expected


@pytest.mark.parametrize(
    ("source", "value", "expected"),
    [
        ("f()\n", "True", "f(k=True)\n"),
        ("f(a, b)\n", "True", "f(a, b, k=True)\n"),
        ("f(a, k=False)\n", "True", "f(a, k=True)\n"),
        ("f(\n    a,\n    b,\n)\n", "True", "f(\n    a,\n    b,\n    k=True,\n)\n"),
        ("f(\n    a,  # one\n    b,  # two\n)\n", "True", "f(\n    a,  # one\n    b, k=True,  # two\n)\n"),
        ("f(t for t in a)\n", "True", "f((t for t in a), k=True)\n"),
        ("f(k=True)\n", None, "f()\n"),
        ("f(a, k=True, b=1)\n", None, "f(a, b=1)\n"),
        ("f(\n    a,\n    k=True,\n)\n", None, "f(\n    a,\n)\n"),
    ],
)
def test_keywords(source, value, expected):
    call = ast.unparse(ast.parse(source))
    assert edited(source, lambda edit, find: edit.keyword(find(call, ast.expr), "k", value)) == expected


def test_an_edit_that_would_lose_a_comment_is_not_made():
    with pytest.raises(CannotRewrite):
        edited("y = f(\n    a,  # why\n)\n", lambda edit, find: edit.replace(find("f(a)", ast.expr), "b"))


def test_statements_that_share_a_line_are_given_their_own():
    def change(edit, find):
        edit.after(find("b()"), "new()")

    assert edited("a(); b(); c()  # all\n", change) == "a()\nb()\nnew()\nc()  # all\n"
    assert edited("for i in x: b()\n", change) == "for i in x:\n    b()\n    new()\n"


def test_a_removed_statement_leaves_the_comments_above_it():
    assert (
        edited("a()\n\n# part two\nb()\nc()\n", lambda edit, find: edit.remove(find("b()")))
        == "a()\n\n# part two\nc()\n"
    )


def test_a_wrapped_statement_keeps_its_comment_once_and_its_strings():
    source = 'import torch as T\n\n# why\ny = f("""a\nb""")\n'
    after = edited(source, lambda edit, find: edit.without_gradients([find("y = f('a\\nb')")]))
    assert after == 'import torch as T\n\n# why\nwith T.no_grad():\n    y = f("""a\nb""")\n'


def test_an_import_goes_below_the_docstring_and_future_imports():
    source = textwrap.dedent('''\
        """Doc."""
        from __future__ import annotations

        import os
        y = a
        ''')
    after = edited(
        source, lambda edit, find: edit.replace(find("a", ast.expr), f"{edit.module(find('y = a'), 'copy')}.copy(a)")
    )
    assert after == source.replace("import os", "import copy\nimport os").replace("= a", "= copy.copy(a)")


def test_a_deleted_statement_takes_its_own_comment_and_the_blocks_that_it_leaves_empty():
    source = "a()\nif on:\n    with timer():\n        b()  # again\nc()  # stays\n"
    assert edited(source, lambda edit, find: edit.delete(find("b()"))) == "a()\nc()  # stays\n"


def test_a_test_that_calls_something_outlives_the_statement_under_it():
    assert edited("if ready():\n    b()\n", lambda edit, find: edit.delete(find("b()"))) == "if ready():\n    pass\n"


@pytest.mark.parametrize(
    ("imports", "name"),
    [("from torch import nn", "nn"), ("import torch.nn as layers", "layers"), ("import torch as th", "th.nn")],
)
def test_torch_nn_is_called_what_the_file_calls_it(imports, name):
    def change(edit, find):
        edit.after(find("a()"), f"{edit.nn(find('a()'))}.ModuleList()")

    assert edited(f"{imports}\na()\n", change) == f"{imports}\na()\n{name}.ModuleList()\n"
