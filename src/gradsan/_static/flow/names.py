"""Names: looking them up, binding them, and the definitions and imports that give them values."""

from __future__ import annotations

import ast
import builtins

from gradsan._static.flow import definitions, naming
from gradsan._static.flow.frames import Frame, Function
from gradsan._static.flow.guards import ABSENT, ALWAYS, Value
from gradsan._static.flow.machine import Machine
from gradsan._static.flow.values import Call, Library, Special, Unknown, given
from gradsan._static.sources import Source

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
_MOST_STARS = 16  # a module with more `import *` is a library's index, and costs too much to search


def lookup(m: Machine, frame: Frame, name: str) -> Value:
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
    if name in module.variables or depth > 4:
        return module.variables.get(name, ABSENT)
    defined = module.source.definitions()
    statement = defined.get(name, ABSENT) if module.lazy else module.imports.get(name, ABSENT)
    if statement is ABSENT:
        stars = module.source.star_imports
        for star in reversed(stars) if len(stars) <= _MOST_STARS else ():
            origin = _module(m, module.source, star.module or "", star.level)
            home = origin.parts[1] if type(origin) is Special else None
            if home and (value := exported(m, home, name, depth + 1)) is not ABSENT:
                return value
        return ABSENT
    module.variables[name] = given()  # what a definition that needs itself sees
    before = m.frame, m.guard, m.turns
    m.frame, m.guard, m.turns = module, ALWAYS, ()
    if isinstance(statement, ast.Assign | ast.AnnAssign):
        if statement.value and _is_fixed(statement.value):
            module.variables[name] = m.eval(statement.value)
    elif statement is not None:
        define(m, statement, module, name)
    m.frame, m.guard, m.turns = before
    return module.variables[name]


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
    if binding := naming.record_name(m, at, target, "name", value, old):
        binding.scope = frame


def share(m: Machine, node: ast.Global | ast.Nonlocal) -> None:
    frame = m.frame
    for name in node.names:
        home = frame.outer or frame
        while home.outer and (type(node) is ast.Global or name not in home.variables):
            home = home.outer
        frame.shared = (frame.shared or {}) | {name: home}


def define(m: Machine, node: ast.stmt, frame: Frame, only: str | None = None) -> None:
    """Follow a def, class or import statement."""
    bound: dict[str, Value] = {}
    if isinstance(node, ast.Import | ast.ImportFrom) and only is None and frame.outer is None and m.guard is ALWAYS:
        for name in (alias.asname or alias.name.partition(".")[0] for alias in node.names):
            frame.imports[name] = node
            frame.variables.pop(name, None)
        return
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        bound[node.name] = definitions.define_function(m, node, frame)
    elif isinstance(node, ast.ClassDef):
        bound[node.name] = made = definitions.define_class(m, node, frame)
        for decorator in () if frame.lazy else node.decorator_list:  # such as one that fills a registry
            if type(applied := m.eval(decorator)) is Function:
                m.call(applied, Call(decorator, [made], {}))
    elif isinstance(node, ast.Import):
        for alias in node.names:
            path = alias.name if alias.asname else alias.name.partition(".")[0]
            if only in (None, alias.asname or path):
                bound[alias.asname or path] = _module(m, frame.source, path, 0)
    elif isinstance(node, ast.ImportFrom):
        origin = _module(m, frame.source, node.module or "", node.level)
        for alias in node.names:
            if alias.name != "*" and only in (None, alias.asname or alias.name):
                bound[alias.asname or alias.name] = member(m, origin, alias.name)
    for name, value in bound.items():
        frame.variables[name] = m.written(frame.guard, value, frame.variables.get(name, ABSENT))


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
    if type(module) is Library:
        return Library(f"{module.name}.{name}")
    path, frame = module.parts
    inner = m.project.submodule(path, name)
    value = exported(m, frame, name) if frame else ABSENT
    if inner and (value is ABSENT or type(value) is Unknown):
        return _opened(m, inner)
    return m.known.setdefault((path, name), Unknown()) if value is ABSENT else value
