"""Writes that autograd forbids."""

from __future__ import annotations

import ast
from dataclasses import replace

from gradsan._kinds.forbidden_write import (
    BaseWritten,
    Origin,
    OutArgument,
    ParameterAssigned,
    Resized,
    SavedDetached,
    ViewDetached,
    ViewWritten,
)
from gradsan._kinds.refusals import Culprit
from gradsan._model.errors import Detail
from gradsan._model.events import Op
from gradsan._model.operands import Operand
from gradsan._model.operations.values import REFILLS, SPLITS
from gradsan._rules.refusals.call import RefusedCall, RefusedPass
from gradsan._source import syntax

# The Function by which torch gives a module its full backward hook.
_HOOK_FUNCTION = "BackwardHookFunction"
_ONLY_IN_PLACE = REFILLS | {"copy", "set", "fill_diagonal"}


def view_written(call: RefusedCall) -> ViewWritten:
    target = _target(call)
    given = call.operands.given or call.operands.held
    view = call.value(target) or next((operand for operand in given if operand.base is not None), None)
    origin = _origin(call)
    culprit = _view(call, view, target, origin)
    base = view.base if view else None
    return ViewWritten(
        raised=call.place,
        culprit=culprit,
        origin=origin,
        function=_function(call, culprit),
        base=_name_of_base(call, base),
        rewritten=out_of_place(call),
        layer=call.operands.layer,
        by_option=call.keyword("inplace") is not None,
        base_is_leaf=base is not None and base.leaf is not None,
        base_is_read_later=base is not None and _is_read_later(call, base),
    )


def base_written(call: RefusedCall) -> BaseWritten:
    view = call.only(lambda operand: operand.base is not None and _last_change(call, operand) is not None)
    view = view or call.only(lambda operand: operand.base is not None)
    origin = _origin(call)
    culprit = _view(call, view, None, origin)
    write = _last_change(call, view) if view else None
    leaf = view.base.leaf if view and view.base else None
    update = leaf.update if leaf and write is None else None
    change = write or update
    return BaseWritten(
        raised=call.place,
        culprit=culprit,
        origin=origin,
        function=_function(call, culprit),
        base=_name_of_base(call, view.base if view else None),
        written=call.names.place(change.site) if change else None,
        by_update=update is not None,
    )


def _origin(call: RefusedCall) -> Origin:
    if call.detail(Detail.VIEW_OF_SEVERAL):
        return Origin.SPLIT
    if function := call.detail(Detail.VIEW_OF_FUNCTION):
        return Origin.BACKWARD_HOOK if function == _HOOK_FUNCTION else Origin.FUNCTION
    return Origin.INFERENCE_MODE if call.detail(Detail.VIEW_OF_INFERENCE_MODE) else Origin.NO_GRAD


def _view(call: RefusedCall, view: Operand | None, expression: ast.AST | None, origin: Origin) -> Culprit:
    if view is not None and origin in (Origin.FUNCTION, Origin.BACKWARD_HOOK):
        view = replace(view, maker=None)  # torch makes this view itself, after the last operation of `forward`
    return call.culprit(view, expression)


def _function(call: RefusedCall, culprit: Culprit) -> str:
    """Torch's message knows `chunk` as a split, and a loop over a tensor as `unbind`."""
    return call.detail(Detail.VIEW_OF_FUNCTION) or (culprit.maker if culprit.maker in SPLITS else None) or ""


def _name_of_base(call: RefusedCall, base: Operand | None) -> str | None:
    return call.culprit(base).name if base is not None and call.is_held(base) else None


def _last_change(call: RefusedCall, view: Operand) -> Op | None:
    """The last watched write into the view's memory since it was made."""
    tensor = call.inspector.tensor_of(view)
    address = None if tensor is None else call.inspector.address(tensor)
    if address is None or view.maker is None:
        return None
    writes = (write.op for write in reversed(call.timeline.writes) if write.address == address)
    return next((op for op in writes if op.position > view.maker.position), None)


