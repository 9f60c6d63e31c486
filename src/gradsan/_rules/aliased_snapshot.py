"""What is meant as a copy of a trained tensor is the same tensor."""

from __future__ import annotations

import ast
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from gradsan._findings import Finding, Fix
from gradsan._model.events import Leaf, Op, Update
from gradsan._model.paths import Path, Step, paths_of
from gradsan._model.sites import Site
from gradsan._rules.finding_store import FindingStore
from gradsan._rules.rule import Rule
from gradsan._source.naming import Named, events
from gradsan._source.stores import stores_in
from gradsan._watch import tensors
from gradsan._watch.recorder import Recorder
from gradsan._watch.tensors import Ref

_SHARED = "`=`, `.detach()`, `.data`, `state_dict()` and a `.to()` that changes nothing all share the tensor's memory"
_WINDOWS = {
    **dict.fromkeys(("detach", "data"), "`.clone()` after it"),
    "numpy": "`.copy()` after `.numpy()`",
    "state_dict": "`copy.deepcopy(...)` around it",
}
_ACQUITTED = -1


class AliasedSnapshot(Rule):
    def __init__(self, recorder: Recorder, finding_store: FindingStore) -> None:
        super().__init__(recorder, finding_store)
        self._sightings: dict[Site, tuple[int, int]] = {}  # after how many different updates, and the last of them
        self._windows: dict[tuple[Site, Leaf], list[tuple[int, Callable[[], object]]]] = {}

    def restoring(self, site: Site, pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
        aliases = [(parameter, saved) for parameter, saved in pairs if tensors.same_memory(parameter, saved)]
        if len(aliases) < len(pairs):
            return  # the idiom that fills a model's own state dict with some other weights
        for parameter, saved in aliases:
            taken, leaf = self.tape.op_of(saved), self.tape.leaves.get(id(parameter))
            if taken is not None and leaf is not None and (update := _update_since(leaf, taken)):
                paths = self.recorder.search().holders.paths(id(saved))
                named = self.names.stored(paths, taken.site, site)
                self._report(named, update, site, "loading it restores nothing", "`copy.deepcopy(...)` around it")
                return
        self._check_twin(site, [parameter for parameter, _ in aliases])

    def _check_twin(self, site: Site, parameters: list[Tensor]) -> None:
        """`target.load_state_dict(online.state_dict())`, where the two modules have the same parameters."""
        source, call = self.recorder.source, next(map(self.recorder.source.node, site.spots[:1]), None)
        leaf = self.tape.leaves.get(id(parameters[0])) if parameters else None
        if not isinstance(call, ast.Call) or not call.args or leaf is None or leaf.update is None:
            return
        target, given = source.text(call.func).removesuffix(".load_state_dict"), source.text(call.args[0])
        online = given.removesuffix(".state_dict()")
        if online == given or online.startswith(target) or target.startswith(online):
            return
        steps = [Step("attribute" if index else "root", word) for index, word in enumerate(target.split("."))]
        named = self.names.stored([Path(tuple(steps))], None)
        named = Named(target, named.place or self.names.place(site))
        self._report(
            named, leaf.update, site, f"it never lags behind `{online}`", "`copy.deepcopy(...)` around the module"
        )

    def handed_out(self, op: Op, tensor: Tensor, result: object) -> None:
        """A log that keeps a window on a trained tensor from update after update holds one value many times."""
        leaf = self.tape.leaf_sharing(tensor) if op.name in _WINDOWS and self.recorder.update_count else None
        if leaf is None or leaf.update is None or not op.site.spots or op.site.spots[0].library:
            return
        earlier = self._windows.get((op.site, leaf), [])
        alive = [(count, ref) for count, ref in earlier if ref() is not None and count != self.recorder.update_count]
        kind: Any = Ref if tensors.is_tensor(result) else weakref.ref
        self._windows[op.site, leaf] = [*alive[-3:], (self.recorder.update_count, kind(result))]
        if 0 < len(alive) == len(earlier) < 3:  # none has been let go
            self.recorder.watch_on()
        if len(alive) == 3 and self.recorder.schedule.is_rare((op.site, "windows"), 1):
            oldest = alive[0][1]()
            named = self.names.stored(self.recorder.search().holders.paths(id(oldest)), op.site)
            if named.store is not None and named.store.mutates:
                how = _WINDOWS[op.name]
                self._report(named, leaf.update, None, "all its entries are the latest values", how)

    def window_closed(self) -> None:
        self._windows = {key: kept for key, kept in self._windows.items() if kept[-1][1]() is not None}

    def window_passed(self) -> None:
        self.window_closed()
        if any(len(kept) < 4 for kept in self._windows.values()):
            self.recorder.watch_again("values held")

    def compared(self, op: Op, first: Tensor, second: Tensor) -> None:
        count, last = self._sightings.get(op.site, (0, 0))
        if count == _ACQUITTED or not self.recorder.update_count:
            return
        leaf = self._same_leaf(op, first, second)
        if leaf is None:
            self._sightings[op.site] = _ACQUITTED, 0
        elif leaf.update is not None and last != self.recorder.update_count:
            self._sightings[op.site] = count + 1, self.recorder.update_count
            self.recorder.watch_on()
            if count >= 2 or self._is_earlier_alias(leaf, first, second):
                self._sightings[op.site] = _ACQUITTED, 0
                self._find_alias(op, leaf, leaf.update, first, second)

    def _same_leaf(self, op: Op, first: Tensor, second: Tensor) -> Leaf | None:
        """The leaf that both operands are, or that both are equal gradients for."""
        makers = [self._maker(first), self._maker(second)]
        passes = [maker.source for maker in makers if maker and maker.source and maker.source.leaves]
        if len(passes) == 2 and passes[0] is not passes[1] and passes[0].leaves == passes[1].leaves:
            same = "sub" in op.name and tensors.equal(first, second) and tensors.magnitude(first)
            return passes[0].leaves[0] if same and passes[0].leaves else None
        leaf = self.tape.leaf_sharing(first)
        if leaf is None or not tensors.same_memory(first, second):
            return None
        if first is not second and not any(maker and maker.cut and _update_since(leaf, maker) for maker in makers):
            return leaf if leaf.update is None or not any(maker and maker.cut for maker in makers) else None
        return leaf

    def _is_earlier_alias(self, leaf: Leaf, *operands: Tensor) -> bool:
        """One sighting is enough then, and a convergence test gives no second."""
        return any(
            maker and maker.cut == "detach" and _update_since(leaf, maker) for maker in map(self._maker, operands)
        )

    def _maker(self, tensor: Tensor) -> Op | None:
        """What made the tensor, looking through copies and further aliases."""
        op = self.tape.op_of(tensor)
        op = op and (op.alias or op)
        while (
            op is not None
            and len(op.inputs) == 1
            and op.name in ("clone", "detach", "data", "cpu", "to")
            and not op.leaves
        ):
            op = op.inputs[0]
        return op

    def _find_alias(self, op: Op, leaf: Leaf, update: Update, first: Tensor, second: Tensor) -> None:
        heap = self.recorder.search()
        effect = "the two can never differ"
        for tensor in (second, first):
            taken = self._maker(tensor)
            if taken is not None and taken.cut == "detach" and _update_since(leaf, taken):
                alias = taken.result.get() if taken.result else None
                paths = heap.holders.paths(id(tensor if alias is None else alias))
                self._report(
                    self.names.stored(paths, taken.site, op.site), update, op.site, effect, "`.clone()` after it"
                )
                return
        if (named := self._second_name(leaf, op.site)) is not None:
            self._report(named, update, op.site, effect, "`.detach().clone()` after it")

    def _second_name(self, leaf: Leaf, site: Site) -> Named | None:
        """An assignment that gave the leaf a second name, as `anchor = value` does."""
        source = self.recorder.source
        paths = paths_of(leaf.sightings[-1:])
        words = {step.text for path in paths for step in path.container().steps[-1:]}
        for file in source.user_files():
            for store in stores_in(ast.walk(source.tree(file) or ast.Pass())):
                value, holder = store.value, store.holder()
                if holder is None or value is None or store.mutates or not isinstance(store.node, ast.Assign):
                    continue
                mine, theirs = (source.text(part).rpartition(".")[2] for part in (holder, value))
                listing = isinstance(
                    value, ast.Call | ast.ListComp | ast.DictComp | ast.Subscript
                ) and "parameters()" in source.text(value)
                plain = isinstance(value, ast.Name | ast.Attribute) and theirs in words and mine != theirs
                if mine in words and (plain or (listing and mine in self.names.mentioned(site))):
                    place = source.place_of(store.node, file)
                    return Named(source.text(holder), place, place)
        return None

    def _report(self, named: Named, update: Update, use: Site | None, effect: str, how: str) -> None:
        name = named.group or named.name
        self.finding_store.add(
            Finding(
                kind="aliased-snapshot",
                severity="warning",
                message=f"{f'`{name}`' if name else 'a snapshot'} is not a copy, and follows every update, so {effect}",
                name=name,
                location=named.place,
                label="shares memory with what is trained",
                names=(name,) if name else (),
                events=events(
                    ("overwritten", self.names.place(update.site), update.iteration, "changes both"),
                    ("needed", self.names.place(use), None, "used as if it held the earlier values"),
                ),
                notes=(_SHARED,),
                fix=Fix(
                    "copy",
                    "an update writes into the tensor, so only a copy stays as it was",
                    f"to keep the values of this moment, put {how}",
                ),
            )
        )


def _update_since(leaf: Leaf, op: Op) -> Update | None:
    return next((update for update in leaf.updates() if update.moment > op.moment), None)
