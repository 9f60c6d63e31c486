"""Names: looking them up, binding them, and the definitions and imports that give them values."""

from __future__ import annotations

import ast
import builtins

from gradsan._static.flow import definitions, naming
from gradsan._static.flow.frames import Class, Frame, Function
from gradsan._static.flow.guards import ABSENT, ALWAYS, Value
from gradsan._static.flow.machine import Machine
from gradsan._static.flow.values import Call, Library, Special, Unknown, given
from gradsan._static.sources import Source
from gradsan._static.syntax import imported_name

# What these mean in a fragment that lacks its imports.
_CUSTOMARY = {
    "torch": "torch",
    "nn": "torch.nn",
    "F": "torch.nn.functional",
    "optim": "torch.optim",
    "autograd": "torch.autograd",
    "Variable": "torch.autograd.Variable",
    "DataLoader": "torch.utils.data.DataLoader",
    "TensorDataset": "torch.utils.data.TensorDataset",
    "Categorical": "torch.distributions.Categorical",
    "Normal": "torch.distributions.Normal",
    "np": "numpy",
    "pl": "lightning",
    "tqdm": "tqdm.tqdm",
    "xrange": "builtins.range",
    **{name: name for name in ("math", "copy", "random", "time")},
}
# A module with more `import *` statements than this is a library's index, and costs too much to search.
_MOST_STARS = 16
# A name is followed through this many `import *` statements in a row, since modules may import each other.
_DEEPEST_STARS = 4


def lookup(m: Machine, frame: Frame, name: str) -> Value:
    """The value of a name. One that nothing defines is a builtin, a customary import, or else unknown."""
    while name not in frame.variables and frame.outer:
        frame = frame.outer
    value = frame.variables.get(name, ABSENT)
    if value is ABSENT:
        value = exported(m, frame, name)
    if value is ABSENT:
        if name in _CUSTOMARY or hasattr(builtins, name):
            value = Library(_CUSTOMARY.get(name, f"builtins.{name}"))
        else:
            value = given()
        frame.variables[name] = value
    return value


def exported(m: Machine, module: Frame, name: str, depth: int = 0) -> Value:
    """A module's name, worked out from the statement that binds it if the module is not being followed."""
    if name in module.variables or depth > _DEEPEST_STARS:
        return module.variables.get(name, ABSENT)
    defined = module.source.definitions()  # This also finds the module's `import *` statements.
    statement = defined.get(name, ABSENT) if module.lazy else module.imports.get(name, ABSENT)
    if statement is ABSENT:
        return _from_star_imports(m, module, name, depth)
    module.variables[name] = given()  # A definition that refers to itself sees this.
    before = m.frame, m.guard, m.turns
    m.go_to_top_level(module)
    if isinstance(statement, ast.Assign | ast.AnnAssign):
        if statement.value and _is_fixed(statement.value):
            module.variables[name] = m.eval(statement.value)
    elif statement is not None:
        define(m, statement, module, name)
    m.frame, m.guard, m.turns = before
    return module.variables[name]


def _from_star_imports(m: Machine, module: Frame, name: str, depth: int) -> Value:
    stars = module.source.star_imports
    if len(stars) > _MOST_STARS:
        return ABSENT
    for star in reversed(stars):
        origin = _module(m, module.source, star.module or "", star.level)
        frame = origin.parts[1] if type(origin) is Special else None
        if frame:
            value = exported(m, frame, name, depth + 1)
            if value is not ABSENT:
                return value
    return ABSENT


def _is_fixed(node: ast.expr) -> bool:
    """Whether a value is the same whatever the rest of its module has done by the time that it is used."""
    if isinstance(node, ast.Call):
        return ast.unparse(node.func).endswith(("namedtuple", "getLogger", "Loss", "device"))
    return isinstance(node, ast.Name | ast.Attribute | ast.Lambda) or type(getattr(node, "value", None)) in (int, float)


