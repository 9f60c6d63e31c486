"""A gradient that is None ends the program with a TypeError or an AttributeError. Which one, and why is it None?"""

from __future__ import annotations

import ast
from dataclasses import dataclass
from typing import Any

from gradsan._engine.diagnosis import Diagnosis, Facts
from gradsan._engine.engine import Engine, Evidence
from gradsan._engine.rule import Rule
from gradsan._kinds import none_grad
from gradsan._model import parameters
from gradsan._model.backward_view import BackwardView
from gradsan._model.events import BackwardPass, BackwardSite, Failure, Leaf, Op
from gradsan._model.inspector import TensorId, Weak
from gradsan._model.sites import Site
from gradsan._rules import cut_errors
from gradsan._rules.starvation import Starvation
from gradsan._rules.value_flow import ValueFlow, forward_began, sources
from gradsan._source.spread import Spread
from gradsan._source.syntax import LOOPS, last_word

# Following a None costs a search of the source, so only that of so many of the latest lines is followed.
_MOST_LINES = 10


def is_used_none(evidence: Evidence, read: Site, failure: Failure, in_tuple: bool = False) -> bool:
    """Whether Python has raised over a None, at an operation that is given the result of `read`."""
    if failure.error_class not in ("TypeError", "AttributeError") or type(None).__name__ not in failure.text:
        return False
    return Spread(evidence.source, read, computed=False, in_tuple=in_tuple).is_used_at(failure.site)


@dataclass
class _Read:
    op: Op
    tensor: Weak
    maker: Op | None  # this outlives a tensor that was made just to be read


