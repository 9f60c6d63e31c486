"""What is meant as a copy of weights, and shares their memory."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from gradsan._findings import Event, Finding, Fix
from gradsan._static.flow.guards import Value
from gradsan._static.flow.values import Map, Tensor, contents
from gradsan._static.moments import Moment
from gradsan._static.record import Alias, ExecutionRecord
from gradsan._static.rules import wording


def aliases(record: ExecutionRecord) -> Iterator[Finding]:
    first_by_place = {alias.taken.at: alias for alias in reversed(record.aliases)}
    for alias in first_by_place.values():
        yield _alias(record, alias)


def _first_name(record: ExecutionRecord, taken: Moment) -> str | None:
    """The first name of anything that holds what was taken at this moment."""
    for moment, target, value in record.named:
        if moment.time > taken.time and any(_when_taken(item) is taken for item in contents(value)):
            return wording.text(target)
    return None


def _when_taken(value: Value) -> Moment | None:
    if isinstance(value, Tensor):
        return value.alias
    if type(value) is Map and value.snapshot:
        return value.snapshot[0]
    return None


def _alias(record: ExecutionRecord, alias: Alias) -> Finding:
    taken = alias.taken
    name = _first_name(record, taken)
    who = wording.subject(name, "this snapshot")
    location = wording.place(taken)
    is_state = isinstance(taken.at, ast.Call) and getattr(taken.at.func, "attr", "") == "state_dict"
    how = "wrap it in `copy.deepcopy(...)`" if is_state else "add `.clone()`"
    use = "the difference is always zero" if alias.use == "compared" else f"the latest weights are {alias.use}"
    return Finding(
        "aliased-snapshot",
        "warning",
        f"{who} shares its memory with the weights, so it changes with every update",
        name,
        location,
        "not a copy",
        (name,) if name else (),
        (
            Event("stored", location, None, "not a copy"),
            Event("overwritten", wording.place(alias.write), None, "changed along with the weights"),
            Event("needed", wording.place(alias.used), None, use),
        ),
        (
            f"`{'state_dict()' if is_state else 'detach()'}` leaves the graph behind, and copies no values",
            wording.assumption(f"{who} is meant to keep the values that it had"),
        ),
        Fix(
            "copy",
            "a copy has memory of its own, which updates leave alone",
            f"to keep the values of that moment, {how}",
        ),
    )
