"""The `backward` of a custom Function has raised an error of its own. Whose is it, and what was it running for?"""

from __future__ import annotations

import ast
import re
from collections.abc import Sequence

from gradsan._engine.diagnosis import Facts
from gradsan._engine.engine import Evidence
from gradsan._findings import Place
from gradsan._kinds.failed_backward import FailedBackward
from gradsan._kinds.missing_derivative import UnwrittenBackward
from gradsan._kinds.unexplained_error import UnexplainedFunction
from gradsan._model.backward_view import BackwardView
from gradsan._model.events import BackwardPass, Failure, Op
from gradsan._model.sites import Spot
from gradsan._model.timeline import ancestors
from gradsan._source.files import Source
from gradsan._source.naming import words_in
from gradsan._source.syntax import NamedFunction, own_nodes

# A report should fit one screen, so it marks no more of the lines that apply the Function.
_MOST_PLACES = 3
# A kernel that is only missing for one type or device says for which.
_NOT_IMPLEMENTED = re.compile(r"not (yet )?implemented(?! (for|on) )", re.IGNORECASE)


def explain(evidence: Evidence, view: BackwardView, failure: Failure) -> Facts | None:
    graph, names = view.graph, evidence.names
    if failure.inner is None:
        return None
    custom = (node for node in graph.inner if node in view.ran and graph.is_custom(node))
    functions = {node: one for node in custom if (one := evidence.inspector.custom_function(graph, node)) is not None}
    spots = failure.inner.spots
    codes = [function.backward for function in functions.values()]
    outermost = next((spot for spot in reversed(spots) if spot.code in codes), None)
    if outermost is None:
        return None
    nodes = [node for node, function in functions.items() if function.backward is outermost.code]
    classes = {functions[node].name for node in nodes}
    name = classes.pop() if len(classes) == 1 else outermost.code.co_qualname.rpartition(".")[0]
    builders = {_building_pass(view, node) for node in nodes}
    is_second = None not in builders
    origins = list(filter(None, map(view.origin, nodes)))
    failed = FailedBackward(
        function=name,
        error_class=failure.error_class,
        text=failure.text,
        location=evidence.source.place(outermost),
        raised=names.place(failure.inner),
        applied=_places(evidence, _first_calls(evidence.source, origins, name) if is_second else origins),
        derivatives=list(dict.fromkeys(names.place(run.call.site) for run in builders if run and is_second)),
        is_second=is_second,
        is_recorded=view.run.creates,
        needed=names.place(view.site),
        iteration=view.run.iteration,
    )
    if _is_unwritten(evidence.source, failure, spots[: spots.index(outermost) + 1]):
        return UnwrittenBackward(failed)
    return UnexplainedFunction(failed)


def _building_pass(view: BackwardView, node: int) -> BackwardPass | None:
    """The pass with `create_graph=True` that has built the node, as a part of the derivative that it took."""
    date = view.graph.seq[node]
    return next((run for run in view.timeline.passes if run.creates and run.seq <= date < run.end), None)


def _first_calls(source: Source, derivatives: list[Op], name: str) -> list[Op]:
    """Of the calls of Functions that the derivatives went through, those whose class mentions this Function."""
    calls = {op.function.site: op.function for op in ancestors(derivatives) if op.function and op.function.site.spots}
    found = [call for call in calls.values() if name in words_in(_applied_class(source, call.site.spots[0]))]
    return sorted(found, key=lambda call: call.seq)


def _applied_class(source: Source, spot: Spot) -> ast.ClassDef | None:
    match source.node(spot):
        case ast.Call(func=ast.Attribute(value=ast.Name(id=name), attr="apply")):
            classes = (node for node in source.nodes(spot.code.co_filename) if isinstance(node, ast.ClassDef))
            return next((node for node in classes if node.name == name), None)
    return None


def _places(evidence: Evidence, calls: list[Op]) -> list[Place]:
    places = (evidence.names.place(call.site) for call in calls)
    return list(dict.fromkeys(filter(None, places)))[:_MOST_PLACES]


def _is_unwritten(source: Source, failure: Failure, spots: Sequence[Spot]) -> bool:
    """Whether the error says so, or would be raised whatever `backward` were given."""
    is_raised_by_hand = isinstance(source.statement(spots[0]), ast.Raise)
    if is_raised_by_hand and all(_always_runs(source, spot) for spot in spots):
        return True
    is_declared = is_raised_by_hand and failure.error_class == "NotImplementedError" and not failure.text
    return is_declared or _NOT_IMPLEMENTED.search(failure.text) is not None


def _always_runs(source: Source, spot: Spot) -> bool:
    chain, statement = source.local_chain(spot), source.statement(spot)
    if not chain or not isinstance(chain[0], NamedFunction) or statement not in chain[0].body:
        return False
    if any(isinstance(node, ast.IfExp | ast.BoolOp) for node in chain):
        return False
    return not any(isinstance(node, ast.Return) and node is not statement for node in own_nodes(chain[0]))