class NoneGrads(Rule):
    """The `.grad` of a computed tensor is a fault even where nothing raises, and is left to `NonLeafGrads`."""

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self._reads: dict[Site, _Read] = {}  # the latest of each line, in order
        self._last_loss: tuple[BackwardPass, list[Op]] | None = None
        self._unused_inputs: dict[BackwardSite, list[Diagnosis]] = {}

    def grad_missing(self, op: Op, tensor: TensorId) -> None:
        self._reads.pop(op.site, None)
        self._reads[op.site] = _Read(op, self.inspector.remember(tensor), self.inspector.maker(tensor))
        if len(self._reads) > _MOST_LINES:
            del self._reads[next(iter(self._reads))]

    def pass_ended(self, view: BackwardView) -> None:
        run = view.run
        if not run.is_the_programs:
            return
        if run.fills_grad:
            self._last_loss = run, view.loss_ops
        elif not view.unused_inputs:
            self._unused_inputs.pop(run.call, None)
        elif run.call not in self._unused_inputs and self.engine.affords((run.call, NoneGrads), 1):
            self._unused_inputs[run.call] = cut_errors.unused_input(self.evidence, view)

    def program_failed(self, failure: Failure) -> None:
        for read in reversed(self._reads.values()):
            if read.op.moment == self.timeline.moment and is_used_none(self.evidence, read.op.site, failure):
                if (cause := self._cause(read)) is not None:
                    self.engine.explain(failure, [cause])
                return
        # With `allow_unused=True`, `autograd.grad` returns None where it would have raised.
        last = self.timeline.passes[-1].call if self.timeline.passes else None
        if last in self._unused_inputs and is_used_none(self.evidence, last.site, failure, in_tuple=True):
            self.engine.explain(failure, self._unused_inputs[last])

    def _cause(self, read: _Read) -> Diagnosis | None:
        heap = self.inspector.search()
        tensor = self.inspector.tensor_of(read.tensor)
        leaf = None if tensor is None else self.inspector.known_leaf(tensor)
        common = self._common_facts(read, leaf, [str(path) for path in heap.paths(tensor)])
        if tensor is None or not self.inspector.describe(tensor).requires_grad:
            facts = self._without_flag(read, tensor, leaf, common)
            return None if facts is None else Diagnosis(facts)
        if self.inspector.has_graph(tensor):
            return None if self.timeline.passes else Diagnosis(none_grad.ReadBeforeBackward(is_leaf=False, **common))
        return self._of_leaf(tensor, self.inspector.account(tensor), common)

    def _common_facts(self, read: _Read, leaf: Leaf | None, holders: list[str]) -> dict[str, Any]:
        spot = self.names.own_spots(read.op.site)[0]
        node, chain = self.source.node(spot), self.source.local_chain(spot)
        owner = node.value if isinstance(node, ast.Attribute) else None
        expression = self.source.text(owner) if owner else None
        in_loop = owner is not None and last_word(owner) in _loop_variables(chain)
        own_name = self.names.leaf(leaf) if leaf else next((name for name in holders if name != expression), None)
        return {
            "name": (own_name if in_loop else None) or expression,
            "expression": expression,
            "read": self.names.place(read.op.site),
            "only_clears": any(isinstance(outer, ast.Attribute) and outer.attr == "zero_" for outer in chain),
            "in_loop": in_loop,
        }

    def _without_flag(
        self, read: _Read, tensor: TensorId | None, leaf: Leaf | None, common: dict[str, Any]
    ) -> Facts | None:
        names, maker = self.names, read.maker
        if leaf is None and maker is not None:
            if self._is_own_update(maker, common["expression"]):
                return none_grad.ReplacedByUpdate(rebound=names.place(maker.site), **common)
            if maker.cut == "detach":
                return none_grad.ReadFromCopy(
                    original=names.leaf(maker.leaves[0]) if maker.leaves else None,
                    made=names.place(maker.site),
                    is_state_dict=maker.name == "state_dict",
                    **common,
                )
        if tensor is None:
            return None
        is_parameter = self.inspector.describe(tensor).is_parameter
        return none_grad.NotRequired(
            is_parameter=is_parameter,
            made=names.place(maker.site) if maker and not is_parameter else None,
            frozen=names.place(leaf.freezing.site) if leaf and leaf.freezing else None,
            **common,
        )

    def _is_own_update(self, maker: Op, name: str | None) -> bool:
        """Whether a statement such as `w = w - rate * w.grad` has made the tensor."""
        assigned = self.names.assigned(maker.site)
        if assigned.name != name or assigned.store is None or not assigned.store.feeds_itself():
            return False
        return any(op.name == "grad" and op.moment == maker.moment for op in sources([maker]))

    def _of_leaf(self, tensor: TensorId, leaf: Leaf, common: dict[str, Any]) -> Diagnosis | None:
        names, passes = self.names, self.timeline.passes
        if leaf.cleared is not None:
            return Diagnosis(none_grad.ClearedToNone(cleared=names.place(leaf.cleared.site), **common))
        if leaf.target and passes and not passes[-1].fills_grad:
            return Diagnosis(none_grad.OnlyReturned(taken=names.place(passes[-1].call.site), **common))
        last = next((run for run in reversed(passes) if run.fills_grad), None)
        watched, losses = self._last_loss or (None, [])
        if last is not None and last is watched and leaf.reached < last.moment:
            since = forward_began(self.timeline, last)
            flow = ValueFlow(self.evidence, losses, last.call.site, since)
            if (late := self._required_too_late(tensor, flow, common)) is not None:
                return Diagnosis(late)
            if leaf.made is None or leaf.made.moment < last.moment:
                return self._unreached(leaf, last, Starvation(self.evidence, flow, since), flow, common)
        is_newer = last is None or (leaf.made is not None and leaf.made.moment >= last.moment)
        if is_newer and not parameters.has_had_gradient(leaf):
            return Diagnosis(none_grad.ReadBeforeBackward(is_leaf=True, **common))
        return None

    def _required_too_late(self, tensor: TensorId, flow: ValueFlow, common: dict[str, Any]) -> Facts | None:
        """The loss has the tensor's values, from a time when it required no gradient."""
        for switch in reversed(self.timeline.ops):
            if switch.name in ("requires_grad_", "set requires_grad") and self.inspector.tensor_of(switch) == tensor:
                uses = [op for op in flow.ops if op is not switch and not set(switch.inputs).isdisjoint(op.inputs)]
                use = min(uses, key=lambda op: op.position, default=None)
                if use is None or use.position > switch.position:
                    return None
                used = self.names.place_beside(use.site, switch.site)
                return none_grad.RequiredTooLate(switched_on=self.names.place(switch.site), used=used, **common)
        return None

    def _unreached(
        self, leaf: Leaf, run: BackwardPass, starvation: Starvation, flow: ValueFlow, common: dict[str, Any]
    ) -> Diagnosis | None:
        if leaf in flow.connected_leaves():
            return None  # `inputs=`, or a custom Function, has kept the gradient from it
        cause = next(starvation.causes([leaf]), None)
        if cause is not None and not common["only_clears"]:
            return starvation.diagnosis(cause, run, all_starved=True)
        return Diagnosis(none_grad.NotInTheLoss(needed=self.names.place(run.call.site), **common), [leaf])


def _loop_variables(chain: list[ast.AST]) -> set[str]:
    clauses = [clause for loop in chain if isinstance(loop, LOOPS) for clause in getattr(loop, "generators", [loop])]
    targets = [clause.target for clause in clauses if not isinstance(clause, ast.While)]
    return {node.id for target in targets for node in ast.walk(target) if isinstance(node, ast.Name)}
