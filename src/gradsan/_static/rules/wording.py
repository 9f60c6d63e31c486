"""From moments and nodes to the places, names and remarks of a finding."""

from __future__ import annotations

import ast
from collections.abc import Iterable

from gradsan._findings import Event, Place
from gradsan._static.flow.values import Frame, Instance, Layer, Map, Seq, Tensor, Unknown, contents, is_module
from gradsan._static.graph import Moment, Node, Weight, behind
from gradsan._static.tape import Binding, Pass, Tape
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
    return text(target)


def name_of(node: Node) -> str | None:
    """The first name that a value had, or that of what it is a view of."""
    names = (binding_name(binding) for binding in node.bindings)
    return next(filter(None, names), None)


def subject(name: str | None, otherwise: str = "a tensor") -> str:
    return f"`{name}`" if name else otherwise


def weight_name(tape: Tape, weight: Weight) -> str | None:
    """The name of a leaf, or of the smallest named module that has it."""
    for _, target, value in tape.named:
        if isinstance(value, Tensor):
            holds = value.weight is weight or (
                type(value) is Unknown and getattr(value.parameters, "weight", 0) is weight
            )
        elif is_module(value) or type(value) in (Seq, Map):
            owned = (item.weight if type(item) is Layer else item for item in contents(value, objects=True))
            holds = any(type(item) is Tensor and item.weight is weight for item in owned)
            holds &= type(value) in (Layer, Instance) or getattr(value, "kind", "modules") == "modules"
        else:
            continue
        if holds and (name := text(target)):
            return name
    at = weight.node.at
    if weight.unseen and isinstance(at, ast.Call):
        method = isinstance(at.func, ast.Attribute) and at.func.attr.endswith(("parameters", "zero_grad", "_", "dict"))
        return text(at.func.value if method and isinstance(at.func, ast.Attribute) else at.func)
    return None


def weight_names(tape: Tape, weights: Iterable[Weight]) -> list[str]:
    ordered = sorted(set(weights), key=lambda weight: weight.node.time)[:12]
    return list(dict.fromkeys(filter(None, (weight_name(tape, weight) for weight in ordered))))


def weights_text(tape: Tape, weights: Iterable[Weight]) -> str:
    return quoted(weight_names(tape, weights)) or "the weights"


def callers(moment: Moment) -> list[tuple[Frame, ast.AST]]:
    """The calls under way, outermost first, ending with the moment's own place."""
    chain, frame = [(moment.frame, moment.at)], moment.frame
    while frame.caller and isinstance(frame.call, ast.Call):
        chain.append((frame.caller, frame.call))
        frame = frame.caller
    return chain[::-1]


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
        parts.append(f"{quoted(models[::-1])}, whose source was not seen, can be trained and detaches nothing")
    if implied and len({moment.turns[0] for moment in moments if moment.turns}) > 1:
        name = getattr(implied[0].at, "name", "the method")
        parts.append(f"`{name}` is called repeatedly, by code that does not reset its state")
    if any(moment.guard.chain for moment in moments):
        parts.append("the conditions around the marked lines let them all run")
    return "assumes that " + ", and that ".join(parts), not models and not implied
