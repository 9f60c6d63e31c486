"""Optimizers, updates written by hand, and the gradients that they use and clear."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator

from gradsan._static.flow.frames import Function
from gradsan._static.flow.guards import ABSENT, Phi, Value, arms, contradict, together
from gradsan._static.flow.machine import Machine
from gradsan._static.flow.values import Call, Map, Optimizer, Partial, Seq, Tensor, Unknown, contents, is_non_leaf
from gradsan._static.graph import Weight, Write
from gradsan._static.moments import Moment
from gradsan._static.tape import Alias, NonLeaf, Uncleared

# Groups, lists and alternatives of parameters nest far less deeply than this, but a list may contain itself.
_DEEPEST_GROUPS = 12


def weights_of(tensor: Tensor) -> list[Weight]:
    return [member.weight for member in tensor.represented() if member.weight]


def optimizer(m: Machine, call: Call) -> Optimizer:
    made = Optimizer(weights=[], possible=[], complete=True, made=Moment(m, call.at))
    _collect(m, made, call.get(0, "params", Unknown()))
    m.tape.optimizers.append(made)
    return made


def _collect(m: Machine, made: Optimizer, value: Value, certain: bool = True, depth: int = 0) -> None:
    """Give the optimizer the weights in this value. They are not `certain` if they depend on a condition."""
    m.count_values(1)
    if depth > _DEEPEST_GROUPS:
        made.complete = False
    elif type(value) is Phi:
        for arm in (value.yes, value.no):
            _collect(m, made, arm, certain=False, depth=depth + 1)
    elif type(value) is Seq:
        for item in value.items:
            _collect(m, made, item, certain, depth + 1)
    elif type(value) is Map:
        _collect(m, made, value.entries.get("params", Unknown()), certain, depth + 1)
    elif isinstance(value, Tensor) and weights_of(value):
        _add_weights(m, made, weights_of(value), certain)
    elif type(value) is Tensor and value.node and is_non_leaf(value):
        if not value.retains and m.catching is None:
            m.tape.non_leaves.append(NonLeaf("optimizer", made.made, value.node, None))
    elif value is not ABSENT and type(value) is not str:
        made.complete = False


def _add_weights(m: Machine, made: Optimizer, weights: list[Weight], certain: bool) -> None:
    m.count_values(len(weights))
    if certain:
        made.weights += weights
    else:
        made.possible += weights
    for weight in weights:
        if made not in weight.optimizers:
            weight.optimizers += (made,)


def optimizer_method(m: Machine, made: Optimizer, name: str, call: Call) -> Value:
    if name == "step":
        return step(m, made, call)
    if name == "zero_grad":
        clear(m, made.weights + made.possible if made.complete else None)
    elif name == "add_param_group":
        _collect(m, made, call.get(0, "param_group"))
    return Unknown(None)


def step(m: Machine, made: Value, call: Call) -> Value:
    """The step of an optimizer, which may be an unknown one."""
    result = None
    closure = call.get(0, "closure")
    if type(closure) in (Function, Partial):
        result = m.call(closure, Call(call.at, [], {}))
    write = Write(m, call.at, "step", None)
    m.tape.updates.append(write)
    if type(made) is not Optimizer:
        m.tape.unseen_update = True
        return Unknown() if result is None else result
    made.steps.append(write)
    for weight in made.weights:
        if weight.pending:
            weight.storage.writes.append(write)
            _applied(m, weight, write)
    return result


def _applied(m: Machine, weight: Weight, write: Write) -> None:
    """An update uses the weight's gradient. It is a fault if that still holds what an earlier update used."""
    first, added = weight.applied, weight.pending
    if first and added and added.time > first.time and together(first.guard, write.guard):
        m.tape.uncleared.append(Uncleared(weight, first, added, write))
    weight.applied = write


def clear(m: Machine, weights: Iterable[Weight] | None) -> None:
    """Forget the gradients of these weights. Where it is not known which are cleared, None forgets them all."""
    if weights is None:
        weights = list(m.tape.holding)
    for weight in weights:
        weight.pending = None
        weight.applied = None
        m.tape.holding.discard(weight)


def changed(m: Machine, tensor: Tensor, write: Write, replaces: bool = False) -> None:
    """Record a write in place, which may be an update by hand, or the clearing of a gradient.

    One that `replaces` the old values may be meant to use the sum of all gradients, as dual averaging does.
    """
    if tensor.storage.gradient_of is not None:
        clear(m, tensor.storage.gradient_of or None)
        return
    updated = False
    for member in tensor.represented():
        member.storage.writes.append(write)
        weight = member.storage.weight
        if weight:
            updated = True
            if weight.pending and weight.wanted and not weight.optimizers:
                write.by_gradient = True
                if not replaces:
                    _applied(m, weight, write)
    if updated and m.tape.passes:
        m.tape.updates.append(write)


def compared(m: Machine, at: ast.AST, first: Value, second: Value) -> None:
    """A difference is taken. It is a fault if one side was set aside, uncopied, before the other was updated."""
    if type(first) is not Tensor or type(second) is not Tensor or not (first.alias or second.alias):
        return
    left = first.represented()[0].storage
    right = second.represented()[0].storage
    taken = min((side.alias for side in (first, second) if side.alias), key=lambda moment: moment.time)
    if left is right and left.weight:
        write = _update_since(left.weight, taken)
        if write:
            m.tape.aliases.append(Alias(taken, write, Moment(m, at), "compared"))


def restored(m: Machine, at: ast.AST, value: Value, into: Value) -> None:
    """A state_dict is loaded `into` a module, or saved if that is None. It is a fault if it was meant as a copy."""
    for item in contents(value):
        if type(item) is not Map or not item.snapshot:
            continue
        taken, module = item.snapshot
        loaded_back = module is into
        # One that is taken before the loop, and saved again and again, is meant to follow the weights.
        saved_later = into is None and bool(taken.turns) and not _is_same_path(m, taken)
        if not (loaded_back or saved_later):
            continue
        for weight in _weights_in_snapshot(item):
            write = _update_since(weight, taken)
            if write:
                m.tape.aliases.append(Alias(taken, write, Moment(m, at), "saved" if into is None else "loaded"))
                return


def _weights_in_snapshot(snapshot: Map) -> Iterator[Weight]:
    held = (arm for entry in snapshot.entries.values() for arm in arms(entry) if isinstance(arm, Tensor))
    for tensor in held:
        for member in tensor.represented():
            if member.storage.weight:
                yield member.storage.weight


def _is_same_path(m: Machine, moment: Moment) -> bool:
    """Whether the interpreter is still in the moment's iteration, and under the same conditions."""
    return moment.turns[-1] in m.turns and moment.guard is m.guard


def _update_since(weight: Weight, taken: Moment) -> Write | None:
    writes = weight.storage.writes
    if any(write.how == "replaced" for write in writes):
        return None  # `weight.data = ...` moves the weight to other memory.
    for write in writes:
        is_update = write.how == "step" or write.by_gradient
        if is_update and write.time > taken.time and not contradict(write.guard.facts, taken.guard.facts):
            return write
    return None
