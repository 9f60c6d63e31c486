"""The private names of torch's stay in `_torch`, so that a new release of torch has one place to break."""

import ast
import re
from pathlib import Path

import forks
import pytest

import gradsan

ROOT = Path(gradsan.__file__).parent
ALLOWED = "_torch/"
# Syntax does not tell an object's type, so a private attribute counts as torch's unless it is known to be another's.
OTHER_OWNERS = {"self", "cls", "super()", "sys", "os", "atexit", "threading"}
OF_NAMED_TUPLES = {"_fields", "_asdict", "_replace"}
OF_PYTEST = {"_excinfo"}
OF_MULTIPROCESSING = {"_bootstrap"}
LOOKUPS = {"getattr", "hasattr", "setattr", "delattr", "getattr_static", "attrgetter", "methodcaller"}
PRIVATE = re.compile(r"_(?!_)\w+")
TORCH_PATH = re.compile(r"(torch|_C)(\.\w+)+")


def is_private(dotted):
    return any(PRIVATE.fullmatch(part) for part in dotted.split("."))


def defined_in(tree):
    """The attributes that the file's own classes have."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self" and isinstance(node.ctx, ast.Store):
            yield node.attr
        elif isinstance(node, ast.ClassDef):
            for member in node.body:
                if isinstance(member, ast.FunctionDef):
                    yield member.name
                elif isinstance(member, ast.AnnAssign):
                    yield ast.unparse(member.target)


def attributes_used(node):
    """The attributes that the node reads or writes, with a dot or through a string."""
    if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in OTHER_OWNERS:
        return [node.attr]
    if isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] in LOOKUPS:
        return [given.value for given in node.args[:2] if isinstance(given, ast.Constant)]
    return []


def paths_named(node):
    """The dotted paths that the node imports, or spells in a string."""
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        return [f"{node.module}.{alias.name}" for alias in node.names]
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        return [node.value]
    return []


def private_names(source):
    tree = ast.parse(source)
    known = {*defined_in(tree), *OF_NAMED_TUPLES, *OF_PYTEST, *OF_MULTIPROCESSING}
    found = set()
    for node in ast.walk(tree):
        found.update(name for name in attributes_used(node) if name not in known)
        found.update(path for path in paths_named(node) if TORCH_PATH.fullmatch(path))
    return set(filter(is_private, found))


def test_no_other_file_uses_a_private_name():
    found = set()
    for path in ROOT.rglob("*.py"):
        file = path.relative_to(ROOT).as_posix()
        if not file.startswith(ALLOWED):
            found |= {(file, name) for name in private_names(path.read_text("utf-8"))}
    assert found == set()


@pytest.mark.parametrize(
    ("source", "names"),
    [
        ("tensor._version", {"_version"}),
        ("self.tensor._base", {"_base"}),
        ("carrier._backward_hooks = {}", {"_backward_hooks"}),
        ("getattr(node, '_saved_self', None)", {"_saved_self"}),
        ("operator.methodcaller('_sequence_nr')", {"_sequence_nr"}),
        ("import torch._dynamo", {"torch._dynamo"}),
        ("from torch.utils import _pytree", {"torch.utils._pytree"}),
        ("sys.modules.get('torch.jit._builtins')", {"torch.jit._builtins"}),
        ("sys._getframe(), self._count, kind._fields, torch.__version__", set()),
        ("class Ours:\n    def _same(self, other): return other._same", set()),
    ],
)
def test_what_counts_as_a_private_name(source, names):
    assert private_names(source) == names


WITHOUT_THE_WATCHERS_NAMES = """
import sys, torch, gradsan
del torch._C._get_function_stack_at, torch._C._storage_address, torch._C._functions.AccumulateGrad
del torch.autograd._get_sequence_nr, torch._C._autograd.SavedTensor

class Double(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: 2 * x)
    backward = staticmethod(lambda ctx, gradient: 2 * gradient)

x = torch.ones(3, requires_grad=True)
for doubled in gradsan.keep(2 * x), gradsan.linearize(Double.apply, x):
    doubled.sum().backward()
    doubled.sum().backward()
print(x.grad.tolist(), "gradsan._watch" in sys.modules)
"""


def test_the_primitives_need_none_of_the_watchers_names(tmp_path):
    done = forks.fresh("-c", WITHOUT_THE_WATCHERS_NAMES, cwd=tmp_path)
    assert done.out == "[8.0, 8.0, 8.0] False\n", done.err
