"""One thread's clock, by which nodes, passes and updates are dated.

PyTorch numbers the nodes that each thread builds, so a node's number dates it without anyone having watched it. The
clock is that count, plus one for each date that has been reserved for nodes of other threads. In a program that keeps
to one thread on the CPU, a date is simply the number.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from threading import get_ident

from gradsan._torch.private import hide_from_compiler, sequence_nr

# Of more reservations, the middle half is forgotten. Nodes from that time then seem older than they are, but never
# older than one that came before them.
_MOST_RESERVATIONS = 1 << 14


class Clock:
    __slots__ = ("_reservations", "_reserved", "_thread", "latest", "offset")

    def __init__(self) -> None:
        self.offset = 0  # what turns the running thread's count into a date
        self._reserved = 0  # how many dates have been reserved
        self.latest = 0  # the last reading
        self._thread = get_ident()
        self._reservations: list[tuple[int, int]] = []  # PyTorch's count at each, and the offset from then on

    def is_local(self) -> bool:
        """Whether the running thread is the clock's own."""
        return get_ident() == self._thread

    def now(self) -> int:
        """The date of the next node. A device's thread cannot read the count, and gets the last reading."""
        if get_ident() == self._thread:
            self.latest = sequence_nr() + self.offset
        return self.latest

    def reserve(self, count: int = 1) -> int:
        """The first of so many dates, which are later than all so far, and earlier than all to come."""
        date = self.now()
        if len(self._reservations) >= _MOST_RESERVATIONS:
            del self._reservations[_MOST_RESERVATIONS // 4 : -_MOST_RESERVATIONS // 4]
        number = date - self._reserved
        self._reserved += count
        self.offset += count
        self.latest = date + count
        self._reservations.append((number, self._reserved))
        return date

    @contextmanager
    def counting_from(self, start: int) -> Iterator[None]:
        """While the clock's own thread waits: let another date its nodes from a reserved date on."""
        try:
            self.offset = start
            yield
        finally:
            self.offset = self._reserved

    def date_of(self, number: int) -> int:
        """The date of the node that this thread built with that number."""
        position = bisect_right(self._reservations, (number, self._reserved))
        if not position:
            return number
        _, offset = self._reservations[position - 1]
        return number + offset


hide_from_compiler(Clock.now.__code__)
