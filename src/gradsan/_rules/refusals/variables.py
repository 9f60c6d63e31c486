"""Read an expression of the program's, such as `self.cache["k"]`, off a search of the heap. Nothing is evaluated."""

from __future__ import annotations

import ast
from collections import defaultdict
from types import CodeType

from gradsan._model.inspector import Heap, TensorId
from gradsan._model.paths import Path, Step
from gradsan._source import syntax


class Variables:
    """An object goes by its id."""

    def __init__(self, heap: Heap) -> None:
        self._tensors = {int(tensor): tensor for tensor in heap.tensors}
        self._contents: dict[int | None, list[tuple[Step, int]]] = defaultdict(list)
        for key, edges in heap.holders.edges.items():
            for holder, step in edges:
                self._contents[holder].append((step, key))

    def value(self, expression: ast.AST | None, code: CodeType) -> int | None:
        """What the expression stands for in that function, if it is a tensor or may hold one."""
        if isinstance(expression, ast.Name):
            is_local = expression.id in (*code.co_varnames, *code.co_cellvars, *code.co_freevars)
            wanted = Step("root", expression.id, code if is_local else None)
            return next((key for step, key in self._contents[None] if step == wanted), None)
        if isinstance(expression, ast.Attribute):
            spelled = f".{expression.attr}"
        elif isinstance(expression, ast.Subscript) and isinstance(expression.slice, ast.Constant):
            spelled = f"[{syntax.text(expression.slice)}]"
        else:
            return None
        holder = self.value(expression.value, code)
        contents = [] if holder is None else self._contents[holder]
        return next((key for step, key in contents if str(step) == spelled), None)

    def tensor(self, expression: ast.AST | None, code: CodeType) -> TensorId | None:
        key = self.value(expression, code)
        return None if key is None else self._tensors.get(key)

    def inside(self, expression: ast.AST, code: CodeType) -> dict[TensorId, Path]:
        """The tensors that its value holds, however deeply, each with the shortest way from the expression."""
        start = self.value(expression, code)
        if start is None:
            return {}
        ways: dict[int, tuple[Step, ...]] = {start: (Step("root", syntax.text(expression)),)}
        queue = [start]
        for holder in queue:  # grows as it is read
            for step, key in self._contents[holder]:
                if key not in ways:
                    ways[key] = (*ways[holder], step)
                    queue.append(key)
        return {self._tensors[key]: Path(ways[key]) for key in queue[1:] if key in self._tensors}
