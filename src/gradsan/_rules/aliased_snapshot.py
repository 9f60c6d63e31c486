"""What is meant as a copy of a trained tensor is the same tensor. That shows when it is loaded, logged or compared."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from typing import NamedTuple

from gradsan._engine.diagnosis import Diagnosis
from gradsan._engine.engine import Engine
from gradsan._engine.rule import Rule
from gradsan._kinds.aliased_snapshot import AliasedSnapshot, Taken, Use
from gradsan._model import parameters
from gradsan._model.events import Leaf, Op, Update
from gradsan._model.inspector import TensorId, Weak
from gradsan._model.operations.values import VALUE_KEEPING
from gradsan._model.paths import Path, Step
from gradsan._model.sites import Site
from gradsan._source.naming import Named
from gradsan._source.stores import Store, stores_in

# The operations that hand out a tensor's own memory.
_SHARING: dict[str, Taken] = {"detach": "detach", "data": "data", "numpy": "numpy", "state_dict": "state_dict"}
# A log has entries from this many earlier updates; a mere variable or two has fewer.
_LOG_ENTRIES = 3
# Updates after each of which a line must compare a leaf with itself. A target that was just synchronised does so once.
_COMPARISONS = 3


class _Entry(NamedTuple):
    updates: int  # how many had been made when it was handed out
    alias: Weak


class AliasedSnapshots(Rule):
    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self._logs: dict[tuple[Site, Leaf], list[_Entry]] = {}
        self._comparisons = self.streaks(_COMPARISONS)
        self._last_compared: dict[Site, int] = {}  # after how many updates
        self._judged: set[Site] = set()

    # Loading it

    def restoring(self, site: Site, pairs: Sequence[tuple[TensorId, TensorId]]) -> None:
        inspector = self.inspector
        if not pairs or not all(inspector.same_memory(parameter, saved) for parameter, saved in pairs):
            return  # as in the idiom that fills a model's own state dict with some other weights
        for parameter, saved in pairs:
            taken, leaf = inspector.maker(saved), inspector.known_leaf(parameter)
            if taken is not None and leaf is not None and (update := _update_since(leaf, taken)):
                named = self.names.stored(inspector.search().paths(saved), taken.site, site)
                self._report(named, update, "state_dict", "loaded", site)
                return
        first_parameter, _ = pairs[0]
        leaf = inspector.known_leaf(first_parameter)
        if leaf is not None and leaf.update is not None and site.spots:
            self._check_twin(site, leaf.update)

    def _check_twin(self, site: Site, update: Update) -> None:
        """`target.load_state_dict(online.state_dict())`, where the two modules have the same parameters."""
        call = self.source.node(site.spots[0])
        if not isinstance(call, ast.Call) or not call.args:
            return
        target = self.source.text(call.func).removesuffix(".load_state_dict")
        given = self.source.text(call.args[0])
        online = given.removesuffix(".state_dict()")
        if online == given or _is_part_of(online, target) or _is_part_of(target, online):
            return
        root, *attributes = target.split(".")
        path = Path((Step("root", root), *(Step("attribute", word) for word in attributes)))
        place = self.names.stored([path], None).place or self.names.place(site)
        self._report(Named(target, place), update, "module", "followed", site, online)

    # Logging it

    def handed_out(self, op: Op, tensor: TensorId, result: TensorId) -> None:
        updates = self.timeline.update_count
        if op.name not in _SHARING or not updates or not op.site.spots or op.site.spots[0].library:
            return
        leaf = self.inspector.leaf_sharing(tensor)
        if leaf is None or leaf.update is None:
            return
        earlier = self._logs.get((op.site, leaf), [])
        kept = [entry for entry in earlier if entry.updates != updates and self.inspector.is_alive(entry.alias)]
        self._logs[op.site, leaf] = [*kept[-_LOG_ENTRIES:], _Entry(updates, self.inspector.remember(result))]
        if kept and kept == earlier and len(kept) < _LOG_ENTRIES:
            self.engine.watch_on()
        if len(kept) == _LOG_ENTRIES and self.engine.affords((op.site, AliasedSnapshots), 1):
            oldest = self.inspector.tensor_of(kept[0].alias)
            named = self.names.stored(self.inspector.search().paths(oldest), op.site)
            if named.store is not None and named.store.mutates:
                self._report(named, leaf.update, _SHARING[op.name], "logged", None)

    def window_closed(self) -> None:
        self._logs = {key: log for key, log in self._logs.items() if self.inspector.is_alive(log[-1].alias)}

    def window_passed(self) -> None:
        self.window_closed()
        if any(len(log) <= _LOG_ENTRIES for log in self._logs.values()):
            self.engine.watch_again(AliasedSnapshots)

    # Comparing it

    def compared(self, op: Op, first: TensorId, second: TensorId) -> None:
        updates = self.timeline.update_count
        if op.site in self._judged or not updates:
            return
        leaf = self._same_leaf(op, first, second)
        if leaf is None:
            self._judged.add(op.site)
        elif leaf.update is not None and self._last_compared.get(op.site) != updates:
            self._last_compared[op.site] = updates
            # An alias from before an update needs no second sighting, and a test for convergence gives none.
            aliases = [tensor for tensor in (second, first) if self._is_earlier_alias(leaf, tensor)]
            if self._comparisons.add(op.site) or aliases:
                self._judged.add(op.site)
                self._report_comparison(op, leaf, leaf.update, aliases, (second, first))

    def _same_leaf(self, op: Op, first: TensorId, second: TensorId) -> Leaf | None:
        """The leaf that both operands are, or that both are equal gradients for."""
        inspector = self.inspector
        makers = [maker for maker in (self._maker(first), self._maker(second)) if maker is not None]
        passes = [maker.source for maker in makers if maker.source and maker.source.leaves]
        if len(passes) == 2 and passes[0] is not passes[1] and passes[0].leaves == passes[1].leaves:
            never_differ = "sub" in op.name and inspector.equal(first, second) and inspector.magnitude(first)
            return passes[0].leaves[0] if never_differ and passes[0].leaves else None
        leaf = inspector.leaf_sharing(first)
        if leaf is None or not inspector.same_memory(first, second):
            return None
        cuts = [maker for maker in makers if maker.cut]
        # `w - w.detach()`, with no update since the cut, is how a gradient is passed straight through.
        is_fresh_cut = bool(cuts) and leaf.update is not None and not any(_update_since(leaf, cut) for cut in cuts)
        return None if is_fresh_cut and first != second else leaf

    def _is_earlier_alias(self, leaf: Leaf, tensor: TensorId) -> bool:
        maker = self._maker(tensor)
        return maker is not None and maker.cut == "detach" and _update_since(leaf, maker) is not None

    def _maker(self, tensor: TensorId) -> Op | None:
        """What made the tensor, looking through copies and further aliases."""
        op = self.inspector.maker(tensor)
        if op is None:
            return None
        op = op.alias or op
        while len(op.inputs) == 1 and op.name in VALUE_KEEPING and not op.leaves:
            op = op.inputs[0]
        return op

    def _report_comparison(
        self, op: Op, leaf: Leaf, update: Update, aliases: list[TensorId], operands: Sequence[TensorId]
    ) -> None:
        heap = self.inspector.search()
        if aliases and (taken := self._maker(aliases[0])) is not None:
            alias = self.inspector.tensor_of(taken) or aliases[0]
            named = self.names.stored(heap.paths(alias), taken.site, op.site)
            self._report(named, update, "detach", "compared", op.site)
        elif (second_name := self._second_name(leaf, op.site)) is not None:
            self._report(second_name, update, "name", "compared", op.site)
        elif unseen := [tensor for tensor in operands if self._is_of_unknown_origin(tensor)]:
            named = self.names.stored(heap.paths(unseen[0]), None, op.site)
            if named.store is not None:
                self._report(named, update, "name", "compared", op.site)

    def _is_of_unknown_origin(self, tensor: TensorId) -> bool:
        """An alias may have been made between two windows."""
        return self.inspector.maker(tensor) is None and self.inspector.known_leaf(tensor) is None

    def _second_name(self, leaf: Leaf, site: Site) -> Named | None:
        """An assignment that gave the leaf a second name, as `anchor = value` does."""
        source = self.source
        words = {path.last_word for path in parameters.latest_names(leaf)}
        for file in source.user_files():
            for store in stores_in(source.nodes(file)):
                holder = store.holder()
                if holder is not None and self._gives_second_name(store, holder, words, site):
                    place = source.place_of(store.node, file)
                    return Named(source.text(holder), place, place)
        return None

    def _gives_second_name(self, store: Store, holder: ast.expr, words: set[str], site: Site) -> bool:
        """`words` end the names that the leaf has, and `site` compares it with itself."""
        value = store.value
        if value is None or store.mutates or not isinstance(store.node, ast.Assign):
            return False
        mine, theirs = (self.source.text(part).rpartition(".")[2] for part in (holder, value))
        if mine not in words:
            return False
        if isinstance(value, ast.Name | ast.Attribute):
            return theirs in words and mine != theirs
        return "parameters()" in self.source.text(value) and mine in self.names.mentioned(site)

    def _report(
        self, named: Named, update: Update, taken: Taken, use: Use, site: Site | None, original: str | None = None
    ) -> None:
        facts = AliasedSnapshot(
            name=named.group or named.name,
            location=named.place,
            taken=taken,
            use=use,
            used=self.names.place(site),
            original=original,
            update=self.names.place(update.site),
            updated_in=update.iteration,
        )
        self.engine.report(Diagnosis(facts))


def _update_since(leaf: Leaf, op: Op) -> Update | None:
    return next((update for update in parameters.latest_updates(leaf) if update.moment > op.moment), None)


def _is_part_of(inner: str, outer: str) -> bool:
    """As `model.module` is of `model`, and `model_old` is not."""
    return inner == outer or inner.startswith((f"{outer}.", f"{outer}["))
