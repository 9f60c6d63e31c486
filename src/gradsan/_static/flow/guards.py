"""Conditions whose outcome the source does not tell, and values that depend on them.

Both arms of an unknown `if` run, one after the other, each under a guard: the conditions that hold there.
A write under a guard leaves a `Phi`, as in SSA form: the new value if the guard holds, else the old one.
A read resolves whatever the current guard decides. So no state is ever copied or merged.
"""

from __future__ import annotations

import ast
from collections.abc import Sequence
from typing import Any

from gradsan._static.flow.limits import CONDITIONS, LimitReached

# An abstract value: a constant of Python's, a Phi, or an object that models a tensor, list, function and so on.
Value = Any
# The lack of a value: an unset variable, or an entry that is not in its container.
ABSENT: Any = object()


class Condition:
    """One unknown truth value. `site` is the expression that it came from, which a loop may meet again."""

    __slots__ = ("implies", "once", "rare", "seldom", "site")

    def __init__(self, site: object, *, once: bool = False, rare: bool = False) -> None:
        self.site = site
        self.once = once  # It may hold in one iteration only, as `i == last` does.
        self.seldom = False  # It fails for many iterations on end, as `i % 1000 == 0` does.
        self.rare = rare  # It holds only if an exception was raised.
        # An outcome, and the literals that follow from it: if `a and b` is true, so are `a` and `b`.
        self.implies: tuple[bool, Sequence[Literal]] | None = None


Literal = tuple[Condition, bool]  # As in logic, this is a condition together with one of its outcomes.
Truth = bool | Literal  # The result of a test is either known, or is true exactly when a literal holds.
Facts = dict[Condition, bool]


class Guard:
    """What holds where the program now is.

    `facts` has every known outcome. `chain` has only the branches that were entered, which are the
    conditions that a write depends on.
    """

    __slots__ = ("chain", "facts")

    def __init__(self, facts: Facts, chain: tuple[Literal, ...]) -> None:
        self.facts = facts
        self.chain = chain

    def also(self, literal: Literal, *, assumed: bool = False) -> Guard:
        """The guard under which the literal holds too. Writes do not depend on a literal that is only `assumed`."""
        if len(self.facts) > CONDITIONS:
            raise LimitReached("depends on too many unknown conditions", CONDITIONS, "at once")
        cond, outcome = literal
        facts = self.facts.copy()
        facts[cond] = outcome
        if cond.implies:
            _add_implied(facts, literal)
        return Guard(facts, self.chain if assumed else (*self.chain, literal))

    def since(self, other: Guard) -> list[Literal]:
        """The branches that have been entered here, and whose outcome the other guard does not know."""
        return [literal for literal in self.chain if literal[0] not in other.facts]


def _add_implied(facts: Facts, literal: Literal) -> None:
    pending = [literal]
    expanded = set()  # Conditions share their parts, so there may be very many ways to one of them.
    while pending:
        cond, outcome = pending.pop()
        facts[cond] = outcome
        if cond.implies and cond.implies[0] == outcome and cond not in expanded:
            expanded.add(cond)
            pending += cond.implies[1]


ALWAYS = Guard({}, ())


class Phi:
    """`yes` if `cond` holds, else `no`. These two are its arms, and each may be a Phi again."""

    __slots__ = ("arms", "cond", "merged", "no", "size", "yes")

    def __init__(self, cond: Condition, yes: Value, no: Value) -> None:
        self.cond = cond
        self.yes = yes
        self.no = no
        self.size: int = (yes.size if type(yes) is Phi else 1) + (no.size if type(no) is Phi else 1)
        self.arms: tuple[Value, ...] | None = None  # This is what `arms` gives, once that has been asked for.
        # A cache: the nodes that the arms had, and the one tensor that was made to stand for all of them.
        self.merged: Value = None


def opposite(literal: Literal) -> Literal:
    cond, outcome = literal
    return cond, not outcome


def negated(truth: Truth) -> Truth:
    return not truth if isinstance(truth, bool) else opposite(truth)


def either(literal: Literal, then: Value, otherwise: Value) -> Value:
    """The value that is `then` if the literal holds, and else `otherwise`."""
    if then is otherwise:
        return then
    if type(then) is type(otherwise) and type(then) in (int, str, float) and then == otherwise:
        return then
    cond, outcome = literal
    return Phi(cond, then, otherwise) if outcome else Phi(cond, otherwise, then)


def resolved(value: Value, facts: Facts) -> Value:
    """The value, without the alternatives that the facts rule out."""
    while type(value) is Phi and value.cond in facts:
        value = value.yes if facts[value.cond] else value.no
    if type(value) is not Phi or value.size == 2 or not facts:  # With two alternatives, neither arm is a Phi.
        return value
    yes, no = resolved(value.yes, facts), resolved(value.no, facts)
    return value if yes is value.yes and no is value.no else either((value.cond, True), yes, no)


def where_all(literals: Sequence[Literal], new: Value, old: Value) -> Value:
    """`new` where all the literals hold, else `old`."""
    if type(old) is not Phi:
        for literal in reversed(literals):
            new = either(literal, new, old)
        return new
    others = []
    for cond, outcome in literals:
        others.append(resolved(old, {cond: not outcome}))
        old = resolved(old, {cond: outcome})
    for literal, other in zip(reversed(literals), reversed(others), strict=True):
        new = either(literal, new, other)
    return new


def arms(value: Value) -> tuple[Value, ...]:
    """Every value that this one may be."""
    if type(value) is not Phi:
        return () if value is ABSENT else (value,)
    if value.arms is None:
        value.arms = arms(value.yes) + arms(value.no)
    return value.arms


def can_both_run(first: Guard, second: Guard) -> bool:
    """Whether a program that gets to one of these places can be taken to get to both.

    That is so if one lies under no condition but the other's, be it in another iteration. Two unrelated
    conditions may well exclude each other.
    """
    if first is second:
        return True
    only_first = _further_tests(first.facts, second.facts)
    only_second = _further_tests(second.facts, first.facts)
    if only_first is None or only_second is None:
        return False
    return only_first <= only_second or only_second <= only_first


def _further_tests(mine: Facts, theirs: Facts) -> set[tuple[object, bool]] | None:
    """The tests that only `mine` depends on. None if one contradicts `theirs`, or needs an exception to be raised."""
    tests = set()
    for cond, outcome in mine.items():
        if theirs.get(cond) is outcome:
            continue
        if cond in theirs or (cond.rare and outcome):
            return None
        # The same test in another iteration counts as the same, unless it can succeed only once.
        test = cond if cond.once and outcome else cond.site
        tests.add((test, outcome))
    return tests


def remainder(before: Guard, at: ast.AST) -> Guard:
    """The guard of the paths that go on, where some have left under conditions that one literal cannot negate."""
    return before.also((Condition(at), False))


def contradict(first: Facts, second: Facts) -> bool:
    return any(first.get(cond, outcome) != outcome for cond, outcome in second.items())
