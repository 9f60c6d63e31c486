"""Operations on tensors: what they add to the graph, and what they write in place."""

from __future__ import annotations

import ast

from gradsan._model.operations.saving import PRODUCTS, SAVES, SAVES_INPUT, SAVES_RESULT, SAVES_SECOND
from gradsan._model.operations.values import FIRST_ONLY, RESHAPES, SPLITS, VIEWS
from gradsan._static.flow import conditions, naming
from gradsan._static.flow.guards import Condition, Phi, Value, resolved
from gradsan._static.flow.interpreter import Interpreter
from gradsan._static.flow.values import Call, Map, Seq, Special, Tensor, Unknown
from gradsan._static.graph import CUT, LEAF, NO, OP, OUTSIDE, VIEW, YES, InPlaceWrite, Node, Storage, Weight
from gradsan._static.moments import Moment
from gradsan._static.pytorch import updates

_VIEW_LIKE = VIEWS | RESHAPES | SPLITS | {"index", "part"}
# No operation of torch's takes tensors in lists that are nested deeper than this, and a list may contain itself.
_DEEPEST_OPERANDS = 4


def operands(interp: Interpreter, values: list[Value], at: ast.AST, depth: int = 0) -> list[Node]:
    """The histories of the tensors among the values, and in their lists."""
    nodes = []
    for value in values:
        kind = type(value)
        if kind is Tensor or kind is Unknown:
            if value.node:
                nodes.append(value.node)
        elif kind is Phi:
            value = resolved(value, interp.guard.facts)
            nodes += operands(interp, [interp.merged(value, at) if type(value) is Phi else value], at, depth)
        elif (kind is Seq or kind is Map) and depth < _DEEPEST_OPERANDS:
            items = value.items if kind is Seq else list(value.entries.values())
            interp.count_values(len(items))
            nodes += operands(interp, items, at, depth + 1)
        elif kind is Special and value.kind in ("pieces", "distribution"):
            nodes += operands(interp, list(value.parts), at, depth)
    return nodes


def build(interp: Interpreter, at: ast.AST, op: str, inputs: list[Node], saves: bool) -> Node | None:
    """The history of a differentiable operation's result."""
    requires_grad = NO
    traced = False  # Some input has a history that is known.
    for source in inputs:
        if source.requires_grad > requires_grad:
            requires_grad = source.requires_grad
        if source is not OUTSIDE:
            traced = True
    if not traced:
        return OUTSIDE if inputs and interp.grad is not False else None
    grad = interp.grad
    if grad is False and requires_grad:
        # Under no_grad, using a computed tensor cuts a graph, but using only weights just keeps them fixed.
        built = any(source.requires_grad == YES and source.kind is not LEAF for source in inputs)
        node = Node(interp, at, CUT, "no_grad" if built else "frozen", inputs, NO)
        node.cause = interp.grad_cause
        return node
    node = Node(interp, at, VIEW if op in _VIEW_LIKE else OP, op, inputs, requires_grad)
    if saves:
        node.saves = True
    if isinstance(grad, bool):
        return node
    cond, on_if_true = grad
    return interp.choice(cond, node, None, at) if on_if_true else interp.choice(cond, None, node, at)


def cut(interp: Interpreter, at: ast.AST, op: str, values: list[Value]) -> Node | None:
    """The history of a result that has the values of its inputs and none of their graph."""
    inputs = [node for node in operands(interp, values, at) if node is not OUTSIDE]
    return Node(interp, at, CUT, op, inputs, NO) if inputs else None


def apply(interp: Interpreter, at: ast.AST, op: str, values: list[Value], saves: bool | None = None) -> Tensor:
    """The result of a differentiable operation. Unless `saves` is given, the tables of operations tell whether it
    saves values.
    """
    first = values[0] if values else None
    inputs = operands(interp, values[:1] if op in FIRST_ONLY else values, at)
    node = build(interp, at, op, inputs, op in SAVES if saves is None else saves)
    result = Tensor(node)
    result.made_under = interp.guard
    if type(first) is Tensor and (op in VIEWS or op in SPLITS):
        result.sharing(first)
    elif node and node.saves and node.requires_grad:
        node.saved = _saved(op, values, result)
    return result


def _saved(op: str, values: list[Value], result: Tensor) -> tuple[Storage, ...]:
    """The memory that the operation is known to keep for backward."""
    if op in SAVES_RESULT:
        return (result.storage,)
    kept = []
    if op in SAVES_INPUT and _requires_grad(values[0]):
        kept.append(values[0])
    if op in SAVES_SECOND and _requires_grad(values[0]):
        kept += values[1:2]
    if op in PRODUCTS and len(values) > 1:
        left, right = values[:2]
        if _requires_grad(right):
            kept.append(left)
        if _requires_grad(left):
            kept.append(right)
    return tuple(value.storage for value in kept if type(value) is Tensor)


