"""Names: looking them up, binding them, and the definitions and imports that give them values."""

from __future__ import annotations

import ast
import builtins
from typing import TYPE_CHECKING

from gradsan._static.flow import calls
from gradsan._static.flow.guards import ABSENT, ALWAYS, Value, arms
from gradsan._static.flow.machine import Machine
from gradsan._static.flow.values import (
    Call,
    Class,
    Definition,
    Frame,
    Function,
    Instance,
    Layer,
    Library,
    Map,
    Optimizer,
    Seq,
    Special,
    Tensor,
    Unknown,
    contents,
    given,
    is_constant,
)
from gradsan._static.graph import LEAF, OUTSIDE, Moment
from gradsan._static.pytorch import tensors

if TYPE_CHECKING:
    from gradsan._static.sources import Source
    from gradsan._static.tape import Binding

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
_METHOD_KINDS = ("staticmethod", "classmethod", "property", "cached_property", "contextmanager")
_TRANSPARENT_BASES = ("object", "ABC", "Generic", "Protocol", "Dataset", "IterableDataset", "NamedTuple", "Module")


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
    definitions = module.source.definitions()
    statement = definitions.get(name, ABSENT) if module.lazy else module.imports.get(name, ABSENT)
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
    if binding := note(m, at, target, "name", value, old):
        binding.scope = frame


def note(m: Machine, at: ast.AST, target: ast.AST, how: str, value: Value, old: Value = None) -> Binding | None:
    """Record that a value got a name, so that a finding can use it."""
    kind = type(value)
    if kind is Tensor or kind is Unknown:
        node = value.node
        if value.weight or value.alias or (kind is Unknown and value.role == "module"):
            m.tape.named.append((Moment(m, at), target, value))
        if node is None or node is OUTSIDE or node.kind is LEAF or value.members:
            return None
        nodes = [node]
    elif is_constant(value) or kind is Function or kind is Library:
        return None
    else:
        if kind in (Layer, Instance, Optimizer, Map, Seq):
            m.tape.named.append((Moment(m, at), target, value))
        held = (item.node for item in contents(value) if isinstance(item, Tensor) and not item.members)
        nodes = [node for node in held if node and node is not OUTSIDE and node.kind is not LEAF]
        if not nodes:
            return None
    binding = tensors.note_binding(m, at, target, how, nodes)
    if old is not None and old is not ABSENT and m.turns:
        for arm in arms(old):
            if type(arm) is Tensor and arm.weight and arm.node is arm.weight.node:
                binding.replaced = arm.weight
    return binding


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
        bound[node.name] = function(m, node, frame)
    elif isinstance(node, ast.ClassDef):
        bound[node.name] = made = _class(m, node, frame)
        for decorator in () if frame.lazy else node.decorator_list:  # such as one that fills a registry
            if type(applied := m.eval(decorator)) is Function:
                calls.call(m, applied, Call(decorator, [made], {}))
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


def function(m: Machine, node: Definition, frame: Frame, owner: Class | None = None) -> Value:
    made = Function(node, frame)
    made.owner = owner
    if frame.outer or m.turns:  # defaults may capture a variable's value of the moment
        made.defaults = {name: m.eval(value) for name, value in calls.defaults(node).items()}
    result: Value = made
    for decorator in reversed(getattr(node, "decorator_list", ())):
        result = _decorated(m, result, decorator)
    return result


def _decorated(m: Machine, value: Value, decorator: ast.expr) -> Value:
    applied = m.eval(decorator)
    if type(applied) is Function:
        wrapped = calls.call(m, applied, Call(decorator, [value], {}))
        return wrapped if type(wrapped) is Function else value
    if type(value) is not Function:
        return value
    named = decorator.func if isinstance(decorator, ast.Call) else decorator
    name = getattr(named, "attr", None) or getattr(named, "id", "")
    if type(applied) is Special and applied.kind == "grad-mode" and isinstance(applied.parts[0], bool):
        value.grad_mode = applied.parts[0]
    elif name in ("no_grad", "inference_mode", "enable_grad"):
        value.grad_mode = name == "enable_grad"
    elif name in _METHOD_KINDS:
        value.kind = name
    elif name in ("lru_cache", "cache"):
        value.cache = {}
    return value


def _class(m: Machine, node: ast.ClassDef, frame: Frame) -> Class:
    bases = [m.eval(base.value if isinstance(base, ast.Subscript) else base) for base in node.bases]
    made = Class(node, frame, bases)
    for base, written in zip(bases, node.bases, strict=True):
        if type(base) is not Class:
            name = base.name if type(base) is Library else ast.unparse(written)
            made.foreign.append(name)
            made.open |= not name.endswith(_TRANSPARENT_BASES) or name.endswith("LightningModule")
            made.is_module |= name.startswith("torch.nn.") or name.endswith(("Module", "PreTrainedModel"))
    marks = [ast.unparse(decorator).partition("(")[0] for decorator in node.decorator_list] + made.foreign
    made.record = any(mark.endswith(("dataclass", "NamedTuple")) for mark in marks)
    for statement in node.body:
        if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            if not any(getattr(mark, "attr", "") in ("setter", "deleter") for mark in statement.decorator_list):
                made.statements[statement.name] = statement
        elif isinstance(statement, ast.Assign | ast.AnnAssign):
            for target in statement.targets if isinstance(statement, ast.Assign) else [statement.target]:
                if isinstance(target, ast.Name):
                    made.statements[target.id] = statement
    return made


def class_member(m: Machine, lineage: list[Class], name: str) -> Value:
    """The first definition of the name among the classes, worked out when it is first needed."""
    for owner in lineage:
        if name not in owner.members and (statement := owner.statements.get(name)):
            owner.members[name] = ABSENT
            before = m.frame, m.guard, m.turns
            m.frame, m.guard, m.turns = owner.outer, ALWAYS, ()
            if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef):
                owner.members[name] = function(m, statement, owner.outer, owner)
            elif isinstance(statement, ast.ClassDef):
                owner.members[name] = _class(m, statement, owner.outer)
            elif isinstance(value := getattr(statement, "value", None), ast.Name) and value.id in owner.statements:
                owner.members[name] = class_member(m, [owner], value.id)
            elif value:
                owner.members[name] = m.eval(value)
            m.frame, m.guard, m.turns = before
        if owner.members.get(name, ABSENT) is not ABSENT:
            return owner.members[name]
    return ABSENT
