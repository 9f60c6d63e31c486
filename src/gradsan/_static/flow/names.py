"""Names: looking them up, binding them, and the definitions and imports that give them values."""

from __future__ import annotations

import ast
import builtins

from gradsan._source.syntax import NamedFunction
from gradsan._static.flow import definitions, naming
from gradsan._static.flow.frames import Class, Frame, Function
from gradsan._static.flow.guards import ABSENT, ALWAYS, Value, arms
from gradsan._static.flow.interpreter import Interpreter
from gradsan._static.flow.values import Call, Library, Special, Unknown, external, is_special
from gradsan._static.sources import SourceFile
from gradsan._static.syntax import dotted_parts, imported_name

# What these mean in a fragment that lacks its imports.
_CUSTOMARY = {
    "torch": "torch",
    "nn": "torch.nn",
    "F": "torch.nn.functional",
    "optim": "torch.optim",
    "autograd": "torch.autograd",
    "Variable": "torch.autograd.Variable",
    "Function": "torch.autograd.Function",
    "Module": "torch.nn.Module",
    "Dataset": "torch.utils.data.Dataset",
    "DataLoader": "torch.utils.data.DataLoader",
    "TensorDataset": "torch.utils.data.TensorDataset",
    "Categorical": "torch.distributions.Categorical",
    "Normal": "torch.distributions.Normal",
    "np": "numpy",
    "pl": "lightning",
    "LightningModule": "lightning.LightningModule",
    "Trainer": "transformers.Trainer",
    "PreTrainedModel": "transformers.PreTrainedModel",
    "NamedTuple": "typing.NamedTuple",
    "dataclass": "dataclasses.dataclass",
    "lru_cache": "functools.lru_cache",
    "cached_property": "functools.cached_property",
    "contextmanager": "contextlib.contextmanager",
    "tqdm": "tqdm.tqdm",
    "xrange": "builtins.range",
    **{name: name for name in ("math", "copy", "random", "time", "sys", "functools", "dataclasses", "contextlib")},
}
# What these give has no state that matters to a graph.
_MAKE_FIXED_VALUES = ("collections.namedtuple", "logging.getLogger", "torch.device")
# A module with more `import *` statements than this is a library's index, and costs too much to search.
_MOST_STARS = 16
# A name is followed through this many `import *` statements in a row, since modules may import each other.
_DEEPEST_STARS = 4


def lookup(interp: Interpreter, frame: Frame, name: str) -> Value:
    """The value of a name. One that nothing defines is a builtin, a customary import, or else unknown."""
    frame = _home(frame, name)
    value = exported(interp, frame, name)
    if value is ABSENT:
        value = _undefined(name)
        frame.variables[name] = value
    return value


def _home(frame: Frame, name: str) -> Frame:
    """The nearest frame that has the name, or else the module's."""
    while name not in frame.variables and frame.outer:
        frame = frame.outer
    return frame


def _undefined(name: str) -> Value:
    if name in _CUSTOMARY or hasattr(builtins, name):
        return Library(_CUSTOMARY.get(name, f"builtins.{name}"))
    return external()


def library_name(interp: Interpreter, node: ast.AST) -> str:
    """The dotted name of what an expression such as `nn.Module` means. It is empty unless that is a library's.

    The expression is not evaluated, so this may be asked of code that is not being followed.
    """
    parts = dotted_parts(node)
    if not parts:
        return ""
    name, *attributes = parts
    value = exported(interp, _home(interp.frame, name), name)
    if value is ABSENT:
        value = _undefined(name)
    # An import under a condition is one of several alternatives, of which it is taken to be the one that is meant.
    value = next(filter(_is_imported, arms(value)), None)
    for attribute in attributes:
        if not _is_imported(value):
            return ""
        value = member(interp, value, attribute)
    return value.name if type(value) is Library else ""


def _is_imported(value: Value) -> bool:
    return type(value) is Library or is_special(value, "module")


def exported(interp: Interpreter, module: Frame, name: str, depth: int = 0) -> Value:
    """A module's name, worked out from the statement that binds it if the module is not being followed."""
    if name in module.variables or depth > _DEEPEST_STARS:
        return module.variables.get(name, ABSENT)
    defined = module.source.definitions()  # This also finds the module's `import *` statements.
    statement = defined.get(name, ABSENT) if module.lazy else module.imports.get(name, ABSENT)
    if statement is ABSENT:
        return _from_star_imports(interp, module, name, depth)
    module.variables[name] = external()  # A definition that refers to itself sees this.
    before = interp.frame, interp.guard, interp.iterations
    interp.go_to_top_level(module)
    if isinstance(statement, ast.Assign | ast.AnnAssign):
        if statement.value and _is_fixed(interp, statement.value):
            module.variables[name] = interp.eval(statement.value)
    elif statement is not None:
        define(interp, statement, module, name)
    interp.frame, interp.guard, interp.iterations = before
    return module.variables[name]


