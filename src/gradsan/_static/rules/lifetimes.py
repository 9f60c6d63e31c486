"""A pass needs a graph that is no longer whole. What caused it follows from when that graph was built.

before the loop, or once in a cache     stale-graph
in an earlier iteration                 carried-state, or rebound-leaf if it took a leaf's name
in this iteration                       shared-forward, stepped-weights or inplace-overwrite
"""

from __future__ import annotations

from dataclasses import replace

from gradsan._findings import Event, Finding, Fix, Severity
from gradsan._static.graph import Binding, Node, Weight, behind, weights_behind
from gradsan._static.moments import Loop, Moment, Turn
from gradsan._static.rules import leaves, old_graph, overwrites
from gradsan._static.rules import wording as say
from gradsan._static.rules.old_graph import Crossing
from gradsan._static.tape import Fault, Tape

_SERVES_ONCE = "backward releases the values that a graph saved, so the graph serves once"
_REPEATS = "the loop runs more than once"


def explain(tape: Tape, fault: Fault) -> Finding:
    finding = _explained(tape, fault)
    if fault.needed.caught:
        return replace(finding, severity="advice", notes=("the program catches this error", *finding.notes))
    return finding


def _explained(tape: Tape, fault: Fault) -> Finding:
    node, needed, write = fault.node, fault.needed, fault.write
    later = [turn for turn in needed.turns if turn not in node.turns]
    carried = next((turn for turn in later if node.turn_of(turn.loop)), None)
    outer = next((turn for turn in later if not turn.loop.exact), None)
    by_update = write is not None and fault.storage is not None and fault.storage.weight is not None
    if fault.symptom == "changed" and not by_update:
        return overwrites.overwritten(fault)
    if carried:
        return _from_earlier_iteration(tape, fault, carried)
    if outer and _is_training(tape, fault, outer.loop):
        return _stale(tape, fault, _before_loop(fault, outer.loop), outer.loop, cached=False)
    if fault.symptom == "changed":
        return overwrites.stepped(tape, fault)
    return _shared(tape, fault)


def _is_training(tape: Tape, fault: Fault, loop: Loop) -> bool:
    """Whether the loop takes steps, and does not just ask several things of one forward pass."""
    if any(update.turn_of(loop) for update in tape.updates):
        return True
    if any(binding.replaced and binding.turn_of(loop) for binding in tape.bindings):
        return True
    turn = fault.needed.turn_of(loop)
    if any(node.turn_of(loop) not in (None, turn) for node in fault.walk.edges):
        return True  # each iteration goes on from the last
    afresh = any(node.op in ("layer", "unseen") and node.turn_of(loop) for node in fault.walk.edges)
    return afresh and not fault.node.turns and not any(u.time > fault.needed.time for u in tape.updates)


def _before_loop(fault: Fault, loop: Loop) -> Crossing:
    running = {frame for frame, _ in say.callers(fault.needed)}

    def pick(node: Node) -> Binding | None:
        own = next(
            iter(old_graph.lasting_bindings(node, fault.needed, lambda binding: not binding.turn_of(loop))), None
        )
        whole = pick(node.inputs[0]) if node.op == "index" else None  # of which the node is one row
        return whole if whole and (whole.frame in running or (own and whole.frame is own.frame)) else own

    return Crossing(fault, lambda node: not node.turn_of(loop), pick)


def _from_earlier_iteration(tape: Tape, fault: Fault, turn: Turn) -> Finding:
    def pick(node: Node) -> Binding | None:
        bindings = old_graph.lasting_bindings(node, fault.needed, lambda binding: turn not in binding.turns)
        held = [binding for binding in bindings if binding.how != "name"]
        return next(reversed(held or bindings), None)

    crossing = Crossing(fault, lambda node: turn not in node.turns, pick)
    for binding in crossing.bindings:
        if first := leaves.rebinding(tape, binding):
            return leaves.rebound(first, _events(fault, crossing, first), fault.needed)
    sites = {binding.at for binding in crossing.bindings}
    cached = any(binding.how == "cache" for binding in crossing.bindings)
    renewed = any(binding.at in sites and turn in binding.turns for binding in tape.bindings)
    if cached or (sites and not renewed and not any(binding.guard.chain for binding in crossing.bindings)):
        return _stale(tape, fault, crossing, turn.loop, cached=True)
    return _carried(tape, fault, crossing, turn.loop)


