"""The call that has raised: its syntax, the tensors within its reach, and the user's names for them."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property

from gradsan._engine.engine import Evidence
from gradsan._findings import Place
from gradsan._kinds.refusals import Culprit
from gradsan._model.backward_view import BackwardView
from gradsan._model.errors import Detail, Error
from gradsan._model.events import Failure, Op
from gradsan._model.inspector import Heap, TensorId
from gradsan._model.operands import Operand, Operands
from gradsan._model.paths import Path
from gradsan._model.sites import Site, Spot
from gradsan._rules.refusals.variables import Variables
from gradsan._source import syntax
from gradsan._source.stores import stores_in

# A longer expression is no name.
_LONGEST_CODE = 60


class RefusedCall:
    def __init__(self, evidence: Evidence, failure: Failure, error: Error) -> None:
        self.evidence = evidence
        self.inspector = evidence.inspector
        self.names = evidence.names
        self.source = evidence.source
        self.timeline = evidence.timeline
        self.error = error
        self.site = failure.site
        self.place = self.names.place(self.site)
        self.spot: Spot | None = next(iter(self.names.own_spots(self.site)), None)  # the user's innermost line
        self.node = self.names.own_node(self.site)
        self._failure = failure

    def detail(self, detail: Detail) -> str:
        return detail.of(self._failure.text)

    @cached_property
    def operands(self) -> Operands:
        return self.inspector.operands_of(self._failure)

    @cached_property
    def heap(self) -> Heap:
        return self.inspector.search()

    @cached_property
    def variables(self) -> Variables:
        return Variables(self.heap)

    @property
    def is_watched(self) -> bool:
        return bool(self.timeline.ops) or not self.timeline.iteration

    # Its syntax

    @property
    def is_direct(self) -> bool:
        """Whether the user's line calls torch itself, and not a library that does."""
        return self.spot is not None and self.spot is self.site.spots[0]

    @property
    def statement(self) -> ast.stmt | None:
        return self.source.statement(self.spot) if self.spot else None

    def receiver(self, *methods: str) -> ast.expr | None:
        """`x` in the user's `x.method()` or `x.method = ...`."""
        member = self.node.func if isinstance(self.node, ast.Call) else self.node
        if self.is_direct and isinstance(member, ast.Attribute) and member.attr in methods:
            return member.value
        return None

    @property
    def called(self) -> str:
        """The last word of the function of torch's that the user's line calls."""
        return syntax.last_word(self.node.func) if self.is_direct and isinstance(self.node, ast.Call) else ""

    def keyword(self, name: str) -> ast.expr | None:
        keywords = self.node.keywords if self.is_direct and isinstance(self.node, ast.Call) else []
        return next((given.value for given in keywords if given.arg == name), None)

    def arguments(self) -> list[ast.expr]:
        if not isinstance(self.node, ast.Call):
            return []
        return [*self.node.args, *(given.value for given in self.node.keywords)]

    def spelled(self, expression: ast.AST | None) -> str | None:
        """Its text, in a form to which a method can be applied."""
        if expression is None:
            return None
        text = syntax.text(expression)
        if not isinstance(expression, ast.Name | ast.Attribute | ast.Subscript | ast.Call):
            text = f"({text})"
        return text if len(text) <= _LONGEST_CODE else None

    # Its tensors

    def value(self, expression: ast.AST | None) -> Operand | None:
        """The live tensor that an expression of the user's line stands for."""
        tensor = self.variables.tensor(expression, self.spot.code) if self.spot else None
        return None if tensor is None else self.inspector.operand(tensor)

    def inside(self, expression: ast.AST) -> dict[TensorId, Path]:
        return self.variables.inside(expression, self.spot.code) if self.spot else {}

    def is_held(self, operand: Operand) -> bool:
        """Whether some variable of the program's leads to it."""
        return bool(self.heap.paths(self.inspector.tensor_of(operand)))

    def among(self, fits: Callable[[Operand], bool]) -> list[Operand]:
        """Those that fit, of the tensors that it was seen to be given; failing that, of those that it may have been."""
        for group in self._groups():
            if found := list(filter(fits, group)):
                return found
        return []

    def only(self, fits: Callable[[Operand], bool]) -> Operand | None:
        found = self.among(fits)
        tensors = {self.inspector.tensor_of(operand) or id(operand) for operand in found}
        return found[0] if len(tensors) == 1 else None

    def _groups(self) -> Iterator[list[Operand]]:
        yield self.operands.given or self.operands.held
        if not self.operands.given and self.site.spots:
            yield list(map(self.inspector.operand, self._mentioned(self.site.spots[0])))

    def _mentioned(self, spot: Spot) -> dict[TensorId, ast.AST]:
        """The live tensors that the spot's expression names, each with its first mention."""
        node = self.source.node(spot)
        if node is None:
            return {}
        found: dict[TensorId, ast.AST] = {}
        for part in ast.walk(node):
            if (tensor := self.variables.tensor(part, spot.code)) is not None:
                found.setdefault(tensor, part)
        return found

    # Their names

    def culprit(self, operand: Operand | None, expression: ast.AST | None = None) -> Culprit:
        """Either may be unknown. Where both are given, they are the same tensor."""
        operand = operand or self.value(expression)
        if operand is None:
            code = self.spelled(expression)
            return Culprit(name=code, code=code)
        tensor = self.inspector.tensor_of(operand)
        maker = operand.maker
        code = self.spelled(expression or self._expression_of(tensor, maker))
        culprit = Culprit(name=code, code=code, shape=operand.shape, dtype=operand.dtype, device=operand.device)
        if paths := self.heap.paths(tensor):
            culprit = self._with_holder(culprit, paths, maker)
        elif maker is not None and code is None:
            culprit = replace(culprit, name=self.names.assigned(maker.site, exact=True).name)
        return culprit if maker is None else self.made_by(culprit, maker)

    def made_by(self, culprit: Culprit, maker: Op) -> Culprit:
        made = self.names.place(maker.site)
        stored = None if _on_one_line(culprit.stored, made) else culprit.stored
        return replace(culprit, made=made, maker=maker.name.strip("_"), stored=stored)

    def _expression_of(self, tensor: TensorId | None, maker: Op | None) -> ast.AST | None:
        """The part of the user's expression that names the tensor, or that has just computed it."""
        if self.spot is None or self.node is None:
            return None
        if tensor is not None and (mention := self._mentioned(self.spot).get(tensor)):
            return mention
        if maker is None or not self.is_direct or maker.moment != self.timeline.moment:
            return None
        member = self.node.func if isinstance(self.node, ast.Call) else self.node
        parts = [*self.arguments(), getattr(member, "value", None)]
        made = (self.source.node(spot) for spot in maker.site.spots if spot.code is self.spot.code)
        return next((node for node in made if node is not None and node in parts), None)

    def _with_holder(self, culprit: Culprit, paths: list[Path], maker: Op | None) -> Culprit:
        named = self.names.stored(paths, maker.site if maker else None, self.site)
        culprit = replace(culprit, name=culprit.name or named.name)
        stored = named.place if named.store else None
        if maker is not None:
            return replace(culprit, stored=stored)
        is_this_call = _on_one_line(stored, self.place)
        return replace(culprit, made=self._only_assignment(culprit.code) or (None if is_this_call else stored))

    def _only_assignment(self, name: str | None) -> Place | None:
        """The one statement of the user's function that gives this name a new value, if it comes before the call."""
        chain = self.source.local_chain(self.spot) if self.spot else []
        if self.spot is None or not chain:
            return None
        stores = [store for store in stores_in(syntax.own_nodes(chain[0])) if not store.is_in_place()]
        own = [store.node for store in stores if store.target and syntax.text(store.target) == name]
        if len(own) != 1 or own[0].lineno >= self.spot.line:
            return None
        return self.source.place_of(own[0], self.spot.code.co_filename)


class RefusedPass(RefusedCall):
    """A call of backward or grad, inside which autograd's engine has raised."""

    def __init__(self, evidence: Evidence, failure: Failure, error: Error, view: BackwardView) -> None:
        super().__init__(evidence, failure, error)
        self.view = view
        self.graph = view.graph

    def newest(self, fits: Callable[[int], bool]) -> int | None:
        """Of the nodes that fit, the one that the pass would run first."""
        fitting = [node for node in self.graph.inner if node in self.view.ran and fits(node)]
        return self.graph.by_age(fitting)[-1] if fitting else None

    def site_of(self, node: int | None) -> Site | None:
        return None if node is None else self.view.site_of(node)

    def place_of(self, node: int | None) -> Place | None:
        return self.names.place(self.site_of(node))


def _on_one_line(first: Place | None, second: Place | None) -> bool:
    return first is not None and second is not None and (first.file, first.line) == (second.file, second.line)
