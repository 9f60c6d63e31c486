"""The two errors that a cut graph raises."""

from __future__ import annotations

import ast
from collections.abc import Iterator

import torch

from gradsan._findings import Finding, Fix, Place
from gradsan._model.events import Op
from gradsan._model.sites import Site
from gradsan._rules import cuts, rebound_leaf
from gradsan._source.naming import Naming, events, in_iteration
from gradsan._watch import tensors
from gradsan._watch.backward_view import BackwardView
from gradsan._words import quoted


def loss_without_graph(view: BackwardView) -> list[Finding]:
    """Why "element 0 of tensors does not require grad" was raised."""
    recorder, run, tape, names = view.recorder, view.run, view.recorder.tape, Naming(view.recorder)
    recorder.search()
    ancestors = tape.ancestors(view.loss_ops)
    since = view.previous.moment if view.previous else 0
    candidates = [op for op in ancestors if op.cut] or [
        op for op in tape.recent if op.cut == "escape" and op.moment >= since
    ]
    cut = cuts.gravest(op for op in candidates if cuts.upstream_leaves(tape, op))
    needed = names.place(run.call.site), run.iteration, "no graph to walk" + in_iteration(run.iteration)
    loss = next((names.assigned(op.site).name for op in view.loss_ops), None) or _receiver(names, run.call.site)
    left_off = not torch.is_grad_enabled()
    note = "`requires_grad_()` on the loss is no repair: backward would run, and train nothing"
    for op in candidates:
        if (rebound := rebound_leaf.without_gradients(names, op, needed)) is not None:
            return [rebound]
    if cut is not None:
        leaves = cuts.upstream_leaves(tape, cut)
        trained = names.leaves([leaf for leaf in leaves if leaf.optimizers] or leaves)
        victim = f"the loss has no way back to {quoted(trained, 2) or 'what is trained'}"
        stays_off = left_off and cut.cut == "no-grad" and not _is_block(names, cut)
        return [cuts.finding(names, tape, cut, victim, trained, needed, [note], "error", stays_off)]
    if left_off:
        message, why = "gradient recording is off", "`torch.is_grad_enabled()` is False at this backward"
        action = (
            "to record again, look for a `torch.set_grad_enabled(False)` that nothing undoes, "
            "or a `no_grad` around the loop"
        )
        location = next(_switches(names), None)
    elif view.loss_ops and tape.seen_from <= (view.previous.end if view.previous else tape.seen_from):
        message, why = (
            "none of the tensors that it is computed from requires a gradient",
            "no operation on the way was recorded",
        )
        action = "to train something, call `requires_grad_()` on it before the forward pass, or unfreeze the model"
        location = names.place(view.loss_ops[0].site)
    else:
        return []
    return [
        Finding(
            kind="cut-graph",
            severity="error",
            message=f"{f'`{loss}`' if loss else 'the loss'} has no graph: {message}",
            name=loss,
            location=location or needed[0],
            names=(loss,) if loss else (),
            events=events(("needed", *needed)),
            notes=(note,),
            fix=Fix("reconnect", why, action),
        )
    ]


def unused_input(view: BackwardView) -> list[Finding]:
    """Why "appears to not have been used in the graph" was raised."""
    recorder, run, tape, names = view.recorder, view.run, view.recorder.tape, Naming(view.recorder)
    missing = [wanted for wanted, node in zip(view.inputs, view.targets, strict=True) if node is None]
    missing = tensors.tensors_in(missing)
    if not missing:
        return []
    heap = recorder.search()
    leaves = [tape.leaf(tensor) for tensor in missing if tensors.is_leaf(tensor)]
    makers = [op for tensor in missing if (op := tape.op_of(tensor)) and op.live]
    others = [
        str(path) for tensor in missing if not tensors.is_leaf(tensor) for path in heap.holders.paths(id(tensor))[:1]
    ]
    stored = [
        names.stored(heap.holders.paths(id(tensor)), op.site)
        for tensor in missing
        if (op := tape.op_of(tensor)) and op.live
    ]
    others = (
        [named.name for named in stored if named.name and named.store]
        or [name for op in makers if (name := names.assigned(op.site, exact=True).name)]
        or others
    )
    wanted = names.leaves(leaves) + others or [
        name for op in makers if (name := names.assigned(op.site, exact=True).name)
    ]
    subject = quoted(wanted, 2) or "an input"
    needed = names.place(run.call.site), run.iteration, "derivative asked for" + in_iteration(run.iteration)
    note = "`allow_unused=True` is no repair if a gradient is expected: it returns None"
    ancestors = tape.ancestors(view.loss_ops)
    found = cuts.downstream(tape, leaves, makers)
    escapes = [op for op in found if op.cut == "escape" or cuts.escape_after(tape, op)]
    if cut := cuts.gravest([op for op in found if op in ancestors] or escapes):
        return [
            cuts.finding(names, tape, cut, f"the output has no way back to {subject}", wanted, needed, [note], "error")
        ]
    maker = makers[0] if makers else next((leaf.made for leaf in leaves if leaf.made), None)
    used = set(view.leaves.values())
    sibling = maker is not None and (not used.isdisjoint(maker.leaves) or not ancestors.isdisjoint(maker.inputs))
    action = f"to differentiate for {subject}, compute the output from that very tensor"
    why = "no operation leads from it to the output"
    if sibling:
        why = "it is a slice or copy of a tensor that the output uses, and the copy itself is not used"
        action += ", or differentiate for the original and slice the gradient"
    return [
        Finding(
            kind="cut-graph",
            severity="error",
            message=f"the output was not computed from {subject}",
            name=wanted[0] if wanted else None,
            location=(names.place(maker.site) if maker else None) or needed[0],
            label="made here, and never used for the output" if maker else "",
            names=tuple(wanted),
            events=events(("needed", *needed)),
            notes=(note,),
            fix=Fix("reconnect" if sibling else "manual", why, action),
        )
    ]


def _is_block(names: Naming, cut: Op) -> bool:
    """Whether gradients were turned off by a `with` or a decorator, which turn them back on."""
    if cut.switch is None or not cut.switch.spots:
        return False
    statement = names.source.statement(cut.switch.spots[0])
    return not (isinstance(statement, ast.Expr) and "set_grad_enabled" in ast.unparse(statement))


def _receiver(names: Naming, site: Site) -> str | None:
    """`loss`, from `loss.backward()`."""
    call = next(map(names.source.node, names.own_spots(site)), None)
    if isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute) and isinstance(call.func.value, ast.Name):
        return call.func.value.id if call.func.attr == "backward" and not call.args else None
    return None


def _switches(names: Naming) -> Iterator[Place]:
    """The statements in the user's files that turn gradients off for good."""
    for file in names.source.user_files():
        for node in ast.walk(names.source.tree(file) or ast.Pass()):
            if isinstance(node, ast.Expr) and ast.unparse(node).endswith("set_grad_enabled(False)"):
                yield names.source.place_of(node, file)