def _target(call: RefusedCall) -> ast.expr | None:
    """What the user's own line writes into."""
    node = call.node if call.is_direct else None
    if isinstance(node, ast.AugAssign):
        node = node.target
        if not isinstance(node, ast.Subscript):
            return node
    if isinstance(node, ast.Subscript):
        return node.value if call.value(node) is None else node
    method = node.func if isinstance(node, ast.Call) else None
    if not isinstance(method, ast.Attribute) or not method.attr.endswith("_"):
        return None
    is_method = not isinstance(method.value, ast.Name | ast.Attribute) or call.value(method.value) is not None
    return method.value if is_method else None


def out_of_place(call: RefusedCall) -> str | None:
    """The write, as code that makes a new tensor and gives it the same name."""
    node, target = call.node, _target(call)
    if isinstance(node, ast.AugAssign) and target is node.target and not isinstance(target, ast.Subscript):
        return f"{syntax.text(node.target)} = {syntax.text(ast.BinOp(node.target, node.op, node.value))}"
    if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)) or target is None:
        return None
    method = node.func.attr.removesuffix("_")
    if method in _ONLY_IN_PLACE:
        return None
    fresh = syntax.text(ast.Call(ast.Attribute(target, method), node.args, node.keywords))
    if not (isinstance(call.statement, ast.Expr) and call.statement.value is node):
        return fresh
    return f"{syntax.text(target)} = {fresh}" if isinstance(target, ast.Name | ast.Attribute) else fresh


def _is_read_later(call: RefusedCall, base: Operand) -> bool:
    """Whether a later line of the same function reads a name that holds the base."""
    tensor = call.inspector.tensor_of(base)
    chain = call.source.local_chain(call.spot) if call.spot else []
    if tensor is None or call.spot is None or not chain:
        return False
    last_line = call.spot.end_line or call.spot.line
    reads = (node for node in syntax.own_nodes(chain[0]) if isinstance(node, ast.Name | ast.Attribute))
    later = (node for node in reads if node.lineno > last_line and isinstance(node.ctx, ast.Load))
    return any(call.variables.tensor(node, call.spot.code) == tensor for node in later)


def view_detached(call: RefusedCall) -> ViewDetached:
    view = call.only(lambda operand: operand.base is not None)
    return ViewDetached(raised=call.place, culprit=call.culprit(view, call.receiver("detach_")))


def saved_detached(call: RefusedPass) -> SavedDetached:
    in_graph = set(map(call.view.seen_origin, call.graph.inner))
    candidates = [op for op in call.timeline.ops if op.name == "detach_" and in_graph.intersection(op.inputs)]
    sites = {op.site for op in candidates}
    if len(sites) != 1:
        return SavedDetached(raised=call.place, name=None, detached=None)
    (site,) = sites
    method = getattr(call.names.own_node(site), "func", None)
    name = call.spelled(method.value) if isinstance(method, ast.Attribute) and method.attr == "detach_" else None
    return SavedDetached(raised=call.place, name=name, detached=call.names.place(site))


def resized(call: RefusedCall) -> Resized:
    tensor = next(iter(call.operands.given), None)
    return Resized(raised=call.place, culprit=call.culprit(tensor, call.receiver("resize_", "resize_as_")))


def out_argument(call: RefusedCall) -> OutArgument:
    tracked = next(iter(call.among(lambda operand: operand.requires_grad)), None)
    return OutArgument(raised=call.place, culprit=call.culprit(tracked), function=call.detail(Detail.OUT_FUNCTION))


def parameter_assigned(call: RefusedCall) -> ParameterAssigned:
    target = call.node.target if isinstance(call.node, ast.AugAssign) else call.node
    target = target if call.is_direct and isinstance(target, ast.Attribute) else None
    old, new = call.value(target), call.operands.refused
    value = call.inspector.tensor_of(new) if new and new.has_graph else None
    leaves = [] if value is None else call.inspector.leaves_of(call.inspector.graph_of([value])).values()
    sources = [leaf for leaf in leaves if old is None or leaf is not old.leaf]
    return ParameterAssigned(
        raised=call.place,
        target=call.spelled(target),
        sources=tuple(call.names.leaves(sources)),
        has_sources=bool(sources) and old is not None,
        changes_shape=old is not None and new is not None and old.shape != new.shape,
    )
