"""Kinds that have something in common."""

# A graph that outlives its iteration.
OLD_GRAPH = ("stale-graph", "carried-state", "rebound-leaf")
# A graph that is needed after it has been freed or outdated.
SPENT_GRAPH = (*OLD_GRAPH, "shared-forward", "stepped-weights")
# A tensor that should train gets no gradient, or none of use.
MISSING_GRADIENT = ("non-leaf-grad", "cut-graph", "zero-gradient")
