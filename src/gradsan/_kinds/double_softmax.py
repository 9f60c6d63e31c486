"""A softmax or a sigmoid feeds a loss that applies it again."""

from __future__ import annotations

import math
from dataclasses import dataclass

from gradsan._engine.diagnosis import Diagnosis, Facts, Kind
from gradsan._engine.engine import Engine
from gradsan._engine.rule import Rule
from gradsan._engine.vocabulary import Vocabulary, event, line_of, named
from gradsan._findings import Finding, Fix, Place
from gradsan._model.backward_view import BackwardView
from gradsan._model.events import BackwardSite
from gradsan._model.operations.nodes import VIEW_NODES

KIND = Kind("double-softmax", "a softmax or sigmoid feeds a loss that applies it again", rank=125)
# The nodes that take logits, each with the node that must not have made them. A repeated log_softmax changes nothing.
_APPLIES_AGAIN = {"LogSoftmax": "Softmax", "Logsumexp": "Softmax", "BinaryCrossEntropyWithLogits": "Sigmoid"}
# These hand their argument's values on as they are.
_PASSING = VIEW_NODES | {"Clone", "ToCopy", "UnsafeView"}


@dataclass(frozen=True, kw_only=True)
class AppliedTwice(Facts):
    kind = KIND

    classes: int | None  # over how many values the softmax runs; None for a sigmoid
    name: str | None  # of the probabilities
    first: Place | None
    function: str | None  # that takes them for logits; None for a distribution
    second: Place | None

    def worded(self, words: Vocabulary) -> Finding:
        applied = "sigmoid" if self.classes is None else "softmax"
        if self.classes is None:
            highest = 1 / (1 + math.exp(-1))
            reach = f"a probability between 0.5 and {highest:.2f}"
        else:
            highest = math.e / (math.e + self.classes - 1)
            reach = f"a probability of at most {highest:.2g} for any of the {self.classes:,} classes"
        taker = named(self.function, line_of(self.second, self.first))
        why = f"{taker} expects logits; to show or threshold probabilities, apply the {applied} separately"
        action = f"to give it logits, remove the {applied} that {line_of(self.first, self.first)} applies"
        return self.finding(
            f"{named(self.name)} has been through a {applied}, and {taker} applies it again",
            [self.name],
            self.first,
            label=f"{applied} applied",
            events=[event("used", self.second, None, "and applied again")],
            notes=[f"whatever the model puts out, the second {applied} gives {reach}"],
            fixes=[Fix("remove", why, action)],
            measures={"highest_probability": highest},
        )


class DoubleSoftmax(Rule):
    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self._sizes: dict[BackwardSite, int] = {}  # of each call's last graph; one of the same size holds nothing new

    def pass_starts(self, view: BackwardView) -> None:
        graph = view.graph
        if not view.run.is_the_programs or self._sizes.get(view.run.call) == len(graph):
            return
        self._sizes[view.run.call] = len(graph)
        for node in graph.inner:
            if graph.operation(node) in _APPLIES_AGAIN and node in view.ran:
                self._check(view, node)

    def _check(self, view: BackwardView, second: int) -> None:
        graph = view.graph
        argument = first = graph.children[second][0]
        while graph.operation(first) in _PASSING and graph.children[first]:
            first = graph.children[first][0]
        if graph.operation(first) != _APPLIES_AGAIN[graph.operation(second)]:
            return
        made, used = view.seen_origin(first), view.seen_origin(second)
        if made is None or used is None or made is used:
            return
        classes = None
        if graph.operation(first) == "Softmax":
            classes = graph.softmax_width(first)
            if not self._normalises(view, second, argument, classes):
                return
        elif not used.inputs or not used.inputs[0].live:
            return  # the logits have no graph, so the sigmoid is the target's
        result = self.names.assigned(made.site, exact=True)
        facts = AppliedTwice(
            classes=classes,
            name=result.name,
            first=self.names.place(made.site),
            function=None if used.name == "logsumexp" else used.name,
            second=self.names.place(used.site),
        )
        self.engine.report(Diagnosis(facts, [made.site]))

    def _normalises(self, view: BackwardView, node: int, argument: int, classes: int | None) -> bool:
        """Whether the node is a softmax over as many classes. Over another dimension, it would do another job."""
        graph = view.graph
        if graph.operation(node) == "LogSoftmax":
            return graph.softmax_width(node) == classes
        # A distribution that is given `logits=` subtracts their logsumexp from them.
        subtractions = [parent for parent in graph.parents[node] if graph.operation(parent) == "Sub"]
        is_subtracted = any(argument in graph.children[parent] for parent in subtractions)
        return is_subtracted and graph.shapes(argument)[0][-1:] == (classes,)


RULE = DoubleSoftmax
