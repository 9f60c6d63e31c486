"""Where a Python value goes once it is made, as far as the source shows. No tape can see that.

The value is followed through variables, attributes, containers, arguments and results, in the order of the lines.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence

from gradsan._model.operations.queries import METADATA
from gradsan._model.paths import instance_name
from gradsan._model.sites import Site, Spot
from gradsan._source.files import Source
from gradsan._source.stores import stores_in
from gradsan._source.syntax import FUNCTIONS, last_word, own_nodes

# The places within an object at which the value is. Each is a series of keys, and the empty one is the object itself.
Parts = frozenset[tuple[object, ...]]
_NOTHING: Parts = frozenset()
_WHOLE: Parts = frozenset({()})
_ANY_KEY = object()
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.GeneratorExp, ast.DictComp)
_COMPREHENSION_FRAMES = ("<listcomp>", "<setcomp>", "<genexpr>", "<dictcomp>")
_KEEP_ITEMS = ("list", "tuple", "sorted", "reversed", "values")
_DESCRIBE = METADATA | {"len", "str", "repr", "format", "print", "bool", "isinstance"}
# Each level of an expression takes a few frames of ours, in a program that may be deep in its own stack.
_DEEPEST = 40


class Spread:
    """Of the value that the innermost of the user's lines computes at `site`; with `in_tuple`, of one of its items.

    With `computed`, whatever is computed from the value counts as the value too.
    """

    def __init__(self, source: Source, site: Site, *, computed: bool, in_tuple: bool = False) -> None:
        self._source = source
        self._site = site
        self._computed = computed
        self._seeds: dict[ast.AST, Parts] = {}
        self._found: dict[ast.AST, Parts] = {}
        self._shared: dict[str, Parts] = {}  # the variables that other functions see, and attributes as `.name`
        self._variables: dict[str, Parts] = self._shared  # of the scope that is being followed
        self._followed: set[object] = set()
        self._handed_to_library: set[Spot] = set()  # the calls of libraries to which a callback returns the value
        self._depth = 0
        self._follow_outwards(_within(_ANY_KEY, _WHOLE) if in_tuple else _WHOLE)

    def is_used_at(self, site: Site) -> bool:
        """Whether the value is an operand of what the user's innermost line does there."""
        spots = _own(site)
        if spots and spots[0] in self._handed_to_library:
            return True
        call = None
        for spot in reversed(spots):
            chain = self._source.local_chain(spot)
            if chain and spot.code.co_name not in _COMPREHENSION_FRAMES:
                self._enter(chain[0], self._arguments(call, spot, chain[0]))
            call = self._source.node(spot)
        operands = [operand for operand in _operands(call) if self._found.get(operand)] if call else []
        if self._computed or not operands:
            return bool(operands)
        # A variable that the function compares with None may well hold something else here.
        tested = _compared_with_none(self._source.local_chain(spots[0])[0])
        return any(operand in self._seeds or ast.unparse(operand) not in tested for operand in operands)

    # Functions

    def _follow_outwards(self, parts: Parts) -> None:
        through_library = False
        followed = None
        for spot in self._site.spots:
            if spot.library:
                through_library = followed is not None
                continue
            chain = self._source.local_chain(spot)
            here = self._source.node(spot)
            if not chain or here is None:
                return
            if chain[0] is followed:
                continue  # a comprehension has a frame of its own
            if through_library and () in parts:
                self._handed_to_library.add(spot)
            followed, through_library = chain[0], False
            self._seeds[here] = parts
            self._followed.add((followed, frozenset()))
            statements = _statements(followed)
            start = next((at for at, one in enumerate(statements) if here in _own_expressions(one)), 0)
            parts = self._follow(followed, statements[start:], {})

    def _enter(self, scope: ast.AST, arguments: dict[str, Parts]) -> None:
        key = scope, frozenset(arguments.items())
        if key not in self._followed and (arguments or any(self._shared.values())):
            self._followed.add(key)
            self._follow(scope, _statements(scope), arguments)

    def _arguments(self, call: ast.AST | None, callee: Spot, scope: ast.AST) -> dict[str, Parts]:
        """The parameters to which the call passes the value."""
        if not isinstance(call, ast.Call) or not isinstance(scope, FUNCTIONS):
            return {}
        names = [parameter.arg for parameter in (*scope.args.posonlyargs, *scope.args.args)]
        decorators = map(last_word, getattr(scope, "decorator_list", ()))
        if instance_name(callee.code) is not None and "staticmethod" not in decorators:
            names = names[1:]
        given = dict(zip(names, call.args, strict=False))
        given.update({keyword.arg: keyword.value for keyword in call.keywords if keyword.arg})
        return {name: parts for name, argument in given.items() if (parts := self._found.get(argument))}

    def _follow(self, scope: ast.AST, statements: list[ast.stmt], arguments: dict[str, Parts]) -> Parts:
        """Returns where the value is in the function's result."""
        self._variables = self._shared
        if isinstance(scope, FUNCTIONS):
            parameters = [node.arg for node in ast.walk(scope.args) if isinstance(node, ast.arg)]
            self._variables = dict.fromkeys(parameters, _NOTHING) | arguments
        if isinstance(scope, ast.Lambda):
            return self._value(scope.body)
        # A number may pass a branch by. Where a None must be shown to arrive, any branch may have replaced it.
        skippable = _skippable(statements, scope) if self._computed else set()
        result = _NOTHING
        for statement in statements:
            result |= self._run(statement, is_certain=statement not in skippable)
        return result

    # Statements

    def _run(self, statement: ast.stmt, is_certain: bool) -> Parts:
        match statement:
            case ast.Assign(targets=targets, value=value):
                parts = self._value(value)
                for target in targets:
                    self._assign(target, parts, is_certain)
            case ast.AnnAssign(target=target, value=ast.expr() as value):
                self._assign(target, self._value(value), is_certain)
            case ast.AugAssign(target=target, value=value):
                self._assign(target, self._result(self._value(target) | self._value(value)), is_certain=False)
            case ast.For(target=target, iter=iterable):
                self._assign(target, self._item(self._value(iterable), _ANY_KEY), is_certain)
            case ast.Return(value=ast.expr() as value):
                return self._value(value)
            case ast.Expr(value=ast.Yield(value=ast.expr() as value)):
                return self._value(value)
            case ast.Expr(value=ast.Call() as call):
                self._call_for_effect(call)
            case _:
                for expression in _expressions(statement):
                    self._value(expression)
        return _NOTHING

    def _assign(self, target: ast.expr, parts: Parts, is_certain: bool) -> None:
        match target:
            case ast.Name(id=name):
                self._variables[name] = parts if is_certain else parts | self._variable(name)
            case ast.Attribute(attr=name):
                self._shared[f".{name}"] = parts | self._shared.get(f".{name}", _NOTHING)
            case ast.Subscript(value=holder, slice=key):
                self._add(holder, _within(_key(key), parts))
            case ast.Tuple(elts=elements) | ast.List(elts=elements):
                for position, element in enumerate(elements):
                    self._assign(element, self._item(parts, position), is_certain)

    def _call_for_effect(self, call: ast.Call) -> None:
        """A method that is given a number, and whose result is dropped, may have stored it in its object."""
        self._value(call)
        given = _union([self._found.get(argument, _NOTHING) for argument in _arguments_of(call)])
        store = next(stores_in([call]), None)
        if store is not None and store.target is not None:
            self._add(store.target, given if last_word(call.func) in ("extend", "update") else _within(_ANY_KEY, given))
        elif isinstance(call.func, ast.Attribute) and last_word(call.func.value) != "self":
            self._add(call.func.value, self._result(given))

    def _add(self, holder: ast.expr, parts: Parts) -> None:
        """Others may hold the same container, and most often call it by the same name."""
        if not parts:
            return
        self._assign(holder, parts, is_certain=False)
        if isinstance(holder, ast.Name):
            self._shared[holder.id] = parts | self._shared.get(holder.id, _NOTHING)

    # Expressions

    def _value(self, node: ast.expr) -> Parts:
        self._depth += 1
        parts = self._evaluate(node) if self._depth < _DEEPEST else _NOTHING
        self._depth -= 1
        parts |= self._seeds.get(node, _NOTHING)
        self._found[node] = parts | self._found.get(node, _NOTHING)
        return parts

    def _evaluate(self, node: ast.expr) -> Parts:
        match node:
            case ast.Name(id=name):
                return self._variable(name)
            case ast.Attribute(value=holder, attr=name):
                held = self._item(self._value(holder), name)
                return _NOTHING if name in METADATA else held | self._shared.get(f".{name}", _NOTHING)
            case ast.Subscript(value=holder, slice=key):
                self._value(key)
                parts = self._value(holder)
                return parts if isinstance(key, ast.Slice) else self._item(parts, _key(key))
            case ast.Tuple(elts=elements) | ast.List(elts=elements):
                return _union([_within(position, self._value(one)) for position, one in enumerate(elements)])
            case ast.Dict(keys=keys, values=values):
                return _union([_within(_key(key), self._value(one)) for key, one in zip(keys, values, strict=True)])
            case ast.IfExp(test=test, body=body, orelse=other):
                self._value(test)
                either = self._value(body) | self._value(other)
                return either if self._computed else _NOTHING
            case ast.NamedExpr(target=target, value=value):
                self._assign(target, parts := self._value(value), is_certain=True)
                return parts
            case ast.Starred(value=value):
                return self._value(value)
            case ast.Call():
                return self._call(node)
        if isinstance(node, _COMPREHENSIONS):
            return self._comprehension(node)
        operands = _union([self._value(operand) for operand in _expressions(node)])
        return self._result(operands) if isinstance(node, ast.BinOp | ast.UnaryOp | ast.BoolOp) else _NOTHING

    def _comprehension(self, node: ast.ListComp | ast.SetComp | ast.GeneratorExp | ast.DictComp) -> Parts:
        for clause in node.generators:
            self._assign(clause.target, self._item(self._value(clause.iter), _ANY_KEY), is_certain=True)
        parts = self._value(node.value if isinstance(node, ast.DictComp) else node.elt)
        may_drop_none = not self._computed and any(clause.ifs for clause in node.generators)
        return _NOTHING if may_drop_none else _within(_ANY_KEY, parts)

    def _call(self, call: ast.Call) -> Parts:
        name = last_word(call.func)
        receiver = self._value(call.func.value) if isinstance(call.func, ast.Attribute) else _NOTHING
        positional = [self._value(argument) for argument in call.args]
        by_keyword = [_within(keyword.arg or _ANY_KEY, self._value(keyword.value)) for keyword in call.keywords]
        given = _union([receiver, *positional])
        if name in _DESCRIBE:
            return _NOTHING
        if name in _KEEP_ITEMS:
            return _within(_ANY_KEY, self._item(given, _ANY_KEY))
        if name == "zip":
            columns = [_within(position, self._item(one, _ANY_KEY)) for position, one in enumerate(positional)]
            return _within(_ANY_KEY, _union(columns))
        if name in ("enumerate", "items"):
            return _within(_ANY_KEY, _within(1, self._item(given, _ANY_KEY)))
        # A record, such as `Output(loss=loss, accuracy=accuracy)`, keeps its keywords apart.
        return self._result(given) | _union(by_keyword)

    def _variable(self, name: str) -> Parts:
        return self._variables.get(name, self._shared.get(name, _NOTHING))

    def _result(self, operands: Parts) -> Parts:
        return _WHOLE if operands and self._computed else _NOTHING

    def _item(self, parts: Parts, key: object) -> Parts:
        inner = frozenset(part[1:] for part in parts if part and (key is _ANY_KEY or part[0] in (key, _ANY_KEY)))
        return inner | self._result(parts & _WHOLE)


