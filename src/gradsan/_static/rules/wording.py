"""From moments and nodes to the places, names and remarks of a finding."""

from __future__ import annotations

import ast
import bisect
from collections.abc import Iterable, Sequence

from gradsan._findings import Event, Place
from gradsan._static.flow.frames import Frame
from gradsan._static.flow.guards import Value
from gradsan._static.flow.values import Layer, Tensor, Unknown, contents, is_module, is_module_container
from gradsan._static.graph import BackwardCall, Binding, Node, Weight, reachable
from gradsan._static.moments import LoopExecution, Moment
from gradsan._static.pytorch import modules
from gradsan._static.record import ExecutionRecord
from gradsan._words import quoted

# A longer expression would not read as a name in a sentence.
_LONGEST_NAME = 48
# The statement that makes a node ends soon after it, so only this many of the next bindings are searched.
_BINDINGS_SEARCHED = 50


def place(moment: Moment, node: ast.AST | None = None) -> Place:
    """Where the moment is, or where a syntax node of its file is. For an assignment of several lines, that is its
    target.
    """
    node = node or moment.at
    if isinstance(node, ast.Assign | ast.AnnAssign) and node.value and node.end_lineno != node.lineno:
        node = node.targets[0] if isinstance(node, ast.Assign) else node.target
    return moment.frame.source.place(node)


def line(target: Place, beside: Place) -> str:
    """How a sentence about `beside` refers to another place."""
    words = f"line {target.line}"
    if target.cell is not None and target.cell != beside.cell:
        words += f" of cell {target.cell}"
    if target.file != beside.file:
        words += f" of {target.file}"
    return words


def text(node: ast.AST | None) -> str | None:
    """An expression as a name that the user could type, if it is short enough to be one."""
    if node is None:
        return None
    written = node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ast.unparse(node)
    return written if len(written) <= _LONGEST_NAME else None


def binding_name(binding: Binding) -> str | None:
    """The name that a binding gives. An item goes by the name of its container, unless its key is a text."""
    target = binding.target
    while isinstance(target, ast.Subscript) and not isinstance(getattr(target.slice, "value", None), str):
        target = target.value
    while isinstance(target, ast.Call) and isinstance(target.func, ast.Attribute) and binding.how == "item":
        target = target.func.value  # This is a chain of operations in place.
    return text(target)


def name_of(node: Node) -> str | None:
    """The first name that a value had."""
    names = (binding_name(binding) for binding in node.bindings)
    return next(filter(None, names), None)


def subject(name: str | None, otherwise: str = "a tensor") -> str:
    return f"`{name}`" if name else otherwise


def distinct(names: Iterable[str | None]) -> tuple[str, ...]:
    """The names that are known, each once and in their order."""
    return tuple(dict.fromkeys(name for name in names if name))


def _weights_in(value: Value) -> set[Weight]:
    if type(value) is Unknown and value.parameters:
        value = value.parameters
    if isinstance(value, Tensor):
        return {value.weight} if value.weight else set()
    if not (is_module(value) or is_module_container(value)):
        return set()
    owned = (item.weight if type(item) is Layer else item for item in contents(value, objects=True))
    return {item.weight for item in owned if type(item) is Tensor and item.weight}


def weight_names(record: ExecutionRecord, weights: Iterable[Weight], among: Iterable[Weight] = ()) -> list[str]:
    """Names for the weights: of the largest modules that hold no others, except any `among` these."""
    unnamed = set(weights)
    made_at = {}
    for held, target in _holders(record, unnamed, unnamed.union(among)):
        name = text(target) if held & unnamed else None
        if name:
            made_at[name] = min(weight.node.time for weight in held & unnamed)
            unnamed -= held
    for weight in unnamed:
        name = _unseen_module_name(weight)
        if name:
            made_at[name] = weight.node.time
    # The weights of an unseen module have the time of their first use, negated.
    return sorted(made_at, key=lambda name: (abs(made_at[name]), name))


def _holders(record: ExecutionRecord, wanted: set[Weight], allowed: set[Weight]) -> list[tuple[set[Weight], ast.AST]]:
    """The named values that hold any of the wanted weights, each with all its weights, and the best name first."""
    ranked = []
    for moment, target, value in record.named:
        if moment.at is target:  # A loop's variable is a poor name.
            continue
        held = _weights_in(value)
        if held & wanted:
            holds_others = not held <= allowed
            size_rank = len(held) if holds_others else -len(held)
            is_inner_name = moment.frame.owner is not None and moment.frame.owner.is_module
            ranked.append(((holds_others, size_rank, is_inner_name), held, target))
    ranked.sort(key=lambda entry: entry[0])
    return [(held, target) for _, held, target in ranked]


