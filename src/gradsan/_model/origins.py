"""Which operation built which node, found from the node's number without touching it."""

from __future__ import annotations

from bisect import bisect_left, bisect_right, insort
from operator import attrgetter

from gradsan._model.events import Op

# Operations that are kept for good, and of the latest windows. Each takes about 200 bytes.
_MOST_PINNED = 100_000
_MOST_LOOSE = 100_000
_start = attrgetter("seq")


class Origins:
    """Set-up and first iterations are kept, since a stale graph dates from them; later windows are let go."""

    def __init__(self) -> None:
        self._ops: list[Op] = []
        self._pinned = 0
        self._window = 0  # where the latest window starts

    def add(self, op: Op) -> None:
        if self._ops and op.seq < self._ops[-1].seq:  # replicas run side by side, each with dates of its own
            insort(self._ops, op, key=_start)
        else:
            self._ops.append(op)
        if len(self._ops) > _MOST_PINNED + _MOST_LOOSE:
            self._pinned = _MOST_PINNED
            self._drop(len(self._ops) - _MOST_LOOSE // 2)

    def find(self, seq: int) -> Op | None:
        position = bisect_right(self._ops, seq, key=_start) - 1
        return self._ops[position] if position >= 0 and seq < self._ops[position].end else None

    def since(self, seq: int) -> list[Op]:
        return self._ops[bisect_left(self._ops, seq, key=_start) :]

    def pin(self) -> None:
        self._pinned = min(len(self._ops), _MOST_PINNED)

    def open_window(self) -> None:
        """The last window in which a node was built stays, since unwatched iterations take their lines from it."""
        if len(self._ops) > self._window:
            self._drop(self._window)
            self._window = len(self._ops)

    def _drop(self, stop: int) -> None:
        if stop > self._pinned:
            del self._ops[self._pinned : stop]
            self._window = max(self._pinned, self._window - (stop - self._pinned))
