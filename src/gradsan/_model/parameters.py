"""The account of a parameter: used, reached by a gradient, reduced, unscaled, applied by an update, and moved.

The watcher makes the entries, and the rules read them. The first that is missing or out of place names the fault.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

from gradsan._findings import Outcome
from gradsan._model.events import BackwardPass, Clearing, Edit, Leaf, OptimizerRecord, Update
from gradsan._model.paths import Path, paths_of

# Of the passes whose gradients have added up in one `.grad`, so many of the latest are remembered.
_MOST_PENDING = 8
# A call of backward forgets the optimizers that have died once it has served this many.
_MOST_OPTIMIZERS = 16
# Of the changes to one gradient, so many of the first are remembered.
_MOST_EDITS = 8
# After so many watched steps of an optimizer, a fault that comes with every step has raised a suspicion.
_SETTLED_STEPS = 4


# Entries


def note_held(optimizer: OptimizerRecord, leaves: list[Leaf]) -> None:
    for leaf in leaves:
        if optimizer not in leaf.optimizers:
            alive = [other for other in leaf.optimizers if other.alive]
            leaf.optimizers = [*alive, optimizer]
    optimizer.leaves = leaves


def note_reached(leaves: Iterable[Leaf], run: BackwardPass) -> None:
    """The pass has added to the `.grad` of each."""
    alone = (run,)  # shared, to spare the garbage collector an object for each parameter
    for leaf in leaves:
        leaf.reached = run.moment
        leaf.cleared = None
        leaf.pending = leaf.pending[1 - _MOST_PENDING :] + alone if leaf.pending else alone


def note_gradient(leaf: Leaf, size: float | None) -> None:
    leaf.gradient = size
    leaf.has_flowed = leaf.has_flowed or is_usable(size)


def note_edit(leaf: Leaf, edit: Edit) -> None:
    if len(leaf.edits) < _MOST_EDITS:
        leaf.edits = (*leaf.edits, edit)


def note_offered(leaf: Leaf, size: float | None) -> None:
    """An update is about to be given a gradient of this size."""
    leaf.applied_size = size
    leaf.has_applied_flow = leaf.has_applied_flow or is_usable(size)


def note_applied(leaves: Iterable[Leaf], update: Update) -> None:
    """The update has used the `.grad` of each."""
    used: list[BackwardPass] = []
    for leaf in leaves:
        used += leaf.pending
        leaf.pending = ()
        leaf.edits = ()
        leaf.update = leaf.applied = update
    for run in set(used):
        run.is_applied = True
        if update.optimizer is None:
            continue
        run.call.trains.add(update.optimizer)
        if len(run.call.trains) > _MOST_OPTIMIZERS:
            run.call.trains = {optimizer for optimizer in run.call.trains if optimizer.alive}


def note_cleared(leaf: Leaf) -> None:
    """Its `.grad` holds nothing that is known to come from a pass."""
    leaf.pending = ()
    leaf.edits = ()
    leaf.applied = None


def note_clearing(leaf: Leaf, clearing: Clearing) -> None:
    """The program has cleared its `.grad`. What it had changed itself, it has at least looked at."""
    if leaf.pending and not own_edits(leaf):
        clipped = next((edit.op.site for edit in leaf.edits if edit.how == "clip"), None)
        for run in leaf.pending:
            run.discarded = run.discarded or clearing._replace(clipped=clipped)
    leaf.cleared = clearing
    note_cleared(leaf)


# Readings


def is_usable(size: float | None) -> bool:
    """Whether a gradient of this size is finite and not zero."""
    return size is not None and 0 < size < math.inf


def has_moved(leaf: Leaf) -> bool:
    return leaf.motion is not None and leaf.motion.has_moved


def has_settled(optimizers: Iterable[OptimizerRecord]) -> bool:
    """Whether each optimizer has been watched for some steps, and all that it holds has moved."""
    alive = (one for one in optimizers if one.alive)
    return all(one.watched_steps >= _SETTLED_STEPS and all(map(has_moved, one.leaves)) for one in alive)


def is_still(leaf: Leaf) -> bool:
    """Whether its values are known to be those that it had at its first gradient."""
    return leaf.motion is not None and leaf.motion.is_still


def own_edits(leaf: Leaf) -> list[Edit]:
    """What the program itself has done to the gradient that `.grad` holds."""
    return [edit for edit in leaf.edits if edit.how in ("write", "assign")]


def outcome(leaf: Leaf) -> Outcome:
    """The first link that is missing."""
    has_gradient = has_had_gradient(leaf) or leaf.applied_size is not None
    if not has_gradient:
        return _outcome_without_gradient(leaf)
    if leaf.motion is not None and leaf.motion.is_spoiled:
        return "not-finite"
    if leaf.gradient is not None and not (leaf.has_flowed or leaf.has_applied_flow):
        return "zero-gradient" if leaf.gradient == 0 else "not-finite"
    if leaf.applied_size == 0 and not leaf.has_applied_flow:
        return "zero-gradient"
    if has_moved(leaf):
        return "trained"
    if leaf.motion is None or (not is_still(leaf) and leaf.update is not None):
        return "unknown"
    return "not-moved" if leaf.update is not None else "not-applied"


def _outcome_without_gradient(leaf: Leaf) -> Outcome:
    if leaf.frozen:
        return "frozen"
    if not is_trained(leaf):
        return "idle"
    if has_moved(leaf):
        return "trained"  # in iterations that were not watched, or on another thread
    if any(optimizer.steps and not optimizer.watched_steps for optimizer in leaf.optimizers) and leaf.motion is None:
        return "unknown"
    return "not-reached" if leaf.computed_with >= 0 else "not-used"


def optimizers_of(leaves: Iterable[Leaf]) -> set[OptimizerRecord]:
    return {optimizer for leaf in leaves for optimizer in leaf.optimizers if optimizer.alive}


def is_trained(leaf: Leaf) -> bool:
    """Whether an optimizer holds it, or the program updates it by hand."""
    return bool(leaf.optimizers) or leaf.update is not None


def is_only_differentiated_for(leaf: Leaf) -> bool:
    """As an input is, whose derivative is part of a loss."""
    return leaf.target and not is_trained(leaf)


def has_had_gradient(leaf: Leaf) -> bool:
    return leaf.reached >= 0 or leaf.target


def gradient_is_read(leaf: Leaf) -> bool:
    return leaf.grad_read >= 0


def gradient_has_a_use(leaf: Leaf) -> bool:
    return is_trained(leaf) or leaf.target or gradient_is_read(leaf)


def has_been_stepped(leaf: Leaf) -> bool:
    """Whether any update has been given it, be that watched or not, and with a gradient or not."""
    return leaf.update is not None or any(optimizer.last is not None for optimizer in leaf.optimizers)


def is_applied_again(leaf: Leaf, update: Update) -> bool:
    """Whether its `.grad` holds what the same updater has used before, with more added."""
    return bool(leaf.pending) and leaf.applied is not None and leaf.applied.optimizer is update.optimizer


def latest_updates(leaf: Leaf) -> list[Update]:
    """The latest updates that are known to change it, watched or not."""
    if leaf.update is None:
        return []
    return [leaf.update, *(optimizer.last for optimizer in leaf.optimizers if optimizer.last is not None)]


def update_after(leaf: Leaf, date: int) -> Update | None:
    """An update of the leaf that came after the node of that date was built."""
    return next((update for update in latest_updates(leaf) if update.seq > date), None)


def first_names(leaf: Leaf) -> list[Path]:
    return paths_of(leaf.sightings[:1])


def latest_names(leaf: Leaf) -> list[Path]:
    return paths_of(leaf.sightings[-1:])


def replaced_leaf(paths: Iterable[Path], upstream: Iterable[Leaf]) -> Leaf | None:
    """The leaf that once went by one of these names, which now belong to a tensor that is computed from it."""
    names = set(paths)
    for leaf in upstream:
        if has_had_gradient(leaf) and not names.isdisjoint(first_names(leaf)):
            return leaf
    return None
