"""How much the interpreter may do for one entry point. A few lines of source can ask for any amount."""

from __future__ import annotations

# A step is a statement, a call or an iteration. This many take about a second.
STEPS = 20_000
STEPS_PER_LINE = 20
# Values are counted wherever one step can make or visit any number of them, as `[*a, *a]` does.
# Real code uses up its steps long before: nothing in torch or transformers counts more than 30,000 values.
VALUES = 200_000
VALUES_PER_LINE = 100
# Each place in the program keeps its own copy of the conditions that hold there, so their cost is quadratic.
CONDITIONS = 1000
# Texts are followed because they serve as keys and names. Those are short, and joining texts can double them.
LONGEST_TEXT = 200
# Repeating or joining a list can double it, so a list that grows longer than this keeps only samples of its items.
LONGEST_LIST = 64


class LimitReached(Exception):
    """The entry point is not followed to its end. The message says what it does, as in `calls too much code`."""

    def __init__(self, excess: str, limit: int, unit: str) -> None:
        super().__init__(f"{excess} to be followed to its end (the limit is {limit:,} {unit})")
