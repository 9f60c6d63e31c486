"""When to watch closely. A turn is one round of the program's backward calls."""

from __future__ import annotations

from dataclasses import dataclass, field

FIRST_TURNS = 40  # enough for the slowest rule to be sure, also under gradient accumulation
NEW_TURNS = 12  # after a new backward call or optimizer
PERIOD = 199  # a prime, so that the watched turn drifts through any inner loop
SURE_TURNS = 5  # watched whatever they cost
EXTRA_TURNS = 16  # the most that rules with a suspicion can add
WINDOW_OPS = 100_000  # a window that has seen its sure turns ends after so many operations
STRETCH_OPS = 200_000  # and any window after so many without a backward pass
GLANCE_OPS = 20_000  # for a window opened by `eval()`, where no backward is expected
_ROUTINE_FACTOR = 16  # an occasion that has used up its free windows gets none until it has come so many times as often
_MOST_STRETCHES = 16  # of watched turns that are remembered; a report names only the first few


@dataclass
class Schedule:
    every_step: bool = False
    steps: range = range(0)  # turns that the user asked for
    until: int = FIRST_TURNS  # the last turn of the current window
    sure: int = SURE_TURNS
    latest: int = FIRST_TURNS + EXTRA_TURNS
    window_ops: int = WINDOW_OPS
    stretch_ops: int = STRETCH_OPS
    occasions: dict[object, int] = field(default_factory=dict)
    watched: list[range] = field(default_factory=list)  # the first few stretches of turns, for the report
    watched_turns: int = 0
    last_watched: int = 0

    def wants(self, turn: int) -> bool:
        """Whether the turn should be watched."""
        if turn % PERIOD == 0 and turn > self.sure:
            self.open(turn, 1)
        return (
            turn <= self.sure or (turn <= self.until and self.window_ops > 0) or self.every_step or turn in self.steps
        )

    def next_due(self, turn: int) -> int:
        """The first turn after this one that `wants` could want, unless something new happens."""
        if turn < self.sure or self.every_step:
            return turn + 1
        periodic = turn + PERIOD - turn % PERIOD
        if turn + 1 >= self.steps.stop:
            return periodic
        return min(periodic, max(self.steps.start, turn + 1))

    def open(self, turn: int, turns: int, stretch_ops: int = STRETCH_OPS) -> None:
        """Watch `turns` turns, starting with this one."""
        last = turn + turns - 1
        self.until = max(self.until, last)
        self.latest = self.until + EXTRA_TURNS
        self.sure = max(self.sure, min(last, turn + SURE_TURNS - 1))
        self.window_ops = WINDOW_OPS
        self.stretch_ops = stretch_ops

    def extend(self, turn: int) -> None:
        """Watch the turn after this one too, within limits."""
        if turn < self.latest:
            self.until = max(self.until, turn + 1)
            self.sure = max(self.sure, turn + 1)

    def is_rare(self, occasion: object, free: int) -> bool:
        """Count an occasion for watching. Past the first `free`, only counts that are powers of two are taken."""
        count = self.occasions[occasion] = self.occasions.get(occasion, 0) + 1
        return count <= free or (count >= _ROUTINE_FACTOR * free and count.bit_count() == 1)

    def note_watched(self, turn: int) -> None:
        if turn == self.last_watched:
            return
        if self.watched and self.watched[-1].stop == turn:
            self.watched[-1] = range(self.watched[-1].start, turn + 1)
        elif len(self.watched) < _MOST_STRETCHES:
            self.watched.append(range(turn, turn + 1))
        self.watched_turns += 1
        self.last_watched = turn
