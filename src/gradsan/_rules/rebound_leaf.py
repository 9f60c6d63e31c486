"""The tensor being optimised is replaced by the result of its own update."""

from __future__ import annotations

from collections.abc import Iterable

from gradsan._findings import Finding, Fix, Place
from gradsan._model.events import Leaf, Op
from gradsan._model.paths import Path, paths_of
from gradsan._rules.reuse import Reuse
from gradsan._source.naming import Named, Naming, events, in_iteration
from gradsan._words import quoted

NO_LEAF = "the result of an update is not a leaf: it has a graph, gets no `.grad`, and no optimizer holds it"


def replaced_leaf(paths: Iterable[Path], upstream: Iterable[Leaf]) -> Leaf | None:
    """The leaf that once went by a name which now belongs to a tensor computed from it."""
    names = set(paths)
    trained = (leaf for leaf in upstream if leaf.reached >= 0 or leaf.target)
    return next((leaf for leaf in trained if not names.isdisjoint(paths_of(leaf.sightings[:1]))), None)


def message(names: list[str]) -> str:
    one = len(names) < 2
    subject = quoted(names) or "a trained tensor"
    return f"{subject} {'is' if one else 'are'} replaced by the result of {'its' if one else 'their'} own update"


def fixes(name: str, leaf: Leaf | None) -> list[Fix]:
    """In place, unless that would also move a snapshot that shares the tensor."""
    in_place = f"to keep the same leaf, update it in place: `with torch.no_grad(): {name}.copy_(...)`"
    if leaf is not None and leaf.optimizers:
        return [
            Fix("update-in-place", "the optimizer holds the original tensor, and never sees its replacement", in_place)
        ]
    new_leaf = f"to make a new leaf each time, write `{name} = (...).detach().requires_grad_()`"
    if leaf is None:
        return [Fix("make-leaf", "its `.grad` is needed, and nothing behind it", new_leaf)]
    latest = leaf.sightings[-1:] if len(leaf.sightings) > 1 else []
    others = [str(path) for path in paths_of(latest) if path.steps[0].scope is None and str(path) != name]
    if others:
        return [
            Fix("make-leaf", f"updating in place would also change `{others[0]}`, which is the same tensor", new_leaf)
        ]
    why = "the update itself is not differentiated; clear `.grad` after each update, since backward adds to it"
    return [Fix("update-in-place", why, in_place), Fix("make-leaf", "", new_leaf)]


def without_gradients(names: Naming, cut: Op, needed: tuple[Place | None, int | None, str]) -> Finding | None:
    """`w = w - lr * w.grad` under `no_grad`: the name passes to a tensor that requires no gradient."""
    if cut.cut != "no-grad":
        return None
    named = names.assigned(cut.site)
    if not named.name or named.store is None:
        return None
    word = named.name.rpartition(".")[2]
    for leaf in cut.leaves:
        had_name = any(path.container().steps[-1].text == word for path in paths_of(leaf.sightings[:1]))
        if had_name and (leaf.reached >= 0 or leaf.target):
            return untrained(named, leaf, needed)
    return None


def untrained(named: Named, leaf: Leaf, needed: tuple[Place | None, int | None, str]) -> Finding:
    name = named.name or "tensor"
    repairs = fixes(name, leaf)
    return Finding(
        kind="rebound-leaf",
        severity="warning",
        message=message([name]) + ", and is no longer trained",
        name=name,
        location=named.place or needed[0],
        label="rebound to a new tensor" if named.place else "",
        names=(name,),
        events=events(("needed", *needed)),
        notes=("`=` gives the name to a new tensor; `-=` and `copy_` change the one that is trained",),
        fix=repairs[0],
        alternatives=tuple(repairs[1:]),
    )


def finding(reuse: Reuse, leaf: Leaf | None) -> Finding:
    label = "rebound to a tensor with a graph" + in_iteration(reuse.built_in)
    notes = [NO_LEAF, "retain_graph=True is no repair: the graph would grow with every update"]
    return reuse.finding("rebound-leaf", message(reuse.names), label, notes, fixes(reuse.first, leaf))
