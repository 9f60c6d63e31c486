"""A tensor made in one iteration feeds the next with its graph."""

from __future__ import annotations

from gradsan._findings import Finding, Fix
from gradsan._rules.reuse import Reuse
from gradsan._source.naming import in_iteration, line_of
from gradsan._words import quoted


def finding(reuse: Reuse) -> Finding:
    message = f"{reuse.subject} {reuse.agree('carries', 'carry')} one iteration's graph into the next"
    notes = []
    if reuse.symptom == "freed":
        notes.append("retain_graph=True is no repair: each backward would then walk all earlier iterations too")
    elif reuse.symptom == "silent":
        notes.append("each backward also walks the earlier iterations, which were computed with earlier weights")
    return reuse.finding("carried-state", message, "graph built" + in_iteration(reuse.built_in), notes, _fixes(reuse))


def _fixes(reuse: Reuse) -> list[Fix]:
    subject, it = reuse.subject, reuse.agree("it", "them")
    afresh = f"empty {subject} after each backward" if reuse.in_list else f"start {subject} afresh after each backward"
    if reuse.is_term or reuse.starves_all:
        why = "what it still holds has been backpropagated already; detached, that part of the loss would train nothing"
        if not reuse.is_term:
            why = (
                f"backward reaches {quoted(reuse.starved)} only through {subject}, "
                "so detaching would stop that training"
            )
        return [Fix("reset", why, f"to backpropagate each iteration once, {afresh}")]
    action = f"to carry the values without their graph, detach {subject} between iterations"
    if reuse.in_list:
        action = (
            f"to store the values without their graph, detach what {line_of(reuse.location, reuse.location)} stores"
        )
    why = "everything that is trained also gets its gradient from the current iteration"
    if reuse.starved:
        why = f"the rest of the model keeps training; {quoted(reuse.starved)} would get no gradient through {it}"
    if reuse.nested:
        action += " (`gradsan.detach` takes whole tuples, lists and dicts)"
    fixes = [Fix("detach", why, action)]
    if reuse.recurrent:
        fixes.append(Fix("manual", "", "if gradients should reach back into earlier iterations, use `gradsan.tbptt`"))
    return [*fixes, Fix("reset", "", f"if iterations are meant to be independent, {afresh}")]
