"""Operations that leave the graph behind: finding the one that matters, and saying what to do about it."""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterable
from itertools import pairwise

from gradsan._findings import Finding, Fix, Place, Severity
from gradsan._model.events import Leaf, Op
from gradsan._model.sites import Site
from gradsan._source.naming import Naming, events
from gradsan._watch.tape import Tape

_NUMPY = ("numpy", "__array__")
_RANK = ("assigned", "rewrapped", "rebuilt", "first-order", "no-grad", "detach", "escape", "discrete")


def downstream(tape: Tape, leaves: Collection[Leaf], ops: Collection[Op] = (), since: int = 0) -> list[Op]:
    """The cuts of the graph that starts at these leaves and operations, from moment `since` on."""
    alive, cuts = set(ops), []
    for op in tape.recent:
        if op.moment >= since and (any(leaf in leaves for leaf in op.leaves) or not alive.isdisjoint(op.inputs)):
            if op.live:
                alive.add(op)
            elif op.cut:
                cuts.append(op)
    return cuts


def gravest(cuts: Iterable[Op]) -> Op | None:
    """The cut most likely meant to carry a gradient: of a graph rather than a leaf, and the last of its like."""

    def rank(op: Op) -> tuple[int, ...]:
        return not op.cuts_history, op.cut == "discrete", _RANK.index(str(op.cut)), -op.position

    return min(cuts, key=rank, default=None)


def escape_after(tape: Tape, cut: Op) -> Op | None:
    """The operation, be it the cut itself, that hands the cut's values to Python or NumPy."""
    derived = {cut}
    for op in tape.recent:
        if op is cut or not derived.isdisjoint(op.inputs):
            if op.cut == "escape":
                return op
            derived.add(op)
    return None


def goes_to_numpy(tape: Tape, cut: Op) -> bool:
    escape = escape_after(tape, cut) if cut.cut in ("escape", "detach") else None
    return escape is not None and escape.name in _NUMPY


def leaves_torch(names: Naming, tape: Tape, cut: Op) -> bool:
    """Whether the cut's values go to Python or NumPy, and not just to be shown."""
    escape = escape_after(tape, cut)
    spot = next(iter(names.own_spots(escape.site)), None) if escape else None
    if spot is None:
        return False
    statement = names.source.statement(spot)
    formatted = any(isinstance(node, ast.JoinedStr) for node in names.source.local_chain(spot))
    kept = isinstance(statement, ast.Assign | ast.AugAssign | ast.AnnAssign | ast.Return)
    return not formatted and (kept or (cut.cuts_history and names.assigned(Site((spot,))).store is not None))


def upstream_leaves(tape: Tape, op: Op) -> list[Leaf]:
    """The leaves that the operation's arguments were computed from, in the order of their use."""
    found = tape.ancestors([op])
    return list(dict.fromkeys(leaf for other in tape.recent if other in found for leaf in other.leaves))


def is_optional(names: Naming, cut: Op) -> bool:
    """Whether the program has a way round the cut, as it has for a warm-up or a frozen phase.

    An `if` that merely surrounds the cut is none. The other branch must give the same variable a value too, or leave
    it the one that it had.
    """
    site = cut.switch if cut.cut == "no-grad" and cut.switch else cut.site
    spots = names.own_spots(site)
    chain = names.source.local_chain(spots[0]) if spots else []
    if not chain:
        return False
    statement = names.source.statement(spots[0])
    for outer, inner in pairwise(chain):
        if isinstance(outer, ast.IfExp) and inner is not outer.test:
            return True
        if isinstance(outer, ast.If) and statement is not None and _has_way_round(outer, inner, statement):
            return True
    return _switch_is_computed(chain[-1])


def _has_way_round(branch: ast.If, taken: ast.AST, statement: ast.AST) -> bool:
    arm, other = (branch.body, branch.orelse) if taken in branch.body else (branch.orelse, branch.body)
    if taken is not statement:
        return False  # the branch holds a whole loop or block, of which the cut is a part
    if any(isinstance(node, ast.Return) for node in ast.walk(statement)):
        return True  # the function gives its result in another way otherwise
    assigned = _variables(statement, ast.Store)
    if not assigned.isdisjoint(_variables(statement, ast.Load)):
        return True  # `x = x.detach()`
    assigned_in_arm = {variable for step in arm for variable in _variables(step, ast.Store)}
    return any(not assigned_in_arm.isdisjoint(_variables(step, ast.Store)) for step in other)