def _requires_grad(value: Value) -> bool:
    return isinstance(value, Tensor) and value.node is not None and value.node.requires_grad == YES


def part(interp: Interpreter, at: ast.AST, whole: Tensor) -> Unknown:
    """An item or attribute of something that may be a tensor, or may hold several."""
    node = whole.node
    if node is None or node is OUTSIDE:
        return Unknown(node)
    return Unknown(Node(interp, at, VIEW, "part", [node], node.requires_grad))


def indexed(interp: Interpreter, at: ast.AST, tensor: Tensor, index: Value) -> Tensor:
    result = Tensor(build(interp, at, "index", [tensor.node], saves=False) if tensor.node else None)
    parts = index.items if type(index) is Seq and index.kind == "tuple" else [index]
    return result.sharing(tensor) if all(map(_is_basic_index, parts)) else result


def _is_basic_index(index: Value) -> bool:
    """Whether indexing by this gives a view. Indexing by a tensor or a list makes a copy."""
    is_counter = type(index) is Unknown and index.loop_index is not None
    return index is None or type(index) in (int, Special) or is_counter


def leaf(interp: Interpreter, at: ast.AST, tensor: Tensor) -> Tensor:
    """Make a new tensor a leaf that requires grad."""
    tensor.weight = Weight(interp, at, tensor.storage)
    tensor.weight.origin = tensor.node if tensor.node and not tensor.node.requires_grad else None
    tensor.node = tensor.weight.node
    return tensor


def created(interp: Interpreter, call: Call, tensor: Tensor, wanted: Value) -> Tensor:
    """A new tensor, with the `requires_grad` that it was given."""
    tensor.made_under = interp.guard
    if wanted is not False and wanted is not None:
        truth = conditions.truth(interp, wanted, call.at)
        if truth is True:
            leaf(interp, call.at, tensor)
        elif truth is not False:
            tensor.node = OUTSIDE
    return tensor


def set_requires_grad(interp: Interpreter, at: ast.AST, tensor: Tensor, wanted: Value) -> None:
    truth = conditions.truth(interp, wanted, at)
    for member in tensor.members:
        set_requires_grad(interp, at, member, wanted)
    if tensor.members:
        tensor.node = group(interp, at, list(tensor.members)).node
        return
    old = tensor.node
    if tensor.weight is None:
        if truth is False or (old and old.requires_grad == YES):
            return
        if old and old.requires_grad and old is not OUTSIDE:  # It may have had a graph already, which it then keeps.
            tensor.node = Node(interp, at, VIEW, "part", [old, Weight(interp, at, Storage()).node], YES)
            tensor.retains = True
            return
        leaf(interp, at, tensor)
    assert tensor.weight
    node: Node | None = tensor.weight.node
    if truth is False:
        node = None
    elif truth is not True:
        node = interp.choice(Condition(at), node, None, at)
    tensor.node = old
    interp.rewrite(tensor, node, at)


def group(interp: Interpreter, at: ast.AST, members: list[Tensor]) -> Tensor:
    """One tensor that stands for each of several parameters."""
    if len(members) == 1:
        return members[0]
    nodes = [member.node for member in members if member.node]
    result = Tensor(
        Node(interp, at, VIEW, "group", nodes, max(node.requires_grad for node in nodes)) if nodes else None
    )
    result.members = tuple(members)
    return result


def write(
    interp: Interpreter, at: ast.AST, target: ast.AST | None, tensor: Tensor, op: str, values: list[Value]
) -> Tensor:
    """Change a tensor in place."""
    how = "data" if tensor.untracked else "in-place"
    updates.record_write(interp, tensor, InPlaceWrite(interp, at, how, target), replaces=op == "copy")
    if interp.grad is False or tensor.weight or tensor.members:
        return tensor
    inputs = operands(interp, [tensor, *values], at)
    node = build(interp, at, op, inputs, op in SAVES)
    if node and node is not OUTSIDE:
        if op in SAVES_RESULT and node.saves:
            node.saved = (tensor.storage,)
        if target is not None and values:
            naming.record_binding(interp, at, target, "item", [node])
        elif tensor.node:
            node.bindings = tensor.node.bindings
    interp.rewrite(tensor, node, at)
    return tensor


def detached(interp: Interpreter, at: ast.AST, op: str, tensor: Tensor) -> Tensor:
    """The tensor's memory without its graph, as `detach()`, `.data` and `state_dict()` give it."""
    result = Tensor(cut(interp, at, op, [tensor])).sharing(tensor)
    result.untracked |= op == "data"
    if tensor.members:
        result.members = tuple(Tensor(None).sharing(member) for member in tensor.members)
    if tensor.weight or tensor.members:
        result.alias = Moment(interp, at)
    return result


def make_parameter(interp: Interpreter, at: ast.AST, tensor: Tensor) -> Tensor:
    tensor.parameter = True
    return leaf(interp, at, tensor)