def _events(fault: Fault, crossing: Crossing, shown: Binding | None = None) -> tuple[Event, ...]:
    needed, earlier, write = fault.needed, fault.earlier, fault.write
    built, here = say.place(crossing.node), say.place(shown) if shown else crossing.location
    if crossing.bindings and crossing.bindings[0].frame is not crossing.node.frame:
        built = say.seen_from(crossing.node, crossing.bindings[0])
    same = (built.file, built.cell, built.line) == (here.file, here.cell, here.line)
    events = [Event("built", here, None, "graph built")] if same else [Event("built", built, None, "graph built")]
    events += [Event("stored", other, None, "also kept with its graph") for other in crossing.places[1:4]]
    if fault.symptom == "freed" and earlier:
        events.append(say.pass_event("freed", "freed", earlier, needed))
    elif write:
        iteration, words = say.when(write, needed)
        events.append(Event("overwritten", say.apart(write, needed), iteration, f"its weights updated{words}"))
    other: Moment = (earlier if fault.symptom == "freed" else write) or needed
    return (*events, say.pass_event("needed", "needed again", needed, other))


def _finding(kind: str, message: str, label: str, fault: Fault, crossing: Crossing, claim: str) -> Finding:
    moments = [moment for moment in (fault.earlier, fault.write, fault.needed) if moment]
    if fault.condition is not None:
        claim += f", and that {say.subject(say.text(fault.condition), 'a setting')} comes out the way that leads here"
    assumes, certain = say.assumption(claim, nodes=crossing.nodes, moments=moments)
    fact = {
        "freed": _SERVES_ONCE,
        "changed": "the graph is retained, but an update has since changed the weights that it saved",
        "outdated": "no error need be raised: the value just stays as it was before the weights were updated",
    }[fault.symptom]
    events = _events(fault, crossing)
    if events[0].place == crossing.location:
        events = (replace(events[0], label=label), *events[1:])
    severity: Severity = "error" if certain and fault.condition is None and fault.symptom != "outdated" else "warning"
    return Finding(
        kind,
        severity,
        message,
        crossing.name,
        crossing.location,
        label,
        crossing.names,
        events,
        (fact, assumes),
    )


def _with_fix(finding: Finding, fix: Fix, *alternatives: Fix, note: str = "") -> Finding:
    notes = (finding.notes[0], *filter(None, [note]), *finding.notes[1:])
    return replace(finding, fix=fix, alternatives=alternatives, notes=notes)


def _trained_in(weight: Weight, loop: Loop) -> bool:
    return any(write.turn_of(loop) for write in weight.storage.writes)


def _stale(tape: Tape, fault: Fault, crossing: Crossing, loop: Loop, *, cached: bool) -> Finding:
    who, them = crossing.subject, crossing.verb("it", "them")
    how = "computed once and cached" if cached else "computed once"
    message = f"{who} {crossing.verb('is', 'are')} {how}, but every iteration backpropagates through {them}"
    label = "graph built once, and then reused" if cached else "graph built once, before the loop"
    finding = _finding("stale-graph", message, label, fault, crossing, _REPEATS)
    targets = {node for done in tape.passes if done.turn_of(loop) for node in done.targets or ()}
    if not targets.isdisjoint(crossing.nodes):
        action = f"to make {who} a leaf, call `.detach().requires_grad_()` on the finished value"
        return _with_fix(
            finding, Fix("make-leaf", f"gradients are taken with respect to {who}, not its source", action)
        )
    starved = [w for w in crossing.weights if _trained_in(w, loop) and w not in crossing.elsewhere]
    starved += [weight for weight in crossing.weights if weight.node in targets]
    unknown = tape.unseen_update or not any(update.turn_of(loop) for update in tape.updates)
    recompute = f"to build a new graph in each iteration, compute {who} " + (
        "anew each time" if cached else "inside the loop"
    )
    detach = f"to use {who} as fixed data, compute {them} under `torch.no_grad()`, or call `.detach()`"
    sources = say.weights_text(tape, starved or crossing.weights)
    if starved:
        fix = Fix("recompute", f"the gradient of {sources} has to pass through {who}", recompute)
        return _with_fix(finding, fix, note=f"detaching is no repair here: it would cut the way back to {sources}")
    other = Fix("recompute", f"choose this if {sources} should learn through {who}", recompute)
    why = f"choose this if {sources} should stay fixed" if unknown else f"nothing in the loop trains only through {who}"
    return _with_fix(finding, Fix("detach", why, detach), other)


