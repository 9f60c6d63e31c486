"""Whether a loop's batches are drawn independently, so that no batch continues the one before."""

from __future__ import annotations

import ast

from gradsan._engine.engine import Evidence
from gradsan._findings import Place
from gradsan._model.backward_view import BackwardView
from gradsan._model.sites import Site
from gradsan._source.draws import random_pick
from gradsan._source.syntax import Loop, last_word

# What torch's random samplers call as a DataLoader starts.
_SAMPLING = ("randperm", "randint", "multinomial")


def random_draw(evidence: Evidence, view: BackwardView, origin: Site) -> Place | None:
    """Where the loop around backward picks, at random, the batch that the operation at `origin` is given."""
    source = evidence.source
    loop = next(iter(source.loops(view.site)), None)
    spot = next((spot for spot in origin.spots if loop in source.local_chain(spot)), None)
    if not isinstance(loop, Loop) or spot is None or spot.library:
        return None
    file = spot.code.co_filename
    if isinstance(loop, ast.For) and _iterates_over_sampler(evidence, loop):
        return source.place_of(loop.iter, file)
    tree, use = source.tree(file), source.statement(spot)
    pick = random_pick(tree, source.local_chain(spot)[0], loop, use) if tree and use else None
    return source.place_of(pick, file) if pick else None


def _iterates_over_sampler(evidence: Evidence, loop: ast.For) -> bool:
    """Whether library code has drawn positions while the loop was fetching a batch."""
    source = evidence.source
    for op in evidence.timeline.ops:
        if op.name not in _SAMPLING:
            continue
        for spot in evidence.names.own_spots(op.site)[:1]:
            node = source.node(spot)
            # Which of the two a loop's own instruction stands for depends on the version of Python.
            is_fetching = node is loop or (node is loop.iter and not _draws_itself(loop.iter, op.name))
            if is_fetching:
                return True
    return False


def _draws_itself(iterated: ast.expr, function: str) -> bool:
    """As `for tokens in torch.randint(...)` does, which makes data up and picks none."""
    return isinstance(iterated, ast.Call) and last_word(iterated.func) == function
