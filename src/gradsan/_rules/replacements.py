"""A parameter has taken the place of one that an optimizer still holds."""

from __future__ import annotations

import ast

from gradsan._engine.engine import Evidence
from gradsan._findings import Place
from gradsan._kinds.untrained_parameter import Replaced
from gradsan._model import parameters
from gradsan._model.backward_view import BackwardView
from gradsan._model.events import Leaf
from gradsan._source.syntax import last_word, own_nodes


def of(view: BackwardView, nodes: list[int]) -> dict[int, Leaf]:
    """For those of the leaves' nodes that have one, the parameter that had its name, and is now stepped in vain."""
    serving = parameters.optimizers_of(view.reached.values())
    idle = [leaf for optimizer in serving for leaf in optimizer.leaves if leaf.reached < view.run.moment]
    by_name = {path: leaf for leaf in idle for path in parameters.first_names(leaf) if path.has("member")}
    found = {}
    for node in nodes:
        leaf = view.leaves[node]
        old = next((by_name[path] for path in parameters.latest_names(leaf) if path in by_name), None)
        if old is not None and leaf.parameter and leaf.has_flowed and not parameters.has_moved(leaf):
            found[node] = old
    return found


def facts(evidence: Evidence, view: BackwardView, successions: dict[int, Leaf]) -> Replaced:
    names = evidence.names
    leaves = view.leaves_among(successions)
    new, old = view.leaves[next(iter(successions))], next(iter(successions.values()))
    serving = parameters.optimizers_of(view.reached.values())
    optimizer = next(optimizer for optimizer in old.optimizers if optimizer in serving)
    wrapping = _only_wrapping(evidence, new) if len(leaves) == 1 else None
    return Replaced(
        names=names.leaves(leaves),
        tensors=len(leaves),
        values=sum(leaf.values for leaf in leaves),
        optimizer=names.optimizer(optimizer),
        made=names.place(optimizer.made),
        replaced=wrapping,
        needed=names.place(view.site),
        iteration=view.run.iteration,
        can_be_copied=wrapping is not None and _shape(evidence, new) == _shape(evidence, old),
    )


def _shape(evidence: Evidence, leaf: Leaf) -> tuple[int, ...] | None:
    tensor = evidence.inspector.tensor_of(leaf)
    return None if tensor is None else evidence.inspector.describe(tensor).shape


def _only_wrapping(evidence: Evidence, leaf: Leaf) -> Place | None:
    """The one statement like `layer.weight = nn.Parameter(...)` outside the constructors. No tape sees that run."""
    source = evidence.source
    words = {path.last_word for path in parameters.latest_names(leaf)}
    found = []
    for file in source.user_files():
        nodes = source.nodes(file)
        constructors = [node for node in nodes if isinstance(node, ast.FunctionDef) and node.name == "__init__"]
        in_constructors = {inner for constructor in constructors for inner in own_nodes(constructor)}
        for node in nodes:
            match node:
                case ast.Assign(targets=[ast.Attribute(attr=word)], value=ast.Call(func=called)):
                    if word in words and last_word(called) == "Parameter" and node not in in_constructors:
                        found.append(source.place_of(node, file))
    return found[0] if len(found) == 1 else None
