"""When a graph was built decides what is wrong when a pass finds it freed, changed or outdated."""

from __future__ import annotations

from enum import Enum


class Lifetime(Enum):
    """The value is the kind of fault. A graph of the current iteration is none of these: it has been shared by two
    passes, or what it saved has been overwritten.
    """

    BUILT_ONCE = "stale-graph"  # before the loop, or once for a cache
    RENEWED = "carried-state"  # in an earlier iteration, as it is in each
    REPLACES_LEAF = "rebound-leaf"  # likewise, and it has taken the name of a leaf that it was computed from
