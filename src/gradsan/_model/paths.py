"""The ways by which the program reaches an object, such as `self.memory[3]`."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from types import CodeType
from typing import Literal, NamedTuple

# A report shows one short name for a tensor, so a few short paths are enough to choose from.
MOST_PATHS = 8
_LONGEST_PATH = 12
_MOST_PARTIAL_PATHS = 400  # that are tried for one object; a densely linked heap has millions


class Step(NamedTuple):
    """`root` is a variable of `scope` (None for a global); `ring` is an index into a deque with a `maxlen`."""

    kind: Literal["root", "attribute", "member", "key", "index", "ring", "call"]
    text: str
    scope: CodeType | None = None

    def __str__(self) -> str:
        shapes = {"root": "{}", "attribute": ".{}", "member": ".{}", "call": "({})"}
        return shapes.get(self.kind, "[{}]").format(self.text)


@dataclass(frozen=True, slots=True)
class Path:
    """How the program reaches an object. A `member` step is a module's registered parameter or buffer."""

    steps: tuple[Step, ...]

    def __str__(self) -> str:
        return "".join(map(str, self.steps))

    def has(self, *kinds: str) -> bool:
        return any(step.kind in kinds for step in self.steps)

    @property
    def is_obscure(self) -> bool:
        """Whether it leads through someone's private attributes."""
        return any(step.text.startswith("_") for step in self.steps[1:])

    def container(self) -> Path:
        """The path less the positions at its end: `self.hidden` for `self.hidden[0]`."""
        steps = self.steps
        while steps[-1].kind in ("index", "ring"):
            steps = steps[:-1]
        return Path(steps)


class Holders:
    """Who held what during one search, by ids alone."""

    def __init__(self) -> None:
        self.edges: dict[int, list[tuple[int | None, Step]]] = {}

    def paths(self, key: int) -> list[Path]:
        """The shortest few ways to the object."""
        found: list[Path] = []
        queue: deque[tuple[int, tuple[Step, ...], tuple[int, ...]]] = deque([(key, (), (key,))])
        for _ in range(_MOST_PARTIAL_PATHS):
            if not queue or len(found) >= MOST_PATHS:
                break
            current, steps, passed = queue.popleft()
            for parent, step in self.edges.get(current, ()):
                if parent is None:
                    found.append(Path((step, *steps)))
                elif parent not in passed and len(steps) < _LONGEST_PATH:
                    queue.append((parent, (step, *steps), (*passed, parent)))
        return list(dict.fromkeys(found))


Sighting = tuple[Holders, int]  # a search, and the id that an object had in it


def paths_of(sightings: Iterable[Sighting]) -> list[Path]:
    return list(dict.fromkeys(path for holders, key in sightings for path in holders.paths(key)))
