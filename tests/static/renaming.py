"""Give other names to all that a program names itself. Names that a library prescribes stay as they are."""

import ast
import builtins
import collections
import itertools
import random
import re

import numpy as np
import torch

# These mean something in PyTorch or in Python, and so might mislead a model that reads them.
MISLEADING_MEMBERS = """step backward detach model optimizer loss item sample fit scale prepare grad data device clone
    compute_loss training_step manual_backward exit""".split()  # noqa: SIM905
MISLEADING_VARIABLES = [
    *MISLEADING_MEMBERS,
    *"self forward apply zero_grad no_grad cache suppress Trainer Module Function BaseLoss".split(),  # noqa: SIM905
]
_LIBRARY_OBJECTS = [
    torch,
    torch.Tensor,
    torch.nn,
    torch.nn.functional,
    torch.nn.Linear(1, 1),
    torch.optim.SGD([torch.zeros(1)]),
    torch.autograd.Function,
    torch.distributions.Categorical(torch.ones(1)),
    np.ndarray,
    random,
    collections.deque,
    dict,
    set,
    str,
]
_LIBRARY_MEMBERS = {name for owner in _LIBRARY_OBJECTS for name in dir(owner)}
# Lightning and Transformers prescribe these, and need not be installed.
_FRAMEWORK_MEMBERS = re.compile(r"on_\w+|training_step|compute_loss|configure_optimizers|automatic_optimization")
# A fragment that lacks its imports has only these names to tell which library it means.
_CUSTOMARY = {"torch", "nn", "F", "np", "optim", "Variable", "Trainer", "Module", "Function"}
_FUNCTIONS = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_COMPREHENSIONS = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp


def renamed(files, seed=None):
    """The texts of a program's files, with meaningless names, or with misleading ones that a seed deals out."""
    trees = {name: ast.parse(text) for name, text in files.items()}
    renamer = _Renamer(trees, seed)
    return {name: ast.unparse(renamer.visit(tree)) + "\n" for name, tree in trees.items()}


def _bound_name(node):
    if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
        return node.id
    if isinstance(node, ast.arg):
        return node.arg
    if isinstance(node, ast.alias):
        return node.asname or node.name.partition(".")[0]
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.ExceptHandler):
        return node.name
    return None


def _own_nodes(scope):
    """The nodes of a scope, without the insides of the scopes within it."""
    for node in ast.iter_child_nodes(scope):
        yield node
        if not isinstance(node, _FUNCTIONS | _COMPREHENSIONS | ast.ClassDef):
            yield from _own_nodes(node)


def _bound_in(scope):
    nodes = list(_own_nodes(scope))
    shared = {name for node in nodes if isinstance(node, ast.Global | ast.Nonlocal) for name in node.names}
    return [name for name in dict.fromkeys(map(_bound_name, nodes)) if name and name not in shared]


def _is_prescribed(member):
    return member in _LIBRARY_MEMBERS or _FRAMEWORK_MEMBERS.fullmatch(member)


