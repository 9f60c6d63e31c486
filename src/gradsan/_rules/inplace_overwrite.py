"""An in-place operation changes a value that backward needs."""

from __future__ import annotations

import ast
import re

from torch import Tensor
from torch.nn import Parameter

from gradsan._findings import Finding, Fix, Place
from gradsan._model.events import Leaf, Write
from gradsan._model.paths import Path
from gradsan._model.sites import Site
from gradsan._source.naming import Naming, events, in_iteration, line_of
from gradsan._source.stores import Store, stores_in
from gradsan._watch import tensors
from gradsan._watch.backward_view import BackwardView
from gradsan._words import steps_option


def findings(
    view: BackwardView, node: int | None, address: int | None, shape: tuple[int, ...], write: Write | None
) -> list[Finding]:
    """`node` saved the memory at `address`. Empty if neither the tensor nor its writer can be found."""
    names, run = Naming(view.recorder), view.run
    saver = view.origin(node) if node is not None else None
    store = _store_at(names, write.op.site) if write else None
    holder = store.holder() if store else None
    sharing, paths = ([], []) if holder else _sharing(view, address)
    name = names.source.text(holder) if holder else _name(view, names, node, paths, write)
    location, notes = names.inner_place(write.op.site) if write else None, []
    if write is None:
        word = re.split(r"[\[(]", name or "")[0].rpartition(".")[2]
        candidates = names.in_place_writes(word, saver.site if saver else None) if word else []
        later = [pair for pair in candidates if saver and pair[1].line >= saver.site.spots[0].line] or candidates
        later = later or (_unseen_writes(view, names, node) if node is not None else [])
        store, location = later[0] if later else (None, None)
        name = name or (names.source.text(holder) if store and (holder := store.holder()) else None)
        how = "this line comes from the source" if location else "the writer is unknown"
        turn = view.recorder.turn
        if view.freed_before is None or view.recorder.tape.seen_from > (view.previous.end if view.previous else 0):
            notes.append(f"the write was not watched, so {how}; {steps_option(turn - 1, turn)} watches it")
        else:
            notes.append(f"the write did not come from a torch function of this thread, so {how}")
    if name is None and location is None:
        return []
    subject = f"`{name}`" if name else f"a tensor of shape {list(shape)}"
    built = names.inner_place(saver.site) if saver else None
    if built is not None and write is not None and not write.op.site.spots[0].library:
        built = names.place(saver.site if saver else None)
    by = f" by `{saver.name.strip('_')}`" if saver and saver.name not in ("apply", "autograd.grad") else ""
    if write is not None and write.op.cut == "no-grad":
        notes.append("`torch.no_grad()` does not help: it stops recording, not the overwriting")
    notes.append("writing through `.data` would silence the error, and give wrong gradients")
    caller = names.place(write.op.site) if write else None
    fix = _fix(names, store, write, name)
    if write is None and store is None and any(isinstance(tensor, Parameter) for tensor in sharing):
        why = "it is a parameter, so the write is most likely an update, an average or a reload"
        fix = Fix("reorder", why, "to finish with the graph first, change it only after backward")
    return [
        Finding(
            kind="inplace-overwrite",
            severity="error",
            message=f"{subject} is changed in place, but backward needs its earlier value",
            name=name,
            location=location or built or names.place(run.call.site),
            names=(name,) if name else (),
            events=events(
                ("built", built, run.iteration, f"saved for backward{by}"),
                ("overwritten", location, run.iteration, "overwritten"),
                ("called", caller if caller != location else None, run.iteration, "called from here"),
                ("needed", names.place(run.call.site), run.iteration, "needed" + in_iteration(run.iteration)),
            ),
            notes=tuple(notes),
            fix=fix,
            alternatives=_alternatives(write, subject, built, location),
        )
    ]


def parameter_at(view: BackwardView, address: int | None) -> Leaf | None:
    sharing = _sharing(view, address)[0] if address else []
    return next((view.recorder.tape.leaf(tensor) for tensor in sharing if isinstance(tensor, Parameter)), None)


def _sharing(view: BackwardView, address: int | None) -> tuple[list[Tensor], list[Path]]:
    """The program's tensors on that memory, and their names."""
    heap = view.recorder.search()
    found = [tensor for tensor in heap.tensors if address and tensors.address(tensor) == address]
    return found, [path for tensor in found for path in heap.holders.paths(id(tensor))]


def _unseen_writes(view: BackwardView, names: Naming, node: int) -> list[tuple[Store, Place]]:
    """The one in-place statement that no watched iteration ran, and whose operation the graph shows beside the node."""
    graph, source = view.graph, names.source
    nearby = {other for near in (node, *graph.children[node]) for other in graph.parents[near]}
    operations = {graph.operation(other).lower() for other in nearby}
    found = [
        (store, source.place_of(store.node, file))
        for file in source.user_files()
        for store in stores_in(ast.walk(source.tree(file) or ast.Pass()))
        if store.is_in_place() and _operation(store) in operations
        if not view.recorder.sites.has_seen(file, store.node.lineno)
    ]
    return found if len(found) == 1 else []


