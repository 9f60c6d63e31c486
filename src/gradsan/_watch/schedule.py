"""When to watch closely. A turn is one round of the program's backward calls."""

from __future__ import annotations

from dataclasses import dataclass, field

FIRST_TURNS = 40
NEW_TURNS = 12  # after a new backward call or optimizer
PERIOD = 199  # a prime, so that the watched turn drifts through any inner loop
SURE_TURNS = 5  # watched whatever they cost
EXTRA_TURNS = 16  # the most that rules with a suspicion can add
WINDOW_OPS = 100_000  # a window that has seen its sure turns ends after so many operations
STRETCH_OPS = 200_000  # and any window after so many without a backward pass
GLANCE_OPS = 20_000  # for a window opened by `eval()`, where no backward is expected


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
        return min(periodic, max(self.steps.start, turn + 1)) if turn + 1 < self.steps.stop else periodic

    def open(self, turn: int, turns: int, stretch_ops: int = STRETCH_OPS) -> None:
        """Watch `turns` turns, starting with this one."""
        last = turn + turns - 1
        self.until, self.latest = max(self.until, last), max(self.until, last) + EXTRA_TURNS
        self.sure = max(self.sure, min(last, turn + SURE_TURNS - 1))
        self.window_ops, self.stretch_ops = WINDOW_OPS, stretch_ops

    def extend(self, turn: int) -> None:
        """Watch the turn after this one too, within limits."""
        if turn < self.latest:
            self.until, self.sure = max(self.until, turn + 1), max(self.sure, turn + 1)

    def is_rare(self, occasion: object, free: int) -> bool:
        """Count an occasion for watching. Past the first `free`, ever fewer of its like are taken."""
        count = self.occasions[occasion] = self.occasions.get(occasion, 0) + 1
        return count <= free or (count >= 16 * free and count & (count - 1) == 0)

    def note_watched(self, turn: int) -> None:
        if turn == self.last_watched:
            return
        if self.watched and self.watched[-1].stop == turn:
            self.watched[-1] = range(self.watched[-1].start, turn + 1)
        elif len(self.watched) < 16:
            self.watched.append(range(turn, turn + 1))
        self.watched_turns += 1
        self.last_watched = turn
