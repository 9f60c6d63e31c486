"""An update changes weights that a pending backward still needs."""

from __future__ import annotations

from gradsan._findings import Finding, Fix
from gradsan._model.events import Leaf, Update
from gradsan._rules import losses
from gradsan._source.naming import Naming, events, line_of
from gradsan._watch.backward_view import BackwardView
from gradsan._words import quoted


def silently_stepped(view: BackwardView) -> tuple[int, list[Leaf], Update] | None:
    """Before a pass: a node that saved weights which an update has changed since, with those weights and the update."""
    graph, tape, updates = view.graph, view.recorder.tape, view.recorder.updates
    if not updates or graph.oldest >= updates[-1].seq:
        return None
    hits = [
        (node, leaf, leaf.update)
        for node in graph.inner
        if graph.seq[node] < updates[-1].seq and node in view.ran and view.seen_origin(node)
        for tensor in graph.saved(node)
        if (leaf := tape.leaf_sharing(tensor)) and leaf.update and leaf.update.seq > graph.seq[node]
    ]
    return (hits[0][0], [leaf for _, leaf, _ in hits], hits[0][2]) if hits else None


def finding(view: BackwardView, node: int, leaves: list[Leaf], update: Update, raised: bool) -> Finding:
    graph, run, names = view.graph, view.run, Naming(view.recorder)
    view.recorder.search()
    weights = list(dict.fromkeys([*names.leaves(leaves[:1]), *names.leaves(leaves)]))
    origin, root = view.origin(node), view.origin(graph.roots[0])
    step = names.place(update.site)
    location, needed, helper = step, names.place(run.call.site), None
    mine, theirs = update.site.parting(run.call.site)
    if mine is not None and update.site.spots[0] is not mine and theirs is not None and not mine.library:
        shared_helper = update.site.spots[0].code is run.call.site.spots[0].code
        if shared_helper:  # one function serves every optimizer, so its caller tells them apart
            location, needed = names.source.place(mine), names.source.place(theirs)
            helper = update.site.spots[0].code
    owners = losses.optimizers_of(leaves)
    later = [other for other in view.recorder.updates if other.moment > update.moment and other.optimizer in owners]
    last = names.place_beside(later[-1].site, run.call.site) if later else location
    built = names.place_beside(origin.site, run.call.site) if origin else None
    loss = names.assigned(root.site).name if root and names.assigned(root.site).store else None
    pending = f"the backward of `{loss}`" if loss else "a later backward"
    optimizer = names.optimizer(update.optimizer, helper)
    actor = f"`{optimizer}.step()`" if optimizer else "an update"
    notes = ["backward needs the weights as they were in the forward pass"]
    if not raised:
        notes.append(
            "nothing raises, because this update leaves no mark on them: "
            "the gradient mixes old activations with new weights"
        )
    notes.append("retain_graph=True is no repair, and updating through `.data` would only silence the error")
    fixes = _fixes(view, node, update, line_of(built, location), line_of(last, location), line_of(needed, location))
    return Finding(
        kind="stepped-weights",
        severity="error" if raised else "warning",
        message=f"{actor} changes {quoted(weights, 2) or 'weights'}, which {pending} still needs",
        name=weights[0] if weights else optimizer,
        location=location,
        names=tuple(weights),
        events=events(
            ("built", built, run.iteration, "graph built with the old weights"),
            ("overwritten", location, run.iteration, "weights changed"),
            ("overwritten", last if last != location else None, run.iteration, "and changed again"),
            ("needed", needed, run.iteration, "old weights needed"),
        ),
        notes=tuple(notes),
        fix=fixes[0],
        alternatives=tuple(fixes[1:]),
    )


def _fixes(view: BackwardView, node: int, update: Update, built: str, step: str, needed: str) -> list[Fix]:
    graph = view.graph
    behind = graph.below([node])
    own = losses.optimizers_of([leaf for other, leaf in view.leaves.items() if other not in behind])
    owners = losses.optimizers_of([leaf for other, leaf in view.leaves.items() if other in behind])
    reorder = f"move the update in {step} after the backward in {needed}"
    if own - owners and owners == {update.optimizer} and update.optimizer not in own:
        why = "that loss is there to train other parameters, and needs no gradient through these weights"
        return [Fix("detach", why, f"to use the result of {built} as a constant in this loss, detach it")]
    recompute = Fix(
        "recompute",
        "this keeps the order of the updates; the loss is then computed with the new weights",
        f"to build the graph with the weights that backward will find, run {built} after {step}",
    )
    if update.optimizer is None:
        why = "the loss and its gradient then see the same weights"
        return [Fix("reorder", why, f"to finish with the graph first, {reorder}"), recompute]
    if node in graph.stamps:
        why = "both losses then see the weights that their shared forward pass used"
        return [Fix("reorder", why, f"to finish with the graph first, {reorder}"), recompute]
    other = f"if the loss should see the old weights, {reorder}, and keep that backward from adding to their `.grad`"
    return [recompute, Fix("reorder", "", other)]
