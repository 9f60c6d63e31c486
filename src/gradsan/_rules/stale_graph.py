"""A graph that was built once serves several iterations."""

from __future__ import annotations

from dataclasses import replace

from gradsan._findings import Finding, Fix
from gradsan._rules.reuse import Reuse
from gradsan._source.naming import in_iteration, line_of
from gradsan._words import quoted


def finding(reuse: Reuse) -> Finding:
    subject, it = reuse.subject, reuse.agree("it", "them")
    verb = f"{reuse.agree('is', 'are')} {'computed once and cached' if reuse.cached else 'computed once'}"
    message = f"{subject} {verb}, but later iterations backpropagate through {it}"
    if reuse.needed_in == 1:
        message = f"{subject} still {reuse.agree('carries', 'carry')} a graph that was spent before this loop began"
    label = "graph built once," + (in_iteration(reuse.built_in) or " before the loop")
    notes = []
    if reuse.outdated and reuse.symptom == "silent":
        notes.append(f"{quoted(reuse.outdated)} changed since, and {subject} did not follow")
    elif reuse.symptom == "freed" and reuse.outdated:
        notes.append(
            f"retain_graph=True is no repair: {subject} would not follow the updates of {quoted(reuse.outdated)}"
        )
    found = reuse.finding("stale-graph", message, label, notes, _fixes(reuse))
    if reuse.symptom == "silent" and reuse.starved and not reuse.outdated:
        advice = ("the gradients are right, but every iteration walks this graph again",)
        return replace(found, severity="advice", notes=advice, fix=_keep(reuse), alternatives=())
    return found


def _fixes(reuse: Reuse) -> list[Fix]:
    subject, it = reuse.subject, reuse.agree("it", "them")
    line = line_of(reuse.built or reuse.location, reuse.location)
    afresh = f"move {line_of(reuse.statement or reuse.location, reuse.location)} into the loop"
    if reuse.loop_line:
        afresh += f" that starts in line {reuse.loop_line}"
    if reuse.cached:
        afresh = "stop caching it, or let the cache last for one iteration only"
    elif reuse.in_constructor or reuse.first.startswith("self."):
        afresh = f"compute {subject} where {reuse.agree('it is', 'they are')} used, in every iteration"
    recompute = f"to build a new graph in each iteration, {afresh}"
    if reuse.starved:
        lost = quoted(reuse.starved)
        why = f"backward reaches {lost} only through {subject}: detaching would run, and silently stop that training"
        if reuse.for_derivative:
            why = f"the derivative needs the path back to {lost}, so detaching is no repair"
        return [Fix("recompute", why, recompute), *([_keep(reuse)] if not reuse.outdated else [])]
    if reuse.is_target:
        why = f"the program differentiates for {subject}, and needs nothing behind {it}"
        return [Fix("make-leaf", why, f"to start the graph at {subject}, end {line} with `.detach().requires_grad_()`")]
    if reuse.is_term:
        why = f"{subject} {reuse.agree('is', 'are')} a term of the loss: detached, that term would train nothing"
        return [Fix("recompute", why, recompute)]
    action = (
        f"to use {subject} as {reuse.agree('a constant', 'constants')}, "
        f"compute {it} under `torch.no_grad()` or detach {it}"
    )
    why = "nothing that this loop trains depends on the old graph for its gradient; `.clone()` would keep the graph"
    fixes = [Fix("detach", why, action)]
    if reuse.outdated:
        fixes.append(
            Fix("recompute", "", f"if {subject} should follow {quoted(reuse.outdated)} as training goes on, {afresh}")
        )
    return fixes


def _keep(reuse: Reuse) -> Fix:
    names = ", ".join(reuse.names[:3]) or "x"
    action = f"to compute {reuse.subject} only once, write `{names} = gradsan.keep({names})` before the loop"
    if reuse.for_derivative:
        action += "; `gradsan.linearize` also stores the derivative, and is faster"
    return Fix(
        "retain",
        f"this is exact as long as {quoted(reuse.starved)} {'stays' if len(reuse.starved) == 1 else 'stay'} unchanged",
        action,
    )
