"""Find the code that only evaluates: what can run under `no_grad`, and leave training as it is."""

from __future__ import annotations

import ast

from gradsan._engine.engine import Evidence
from gradsan._kinds.graph_leak import Evaluation
from gradsan._model.sites import Site, Spot
from gradsan._source.syntax import LOOPS, last_word

_DIFFERENTIATING = ("backward", "grad")


def around(evidence: Evidence, site: Site) -> Evaluation | None:
    """The innermost loop around the site that training does not run; or else the call at which the two part."""
    source = evidence.source
    training = _training_sites(evidence)
    spots = {spot for other in training for spot in other.spots if not spot.library}
    training_loops = set(source.loops(Site(tuple(spots))))
    outside = _outside_the_model(site)
    for spot in outside:
        for loop in reversed(source.local_chain(spot)):
            if isinstance(loop, LOOPS) and loop not in training_loops and not _differentiates(loop):
                header = loop.iter if isinstance(loop, ast.For | ast.AsyncFor) else loop
                return Evaluation(source.place_of(header, spot.code.co_filename), source.place(spot), is_loop=True)
    shared = max((_shared_depth(site, other) for other in training), default=0)
    own = site.spots[: len(site.spots) - shared]
    call = next((spot for spot in reversed(own) if not spot.library), None)
    if not training or call not in outside:
        return None
    return Evaluation(source.place(call), source.place(call), is_loop=False)


def shares_line_with_training(evidence: Evidence, site: Site) -> bool:
    """Whether the program's innermost line there also builds graphs that backward walks."""
    own = evidence.names.own_spots(site)[:1]
    return any(evidence.names.own_spots(other)[:1] == own for other in evidence.timeline.crossed)


def _training_sites(evidence: Evidence) -> set[Site]:
    return evidence.timeline.crossed | {run.call.site for run in evidence.timeline.passes}


def _outside_the_model(site: Site) -> list[Spot]:
    """The program's own spots that are in no `forward`, whose loops go over layers or steps; the innermost first."""
    depths = [depth for depth, spot in enumerate(site.spots) if spot.is_forward]
    start = depths[-1] + 1 if depths else 0
    return [spot for spot in site.spots[start:] if not spot.library]


def _differentiates(loop: ast.AST) -> bool:
    return any(isinstance(node, ast.Call) and last_word(node.func) in _DIFFERENTIATING for node in ast.walk(loop))


def _shared_depth(site: Site, other: Site) -> int:
    """How many spots the two have in common, from the outside."""
    parting, _ = site.parting(other)
    return len(site.spots) if parting is None else site.spots[::-1].index(parting)
