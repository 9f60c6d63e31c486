"""A tensor that is meant to train, or a term that is meant to train it, is cut off, and nothing raises."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from gradsan._findings import Finding, Severity
from gradsan._model.events import BackwardPass, Leaf, Op, OptimizerRecord, Update
from gradsan._model.sites import Site
from gradsan._rules import cuts
from gradsan._rules.finding_store import FindingStore
from gradsan._rules.rule import Rule
from gradsan._watch import tensors
from gradsan._watch.backward_view import BackwardView
from gradsan._watch.record import QUICK_SEARCH
from gradsan._watch.recorder import Recorder
from gradsan._words import counted, quoted

_STREAK = 3  # updates in a row without a gradient, before the cut is looked for
_PATIENCE = 600  # moments for which a cut that may belong to a phase is given the benefit of the doubt
_ADDING = frozenset({"add", "add_", "sub", "sub_", "__rsub__", "__radd__", "__iadd__"})
_SCALING = frozenset({"mul", "mul_", "div", "div_", "neg", "__rmul__", "mean", "sum", "stack", "float", "to"})


@dataclass
class _Suspect:
    finding: Finding
    leaves: list[Leaf]
    subjects: list[Leaf]
    moment: int
    sure: bool


class CutGraph(Rule):
    needs_whole_iteration = True

    def __init__(self, recorder: Recorder, finding_store: FindingStore) -> None:
        super().__init__(recorder, finding_store)
        self._last_update: dict[OptimizerRecord, int] = {}
        self._streaks: dict[Leaf, int] = {}
        self._losses: list[tuple[BackwardPass, list[Op]]] = []
        self._since_derivative = 4  # passes since one that took a derivative without a graph, and retained
        self._suspects: list[_Suspect] = []
        self._suspected: set[Leaf] = set()  # each is suspected once, or a phase that recurs would be blamed at last
        self._term_sightings: dict[Site, int] = {}

    def pass_ended(self, view: BackwardView) -> None:
        run = view.run
        if run.nested or run.internal:
            return
        self._losses.append((run, view.loss_ops))
        del self._losses[:-16]
        first_order = run.retains and not (run.creates or run.fills_grad)
        self._since_derivative = 0 if first_order else self._since_derivative + 1
        if run.fills_grad and view.outputs and not view.outputs[0].dim():
            self._check_terms(view)

    def updated(self, update: Update, leaves: Sequence[Leaf]) -> None:
        if update.optimizer is None:
            return
        since = self._last_update.get(update.optimizer, 0)
        if not since:
            self._last_update = {key: value for key, value in self._last_update.items() if key.ref() is not None}
        self._last_update[update.optimizer] = update.moment
        unreached = [leaf for leaf in leaves if leaf.used >= since > leaf.reached]
        if not unreached and not self._streaks:
            return
        starved = [
            leaf
            for leaf in unreached
            if leaf not in self._suspected and leaf.written < max(since, 1) and _lacks_grad(leaf)
        ]
        streaks = {leaf: self._streaks.pop(leaf, 0) + 1 for leaf in starved}
        if self._streaks:
            for leaf in leaves:
                self._streaks.pop(leaf, None)
        self._streaks.update(streaks)
        if any(streak < _STREAK for streak in streaks.values()) and self._flowing_cuts(starved, since):
            self.recorder.watch_on()
        if ripe := [leaf for leaf, streak in streaks.items() if streak == _STREAK]:
            self._look_for_cut(ripe, since, all_starved=len(unreached) == sum(leaf.used >= since for leaf in leaves))

    def grad_missing(self, tensor: Tensor, op: Op) -> None:
        """A hand-written update finds no gradient."""
        leaf = self.tape.leaves.get(id(tensor))
        last = self._losses[-1][0] if self._losses else None
        if (
            leaf is None
            or last is None
            or leaf.optimizers
            or leaf in self._suspected
            or leaf.reached >= 0
            or leaf.used < 0
        ):
            return
        if last.moment == op.moment and last.fills_grad and self.recorder.schedule.is_rare((op.site, "no grad"), 8):
            self._look_for_cut([leaf], 0, all_starved=True, sure=False)

    def window_closed(self) -> None:
        self._settle(final=False)

    def concluded(self, error: BaseException | None) -> None:
        self._settle(final=True)

    def _flowing_cuts(self, leaves: list[Leaf], since: int) -> list[Op]:
        """The cuts downstream of the leaves whose values go on into a loss; else those that leave torch."""
        found = cuts.downstream(self.tape, set(leaves), since=since)
        if not found:
            return []
        ancestors = self.tape.ancestors(op for run, ops in self._losses if run.moment >= since for op in ops)
        flowing = [op for op in found if op in ancestors]
        smooth = [op for op in flowing if op.cut != "discrete"]
        escaping = [op for op in found[-20:] if op.cut != "discrete" and cuts.leaves_torch(self.names, self.tape, op)]
        return smooth or flowing or escaping

    def _look_for_cut(self, leaves: list[Leaf], since: int, all_starved: bool, sure: bool = True) -> None:
        while leaves and self._losses and (cut := cuts.gravest(self._flowing_cuts(leaves, since))):
            upstream = cuts.upstream_leaves(self.tape, cut)
            siblings = [
                op for op in self._flowing_cuts(leaves, since) if (op.switch or op.site) is (cut.switch or cut.site)
            ]
            upstream += [leaf for op in siblings[:200] if not op.cuts_history for leaf in op.leaves]
            victims = [leaf for leaf in dict.fromkeys(upstream) if leaf in leaves]
            if not victims:
                return
            leaves = [leaf for leaf in leaves if leaf not in victims]
            self._suspect(cut, victims, all_starved, sure)

    def _suspect(self, cut: Op, victims: list[Leaf], all_starved: bool, sure: bool) -> None:
        if any(not leaf.sightings for leaf in victims):
            self.recorder.search(QUICK_SEARCH)
        names, run = self.names.leaves(victims), self._losses[-1][0]
        subject = quoted(names, 2) or counted(len(victims), "trained tensor")
        needed = (
            self.names.place(run.call.site),
            run.iteration,
            "never reaches " + ("it" if len(victims) == 1 else "them"),
        )
        values = sum(tensor.numel() for leaf in victims if (tensor := leaf.ref.get()) is not None)
        notes = [
            f"the forward pass uses {'it' if len(victims) == 1 else 'them'}, "
            f"but {counted(values, 'value')} got no gradient in the watched iterations"
        ]
        chosen = cuts.is_optional(self.names, cut) and not cuts.goes_to_numpy(self.tape, cut)
        frozen = cut.cut == "no-grad" and not cut.cuts_history and not all_starved
        if frozen or chosen:
            notes.append("if that is meant, `requires_grad_(False)` says so, and keeps them out of this report")
        victim = f"{subject} {'gets' if len(victims) == 1 else 'get'} no gradient"
        finding = cuts.finding(
            self.names, self.tape, cut, victim, names, needed, notes, "advice" if frozen or chosen else "warning"
        )
        finding = replace(finding, measures={"untrained_values": values})
        self._suspected.update(victims)
        flows = any(cut in self.tape.ancestors(ops) for _, ops in self._losses[-4:])
        sure = sure and not chosen and (flows or all_starved)
        # A leaf that is assigned the values of the cut graph takes the gradient that the victims lack.
        subjects = [*victims, *cut.leaves]
        self._suspects.append(_Suspect(finding, victims, subjects, self.recorder.moment, sure))
        self._settle(final=False)

    def _settle(self, final: bool) -> None:
        for suspect in list(self._suspects):
            if all(leaf.reached > suspect.moment for leaf in suspect.leaves):
                self._suspects.remove(suspect)
                self.finding_store.withdraw(suspect.finding)
            elif final or suspect.sure or self.recorder.moment > suspect.moment + _PATIENCE:
                self.finding_store.add(suspect.finding, suspect.subjects)

    def _check_terms(self, view: BackwardView) -> None:
        """Look among the terms of the loss for one that is computed from trained tensors and has no graph."""
        stack, seen = list(view.loss_ops), set[Op]()
        while stack and len(seen) < 2000:
            op = stack.pop()
            if op in seen or not op.live:
                continue
            seen.add(op)
            if op.name in _ADDING:
                for term in op.inputs:
                    if not term.live:
                        self._check_constant(view, term, op)
                if len(op.inputs) == 1 and not op.leaves:
                    self._check_number(view, op)
            if op.name in _ADDING or (op.name in _SCALING and op.scalar):
                stack += [source for source in op.inputs if source.scalar or source.name == "stack"]
        if self._since_derivative < 4:
            self._check_derivative(view)

    def _check_constant(self, view: BackwardView, term: Op, adding: Op) -> None:
        if not term.scalar or self._term_sightings.get(adding.site, 0) >= _STREAK:
            return
        constant, stack = {term}, [term]
        while stack:
            for source in (op := stack.pop()).inputs:
                if (
                    source not in constant
                    and not source.live
                    and op.moment - source.moment < 8
                    and op.cut in (None, "no-grad")
                ):
                    constant.add(source)
                    stack.append(source)
        trained = set(view.reached.values())
        found = [op for op in constant if op.cut not in (None, "discrete") and (op.cuts_history or op.cut == "detach")]
        # Detaching a finished number is a choice, as in `loss - loss.detach()`.
        found = [op for op in found if not (op.cut == "detach" and op.scalar)]
        ancestors = self.tape.ancestors(view.loss_ops)
        also_used = [op for op in ancestors if op.live and not op.scalar and not constant.isdisjoint(op.inputs)]
        used = self.tape.ancestors(source for op in also_used for source in op.inputs if source in constant)
        found = [op for op in found if op not in used and not trained.isdisjoint(cuts.upstream_leaves(self.tape, op))]
        if cut := cuts.gravest(found):
            named = (self.names.assigned(op.site) for op in (term, *term.inputs, cut))
            name = next(
                (one.name for one in named if one.store and one.name != self.names.assigned(adding.site).name), None
            )
            self._report_term(view, cut, adding.site, name)

    def _check_number(self, view: BackwardView, adding: Op) -> None:
        """`loss + other.item()`: the number leaves no trace on the tape, so the source must show it."""
        source = self.recorder.source
        sum_node = next(map(source.node, adding.site.spots[:1]), None)
        if sum_node is None or self._term_sightings.get(adding.site, 0) >= _STREAK:
            return
        for op in reversed(self.tape.recent):
            if op.moment < adding.moment:
                return
            if op.cut == "escape" and op.cuts_history and op.name == "item" and op.site.spots:
                summands = _summands(sum_node)
                named = self.names.assigned(op.site, exact=True)
                by_name = named.store is not None and any(source.text(part) == named.name for part in summands)
                unused = not any(maker in self.tape.ancestors(view.loss_ops) for maker in op.inputs)
                if unused and (by_name or source.node(op.site.spots[0]) in summands):
                    name = next((self.names.assigned(maker.site).name for maker in op.inputs), None)
                    self._report_term(view, op, adding.site, name)
                    return

    def _check_derivative(self, view: BackwardView) -> None:
        """A derivative for an input, taken without create_graph, that is compared with something in the loss."""
        ancestors = self.tape.ancestors(view.loss_ops)
        for cut in [op for op in ancestors if op.cut == "first-order" and op.source and op.source.retains]:
            derived = {cut}
            for op in (op for op in self.tape.recent if op in ancestors and not derived.isdisjoint(op.inputs)):
                if not op.live and op.name not in ("sign", "detach", "data"):
                    derived.add(op)
                elif op.live and (op.name in _ADDING or op.name.endswith("_loss")) and not op.leaves:
                    later = [other for other in ancestors if other.leaves and op in self.tape.ancestors([other])]
                    if not later and not any(leaf.optimizers for leaf in (cut.source and cut.source.leaves) or ()):
                        self._report_term(view, cut, cut.site, None)
                    break

    def _report_term(self, view: BackwardView, cut: Op, key: Site, name: str | None) -> None:
        seen = self._term_sightings[key] = self._term_sightings.get(key, 0) + 1
        if seen < _STREAK:
            self.recorder.watch_on()
        if seen != _STREAK:
            return
        name = name or self.names.assigned(cut.site).name
        victim = f"{f'`{name}`' if name else 'a term'} is part of the loss, but trains nothing"
        needed = self.names.place(view.run.call.site), view.run.iteration, "treats it as a constant"
        note = "the term changes the value of the loss, and none of its gradients"
        severity: Severity = (
            "advice" if cuts.is_optional(self.names, cut) and cut.cut in ("detach", "no-grad") else "warning"
        )
        self.finding_store.add(
            cuts.finding(self.names, self.tape, cut, victim, [name] if name else [], needed, [note], severity)
        )


def _lacks_grad(leaf: Leaf) -> bool:
    """A program may also fill `.grad` itself, as with gradients from `torch.func`."""
    tensor = leaf.ref.get()
    return tensor is not None and tensor.requires_grad and tensors.is_zero(tensor.grad)


def _summands(node: ast.AST) -> list[ast.AST]:
    """The operands of a sum, less their constant factors."""
    if isinstance(node, ast.AugAssign):
        return _summands(node.value)
    if isinstance(node, ast.BinOp):
        return _summands(node.left) + (_summands(node.right) if not isinstance(node.op, ast.Div) else [])
    return [node]
