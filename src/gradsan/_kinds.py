"""The kinds of fault."""

from __future__ import annotations

from dataclasses import dataclass

# A graph that outlives its iteration.
OLD_GRAPH = ("stale-graph", "carried-state", "rebound-leaf")
# A graph that is needed after it has been freed or outdated.
SPENT_GRAPH = (*OLD_GRAPH, "shared-forward", "stepped-weights")
# A tensor that should train gets no gradient, or none of use.
MISSING_GRADIENT = ("non-leaf-grad", "cut-graph", "zero-gradient")


@dataclass(frozen=True)
class Kind:
    name: str
    summary: str
    # A finding of one of these kinds hides one of this kind that shares a subject with it.
    follows_from: tuple[str, ...] = ()
    # Whether it may have done harm long before it can be seen, so that only a run's first loss is known to be right.
    shows_late: bool = False


# Among findings of one severity this is the order of a report: causes come before what tends to follow from them.
_ALL = (
    Kind("stale-graph", "a graph that was built once is part of several iterations' backward"),
    Kind("carried-state", "a tensor made in one iteration feeds the next with its graph"),
    Kind("rebound-leaf", "the tensor being optimised is replaced by the result of its own update"),
    Kind("shared-forward", "within one iteration, two backward passes cross one forward pass"),
    Kind("stepped-weights", "an update changes weights that a pending backward still needs"),
    Kind("inplace-overwrite", "an in-place operation changes a value that backward needs"),
    Kind("nan-gradient", "the gradient, or the loss, stops being finite"),
    Kind(
        "non-leaf-grad",
        ".grad is read from, or an optimizer is given, a tensor that never receives one",
        follows_from=("cut-graph",),
        shows_late=True,
    ),
    Kind(
        "cut-graph",
        "a tensor meant to train gets no gradient, because the way to it is cut",
        follows_from=("cut-graph",),
    ),
    Kind(
        "zero-gradient",
        "the gradient arrives, and is zero everywhere",
        follows_from=("zero-gradient", "nan-gradient"),
    ),
    Kind("aliased-snapshot", "what is meant as a copy of a trained tensor is the same tensor", shows_late=True),
    Kind("uncleared-grad", "an update applies a gradient that still holds what an earlier update applied"),
    Kind(
        "graph-leak",
        "a log, list or average keeps each iteration's graph alive",
        follows_from=("graph-leak", *SPENT_GRAPH),
    ),
    Kind(
        "needless-retain",
        "retain_graph=True on a graph that is never walked again",
        follows_from=SPENT_GRAPH,
    ),
    Kind(
        "unused-grad",
        "a gradient is computed in each iteration for a tensor that nothing updates or reads",
        follows_from=(*SPENT_GRAPH, *MISSING_GRADIENT),
    ),
    Kind("unexplained-error", "autograd raised an error whose cause gradsan could not find"),
)
KINDS = {kind.name: kind for kind in _ALL}
