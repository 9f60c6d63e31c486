"""What a diagnosis takes for granted, since the program was not run."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from gradsan._findings import Severity
from gradsan._kinds.inferences import Assumptions, Premise
from gradsan._static.graph import BackwardCall, Node, reachable
from gradsan._static.moments import Moment
from gradsan._static.rules import naming


def assumed(
    premise: Premise, *, nodes: Iterable[Node] = (), moments: Sequence[Moment] = (), weights: Sequence[str] = ()
) -> Assumptions:
    """The premise, and whatever the nodes and moments of the fault rest on."""
    implied = [iteration.loop for moment in moments for iteration in moment.iterations if iteration.loop.implied]
    spans_calls = len({moment.iterations[0] for moment in moments if moment.iterations}) > 1
    frameworks = (moment.framework for moment in moments if isinstance(moment, BackwardCall))
    return Assumptions(
        premise=premise,
        weights=weights,
        unseen_models=_unseen_models(nodes),
        has_unseen_caller=bool(implied),
        repeated_method=getattr(implied[0].at, "name", None) if implied and spans_calls else None,
        framework=next(filter(None, frameworks), None),
        is_conditional=any(moment.guard.chain for moment in moments),
    )


def severity(assumptions: Assumptions, *, raises: bool = True) -> Severity:
    """An error is a fault that raises, in code that was seen whole."""
    return "error" if raises and not assumptions.rests_on_unseen else "warning"


def _unseen_models(nodes: Iterable[Node]) -> list[str]:
    """Their names, with the one that is furthest from the nodes first."""
    calls = {naming.text(getattr(node.at, "func", None)): node for node in reachable(nodes) if node.op == "unseen"}
    names = [name for name, node in calls.items() if name and node.callee and node.callee.role == "module"]
    return names[::-1]