def _carried(tape: Tape, fault: Fault, crossing: Crossing, loop: Loop) -> Finding:
    who, binding = crossing.subject, next(iter(crossing.bindings), None)
    message = f"{who} {crossing.verb('carries its', 'carry their')} graph from one iteration into the next"
    finding = _finding(
        "carried-state", message, "kept with its graph for the next iteration", fault, crossing, _REPEATS
    )
    detach = Fix(
        "detach",
        "the values carry over, and gradients stop at the start of the iteration",
        f"to keep the values without their graph, detach {who} between iterations, with `.detach()` on each tensor",
    )
    if binding and binding.how == "append":
        detach = replace(
            detach, action=f"to keep only the values, call `.detach()` on each tensor that goes into {who}"
        )
    reset = Fix(
        "reset",
        "what earlier iterations left there has already had its backward",
        f"to start each iteration afresh, reset {who} after the backward",
    )
    note = "`retain_graph=True` is no repair: each backward would go back through all earlier iterations"
    crossed = any(done.time < fault.needed.time for node in crossing.nodes for done in node.passes)
    is_sum = all(node.op == "add" for node in crossing.nodes) and _is_loss(fault, crossing.nodes)
    if binding and (is_sum or (binding.how == "append" and crossed and not crossing.elsewhere - {*crossing.weights})):
        return _with_fix(finding, reset, note=note)
    starved = [weight for weight in crossing.weights if _trained_in(weight, loop) and weight not in crossing.elsewhere]
    if starved and not crossing.elsewhere:
        why = f"detaching would cut the only way back to {say.weights_text(tape, starved)}"
        return _with_fix(finding, replace(reset, why=why), note=note)
    afresh = replace(reset, why="choose this if successive iterations do not continue one sequence")
    return _with_fix(finding, detach, afresh, note=note)


def _is_loss(fault: Fault, nodes: list[Node]) -> bool:
    """Whether the nodes are terms of what is differentiated."""
    stack = list(fault.walk.roots)
    for node in stack:
        if node in nodes:
            return True
        if node.op in ("add", "div", "scale", "") and len(stack) < 200:
            stack += node.inputs
    return False


def _shared(tape: Tape, fault: Fault) -> Finding:
    first, second = fault.earlier, fault.needed
    assert first

    def pick(node: Node) -> Binding | None:
        return next(iter(old_graph.lasting_bindings(node, second, lambda binding: binding.time < first.time)), None)

    crossing = Crossing(fault, lambda node: first in node.passes, pick)
    who, repeated = crossing.subject, first.at is second.at and first.frame is second.frame
    passes = "each iteration runs a backward pass" if repeated else "two backward passes run"
    message = f"{passes} through the graph of {who}, and the first frees it"
    finding = _finding(
        "shared-forward", message, "graph built once", fault, crossing, _REPEATS if repeated else "both passes run"
    )
    one, two = (say.line(event.place, crossing.location) for event in finding.events[-2:])
    retain = Fix(
        "retain",
        "the same graph is meant to be walked again, and no update comes between",
        "to keep the graph for the next pass, give `retain_graph=True` to every pass but the last",
    )
    if not first.accumulates and any(node.cause is first for node in behind(second.roots, cuts=True)):
        why = f"the loss on {two} is computed from that derivative, and without this cannot train through it"
        return _with_fix(finding, Fix("reconnect", why, f"to keep the graph, give `create_graph=True` on {one}"))
    between = [update for update in tape.updates if first.time < update.time < second.time]
    shared = set(crossing.weights)
    if wasted := _wasted_pass(fault, crossing, between):
        where, reason = (one if wasted is first else two), say.weights_text(tape, shared)
        why = f"that pass serves other weights, and {reason} should not learn from it"
        action = f"to stop the pass on {where} short of the shared graph, detach {who} where that loss uses it"
        return _with_fix(finding, Fix("detach", why, action), note=_no_retain(bool(between), reason))
    if between:
        why = f"an update on {say.line(say.place(between[0]), crossing.location)} comes between the passes"
        return _with_fix(finding, Fix("recompute", why, f"to give the second pass its own graph, compute {who} again"))
    if repeated or not (first.accumulates and second.accumulates) or first.roots == second.roots:
        return _with_fix(finding, retain)
    action = "to walk the graph once, add the two losses and call backward on their sum"
    return _with_fix(
        finding, Fix("merge-backward", "no update comes between, so the gradients are the same", action), retain
    )


def _no_retain(updated: bool, weights: str) -> str:
    harm = "it would give {} a gradient that belongs to another loss, or fail on updated weights"
    return "`retain_graph=True` is no repair: " + (harm if updated else harm.partition(",")[0]).format(weights)


def _wasted_pass(fault: Fault, crossing: Crossing, between: list[Moment]) -> Moment | None:
    """The pass whose gradient for the shared weights is not wanted, since it is there for another optimizer."""
    first, second, shared = fault.earlier, fault.needed, set(crossing.weights)
    assert first
    if not (first.accumulates and second.accumulates):
        return None
    own = {done: set(weights_behind(done.roots)) - shared for done in (first, second)}
    if between:
        updated = any(write in between for weight in shared for write in weight.storage.writes)
        wasted = second if updated else first
        apart = not any(set(a.optimizers) & set(b.optimizers) for a in own[wasted] for b in shared)
        return wasted if own[wasted] and apart else None
    optimizers = {optimizer for weight in shared for optimizer in weight.optimizers}
    for done, other in ((first, second), (second, first)):
        theirs = {optimizer for weight in own[done] for optimizer in weight.optimizers}
        if optimizers and theirs - optimizers and not own[other]:
            return done
    return None