class _Renamer(ast.NodeTransformer):
    """Each scope gets names of its own, so two variables that merely shared a name no longer do, and others now do."""

    def __init__(self, trees, seed):
        self.shuffler = None if seed is None else random.Random(seed)
        self.numbers = itertools.count()
        self.own_packages = {name.removesuffix(".py").partition("/")[0] for name in trees}
        self.own_modules = {part for name in trees for part in name.removesuffix(".py").split("/")}
        nodes = [node for tree in trees.values() for node in ast.walk(tree)]
        self.kept = self._names_to_keep(nodes)

        members = [name for node in nodes if isinstance(node, ast.ClassDef) for name in _bound_in(node)]
        members += [node.attr for node in nodes if isinstance(node, ast.Attribute) and type(node.ctx) is ast.Store]
        free = [name for name in members if not _is_prescribed(name)]
        self.members = self._new_names(free, MISLEADING_MEMBERS, taken=members)

        # The files share one table of top-level names, so that what one imports from another still matches.
        top_level = [name for tree in trees.values() for name in _bound_in(tree)]
        defined = {*map(_bound_name, nodes), *_CUSTOMARY, *dir(builtins)}
        used = [node.id for node in nodes if isinstance(node, ast.Name)]
        undefined = [name for name in used if name not in defined]
        taken = {*dir(builtins), *_CUSTOMARY} if undefined else dir(builtins)
        self.top_level = self._new_names(top_level + undefined, MISLEADING_VARIABLES, taken)
        self.variables = self.top_level
        self.around_class = None  # In the body of a class, these are the variables that its methods see.

    def _names_to_keep(self, nodes):
        """The names that are also spelled where no renaming could follow them, such as in a string or a keyword."""
        kept = set(self.own_modules)
        for node in nodes:
            if isinstance(node, ast.keyword):
                kept.add(node.arg)
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                if re.fullmatch(r"[\w.-]+", node.value):
                    kept.update(node.value.lstrip("-").replace("-", "_").split("."))
            elif isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in self.own_modules:
                kept.add(node.attr)
            elif isinstance(node, ast.alias) and "." in node.name and not node.asname:
                kept.add(node.name.partition(".")[0])
        return kept

    def _new_names(self, names, misleading, taken):
        names = list(dict.fromkeys(names))
        table = {name: name for name in names if name in self.kept or name.startswith("__")}
        free = [name for name in names if name not in table]
        if self.shuffler:
            offered = [name for name in misleading if name not in taken and name not in table]
            self.shuffler.shuffle(offered)
            self.shuffler.shuffle(free)
            table.update(zip(free, offered, strict=False))
        return table | {name: f"v{next(self.numbers)}" for name in free if name not in table}

    def _variable(self, name):
        return self.variables.get(name, name)

    def _visit_within(self, scope, parts):
        """Visit the parts of a function or a comprehension, which see its own variables."""
        before = self.variables, self.around_class
        outer = self.around_class or self.variables
        own = _bound_in(scope)
        mentioned = {node.id for node in ast.walk(scope) if isinstance(node, ast.Name)}
        taken = {outer.get(name, name) for name in mentioned}
        self.variables = outer | self._new_names(own, MISLEADING_VARIABLES, taken)
        self.around_class = None
        for part in parts:
            self.visit(part)
        self.variables, self.around_class = before
        return scope

    def visit_FunctionDef(self, node):
        node.name = self._variable(node.name)
        for decorator in node.decorator_list:
            self.visit(decorator)
        if node.returns:
            self.visit(node.returns)
        return self.visit_Lambda(node)

    def visit_Lambda(self, node):
        parameters = [part for part in ast.iter_child_nodes(node.args) if isinstance(part, ast.arg)]
        annotations = [parameter.annotation for parameter in parameters]
        for outside in filter(None, [*node.args.defaults, *node.args.kw_defaults, *annotations]):
            self.visit(outside)
        body = node.body if isinstance(node.body, list) else [node.body]
        return self._visit_within(node, [*parameters, *body])

    def visit_ListComp(self, node):
        first, *others = node.generators
        results = [node.key, node.value] if isinstance(node, ast.DictComp) else [node.elt]
        self._visit_within(node, [first.target, *first.ifs, *others, *results])
        self.visit(first.iter)
        return node

    visit_SetComp = visit_DictComp = visit_GeneratorExp = visit_ListComp

    def visit_ClassDef(self, node):
        node.name = self._variable(node.name)
        for outside in [*node.bases, *node.decorator_list]:
            self.visit(outside)
        before = self.variables, self.around_class
        self.around_class = self.around_class or self.variables
        self.variables = self.variables | {name: self.members.get(name, name) for name in _bound_in(node)}
        for statement in node.body:
            self.visit(statement)
        self.variables, self.around_class = before
        return node

    def visit_Name(self, node):
        node.id = self._variable(node.id)
        return node

    def visit_arg(self, node):
        node.arg = self._variable(node.arg)
        return node

    def visit_Attribute(self, node):
        node.attr = self.members.get(node.attr, node.attr)
        return self.generic_visit(node)

    def visit_Global(self, node):
        node.names = [self._variable(name) for name in node.names]
        return node

    visit_Nonlocal = visit_Global

    def visit_ExceptHandler(self, node):
        node.name = self._variable(node.name)
        return self.generic_visit(node)

    def visit_alias(self, node):
        if node.name != "*" and (node.asname or "." not in node.name):
            node.asname = self._variable(node.asname or node.name)
        return node

    def visit_ImportFrom(self, node):
        self.generic_visit(node)
        if node.level or node.module.partition(".")[0] in self.own_packages:
            for alias in node.names:
                alias.name = self.top_level.get(alias.name, alias.name)
        return node
