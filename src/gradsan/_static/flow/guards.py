"""Conditions whose outcome the source does not tell, and values that depend on them.

Both arms of an unknown `if` run, one after the other, each under a guard. A write under a guard
leaves a `Phi`: the new value if the guard holds, else the old one. A read resolves what the guard
of the moment decides. So no state is ever copied or merged.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from typing import Any

from gradsan._static.flow.limits import CONDITIONS, LimitReached

Value = Any  # a constant of Python's, a Phi, or one of the classes in values.py
ABSENT: Any = object()  # no value: an unset variable, or an entry that is not in its container


class Cond:
    """One unknown truth. `site` is the expression that it came from, which a loop may meet again."""

    __slots__ = ("implies", "once", "rare", "seldom", "site")

    def __init__(self, site: object, *, once: bool = False, rare: bool = False) -> None:
        self.site = site
        self.once = once  # like `i == last`: may hold in one iteration only
        self.seldom = False  # like `i % 1000 == 0`: it fails for many iterations on end
        self.rare = rare  # an exception was raised
        self.implies: tuple[bool, Sequence[Literal]] | None = None  # with this outcome, these hold too


Literal = tuple[Cond, bool]
Truth = bool | Literal
Facts = dict[Cond, bool]


class Guard:
    """What holds where the program now is. Writes depend on `chain`; the other facts are assumed."""

    __slots__ = ("chain", "facts")

    def __init__(self, facts: Facts, chain: tuple[Literal, ...]) -> None:
        self.facts = facts
        self.chain = chain

    def also(self, literal: Literal, *, assumed: bool = False) -> Guard:
        if len(self.facts) > CONDITIONS:
            raise LimitReached("depends on too many unknown conditions", CONDITIONS, "at once")
        facts = dict(self.facts)
        pending = [literal]
        expanded = set()  # conditions share their parts, so there may be very many ways to one of them
        while pending:
            cond, outcome = pending.pop()
            facts[cond] = outcome
            if cond.implies and cond.implies[0] == outcome and cond not in expanded:
                expanded.add(cond)
                pending += cond.implies[1]
        return Guard(facts, self.chain if assumed else (*self.chain, literal))

    def since(self, other: Guard) -> list[Literal]:
        return [literal for literal in self.chain if literal[0] not in other.facts]


ALWAYS = Guard({}, ())


class Phi:
    """`yes` if `cond` holds, else `no`."""

    __slots__ = ("cond", "merged", "no", "size", "yes")

    def __init__(self, cond: Cond, yes: Value, no: Value) -> None:
        self.cond = cond
        self.yes = yes
        self.no = no
        self.size: int = (yes.size if type(yes) is Phi else 1) + (no.size if type(no) is Phi else 1)
        self.merged: Value = None  # the same as one tensor, once an operation has needed that


def negated(truth: Truth) -> Truth:
    return not truth if isinstance(truth, bool) else (truth[0], not truth[1])


def either(literal: Literal, then: Value, otherwise: Value) -> Value:
    if then is otherwise or (type(then) is type(otherwise) and type(then) in (int, str, float) and then == otherwise):
        return then
    return Phi(literal[0], then, otherwise) if literal[1] else Phi(literal[0], otherwise, then)


def settled(value: Value, facts: Facts) -> Value:
    """The value, without the alternatives that the facts rule out."""
    if type(value) is not Phi or not facts:
        return value
    outcome = facts.get(value.cond)
    if outcome is not None:
        return settled(value.yes if outcome else value.no, facts)
    if value.size == 2:
        return value
    yes, no = settled(value.yes, facts), settled(value.no, facts)
    return value if yes is value.yes and no is value.no else either((value.cond, True), yes, no)


def chosen(literals: Sequence[Literal], new: Value, old: Value) -> Value:
    """`new` where all the literals hold, else `old`."""
    others = []
    for cond, outcome in literals:
        others.append(settled(old, {cond: not outcome}))
        old = settled(old, {cond: outcome})
    for literal, other in zip(reversed(literals), reversed(others), strict=True):
        new = either(literal, new, other)
    return new


def arms(value: Value) -> Iterator[Value]:
    """Every value that this one may be."""
    if type(value) is Phi:
        yield from arms(value.yes)
        yield from arms(value.no)
    elif value is not ABSENT:
        yield value


def together(first: Guard, second: Guard) -> bool:
    """Whether a program that gets to one of these places can be taken to get to both.

    That is so if one lies under no condition but the other's, be it in another iteration. Two
    unrelated conditions may well exclude each other.
    """
    if first is second:
        return True
    extras = []
    for mine, theirs in ((first.facts, second.facts), (second.facts, first.facts)):
        extra = [(cond, outcome) for cond, outcome in mine.items() if theirs.get(cond) is not outcome]
        if any(cond in theirs or (cond.rare and outcome) for cond, outcome in extra):
            return False
        extras.append({(cond if cond.once and outcome else cond.site, outcome) for cond, outcome in extra})
    return extras[0] <= extras[1] or extras[1] <= extras[0]


def remainder(before: Guard, at: ast.AST) -> Guard:
    """The guard of the paths that go on, where some have left under conditions that one literal cannot negate."""
    return before.also((Cond(at), False))