def _unseen_module_name(weight: Weight) -> str | None:
    """The `model` of the `model(x)` or `model.parameters()` that first needed the weight."""
    if not weight.unseen or not isinstance(weight.node.at, ast.Call):
        return None
    function = weight.node.at.func
    if isinstance(function, ast.Attribute) and function.attr in modules.METHODS:
        function = function.value
    return text(function)


def weights_text(record: ExecutionRecord, weights: Iterable[Weight]) -> str:
    return quoted(weight_names(record, weights)) or "the weights"


def result_name(record: ExecutionRecord, node: Node) -> str | None:
    """The name that is assigned by the statement which makes the node."""
    start = bisect.bisect(record.bindings, node.time, key=lambda binding: binding.time)
    for binding in record.bindings[start : start + _BINDINGS_SEARCHED]:
        statement = binding.at
        if not isinstance(statement, ast.stmt) or binding.frame.source is not node.frame.source:
            continue
        if statement.lineno <= getattr(node.at, "lineno", 0) <= (statement.end_lineno or 0):
            return binding_name(binding)
    return name_of(node)


def callers(moment: Moment) -> list[tuple[Frame, ast.AST]]:
    """The calls under way, outermost first, ending with the moment's own place."""
    frame = moment.frame
    chain = [(frame, moment.at)]
    while frame.caller and isinstance(frame.call, ast.Call):
        chain.append((frame.caller, frame.call))
        frame = frame.caller
    return chain[::-1]


def seen_from(moment: Moment, other: Moment) -> Place:
    """The moment's place, or the call that led to it from a function which was still running at the other."""
    running = {frame for frame, _ in callers(other)}
    shared = [(frame, node) for frame, node in callers(moment) if frame in running]
    if not shared:
        return place(moment)
    frame, node = shared[-1]
    return frame.source.place(node)


def apart(moment: Moment, other: Moment) -> Place:
    """The moment's place, or that of its caller if both moments are in one helper, called from two places."""
    mine, theirs = callers(moment), callers(other)
    for depth, ((frame, node), (_, their_node)) in enumerate(zip(mine, theirs, strict=False)):
        if node is not their_node:
            same_helper = depth + 1 < min(len(mine), len(theirs)) and _same_function(moment, other)
            return frame.source.place(node) if same_helper else place(moment)
    return place(moment)


def _same_function(first: Moment, second: Moment) -> bool:
    return first.frame.function is not None and first.frame.function is second.frame.function


def when(moment: Moment, other: Moment) -> tuple[int | None, str]:
    """The iteration of a moment, in the loop where it differs from the other's, and words for it."""
    for iteration in moment.iterations:
        theirs = other.iteration_of(iteration.loop)
        if theirs and theirs is not iteration:
            number_is_unknown = (
                moment.guard.facts or other.guard.facts or iteration.loop.implied or len(moment.iterations) > 1
            )
            if number_is_unknown:
                return None, " in one iteration" if iteration.number < theirs.number else " in a later iteration"
            return iteration.number, f" in iteration {iteration.number}"
    return None, ""


def pass_event(role: str, verb: str, backward: BackwardCall, other: Moment) -> Event:
    iteration, words = when(backward, other)
    by = f" by {backward.framework}'s backward" if backward.framework else ""
    return Event(role, apart(backward, other), iteration, f"{verb}{by}{words}")


def assumption(claim: str, *, nodes: Iterable[Node] = (), moments: Sequence[Moment] = ()) -> str:
    """The note on what a finding takes for granted: the claim, and whatever its nodes and moments rest on."""
    parts = [claim]
    models = _unseen_models(nodes)
    if models:
        verb = "detach" if len(models) > 1 else "detaches"
        parts.append(f"{quoted(models[::-1])}, whose source was not seen, can be trained and {verb} nothing")
    implied = _implied_loops(moments)
    if implied and len({moment.iterations[0] for moment in moments if moment.iterations}) > 1:
        name = getattr(implied[0].at, "name", "the method")
        parts.append(f"`{name}` is called repeatedly, by code that does not reset its state")
    if any(moment.guard.chain for moment in moments):
        parts.append("the conditions around the marked lines let them all run")
    return "assumes that " + ", and that ".join(parts)


def is_certain(*, nodes: Iterable[Node] = (), moments: Sequence[Moment] = ()) -> bool:
    """Whether a finding on these rests neither on a model nor on a caller whose source was not seen."""
    return not _unseen_models(nodes) and not _implied_loops(moments)


def _unseen_models(nodes: Iterable[Node]) -> list[str]:
    calls = {text(getattr(node.at, "func", None)): node for node in reachable(nodes) if node.op == "unseen"}
    return [name for name, node in calls.items() if name and node.callee and node.callee.role == "module"]


def _implied_loops(moments: Sequence[Moment]) -> list[LoopExecution]:
    return [iteration.loop for moment in moments for iteration in moment.iterations if iteration.loop.implied]