def _operation(store: Store) -> str:
    """What the store's node would be called, in lower case."""
    if isinstance(store.target, ast.Subscript):
        return "copyslices"
    if isinstance(store.node, ast.AugAssign):
        counter = isinstance(store.value, ast.Constant) and type(store.value.value) is int
        return "" if counter else type(store.node.op).__name__.lower().replace("mult", "mul")
    return ast.unparse(getattr(store.node, "func", store.node)).rpartition(".")[2].replace("_", "")


def leaf_written(names: Naming, site: Site) -> Finding:
    """Why "a leaf Variable that requires grad is being used in an in-place operation" was raised."""
    store = _store_at(names, site)
    holder = store.holder() if store else None
    name = names.source.text(holder) if holder else None
    why = "an update of a trained tensor is not meant to be part of any graph"
    return Finding(
        kind="inplace-overwrite",
        severity="error",
        message=(
            f"{f'`{name}`' if name else 'a tensor'} is trained, and is changed in place while operations are recorded"
        ),
        name=name,
        location=names.place(site),
        label="written here",
        names=(name,) if name else (),
        notes=(
            "assigning the result to the same name is no repair: "
            "the name would no longer be a leaf, and get no `.grad`",
        ),
        fix=Fix("update-in-place", why, "to change the tensor itself, do it inside `with torch.no_grad():`"),
        alternatives=(Fix("out-of-place", "", "if this is part of the forward pass, work on a `.clone()`"),),
    )


def _store_at(names: Naming, site: Site) -> Store | None:
    """The statement or call that did the writing, if the source spells it out."""
    for spot in site.spots[:1]:
        node, statement = names.source.node(spot), names.source.statement(spot)
        for store in stores_in(filter(None, [node, statement])):
            if store.is_in_place() and (
                store.node is node or store.target is node or isinstance(store.node, ast.AugAssign)
            ):
                return store
    return None


def _name(view: BackwardView, names: Naming, node: int | None, paths: list[Path], write: Write | None) -> str | None:
    maker = write.op.inputs[0] if write and write.op.inputs else None
    made = names.assigned(maker.site, exact=True) if maker else None
    if made is not None and made.store is not None:
        return made.name
    if write is None and node is not None and (written := _written_in_source(view, names, node)):
        return written
    if paths:
        return str(min(paths, key=lambda path: (not path.has("member"), len(path.steps))))
    return made.name if made else None


def _written_in_source(view: BackwardView, names: Naming, node: int) -> str | None:
    """An operation saves its result or an argument: the name of one that some statement changes in place."""
    for origin in filter(None, map(view.origin, [node, *view.graph.children[node]])):
        named = names.assigned(origin.site, exact=True)
        if named.name and names.in_place_writes(named.name.rpartition(".")[2], origin.site):
            return named.name
    return None


def _fix(names: Naming, store: Store | None, write: Write | None, name: str | None) -> Fix:
    node = store.node if store else None
    how = "use the operation's form that returns a new tensor"
    if isinstance(node, ast.AugAssign) and not isinstance(node.target, ast.Subscript):
        target = names.source.text(node.target)
        how = f"write `{target} = {names.source.text(ast.BinOp(node.target, node.op, node.value))}`"
    elif store is not None and isinstance(store.target, ast.Subscript):
        how = f"write into a copy (`{name} = {name}.clone()` first), or collect the parts and `torch.stack` them"
    elif (
        isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr not in ("copy_", "fill_")
    ):
        how = f"call `{node.func.attr[:-1]}` instead of `{node.func.attr}`, and use its result"
    elif store is not None:
        how = f"assign a new tensor to `{name}`"
    elif write is not None and write.op.name in ("batch_norm", "embedding", "broadcast"):
        how = f"give the earlier use a copy: `{name}.clone()`"
    elif write is not None and not write.op.name.endswith("__"):
        how = f"give this `{write.op.name.strip('_')}` `inplace=False`"
    return Fix(
        "out-of-place",
        "the forward pass computes the same values, at the cost of one more tensor",
        f"to leave the saved value alone, {how}",
    )


def _alternatives(write: Write | None, subject: str, built: Place | None, location: Place | None) -> tuple[Fix, ...]:
    if write is None or write.op.live or built is None:
        return ()
    copy = f"if {subject} must stay the same tensor, use a `.clone()` of it in {line_of(built, location)}"
    return (Fix("copy", "", copy), Fix("reorder", "", "if nothing reads it before then, do the write after backward"))
