"""The table of parameters in words: the statement that closes a report, and the table folded by module."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Sequence

from gradsan._findings import ParameterRow
from gradsan._words import counted, listed, quoted

HEADINGS = ("module", "tensors", "values", "used", "gradient", "update", "optimizer", "dtype", "outcome")
LEGEND = (
    "gradient: the largest in the last watched iteration; update: the last measured step over the size of the weights"
)
# For each link at which a parameter can stop: the words in the table, and those after its name in a sentence.
_STOPS = {
    "not-used": ("not used", "had no use in any watched forward pass"),
    "not-reached": ("no gradient", "took part in the forward pass, but got no gradient"),
    "zero-gradient": ("zero gradient", "got only gradients of zero"),
    "not-finite": ("not finite", "got gradients or values that are not finite"),
    "not-applied": ("not applied", "got a gradient that no update applied"),
    "not-moved": ("not moved", "had a gradient applied, but moved hardly or not at all"),
    "unknown": ("unknown", "could not be followed: the updates were not watched, or the values could not be read"),
}
_STEP = re.compile(r"\[[^\]]*\]|\.?[^.\[]+")
_POSITION = re.compile(r"\[\d+\]")


def statement(rows: Sequence[ParameterRow]) -> list[str]:
    """How many parameters got a gradient and moved, and a line for each link at which others stopped."""
    counts = Counter(row.outcome for row in rows)
    trainable = len(rows) - counts["frozen"] - counts["idle"]
    parts = [_trained(counts["trained"], trainable)] if trainable else []
    if counts["frozen"]:
        parts.append(f"{_further(counts['frozen'], bool(parts))} frozen")
    if counts["idle"]:
        parts.append(f"{_further(counts['idle'], bool(parts))} in no optimizer and got no gradient")
    lines = ["; ".join(parts)] if parts else []
    for outcome, (_, words) in _STOPS.items():
        if names := [row.name for row in rows if row.outcome == outcome]:
            lines.append(f"{quoted(names, 2)} {words}")
    return lines


def _trained(trained: int, trainable: int) -> str:
    if trained < trainable:
        return f"{trained:,} of {counted(trainable, 'parameter')} got a gradient and moved"
    return f"{'the one parameter' if trained == 1 else f'all {trained:,} parameters'} got a gradient and moved"


def _further(count: int, follows: bool) -> str:
    subject = f"{count:,} more" if follows else counted(count, "parameter")
    return f"{subject} {'is' if count == 1 else 'are'}"


def folded(rows: Sequence[ParameterRow], most: int) -> list[tuple[str, ...]]:
    """At most so many lines of cells. Tensors share a line only if they share their outcome."""
    deepest = max((len(_STEP.findall(row.name)) for row in rows), default=0)
    ways: list[Callable[[str], str]] = [_module]
    ways += [_shortener(depth) for depth in range(deepest, 0, -1)]
    for way in ways:
        groups: dict[tuple[str, str], list[ParameterRow]] = {}
        for row in rows:
            groups.setdefault((way(row.name), row.outcome), []).append(row)
        if len(groups) <= most:
            break
    lines = [_cells(members[0].name if len(members) == 1 else name, members) for (name, _), members in groups.items()]
    if len(lines) <= most:
        return lines
    by_outcome: dict[str, list[ParameterRow]] = {}
    for row in rows:
        by_outcome.setdefault(row.outcome, []).append(row)
    return [_cells(listed([row.name for row in members], 1), members) for members in by_outcome.values()]


def _module(name: str) -> str:
    """`net[0]` for `net[0].weight`."""
    return "".join(_STEP.findall(name)[:-1]) or name


def _shortener(depth: int) -> Callable[[str], str]:
    """Names that differ only in positions become one: `blocks[*].attention`."""
    return lambda name: _POSITION.sub("[*]", "".join(_STEP.findall(_module(name))[:depth]))


def _cells(name: str, members: list[ParameterRow]) -> tuple[str, ...]:
    outcome = members[0].outcome
    used = sum(row.used for row in members)
    return (
        name,
        f"{len(members):,}",
        f"{sum(row.values for row in members):,}",
        "-" if outcome == "frozen" else {0: "no", len(members): "yes"}.get(used, f"{used:,}"),
        _largest([row.gradient for row in members]),
        _largest([row.update for row in members]),
        _distinct([row.optimizer for row in members]),
        _distinct([row.dtype for row in members]),
        _STOPS[outcome][0] if outcome in _STOPS else outcome,
    )


def _largest(sizes: list[float | None]) -> str:
    known = [size for size in sizes if size is not None]
    if not known:
        return "-"
    return f"{max(known):.1e}" if max(known) else "0"


def _distinct(words: list[str | None]) -> str:
    distinct = list(dict.fromkeys(word or "-" for word in words))
    return ", ".join(distinct) if len(distinct) <= 2 else "several"
