"""Why DDP raised "Expected to have finished reduction": which parameters got no gradient, and for what reason."""

from __future__ import annotations

import ast
import re
from dataclasses import replace
from types import FunctionType

from torch import Tensor
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from gradsan._adapters import private
from gradsan._adapters.adapter import Adapter
from gradsan._findings import Event, Finding, Fix, Place
from gradsan._model.events import BackwardPass, Leaf, Op
from gradsan._model.paths import Step
from gradsan._model.sites import Site
from gradsan._ownership.code import is_library
from gradsan._rules import cuts
from gradsan._rules.finding_store import Entry, FindingStore
from gradsan._source.files import FUNCTIONS
from gradsan._source.naming import events, in_iteration
from gradsan._source.stores import stores_in
from gradsan._watch.backward_view import BackwardView
from gradsan._watch.recorder import Recorder
from gradsan._words import counted, quoted, steps_option

_ERROR = "Expected to have finished reduction"
_INDICES = re.compile(r"Parameter indices which did not receive grad for rank \d+:([\d ]+)")
_WAITS = "DDP waits for a gradient for every parameter that requires one, and says so at the next forward call"
_SEARCH = "give DDP `find_unused_parameters=True`, at the cost of a walk of the graph in each iteration"


class UnusedParameters(Adapter):
    def __init__(self, recorder: Recorder, finding_store: FindingStore) -> None:
        super().__init__(recorder, finding_store)
        self._watched: tuple[BackwardPass, list[Op]] | None = None
        self._open: list[Entry] = []

    def concluded(self, error: BaseException | None) -> None:
        self._went_on()

    def _went_on(self) -> None:
        caught, self._open = [entry for entry in self._open if not entry.escaped], []
        self.finding_store.went_on(caught)

    def pass_ended(self, view: BackwardView) -> None:
        if self._open:
            self._went_on()
        if view.run.fills_grad and not view.run.nested:
            self._watched = view.run, view.loss_ops

    def forward_refused(self, ddp: DistributedDataParallel, error: RuntimeError, site: Site) -> None:
        text = str(error)
        run = next((run for run in reversed(self.recorder.passes) if run.fills_grad), None)
        if _ERROR not in text or run is None:
            return
        parameters, listed = private.reduced_parameters(ddp), _INDICES.search(text)
        if listed is not None:
            missing = dict(parameters[index] for index in map(int, listed[1].split()) if index < len(parameters))
        else:
            reached = set(run.leaves or ())
            missing = {name: tensor for name, tensor in parameters if reached and self.tape.leaf(tensor) not in reached}
        story = events(
            ("needed", self.names.place(run.call.site), run.iteration, "never reached" + in_iteration(run.iteration)),
            ("raised", self.names.place(site), None, "DDP raises at the next call"),
        )
        finding = self._finding(ddp, missing, run, story, "static_graph" in text)
        self._open += self.finding_store.raised([finding], error, self.tape.leaves_of(missing.values()))

    def _finding(
        self,
        ddp: DistributedDataParallel,
        missing: dict[str, Tensor],
        run: BackwardPass,
        story: tuple[Event, ...],
        fixed: bool,
    ) -> Finding:
        if not missing:
            message = "DDP still waits for gradients, and gradsan could not find whose"
            place = story[-1].place if story else None
            return Finding("unexplained-error", "error", message, None, place, events=story, notes=(_WAITS,))
        names, leaves = list(missing), [self.tape.leaf(tensor) for tensor in missing.values()]
        victim = f"{quoted(names, 2)} {'gets' if len(names) == 1 else 'get'} no gradient, and DDP waits for one"
        values = sum(tensor.numel() for tensor in missing.values())
        finding = Finding(
            kind="cut-graph",
            severity="error",
            message=victim,
            name=names[0],
            location=self._definition(ddp.module, names[0]) or (story[0].place if story else None),
            names=tuple(names),
            events=story,
            notes=(_WAITS, f"{counted(values, 'value')} in {counted(len(names), 'tensor')} were left out"),
            measures={"untrained_values": values},
        )
        if finding.location not in [event.place for event in story]:
            finding = replace(finding, label="defined here")
        search = f"turn `static_graph` off and {_SEARCH}" if fixed else _SEARCH
        return self._with_cause(finding, leaves, run, search, ddp.find_unused_parameters)

    def _with_cause(
        self, finding: Finding, leaves: list[Leaf], run: BackwardPass, search: str, searches: bool
    ) -> Finding:
        subject = quoted(finding.names, 2)
        freeze = f"remove {subject}, or call `requires_grad_(False)` before the model is wrapped in DDP"
        if self._watched is not None and self._watched[0] is run:
            since, ancestors = run.moment - 1, self.tape.ancestors(self._watched[1])
            found = [op for op in cuts.downstream(self.tape, leaves, since=since) if op in ancestors]
            uses = [op for op in self.tape.recent if op.live and op.moment == since and set(leaves) & set(op.leaves)]
            if (cut := cuts.gravest(found)) is not None:
                how, fix = cuts.describe(self.tape, cut)
                place = cuts.place_of(self.names, cut)
                note = "`find_unused_parameters=True` is no repair if they are meant to train: they would silently not"
                return replace(
                    finding,
                    message=f"{finding.message}: the graph is cut by {how}",
                    location=place,
                    label="",
                    events=(*events(("cut", place, run.iteration, "graph cut here")), *finding.events),
                    notes=(*finding.notes, note),
                    fix=fix,
                    alternatives=(Fix("manual", "", f"if the cut is meant, {freeze}"),),
                )
            if uses:
                return replace(
                    finding,
                    message=f"{finding.message}: what they compute is not part of the loss",
                    location=self.names.place(uses[-1].site),
                    label="computed here, and left out of the loss",
                    fix=Fix(
                        "reconnect",
                        "the forward pass uses them, and backward has no way from the loss to that use",
                        "to train them, make this result part of the loss",
                    ),
                    alternatives=(Fix("manual", "", f"if they are not meant to train, {freeze}"),),
                )
            unused = "no operation of that iteration's forward pass built a graph from them"
        else:
            unused, turn = "", self.recorder.turn
            note = f"that iteration was not watched closely; {steps_option(turn - 1, turn)} may tell more"
            finding = replace(finding, notes=(*finding.notes, note))
        if searches:
            why = "`find_unused_parameters=True` passes over only what the model's outputs do not depend on"
            action = "to let DDP finish, use every output of the model in the loss, or detach the others in `forward`"
            return replace(finding, fix=Fix("manual", why, action))
        if any(leaf.reached >= 0 for leaf in leaves):
            why = "an earlier iteration did reach them"
            return replace(finding, fix=Fix("manual", why, f"to let iterations leave parameters out, {search}"))
        return replace(
            finding,
            fix=Fix("manual", unused or "no watched iteration reached them", f"if they are not needed, {freeze}"),
            alternatives=(
                Fix("reconnect", "", "if they are meant to train, use them in `forward`"),
                Fix("manual", "", f"if only some iterations or ranks use them, {search}"),
            ),
        )

    def _definition(self, model: Module, name: str) -> Place | None:
        """The innermost statement of the user's own, such as `self.head = ...`, on the way to the parameter."""
        parts = name.split(".")
        for depth in reversed(range(len(parts))):
            owner = model.get_submodule(".".join(parts[:depth]))
            for kind in type(owner).__mro__:
                method = vars(kind).get("__init__")
                if isinstance(method, FunctionType) and (place := self._assignment_in(method, parts[depth])):
                    return place
        return None

    def _assignment_in(self, method: FunctionType, attribute: str) -> Place | None:
        """Where a method of the user's own sets the attribute."""
        code, source = method.__code__, self.recorder.source
        if is_library(code.co_filename) or (tree := source.tree(code.co_filename)) is None:
            return None
        for scope in ast.walk(tree):
            if isinstance(scope, FUNCTIONS) and scope.lineno == code.co_firstlineno:
                for store in stores_in(ast.walk(scope)):
                    if store.target is not None and store.matches(Step("attribute", attribute)):
                        return source.place_of(store.node, code.co_filename)
        return None
