"""The table of parameters, from the accounts of all threads."""

from __future__ import annotations

import math
from collections.abc import Iterable

from gradsan._findings import ParameterRow
from gradsan._model import parameters
from gradsan._model.events import Leaf, OptimizerRecord
from gradsan._model.timeline import Timeline
from gradsan._source.naming import Naming
from gradsan._words import counted


def rows(timelines: Iterable[Timeline], names: Naming) -> tuple[ParameterRow, ...]:
    """Copies of a model that have had one name and one fate, as in an inner loop, share their rows."""
    optimizers: dict[OptimizerRecord, str] = {}
    found: dict[tuple[object, ...], ParameterRow] = {}
    leaves = _best_known(timelines)
    strays = {names.leaf(leaf, as_at_first=True) for leaf in leaves if _is_stray(leaf)}
    for leaf in leaves:
        if leaf.is_shard and leaf.motion is None and leaf.update is not None:
            continue  # this rank's share of it is empty
        if not (leaf.parameter or leaf.optimizers or leaf.motion):
            continue  # an input that is made afresh for each batch, such as an attack's
        name = names.leaf(leaf, as_at_first=True)
        if name is None and (leaf.handle() is None or parameters.outcome(leaf) in ("frozen", "idle")):
            continue  # a passing copy, or a tensor that nobody could look up
        if strays and (name is None or name in strays) and leaf.optimizers and not parameters.has_had_gradient(leaf):
            continue  # it has been replaced, and the row is its successor's
        for optimizer in set(leaf.optimizers).difference(optimizers):
            optimizers[optimizer] = names.optimizer(optimizer) or optimizer.class_name
        row = _row(leaf, name or f"<unnamed, of {counted(leaf.values, 'value')}>", optimizers)
        found[(name, row.outcome) if name else (leaf,)] = row
    known = {row.name for row in found.values() if row.outcome != "unknown"}
    return tuple(row for row in found.values() if row.outcome != "unknown" or row.name not in known)


def _is_stray(leaf: Leaf) -> bool:
    return leaf.parameter and not leaf.optimizers and parameters.outcome(leaf) == "not-applied"


def _best_known(timelines: Iterable[Timeline]) -> list[Leaf]:
    """Each thread keeps its own account of a tensor. The one that has got furthest tells most."""
    best: dict[object, Leaf] = {}
    for timeline in timelines:
        for leaf in sorted(timeline.parameters, key=lambda leaf: leaf.order):
            tensor = leaf.handle()
            key = leaf if tensor is None else id(tensor)
            if key not in best or _progress(leaf) > _progress(best[key]):
                best[key] = leaf
    return list(best.values())


def _progress(leaf: Leaf) -> tuple[bool, ...]:
    return parameters.outcome(leaf) == "trained", parameters.has_had_gradient(leaf), parameters.is_trained(leaf)


def _row(leaf: Leaf, name: str, optimizers: dict[OptimizerRecord, str]) -> ParameterRow:
    gradient = leaf.gradient if leaf.applied_size is None else leaf.applied_size
    updater = "by hand" if leaf.update is not None and leaf.update.optimizer is None else None
    return ParameterRow(
        name=name,
        outcome=parameters.outcome(leaf),
        values=leaf.values,
        dtype=leaf.dtype,
        used=leaf.computed_with >= 0 or parameters.has_had_gradient(leaf),
        gradient=gradient if gradient is not None and math.isfinite(gradient) else None,
        update=leaf.motion.change if leaf.motion else None,
        optimizer=optimizers[leaf.optimizers[-1]] if leaf.optimizers else updater,
    )
