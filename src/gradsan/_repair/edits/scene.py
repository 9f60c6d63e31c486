"""What the writers of edits work from: one finding, the syntax that it points at, and facts from the run."""

from __future__ import annotations

import ast
import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from gradsan._findings import Finding
from gradsan._repair.edit import Edit
from gradsan._repair.project import Loop, Project, calls_in, last_word, method, text
from gradsan._repair.trial.record import Answer, Question, Run, span_of
from gradsan._rules.stores import Store, stores_in
from gradsan._watch.source import own_nodes
from gradsan._words import quoted

_VALUES = (ast.Name, ast.Attribute, ast.Subscript, ast.Call, ast.BinOp, ast.UnaryOp, ast.IfExp, ast.Tuple, ast.List)
_COLLECTIONS = (ast.Dict, ast.ListComp, ast.DictComp)
When = Literal["before", "after", "holders"]


@dataclass(frozen=True)
class Candidate:
    """`title` says what the edit does.

    `same_as` is a clumsier edit that is right by construction, and whose gradients this one must give.
    `doubt` is a question that only the author can answer: the edit is then shown, and not taken unasked.
    `preferred` is a reason to take it before another edit of the same kind that also holds.
    A `guess` holds only if its gradients are the reference's.
    """

    title: str
    edit: Edit
    same_as: Edit | None = None
    doubt: str = ""
    preferred: str = ""
    guess: bool = False


Writer = Callable[["Scene"], Iterator[Candidate]]


