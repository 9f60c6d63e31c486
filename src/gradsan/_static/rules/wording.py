"""From moments and nodes to the places, names and remarks of a finding."""

from __future__ import annotations

import ast
import bisect
from collections.abc import Iterable

from gradsan._findings import Event, Place
from gradsan._static.flow.frames import Frame
from gradsan._static.flow.guards import Value
from gradsan._static.flow.values import Layer, Tensor, Unknown, contents, is_module
from gradsan._static.graph import Binding, Node, Pass, Weight, behind
from gradsan._static.moments import Moment
from gradsan._static.pytorch import modules
from gradsan._static.tape import Tape
from gradsan._words import quoted

_LONGEST_NAME = 48


def place(moment: Moment, node: ast.AST | None = None) -> Place:
    node = node or moment.at
    if isinstance(node, ast.Assign | ast.AnnAssign) and node.value and node.end_lineno != node.lineno:
        node = node.targets[0] if isinstance(node, ast.Assign) else node.target
    return moment.frame.source.place(node)


def line(target: Place, beside: Place) -> str:
    """How a sentence about `beside` refers to another place."""
    cell = f" of cell {target.cell}" if target.cell != beside.cell and target.cell is not None else ""
    return f"line {target.line}{cell}" + (f" of {target.file}" if target.file != beside.file else "")


def text(node: ast.AST | None) -> str | None:
    """An expression as a name that the user could type, if it is short enough to be one."""
    if node is None:
        return None
    written = node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ast.unparse(node)
    return written if len(written) <= _LONGEST_NAME else None


def binding_name(binding: Binding) -> str | None:
    target = binding.target
    while isinstance(target, ast.Subscript) and not isinstance(getattr(target.slice, "value", None), str):
        target = target.value
    while isinstance(target, ast.Call) and isinstance(target.func, ast.Attribute) and binding.how == "item":
        target = target.func.value  # a chain of operations in place
    return text(target)


def name_of(node: Node) -> str | None:
    """The first name that a value had, or that of what it is a view of."""
    names = (binding_name(binding) for binding in node.bindings)
    return next(filter(None, names), None)


def subject(name: str | None, otherwise: str = "a tensor") -> str:
    return f"`{name}`" if name else otherwise


def _weights_in(value: Value) -> set[Weight]:
    if type(value) is Unknown and value.parameters:
        value = value.parameters
    if isinstance(value, Tensor):
        return {value.weight} if value.weight else set()
    if not (is_module(value) or getattr(value, "modules", False) or getattr(value, "kind", "") == "modules"):
        return set()
    owned = (item.weight if type(item) is Layer else item for item in contents(value, objects=True))
    return {item.weight for item in owned if type(item) is Tensor and item.weight}


def weight_names(tape: Tape, weights: Iterable[Weight], among: Iterable[Weight] = ()) -> list[str]:
    """Names for the weights: of the largest modules that hold no others, except any `among` these."""
    wanted = set(weights)
    allowed = wanted.union(among)
    given = [(moment, target, value) for moment, target, value in tape.named if moment.at is not target]  # no loop's
    given.sort(key=lambda entry: bool(entry[0].frame.owner and entry[0].frame.owner.is_module))  # outer names first
    holders = [(held, target) for _, target, value in given if (held := _weights_in(value)) & wanted]
    holders.sort(key=lambda pair: (False, -len(pair[0])) if pair[0] <= allowed else (True, len(pair[0])))
    names = {}
    for held, target in holders:
        if held & wanted and (name := text(target)):
            names[name] = min(weight.node.time for weight in held & wanted)
            wanted -= held
    for weight in wanted:
        if weight.unseen and isinstance(weight.node.at, ast.Call):
            function = weight.node.at.func
            if isinstance(function, ast.Attribute) and function.attr in modules.METHODS:
                function = function.value
            names[text(function) or ""] = weight.node.time
    return sorted(filter(None, names), key=lambda name: (abs(names[name]), name))


def weights_text(tape: Tape, weights: Iterable[Weight]) -> str:
    return quoted(weight_names(tape, weights)) or "the weights"


def result_name(tape: Tape, node: Node) -> str | None:
    """The name that is assigned by the statement which makes the node."""
    start = bisect.bisect(tape.bindings, node.time, key=lambda binding: binding.time)
    for binding in tape.bindings[start : start + 50]:
        lines = range(getattr(binding.at, "lineno", 0), getattr(binding.at, "end_lineno", 0) + 1)
        if (
            isinstance(binding.at, ast.stmt)
            and binding.frame.source is node.frame.source
            and getattr(node.at, "lineno", 0) in lines
        ):
            return binding_name(binding)
    return name_of(node)


def callers(moment: Moment) -> list[tuple[Frame, ast.AST]]:
    """The calls under way, outermost first, ending with the moment's own place."""
    chain, frame = [(moment.frame, moment.at)], moment.frame
    while frame.caller and isinstance(frame.call, ast.Call):
        chain.append((frame.caller, frame.call))
        frame = frame.caller
    return chain[::-1]


def seen_from(moment: Moment, other: Moment) -> Place:
    """The moment's place, or the call that led to it from a function which was still running at the other."""
    running = {frame for frame, _ in callers(other)}
    shared = [(frame, node) for frame, node in callers(moment) if frame in running]
    return shared[-1][0].source.place(shared[-1][1]) if shared else place(moment)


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
    for turn in moment.turns:
        theirs = other.turn_of(turn.loop)
        if theirs and theirs is not turn:
            if moment.guard.facts or other.guard.facts or turn.loop.implied or len(moment.turns) > 1:
                return None, " in one iteration" if turn.number < theirs.number else " in a later iteration"
            return turn.number, f" in iteration {turn.number}"
    return None, ""


def pass_event(role: str, verb: str, done: Pass, other: Moment) -> Event:
    iteration, words = when(done, other)
    by = f" by {done.framework}'s backward" if done.framework else ""
    return Event(role, apart(done, other), iteration, f"{verb}{by}{words}")


def assumption(*claims: str, nodes: Iterable[Node] = (), moments: Iterable[Moment] = ()) -> tuple[str, bool]:
    """The note on what a finding takes for granted, and whether that is no more than any program satisfies."""
    parts, moments = list(filter(None, claims)), list(moments)
    unseen = {text(getattr(node.at, "func", None)): node for node in behind(nodes) if node.op == "unseen"}
    models = [name for name, node in unseen.items() if name and node.callee and node.callee.role == "module"]
    implied = [turn.loop for moment in moments for turn in moment.turns if turn.loop.implied]
    if models:
        verb = "detach" if len(models) > 1 else "detaches"
        parts.append(f"{quoted(models[::-1])}, whose source was not seen, can be trained and {verb} nothing")
    if implied and len({moment.turns[0] for moment in moments if moment.turns}) > 1:
        name = getattr(implied[0].at, "name", "the method")
        parts.append(f"`{name}` is called repeatedly, by code that does not reset its state")
    if any(moment.guard.chain for moment in moments):
        parts.append("the conditions around the marked lines let them all run")
    return "assumes that " + ", and that ".join(parts), not models and not implied
