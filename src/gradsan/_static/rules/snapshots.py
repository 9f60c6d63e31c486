"""What is meant as a copy of weights, and shares their memory."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from gradsan._engine.diagnosis import Diagnosis
from gradsan._kinds.aliased_snapshot import AliasedSnapshot, Taken
from gradsan._kinds.inferences import Premise
from gradsan._source.syntax import last_word
from gradsan._static.flow.guards import Value
from gradsan._static.flow.values import Map, Tensor, contents
from gradsan._static.moments import Moment
from gradsan._static.record import Alias, ExecutionRecord
from gradsan._static.rules import assumptions, naming, places


def aliases(record: ExecutionRecord) -> Iterator[Diagnosis]:
    first_by_place = {alias.taken.at: alias for alias in reversed(record.aliases)}
    for alias in first_by_place.values():
        yield _alias(record, alias)


def _first_name(record: ExecutionRecord, taken: Moment) -> str | None:
    """The first name of anything that holds what was taken at this moment."""
    for moment, target, value in record.named:
        if moment.time > taken.time and any(_when_taken(item) is taken for item in contents(value)):
            return naming.text(target)
    return None


def _when_taken(value: Value) -> Moment | None:
    if isinstance(value, Tensor):
        return value.alias
    if type(value) is Map and value.snapshot:
        return value.snapshot[0]
    return None


def _how_taken(taken: Moment) -> Taken:
    if isinstance(taken.at, ast.Attribute):
        return "data"
    is_state = isinstance(taken.at, ast.Call) and last_word(taken.at.func) == "state_dict"
    return "state_dict" if is_state else "detach"


def _alias(record: ExecutionRecord, alias: Alias) -> Diagnosis:
    facts = AliasedSnapshot(
        name=_first_name(record, alias.taken),
        location=places.place(alias.taken),
        taken=_how_taken(alias.taken),
        use=alias.use,
        used=places.place(alias.used),
        update=places.place(alias.write),
    )
    return Diagnosis(facts, inference=assumptions.assumed(Premise.MEANT_AS_COPY))