def _compared_with_none(scope: ast.AST) -> set[str]:
    found = set()
    for node in own_nodes(scope):
        match node:
            case ast.Compare(left=left, comparators=[ast.Constant(value=None)]):
                found.add(ast.unparse(left))
    return found


def _own(site: Site) -> list[Spot]:
    return [spot for spot in site.spots if not spot.library]


def _within(key: object, parts: Parts) -> Parts:
    return frozenset((key, *part) for part in parts)


def _union(several: Sequence[Parts]) -> Parts:
    return _NOTHING.union(*several)


def _key(node: ast.expr | None) -> object:
    return node.value if isinstance(node, ast.Constant) else _ANY_KEY


def _statements(scope: ast.AST) -> list[ast.stmt]:
    found = [node for node in own_nodes(scope) if isinstance(node, ast.stmt)]
    return sorted(found, key=lambda statement: (statement.lineno, statement.col_offset))


def _skippable(statements: list[ast.stmt], scope: ast.AST) -> set[ast.AST]:
    """What lies in a branch, other than one that the first statement is in."""
    found: set[ast.AST] = set()
    for branch in own_nodes(scope):
        if isinstance(branch, ast.If):
            for arm in (branch.body, branch.orelse):
                inside = {node for statement in arm for node in ast.walk(statement)}
                if inside.isdisjoint(statements[:1]):
                    found |= inside
    return found


def _expressions(node: ast.AST) -> list[ast.expr]:
    """The expressions directly within it."""
    if isinstance(node, ast.With):
        return [item.context_expr for item in node.items]
    return [child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)]


def _own_expressions(statement: ast.stmt) -> Iterator[ast.AST]:
    """The statement and its expressions, less those of the statements within it."""
    yield statement
    for expression in _expressions(statement):
        yield from ast.walk(expression)


def _arguments_of(call: ast.Call) -> list[ast.expr]:
    return [*call.args, *(keyword.value for keyword in call.keywords)]


def _operands(node: ast.AST) -> list[ast.expr]:
    if not isinstance(node, ast.Call):
        return _expressions(node)
    receiver = [node.func.value] if isinstance(node.func, ast.Attribute) else []
    return [*receiver, *_arguments_of(node)]
