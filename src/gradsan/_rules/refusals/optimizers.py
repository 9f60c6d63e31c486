"""What an optimizer or a GradScaler refuses."""

from __future__ import annotations

import ast
from dataclasses import replace

from gradsan._findings import Place
from gradsan._kinds.optimizer_misuse import (
    HalfGradients,
    InTwoGroups,
    Lack,
    NoClosure,
    NoParameters,
    NothingToUnscale,
    NotParameters,
    ScalerOutOfOrder,
    WrongLayout,
)
from gradsan._kinds.refusals import Culprit
from gradsan._model.errors import Detail, Error
from gradsan._model.paths import Path
from gradsan._rules.refusals.call import RefusedCall


def _given(call: RefusedCall) -> ast.expr | None:
    """What the user's line passes to the optimizer as its parameters."""
    positional = call.node.args if call.is_direct and isinstance(call.node, ast.Call) else []
    return call.keyword("params") or next(iter(positional), None)


def no_parameters(call: RefusedCall) -> NoParameters:
    argument = _given(call)
    modules = _modules_in(argument)
    if len(modules) != 1:
        return NoParameters(raised=call.place, given=call.spelled(argument), lack=Lack.UNKNOWN)
    (module,) = modules
    lack, paths = _lack(call, module)
    holders = [_up_to_container(path) for path in paths]
    return NoParameters(
        raised=call.place,
        given=call.spelled(argument if lack is Lack.UNKNOWN else module),
        lack=lack,
        holders=list(dict.fromkeys(map(str, holders))),
        assigned=_assignment(call, holders[0]) if holders else None,
    )


def _modules_in(argument: ast.expr | None) -> list[ast.expr]:
    """`model` in `model.parameters()`."""
    members = [part for part in ast.walk(argument) if isinstance(part, ast.Attribute)] if argument else []
    return [member.value for member in members if member.attr in ("parameters", "named_parameters")]


def _lack(call: RefusedCall, module: ast.expr) -> tuple[Lack, list[Path]]:
    if call.spot is None or call.variables.value(module, call.spot.code) is None:
        return Lack.UNKNOWN, []
    held = call.inside(module)
    facts = {tensor: call.inspector.describe(tensor) for tensor in held}
    parameters = [tensor for tensor in held if facts[tensor].is_parameter]
    hidden = [tensor for tensor in parameters if call.heap.holders.is_hidden_from_module(tensor)]
    if len(hidden) < len(parameters):
        is_frozen = not any(facts[tensor].requires_grad for tensor in parameters)
        return Lack.FROZEN if is_frozen else Lack.UNKNOWN, []
    if hidden:
        return Lack.IN_PLAIN_CONTAINER, [held[tensor] for tensor in hidden]
    if tracked := [path for tensor, path in held.items() if facts[tensor].requires_grad]:
        return Lack.PLAIN_TENSORS, tracked
    return Lack.NO_TENSORS, []


def _up_to_container(path: Path) -> Path:
    """`model.layers` for `model.layers[0].weight`."""
    end = next((index for index, step in enumerate(path.steps) if step.kind in ("index", "key")), len(path.steps))
    return Path(path.steps[:end])


def _assignment(call: RefusedCall, holder: Path) -> Place | None:
    named = call.names.stored([holder], None)
    return named.place if named.store else None


def not_parameters(call: RefusedCall) -> NotParameters:
    return NotParameters(
        raised=call.place,
        given=call.spelled(_given(call)),
        is_tensor=bool(call.detail(Detail.NOT_ITERABLE)),
        item=call.detail(Detail.NOT_PARAMETER),
    )


def in_two_groups(call: RefusedCall) -> InTwoGroups:
    return InTwoGroups(raised=call.place)


def _refused_parameter(call: RefusedCall) -> Culprit:
    operand = call.operands.refused
    culprit = call.culprit(operand)
    return replace(culprit, name=call.names.leaf(operand.leaf)) if operand and operand.leaf else culprit


def _optimizer(call: RefusedCall) -> str | None:
    optimizer = call.operands.optimizer
    call.inspector.search(quick=True)
    return call.names.optimizer(optimizer)


def wrong_layout(call: RefusedCall) -> WrongLayout | None:
    optimizer = call.operands.optimizer
    if optimizer is None:
        return None
    is_sparse = call.error is Error.SPARSE_GRADIENT
    culprit = _refused_parameter(call)
    return WrongLayout(raised=call.place, culprit=culprit, optimizer=optimizer.class_name, is_sparse=is_sparse)


def half_gradients(call: RefusedCall) -> HalfGradients:
    return HalfGradients(raised=call.place, name=_refused_parameter(call).name)


def nothing_to_unscale(call: RefusedCall) -> NothingToUnscale:
    name = _optimizer(call)
    optimizer = call.operands.optimizer
    held = optimizer.leaves if optimizer else []
    last = next((run for run in reversed(call.timeline.passes) if run.fills_grad), None)
    reached = list(last.leaves or ()) if last else []
    missed = set(reached).isdisjoint(held)
    clearings = [leaf.cleared for leaf in held if leaf in reached and leaf.cleared is not None]
    is_applied = last is not None and last.is_applied
    return NothingToUnscale(
        raised=call.place,
        optimizer=name,
        held=call.names.leaves(held),
        is_frozen=optimizer is not None and not held,
        cleared=call.names.place(clearings[0].site) if clearings and not is_applied else None,
        reached=call.names.leaves(reached) if missed else (),
        backward=call.names.place(last.call.site) if last else None,
    )


def scaler_out_of_order(call: RefusedCall) -> ScalerOutOfOrder:
    return ScalerOutOfOrder(raised=call.place, error=call.error, optimizer=_optimizer(call))


def no_closure(call: RefusedCall) -> NoClosure:
    return NoClosure(raised=call.place, optimizer=_optimizer(call))
