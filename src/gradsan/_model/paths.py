"""The ways by which the program reaches an object, such as `self.memory[3]`."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import takewhile
from types import CodeType
from typing import Literal, NamedTuple

# A report shows one short name for a tensor, so a few short paths are enough to choose from.
MOST_PATHS = 8
_LONGEST_PATH = 12
_MOST_PARTIAL_PATHS = 400  # that are tried for one object; a densely linked heap has millions
_PROMPT_RESULTS = re.compile(r"_+\d*|Out|_oh")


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

    @property
    def starts_at_self(self) -> bool:
        """Whether it starts at a method's own object, whatever the method calls that."""
        root = self.steps[0]
        return root.scope is not None and root.text == instance_name(root.scope)

    @property
    def is_prompt_result(self) -> bool:
        """Whether it starts at a variable in which a prompt or a notebook keeps earlier results."""
        return _PROMPT_RESULTS.fullmatch(self.steps[0].text) is not None

    @property
    def last_word(self) -> str:
        """`hidden` for `self.hidden[0]`."""
        return self.container().steps[-1].text

    def outermost_list(self) -> Path:
        """The path up to its first position: `log` for `log[3]["loss"]`."""
        return Path(tuple(takewhile(lambda step: step.kind != "index", self.steps)))

    def holder(self) -> Path:
        """The path less the positions and keys at its end: `table` for `table["water"][0]`."""
        steps = self.steps
        while steps[-1].kind in ("index", "ring", "key"):
            steps = steps[:-1]
        return Path(steps)

    def public_part(self) -> Path:
        """The path up to its first private attribute."""
        return Path((self.steps[0], *takewhile(lambda step: not step.text.startswith("_"), self.steps[1:])))

    def container(self) -> Path:
        """The path less the positions at its end: `self.hidden` for `self.hidden[0]`."""
        steps = self.steps
        while steps[-1].kind in ("index", "ring"):
            steps = steps[:-1]
        return Path(steps)


def instance_name(code: CodeType) -> str | None:
    """The first parameter of a method, which is `self` by custom."""
    owner, _, _ = code.co_qualname.rpartition(".")
    is_method = bool(owner) and not owner.endswith("<locals>") and code.co_argcount > 0
    return code.co_varnames[0] if is_method else None


def ranked(paths: Iterable[Path], usual: str | None = None, avoid_locals: bool = False) -> list[Path]:
    """The best name for a report first. `usual` is the one that the object was given as it was made."""

    def flaws(path: Path) -> tuple[int, ...]:
        is_local = path.steps[0].scope is not None and not path.starts_at_self
        return (
            path.is_prompt_result,
            not path.has("member"),
            path.is_obscure,
            str(path) != usual,
            avoid_locals and is_local,
            path.has("index", "call"),
            len(path.steps),
        )

    return sorted(paths, key=flaws)


def best(paths: Iterable[Path]) -> Path:
    return ranked(paths)[0]


class Holders:
    """Who held what during one search, by ids alone."""

    def __init__(self) -> None:
        self.edges: dict[int, list[tuple[int | None, Step]]] = {}
        self.plain_containers: set[int] = set()  # the lists, tuples and dicts that are attributes of modules
        self.plain_tensors: set[int] = set()  # likewise the tensors, other than parameters and buffers

    def is_hidden_from_module(self, key: int) -> bool:
        """Whether the object, or one that holds it, is only in such containers, where `parameters()` does not look."""
        for _ in range(_LONGEST_PATH):
            parents = [parent for parent, _ in self.edges.get(key, ()) if parent is not None]
            if not parents:
                return False
            if self.plain_containers.issuperset(parents):
                return True
            key = next(parent for parent in parents if parent not in self.plain_containers)
        return False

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
