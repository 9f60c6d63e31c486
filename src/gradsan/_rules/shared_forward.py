"""Within one iteration, two backward passes cross one forward pass."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from gradsan._findings import Finding, Fix, Place
from gradsan._model.events import BackwardPass, Leaf
from gradsan._rules import losses
from gradsan._rules.dating import Dating
from gradsan._source.naming import Named, Naming, events, line_of
from gradsan._watch.backward_view import BackwardView
from gradsan._words import quoted

Stray = Literal["first", "second", "each"]


def finding(view: BackwardView, faulty: set[int], spent: set[int]) -> Finding:
    """`faulty` are the nodes that the pass could not run, and `spent` all that the earlier one is known to have run."""
    return _Sharing(view, faulty, spent).finding()


def stray_pass(view: BackwardView, first: BackwardPass, shared: list[Leaf], forks: Sequence[int] = ()) -> Stray | None:
    """Which of two passes, if either, has no use for the gradients that it sends to the leaves of their shared part."""
    owners = losses.optimizers_of(shared)
    if not owners or first.leaves is None or not first.fills_grad:
        return None
    first_own = losses.optimizers_of([leaf for leaf in first.leaves if leaf not in shared]) - owners
    second_own = losses.optimizers_of([leaf for leaf in view.leaves.values() if leaf not in shared]) - owners
    updates = [update for update in view.recorder.updates if update.moment > first.moment]
    stepped = {update.optimizer for update in updates}
    if any(update.nested for update in updates):
        return None  # an optimizer for each parameter, stepped by hooks, says nothing of who wants what
    if stepped & owners:
        below = ([view.leaves[node] for node in view.graph.below([fork]) if node in view.leaves] for fork in forks[:8])
        peers = any((own := losses.optimizers_of(leaves)) and own.isdisjoint(stepped) for leaves in below)
        if second_own:
            return "second"
        return "each" if peers else None
    discarded = not any(first in leaf.pending for leaf in shared)
    if first_own and (discarded or stepped & first_own or not second_own):
        return "first"
    return "second" if second_own and not first_own else None


class _Sharing:
    def __init__(self, view: BackwardView, faulty: set[int], spent: set[int]) -> None:
        self.view, self.graph, self.names = view, view.graph, Naming(view.recorder)
        graph, self.dating = view.graph, Dating(view)
        self.first = self.dating.earlier_pass(faulty)
        region = (spent | graph.below(faulty)) - graph.leaves.keys()
        at_fault = graph.above(faulty)
        self.forks = [node for node in graph.frontier(region, view.ran) if node in at_fault]
        self.shared = [view.leaves[node] for node in sorted(graph.below(self.forks)) if node in view.leaves]
        view.recorder.search()
        self.named = [self._named(node) for node in self.forks[:8]]
        self.tensors = list(dict.fromkeys(named.name for named in self.named if named.name))
        self.subject = quoted(self.tensors) or "one forward pass"
        self.location = self.named[0].place
        self.second_place = self.names.place(view.run.call.site)
        self.first_place = self.names.place(self.first.call.site) if self.first else None
        if self.first and self.first_place == self.second_place and self.first.call is not view.run.call:
            self.first_place = self.names.place_beside(self.first.call.site, view.run.call.site)
            self.second_place = self.names.place_beside(view.run.call.site, self.first.call.site)

    def _named(self, node: int) -> Named:
        origin = self.view.origin(node)
        site = origin.site if origin else None
        users = [self.view.origin(parent) for parent in self.graph.parents[node]]
        use = next((user.site for user in users if user), None)
        named = self.names.assigned(site, exact=True, hint=use)
        single = named.store is not None and "," not in self.view.recorder.source.text(named.store.node).split("=")[0]
        return named if single else self.names.stored(self.graph.paths(node), site, use)

    def finding(self) -> Finding:
        run, first = self.view.run, self.first
        repeated = first is not None and first.call is run.call and not run.nested and first.updates == run.updates
        message = f"two backward passes cross {self.subject}, and the first frees its graph"
        if repeated:
            message = f"this loop differentiates {self.subject} again and again, but the first pass frees its graph"
        notes, fixes, use = self._repair(repeated)
        iteration = None if repeated else run.iteration
        retained = first is not None and first.retains
        return Finding(
            kind="shared-forward",
            severity="error",
            message=message
            if not retained
            else f"two backward passes cross {self.subject}, with an update between them",
            name=self.tensors[0] if self.tensors else None,
            location=self.location or self.second_place,
            names=tuple(self.tensors),
            events=events(
                ("built", self.named[0].built, iteration, "graph built once, for both passes"),
                ("used", use, iteration, "this use needs no gradient"),
                (
                    "retained" if retained else "freed",
                    self.first_place,
                    iteration or (first.iteration if first else None),
                    "kept by the first pass" if retained else "freed by the first pass",
                ),
                ("needed", self.second_place, run.iteration, "needed again by the second"),
            ),
            notes=(*notes, *self.dating.remarks(self.forks[0])),
            fix=fixes[0],
            alternatives=tuple(fixes[1:]),
        )

    def _repair(self, repeated: bool) -> tuple[list[str], list[Fix], Place | None]:
        run, first, subject = self.view.run, self.first, self.subject
        line = line_of(self.first_place, self.location) if self.first_place else "the first pass"
        retain = f"to walk the graph again, pass `retain_graph=True` in {line}"
        if repeated:
            retain += " on all but the last turn"
        if run.nested or (first is not None and first.nested):
            note = (
                "a checkpoint with `use_reentrant=True` runs a backward of its own, "
                "which walks on into what it captured"
            )
            action = f"pass `use_reentrant=False`, or hand {subject} to the checkpoint as an argument"
            return [note], [Fix("manual", "either way a single pass then crosses the shared part", action)], None
        if first is not None and not first.fills_grad and self._feeds_loss(first):
            note = (
                "retain_graph=True is no repair: it would run, and leave the derivative a constant that trains nothing"
            )
            why = "the derivative is part of the loss; create_graph=True also keeps the graph"
            return (
                [note],
                [Fix("reconnect", why, f"to train through the derivative, pass `create_graph=True` in {line}")],
                None,
            )
        if first is not None and (stray := stray_pass(self.view, first, self.shared, self.forks)):
            return self._detach(first, stray)
        if first is not None and first.updates < run.updates and any(leaf.update for leaf in self.shared):
            note = "retain_graph=True is no repair: the update between the passes changes weights that the graph saved"
            action = f"to give the second loss its own graph, compute {subject} again after the update"
            merge = "if one update should serve both losses, add them and call backward once"
            return (
                [note],
                [Fix("recompute", "this keeps both updates, in their order", action), Fix("merge-backward", "", merge)],
                None,
            )
        kept = Fix("retain", "no update comes between the passes, so the kept graph is still right", retain)
        trained = self.names.leaves(leaf for leaf in self.shared if leaf.optimizers)
        notes = [f"detaching is no repair: {quoted(trained)} would lose one of the two gradients"] if trained else []
        if repeated or first is None or not (first.fills_grad and run.fills_grad) or self._grads_used(first):
            return notes, [kept], None
        why = "the gradients are added up anyway, and one pass is cheaper than two"
        return (
            notes,
            [
                Fix("merge-backward", why, "to cross the graph once, add the two losses and call backward on the sum"),
                kept,
            ],
            None,
        )

    def _grads_used(self, first: BackwardPass) -> bool:
        """Whether the first pass's gradients were read, applied or cleared before the second."""
        used = any(leaf.grad_read >= first.moment or first not in leaf.pending for leaf in self.shared)
        return used or first.updates < self.view.run.updates

    def _feeds_loss(self, first: BackwardPass) -> bool:
        """Whether what `grad` returned is part of this loss, and not just a weight or an input of the model."""
        tape = self.view.recorder.tape
        ancestors = tape.ancestors(self.view.loss_ops)
        derived = {op for op in ancestors if op.source is first}
        for op in tape.recent:
            if op in ancestors and not derived.isdisjoint(op.inputs) and op.cut is None:
                if op.live:
                    return op.name not in ("mul", "div", "linear", "conv2d")
                if op.name not in ("sign", "detach"):
                    derived.add(op)
        return False

    def _detach(self, first: BackwardPass, stray: Stray) -> tuple[list[str], list[Fix], Place | None]:
        if stray == "each":
            action = (
                f"to let each loss train its own model only, detach the other models' parts of {self.subject} in it"
            )
            note = "retain_graph=True is no repair: the first update changes weights that the second pass would need"
            return [note], [Fix("detach", "each optimizer applies its own loss alone; the rest strays", action)], None
        view, run = self.view, first if stray == "first" else self.view.run
        origins = {view.origin(node) for node in self.forks}
        own = {view.origin(parent) for node in self.forks for parent in self.graph.parents[node]}
        users = [op for op in view.recorder.tape.recent if op.live and not origins.isdisjoint(op.inputs)]
        users = [op for op in users if op not in origins and (op in own) == (stray == "second") and op.seq < run.seq]
        use = self.names.place_beside(users[-1].site, run.call.site) if users else None
        where = f"in {line_of(use, self.location)}" if use else f"for the {stray} loss"
        behind = quoted(self.names.leaves(self.shared), 2) or "what made it"
        action = (
            f"to stop the {stray} pass at {self.subject}, "
            f"use `{self.tensors[0] if self.tensors else 'it'}.detach()` {where}"
        )
        why = "that loss is there to train other parameters, and its gradient only strays into these"
        note = f"retain_graph=True is no repair: the {stray} loss would still send gradients into {behind}"
        return [note], [Fix("detach", why, action)], use