def store(m: Machine, target: ast.Name, value: Value, at: ast.AST) -> None:
    frame = m.frame
    if frame.shared:
        frame = frame.shared.get(target.id, frame)
    old = frame.variables.get(target.id, ABSENT)
    frame.variables[target.id] = value if frame.guard is m.guard else m.written(frame.guard, value, old)
    binding = naming.record_name(m, at, target, "name", value, old)
    if binding:
        binding.scope = frame


def share(m: Machine, node: ast.Global | ast.Nonlocal) -> None:
    """Follow a `global` or `nonlocal` statement."""
    frame = m.frame
    for name in node.names:
        home = frame.outer or frame
        while home.outer and (type(node) is ast.Global or name not in home.variables):
            home = home.outer
        frame.shared = (frame.shared or {}) | {name: home}


def define(m: Machine, node: ast.stmt, frame: Frame, only: str | None = None) -> None:
    """Follow a def, class or import statement. Of an import, `only` selects one name."""
    bound: dict[str, Value] = {}
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        bound[node.name] = definitions.define_function(m, node, frame)
    elif isinstance(node, ast.ClassDef):
        bound[node.name] = definitions.define_class(m, node, frame)
        if not frame.lazy:
            _run_class_decorators(m, node, bound[node.name])
    elif isinstance(node, ast.Import | ast.ImportFrom):
        if only is None and frame.outer is None and m.guard is ALWAYS:
            _postpone_import(node, frame)
        else:
            bound = _imported(m, node, frame, only)
    for name, value in bound.items():
        frame.variables[name] = m.written(frame.guard, value, frame.variables.get(name, ABSENT))


def _run_class_decorators(m: Machine, node: ast.ClassDef, made: Class) -> None:
    """They are run for their effects, such as filling a registry. The name still means the class itself."""
    for decorator in node.decorator_list:
        applied = m.eval(decorator)
        if type(applied) is Function:
            m.call(applied, Call(decorator, [made], {}))


def _postpone_import(node: ast.Import | ast.ImportFrom, frame: Frame) -> None:
    """Most imports have nothing to do with training, so a module is read only once a name from it is used."""
    for alias in node.names:
        name = imported_name(alias)
        frame.imports[name] = node
        frame.variables.pop(name, None)


def _imported(m: Machine, node: ast.Import | ast.ImportFrom, frame: Frame, only: str | None) -> dict[str, Value]:
    aliases = [alias for alias in node.names if alias.name != "*" and only in (None, imported_name(alias))]
    if isinstance(node, ast.ImportFrom):
        origin = _module(m, frame.source, node.module or "", node.level)
        return {imported_name(alias): member(m, origin, alias.name) for alias in aliases}
    bound = {}
    for alias in aliases:
        name = imported_name(alias)
        # `import a.b` binds the package `a`, and `import a.b as c` binds the module `a.b`.
        bound[name] = _module(m, frame.source, alias.name if alias.asname else name, 0)
    return bound


def _module(m: Machine, importer: Source, name: str, level: int) -> Value:
    path = m.project.locate(importer, name, level)
    return _opened(m, path) if path else Library("." * level + name)


def _opened(m: Machine, path: str) -> Value:
    """A module of the project. `path` is a package's folder, or a file."""
    source = m.project.module(path)
    if source and source.path not in m.modules:
        m.modules[source.path] = Frame(source, None, ALWAYS, None, None)
        m.modules[source.path].lazy = True
    return Special("module", path, m.modules[source.path] if source else None)


def member(m: Machine, module: Value, name: str) -> Value:
    """What a module has under this name: one of its own names, or a submodule."""
    if type(module) is Library:
        return Library(f"{module.name}.{name}")
    path, frame = module.parts
    inner = m.project.submodule(path, name)
    value = exported(m, frame, name) if frame else ABSENT
    if inner and (value is ABSENT or type(value) is Unknown):
        return _opened(m, inner)
    return m.known.setdefault((path, name), Unknown()) if value is ABSENT else value