class Scene:
    def __init__(
        self,
        project: Project,
        finding: Finding,
        run: Run,
        survey: Callable[[Sequence[Question]], dict[Question, Answer]],
    ) -> None:
        """`survey` runs the program once more, to answer questions."""
        self.project, self.finding, self.run, self._survey = project, finding, run, survey
        self._answers: dict[Question, Answer] = {}
        self.location = project.at(finding.location)
        self.statement = project.statement(self.location)
        self.names = list(finding.names or filter(None, [finding.name]))
        self.words = [word for word in map(_word, self.names) if word]
        self.subject = quoted(self.names) or "the tensor"

    def edit(self) -> Edit:
        return Edit(self.project)

    def line(self, node: ast.AST) -> str:
        return self.project.line(node, self.location)

    def event(self, *roles: str) -> ast.AST | None:
        return next((self.project.at(event.place) for event in self.finding.events if event.role in roles), None)

    def value(self, node: ast.AST) -> Answer:
        """What the expression gave in the run."""
        question = self._about(node)
        if question not in self._answers:
            self._ask([question], [node])
        return self._answers[question]

    def beside(self, points: Iterable[tuple[ast.stmt, When, str]]) -> list[Answer]:
        """What expressions would give before or after statements. Asking for many at once saves runs."""
        questions = [Question(self.project.home(at).path, span_of(at), when, code) for at, when, code in points]
        if not all(question in self._answers for question in questions):
            self._ask(questions, [])
        return [self._answers[question] for question in questions]

    def _about(self, node: ast.AST) -> Question:
        return Question(self.project.home(node).path, span_of(node), "value")

    def _ask(self, questions: list[Question], near: list[ast.AST]) -> None:
        """The same run also notes every value in the functions that the finding touches."""
        marked = [self.location, *(self.project.at(event.place) for event in self.finding.events), *near]
        for scope in dict.fromkeys(self.project.scope(node) for node in marked if node is not None):
            questions = [*questions, *(self._about(node) for node in own_nodes(scope) if self._is_value(node))]
        new = [question for question in dict.fromkeys(questions) if question not in self._answers]
        answers = self._survey(new)
        self._answers.update({question: answers.get(question, Answer()) for question in new})

    def _is_value(self, node: ast.AST) -> bool:
        parent = self.project.parent(node)
        if not isinstance(node, _VALUES + _COLLECTIONS) or getattr(parent, "func", None) is node:
            return False
        if isinstance(parent, ast.Subscript) and parent.slice is node:
            return False
        return not any(isinstance(outer, ast.JoinedStr | ast.pattern) for outer in self.project.outwards(node))

    @cached_property
    def stores(self) -> list[Store]:
        """What puts the tensors at fault under their names: the finding's own statement, and its like nearby."""
        if self.statement is None:
            return []
        own = [store for store in _stores(self.statement) if store.target is not None]
        found = [store for store in own if word_of(store) in self.words] or own[:1]
        missing = set(self.words[1:]) - set(map(word_of, found))
        for statement in self.project.statements(self.project.scope(self.statement)) if missing else ():
            for store in _stores(statement):
                if word_of(store) in missing and store.value is not None and self.value(store.value).live:
                    found.append(store)
        return found

    def passes_at(self, node: ast.AST | None) -> list[ast.AST]:
        """The running calls, the innermost first, of the latest pass up to the fault that went through the node."""
        passes = self.run.passes[: self.run.passes_before(self.finding) or None]
        stacks = map(self.project.calls, dict.fromkeys(one.stack for one in reversed(passes)))
        return next((calls for calls in stacks if node is None or node in calls), [])

    @cached_property
    def backward(self) -> list[ast.AST]:
        """The running calls of the pass that met the fault."""
        return self.passes_at(self.event("needed")) or self.passes_at(None)

    @cached_property
    def updates(self) -> list[list[ast.AST]]:
        """The running calls of each line that steps an optimizer."""
        return [self.project.calls(stack) for stack in dict.fromkeys(self.run.steps)]

    @cached_property
    def loops(self) -> list[Loop]:
        """The loops that repeat that pass, the innermost first."""
        return [loop for call in self.backward for loop in self.project.loops(call)]

    def steps_in(self, block: list[ast.stmt]) -> list[ast.stmt]:
        """The statements of the block that update weights, as seen in the run or plainly written."""
        seen = {self.project.within(block, call) for calls in self.updates for call in calls}
        return [one for one in block if one in seen or (isinstance(one, ast.Expr) and calls_in(one, "step"))]

    @cached_property
    def boundaries(self) -> list[ast.stmt]:
        """Statements after which an iteration is over: the update that follows the pass that freed the graph."""
        found: list[ast.stmt] = []
        for call in self.passes_at(self.event("freed", "retained", "crossed")) or self.backward:
            statement = self.project.statement(call)
            if statement is None:
                continue
            block = self.project.block(statement)
            rest = block[block.index(statement) :]
            last = [statement, *self.steps_in(rest)][-1]
            found.append([last, *itertools.takewhile(_finishes_update, rest[rest.index(last) + 1 :])][-1])
            if loops := self.project.loops(call):
                found.append(loops[0].body[-1])
                break
        return [one for one in dict.fromkeys(found) if not isinstance(one, ast.Return | ast.Continue | ast.Break)]

    def follows_backward(self, node: ast.AST) -> bool:
        """Whether, within an iteration, the node runs after the pass and not before it."""
        project, places, found = self.project, self.project.with_callers(node), set()
        for outer in (outer for call in self.backward for outer in project.outwards(call)):
            if outer in self.loops:
                break
            if isinstance(outer, ast.stmt) and not isinstance(outer, ast.FunctionDef | ast.ClassDef):
                near = [place for place in places if project.scope(place) is project.scope(outer)]
                inside = filter(None, (project.within(project.block(outer), place) for place in near))
                found |= {one.lineno > outer.lineno for one in inside if one is not outer}
        return found == {True}

    def mentions(self, node: ast.AST | None) -> list[ast.expr]:
        """The reads of the tensors at fault inside the node."""
        parts = (
            [part for part in ast.walk(node) if isinstance(part, ast.Name | ast.Attribute | ast.Subscript)]
            if node
            else []
        )
        named = [part for part in parts if isinstance(part.ctx, ast.Load) and last_word(part) in self.words]
        return [part for part in named if self.project.parent(part) not in named]


def _finishes_update(statement: ast.stmt) -> bool:
    """As `optimizer.zero_grad()` and `scaler.update()` do."""
    call = statement.value if isinstance(statement, ast.Expr) else None
    return method(call, "zero_grad") is not None or (
        method(call, "update") is not None and not getattr(call, "args", ())
    )


def _stores(statement: ast.stmt) -> list[Store]:
    return list(stores_in([statement.value if isinstance(statement, ast.Expr) else statement]))


def word_of(store: Store) -> str:
    return store.label or last_word(store.target)


def holder_of(store: Store) -> str:
    """The name under which a store keeps its value, as far as it can be typed anywhere in that function."""
    target = store.target
    keyed = isinstance(target, ast.Subscript) and isinstance(getattr(target.slice, "value", None), str)
    return text(target if keyed and target else store.holder() or store.node)


def _word(name: str) -> str:
    with contextlib.suppress(SyntaxError):
        node = ast.parse(name, mode="eval").body
        return last_word(node.func if isinstance(node, ast.Call) else node)
    return ""