def _from_star_imports(interp: Interpreter, module: Frame, name: str, depth: int) -> Value:
    stars = module.source.star_imports
    if len(stars) > _MOST_STARS:
        return ABSENT
    for star in reversed(stars):
        origin = _module(interp, module.source, star.module or "", star.level)
        frame = origin.parts[1] if type(origin) is Special else None
        if frame:
            value = exported(interp, frame, name, depth + 1)
            if value is not ABSENT:
                return value
    return ABSENT


def _is_fixed(interp: Interpreter, node: ast.expr) -> bool:
    """Whether a value is the same whatever the rest of its module has done by the time that it is used."""
    if isinstance(node, ast.Call):
        callee = library_name(interp, node.func)
        return callee in _MAKE_FIXED_VALUES or (callee.startswith("torch.nn.") and callee.endswith("Loss"))
    return isinstance(node, ast.Name | ast.Attribute | ast.Lambda) or type(getattr(node, "value", None)) in (int, float)


def store(interp: Interpreter, target: ast.Name, value: Value, at: ast.AST) -> None:
    frame = interp.frame
    if frame.shared:
        frame = frame.shared.get(target.id, frame)
    old = frame.variables.get(target.id, ABSENT)
    frame.variables[target.id] = value if frame.guard is interp.guard else interp.after_write(frame.guard, value, old)
    naming.record_name(interp, at, target, "name", value, old)


def share(interp: Interpreter, node: ast.Global | ast.Nonlocal) -> None:
    """Follow a `global` or `nonlocal` statement."""
    frame = interp.frame
    for name in node.names:
        home = frame.outer or frame
        while home.outer and (type(node) is ast.Global or name not in home.variables):
            home = home.outer
        frame.shared = (frame.shared or {}) | {name: home}


def define(interp: Interpreter, node: ast.stmt, frame: Frame, only: str | None = None) -> None:
    """Follow a def, class or import statement. Of an import, `only` selects one name."""
    bound: dict[str, Value] = {}
    if isinstance(node, NamedFunction):
        bound[node.name] = definitions.define_function(interp, node, frame)
    elif isinstance(node, ast.ClassDef):
        bound[node.name] = definitions.define_class(interp, node, frame)
        if not frame.lazy:
            _run_class_decorators(interp, node, bound[node.name])
    elif isinstance(node, ast.Import | ast.ImportFrom):
        if only is None and frame.outer is None and interp.guard is ALWAYS:
            _postpone_import(node, frame)
        else:
            bound = _imported(interp, node, frame, only)
    for name, value in bound.items():
        frame.variables[name] = interp.after_write(frame.guard, value, frame.variables.get(name, ABSENT))


def _run_class_decorators(interp: Interpreter, node: ast.ClassDef, made: Class) -> None:
    """They are run for their effects, such as filling a registry. The name still means the class itself."""
    for decorator in node.decorator_list:
        applied = interp.eval(decorator)
        if type(applied) is Function:
            interp.call(applied, Call(decorator, [made], {}))


def _postpone_import(node: ast.Import | ast.ImportFrom, frame: Frame) -> None:
    """Most imports have nothing to do with training, so a module is read only once a name from it is used."""
    for alias in node.names:
        name = imported_name(alias)
        frame.imports[name] = node
        frame.variables.pop(name, None)


def _imported(
    interp: Interpreter, node: ast.Import | ast.ImportFrom, frame: Frame, only: str | None
) -> dict[str, Value]:
    aliases = [alias for alias in node.names if alias.name != "*" and only in (None, imported_name(alias))]
    if isinstance(node, ast.ImportFrom):
        origin = _module(interp, frame.source, node.module or "", node.level)
        return {imported_name(alias): member(interp, origin, alias.name) for alias in aliases}
    bound = {}
    for alias in aliases:
        name = imported_name(alias)
        # `import a.b` binds the package `a`, and `import a.b as c` binds the module `a.b`.
        bound[name] = _module(interp, frame.source, alias.name if alias.asname else name, 0)
    return bound


def _module(interp: Interpreter, importer: SourceFile, name: str, level: int) -> Value:
    path = interp.project.locate(importer, name, level)
    return _opened(interp, path) if path else Library("." * level + name)


def _opened(interp: Interpreter, path: str) -> Value:
    """A module of the project. `path` is a package's folder, or a file."""
    source = interp.project.module(path)
    if source and source.path not in interp.modules:
        interp.modules[source.path] = Frame(source, None, ALWAYS, None, None)
        interp.modules[source.path].lazy = True
    return Special("module", path, interp.modules[source.path] if source else None)


def member(interp: Interpreter, module: Value, name: str) -> Value:
    """What a module has under this name: one of its own names, or a submodule."""
    if type(module) is Library:
        return Library(f"{module.name}.{name}")
    path, frame = module.parts
    inner = interp.project.submodule(path, name)
    value = exported(interp, frame, name) if frame else ABSENT
    if inner and (value is ABSENT or type(value) is Unknown):
        return _opened(interp, inner)
    return interp.memo.setdefault((path, name), Unknown()) if value is ABSENT else value