def _variables(node: ast.AST, use: type[ast.expr_context]) -> set[str]:
    parts = (part for part in ast.walk(node) if isinstance(part, ast.Name | ast.Attribute | ast.Subscript))
    return {ast.unparse(part) for part in parts if isinstance(part.ctx, use)}


def _switch_is_computed(node: ast.AST) -> bool:
    """`set_grad_enabled(flag)`, as opposed to `set_grad_enabled(False)`."""
    text = ast.unparse(node.items[0] if isinstance(node, ast.With) else node)
    return "set_grad_enabled(" in text and "set_grad_enabled(False)" not in text


def place_of(names: Naming, cut: Op) -> Place | None:
    return names.place(cut.switch if cut.cut == "no-grad" and cut.switch else cut.site)


def describe(tape: Tape, cut: Op, left_off: bool = False) -> tuple[str, Fix]:
    """What cuts the graph, as the subject of a sentence, and the repair."""
    if goes_to_numpy(tape, cut):
        action = "to keep the graph, do this step with torch functions, or wrap it in a `torch.autograd.Function`"
        return "a trip through NumPy", Fix("reconnect", "autograd cannot follow what NumPy computes", action)
    if cut.cut == "escape":
        shown = f"a conversion to `{cut.name.strip('_')}`" if cut.name.startswith("__") else f"`.{cut.name}()`"
        action = "to keep the graph, keep the tensor itself: use `torch.stack`, `sum` and torch's own math on it"
        why = "a Python number has no graph, and `requires_grad_()` on a tensor made from it cannot bring one back"
        return shown, Fix("reconnect", why, action)
    if cut.cut == "discrete":
        action = (
            "to train through this step, use a smooth stand-in such as `softmax` or `sigmoid`, "
            "or a straight-through term"
        )
        return f"`{cut.name.strip('_')}`", Fix("manual", "its result is whole numbers, which have no gradient", action)
    if cut.name == "state_dict":
        why = "`state_dict()` returns detached tensors"
        return "`state_dict()`", Fix("reconnect", why, "to keep the graph, use `named_parameters()` instead")
    if left_off:
        action = "to record again afterwards, turn gradients off with `with torch.no_grad():`, which turns them back on"
        return "gradient recording that was left off", Fix(
            "reconnect", "`model.train()` does not turn it back on", action
        )
    subject, why, action = {
        "no-grad": (
            "a block without gradients",
            "nothing is recorded there, not even the way back to what came before",
            "run this with gradients on; to freeze a module, call `requires_grad_(False)` on it instead",
        ),
        "detach": (
            "`.data`" if cut.name == "data" else "`.detach()`",
            "the result has the same values and no graph",
            "use the tensor itself here",
        ),
        "rebuilt": (
            "`copy.deepcopy`" if cut.name == "__deepcopy__" else "`torch.tensor(...)`",
            "it copies the numbers into a new tensor without a graph",
            "build the tensor with `torch.stack`, `torch.cat` or `.clone()`",
        ),
        "assigned": (
            "an assignment to `.data`",
            "only the values are copied",
            "pass the computed weights to the functional form, such as `F.linear` or `torch.func.functional_call`",
        ),
        "rewrapped": (
            f"a new `{cut.name}`",
            "wrapping a tensor makes a new leaf, and backward stops there",
            "use the computed tensor as it is",
        ),
        "first-order": (
            "`autograd.grad` without `create_graph=True`",
            "without it the derivative is a constant; retain_graph=True does not change that",
            "pass `create_graph=True`",
        ),
    }[str(cut.cut)]
    return subject, Fix("reconnect", why, f"to keep the graph, {action}")


def finding(
    names: Naming,
    tape: Tape,
    cut: Op,
    victim: str,
    tensors: list[str],
    needed: tuple[Place | None, int | None, str],
    notes: Iterable[str] = (),
    severity: Severity = "warning",
    left_off: bool = False,
) -> Finding:
    """`victim` begins the message: who goes without a gradient."""
    subject, fix = describe(tape, cut, left_off)
    location = place_of(names, cut)
    if cut.cut == "no-grad" and cut.in_sample:
        why = "`sample()` draws without recording; `rsample()` writes the draw as a function of the parameters"
        subject, fix = "`sample()`", Fix("reconnect", why, "to keep the graph, use `rsample()`")
    return Finding(
        kind="cut-graph",
        severity=severity,
        message=f"{victim}: the graph is cut by {subject}",
        name=tensors[0] if tensors else None,
        location=location,
        names=tuple(tensors),
        events=events(
            ("cut", location, needed[1], "gradients turned off here" if cut.cut == "no-grad" else "graph cut here"),
            ("needed", *needed),
        ),
        notes=tuple(notes),
        fix=fix,
    )
