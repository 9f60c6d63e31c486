"""A custom Function or a hook breaks autograd's terms. Find its definition."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from types import CodeType

from gradsan._findings import Place
from gradsan._kinds.malformed_function import BackwardArguments, GradientCount, HookResult, MissingPart, WrongGradient
from gradsan._model.errors import Detail, Error
from gradsan._model.operands import CustomFunction
from gradsan._rules.refusals.call import RefusedCall, RefusedPass
from gradsan._source import syntax

_TENSOR_HOOKS = ("register_hook", "register_prehook", "register_backward_hook")
_MODULE_HOOKS = ("register_full_backward_hook", "register_full_backward_pre_hook")
_LATE_HOOKS = ("register_post_accumulate_grad_hook",)
# What torch calls its own wrapper round a module's full backward hook.
_WRAPPER = "hook"


class Suspect:
    """The one custom Function of the graph that fits. Where there are several, nothing is known of it."""

    def __init__(self, call: RefusedPass, name: str = "", lacks_backward: bool = False) -> None:
        self._call = call
        nodes: dict[CustomFunction, int] = {}  # the newest of each
        for node in call.graph.by_age(call.graph.inner):
            function = call.inspector.custom_function(call.graph, node)
            if function is None or name not in ("", function.name):
                continue
            if function.forward is not None and lacks_backward == (function.backward is None):
                nodes[function] = node
        self.function = next(iter(nodes)) if len(nodes) == 1 else None
        self.name = self.function.name if self.function else name or None
        self.applied = call.place_of(nodes[self.function]) if self.function else None
        self.tracked_arguments = len(call.graph.children[nodes[self.function]]) if self.function else 0

    def arguments(self) -> list[str]:
        """Those of `forward` that `apply` is given, if it names them all."""
        definition = self._definition(self.function.forward if self.function else None)
        if self.function is None or definition is None or definition.args.vararg:
            return []
        names = [argument.arg for argument in (*definition.args.posonlyargs, *definition.args.args)]
        return names[1:] if self.function.takes_context else names

    def returned(self) -> Place | None:
        """The one `return` of `backward`, or else its first line."""
        code = self.function.backward if self.function else None
        definition = self._definition(code)
        if code is None or definition is None:
            return None
        returns = [node for node in syntax.own_nodes(definition) if isinstance(node, ast.Return)]
        return self._call.source.place_of(returns[0], code.co_filename) if len(returns) == 1 else self.defined(code)

    def defined(self, code: CodeType | None) -> Place | None:
        definition = self._definition(code)
        return self._call.source.place_of(definition, code.co_filename) if code and definition else None

    def _definition(self, code: CodeType | None) -> syntax.NamedFunction | ast.Lambda | None:
        if code is None:
            return None
        for node in self._call.source.nodes(code.co_filename):
            if isinstance(node, syntax.FUNCTIONS) and _first_line(node) == code.co_firstlineno:
                return node
        return None


def _first_line(definition: syntax.NamedFunction | ast.Lambda) -> int:
    return min(part.lineno for part in (definition, *getattr(definition, "decorator_list", ())))


def _named_in_message(call: RefusedPass) -> Suspect:
    return Suspect(call, call.detail(Detail.NODE).removesuffix("Backward"))


def gradient_count(call: RefusedPass) -> GradientCount:
    suspect = _named_in_message(call)
    expected = int(call.detail(Detail.EXPECTED_COUNT))
    arguments = suspect.arguments()
    return GradientCount(
        raised=call.place,
        function=suspect.name,
        at=suspect.returned(),
        applied=suspect.applied,
        given=int(call.detail(Detail.GIVEN_COUNT)),
        expected=expected,
        arguments=arguments if len(arguments) == expected else (),
    )


def wrong_gradient(call: RefusedPass) -> WrongGradient | None:
    suspect = _named_in_message(call)
    if suspect.function is None and call.error is Error.GRADIENT_INVALID:
        return None  # one of torch's own nodes
    arguments = suspect.arguments()
    position = None
    if call.error is Error.GRADIENT_OF_CONSTANT:
        position = int(call.detail(Detail.POSITION)) - 1
    elif call.error is Error.GRADIENT_INVALID and suspect.tracked_arguments == len(arguments):
        position = int(call.detail(Detail.POSITION))  # this message counts the tensors alone
    return WrongGradient(
        raised=call.place,
        function=suspect.name,
        at=suspect.returned(),
        applied=suspect.applied,
        error=call.error,
        position=position,
        argument=None if position is None else next(iter(arguments[position:]), None),
        given=call.detail(Detail.GIVEN),
        expected=call.detail(Detail.EXPECTED),
    )


def backward_arguments(call: RefusedPass) -> BackwardArguments | None:
    suspect = Suspect(call, call.detail(Detail.BACKWARD_OWNER))
    if suspect.function is None:
        return None
    return BackwardArguments(
        raised=call.place,
        function=suspect.name,
        at=suspect.defined(suspect.function.backward),
        applied=suspect.applied,
        outputs=int(call.detail(Detail.GIVEN_COUNT)) - 1,
    )


def no_backward(call: RefusedPass) -> MissingPart:
    suspect = Suspect(call, lacks_backward=True)
    at = suspect.defined(suspect.function.forward) if suspect.function else None
    return MissingPart(raised=call.place, function=suspect.name, at=at, applied=suspect.applied, error=call.error)


def missing_part(call: RefusedCall) -> MissingPart:
    """Torch has refused the call of the Function itself."""
    function = call.receiver("apply")
    if call.error is Error.LEGACY_FUNCTION and call.is_direct and isinstance(call.node, ast.Call):
        function = call.node.func.func if isinstance(call.node.func, ast.Call) else call.node.func
    return MissingPart(raised=call.place, function=call.spelled(function), at=None, error=call.error)


def hook_result(call: RefusedPass) -> HookResult:
    candidates = list(_registrations(call))
    hook, registered = candidates[0] if len(candidates) == 1 else (None, None)
    given, expected = call.detail(Detail.GIVEN_COUNT), call.detail(Detail.EXPECTED_COUNT)
    changed = call.detail(Detail.HOOK_CHANGE)
    return HookResult(
        raised=call.place,
        hook=None if isinstance(hook, ast.Lambda) else call.spelled(hook),
        registered=registered,
        changed=changed,
        class_name="" if changed or expected else call.detail(Detail.GIVEN),
        counts=(int(given), int(expected)) if given and expected else None,
    )


def _registrations(call: RefusedPass) -> Iterator[tuple[ast.expr, Place]]:
    """The hooks in the user's source that could have caused this message, with the calls that register them."""
    name = call.detail(Detail.HOOK)
    methods: tuple[str, ...] = (*_TENSOR_HOOKS, *_MODULE_HOOKS)
    if call.detail(Detail.HOOK_OF_MODULE):
        methods = _MODULE_HOOKS
    elif call.detail(Detail.HOOK_AFTER_ACCUMULATION):
        methods = _LATE_HOOKS
    for file in call.source.user_files():
        for node in call.source.nodes(file):
            if not isinstance(node, ast.Call) or not node.args or syntax.last_word(node.func) not in methods:
                continue
            own_name = _name_in_messages(node)  # empty for a hook that some call returns
            if not name or own_name in (name, ""):
                yield node.args[0], call.source.place_of(node, file)


def _name_in_messages(registration: ast.Call) -> str:
    hook = registration.args[0]
    if syntax.last_word(registration.func) in _MODULE_HOOKS:
        return _WRAPPER
    return "<lambda>" if isinstance(hook, ast.Lambda) else syntax.last_word(hook)
