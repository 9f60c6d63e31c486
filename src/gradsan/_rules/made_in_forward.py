"""A module's `forward` makes a layer in every call, so each gradient goes to parameters that are about to die."""

from __future__ import annotations

from itertools import dropwhile

from gradsan._engine.diagnosis import Diagnosis
from gradsan._engine.engine import Engine
from gradsan._engine.rule import Rule
from gradsan._kinds.untrained_parameter import MadeInForward
from gradsan._model import parameters
from gradsan._model.backward_view import BackwardView
from gradsan._model.events import Leaf
from gradsan._model.sites import Site
from gradsan._rules import intent

# Iterations in a row. A module may build its layers in its first call, or when it meets a new shape.
_ITERATIONS = 5


class LayersMadeInForward(Rule):
    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self._remade = self.streaks(_ITERATIONS)

    def pass_ended(self, view: BackwardView) -> None:
        if view.previous is None or not view.run.fills_grad or not view.run.is_the_programs:
            return
        made: dict[Site, list[Leaf]] = {}
        for leaf in view.reached.values():
            if leaf.optimizers or not leaf.parameter or leaf.made is None or leaf.made.moment < view.previous.moment:
                continue
            is_in_forward = any(spot.is_forward for spot in leaf.made.site.spots)
            if is_in_forward and intent.is_random(leaf) and not parameters.gradient_has_a_use(leaf):
                made.setdefault(leaf.made.site, []).append(leaf)
        if self._remade:
            self._remade.end_all(but=made)
        for site, leaves in made.items():
            if self._remade.add(site) and self.timeline.update_count:
                # A layer of the program's own has its `__init__` innermost, and the line to move is in `forward`.
                in_forward = Site(tuple(dropwhile(lambda spot: not spot.is_forward, site.spots)))
                named = self.names.assigned(in_forward, exact=True)
                values = sum(leaf.values for leaf in leaves)
                facts = MadeInForward(name=named.name, location=named.place, values=values, iterations=_ITERATIONS)
                self.engine.report(Diagnosis(facts, leaves))
