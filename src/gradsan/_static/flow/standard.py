"""Calls of Python's standard library, of NumPy, and of libraries that are not known."""

from __future__ import annotations

import sys

from gradsan._static.flow import builtin_calls, copying, mappings, sequences, subscripts, unseen_code
from gradsan._static.flow.guards import Value
from gradsan._static.flow.interpreter import Interpreter
from gradsan._static.flow.values import Call, Instance, Map, Partial, Seq, Special, Unknown, is_constant, number
from gradsan._static.pytorch import tensors, unseen_modules

# Their results are not tensors, and they neither call backward nor change their arguments' graphs.
_PLAIN_NUMERIC = frozenset(["math", "statistics"])
_NUMERIC = _PLAIN_NUMERIC | {"numpy", "scipy", "sklearn", "cv2", "pandas", "matplotlib", "PIL"}
# Unlike the rest of the standard library, these call the functions that they are given.
_RUNS_CODE = frozenset(["multiprocessing", "threading", "concurrent", "asyncio", "timeit", "functools"])
# Going through the result of one of these gives the items of its first argument.
_PASS_THROUGH = frozenset(["tqdm", "track", "iter", "cycle", "sorted", "islice"])
_DRAWS = frozenset(["choice", "choices", "sample", "randint", "randrange", "permutation"])
# These only show or log what they are given.
_DISPLAY_LIBRARIES = frozenset(["wandb", "tensorboardX", "tqdm", "rich", "torchvision", "loguru", "mlflow"])


def call_library(interp: Interpreter, name: str, call: Call) -> Value:
    """Call something from outside the project, other than torch, by its dotted name."""
    package = name.partition(".")[0]
    short = name.rpartition(".")[2]
    at = call.at
    first = call.get(0)
    if package == "builtins":
        result = builtin_calls.call_builtin(interp, short, call)
        if result is not NotImplemented:
            return result
    is_standard = package in sys.stdlib_module_names
    if short in _PASS_THROUGH and call.arguments and (is_standard or package in _DISPLAY_LIBRARIES):
        if short == "iter" and type(first) is Seq:
            return Special("iterator", first)
        return first
    if short == "trange" and package == "tqdm":
        return Special("range", *call.arguments)
    if short in _DRAWS and name.startswith(("random.", "numpy.random.")):
        return _draw(interp, package, short, call)
    if package in _NUMERIC:
        result = Unknown(tensors.cut(interp, at, "item" if package in _PLAIN_NUMERIC else "numpy", call.values()))
        result.number = result.node is None
        return result
    if is_standard:
        result = _standard(interp, short, call)
        if result is not NotImplemented:
            return result
    if unseen_modules.builds_module(name):
        return unseen_modules.unseen_module()
    if package == "einops" and call.arguments:
        return tensors.apply(interp, at, "clone", call.arguments[:1])
    if (is_standard and package not in _RUNS_CODE) or package in _DISPLAY_LIBRARIES:
        return interp.opaque(at, call.values())
    return unseen_code.call_unseen_code(interp, call)


def _draw(interp: Interpreter, package: str, name: str, call: Call) -> Value:
    """Draw at random: from a known sequence, or else indices that may hit any item of one."""
    first = call.get(0)
    if type(first) is Seq and package == "random":
        if name == "choice":
            return subscripts.get_item(interp, first, 0, call.at)
        interp.count_values(len(first.items))
        return interp.new_sequence(list(first.items), exact=False)
    may_hold_tensors = type(first) is Unknown and not first.number
    result = interp.opaque(call.at, call.values()) if may_hold_tensors else number()
    result.random_index = True
    return result


def _standard(interp: Interpreter, name: str, call: Call) -> Value:
    """The result of a function of the standard library, or NotImplemented if it is not modelled."""
    at = call.at
    first = call.get(0)
    if name == "deque":
        return builtin_calls.new_sequence(interp, name, call)
    if name == "OrderedDict":
        return mappings.dictionary(interp, call)
    if name == "defaultdict":
        table = Map({}, True, interp.guard)
        table.factory = first
        return table
    if name == "namedtuple":
        fields = call.get(1, "field_names")
        fields = fields.replace(",", " ").split() if type(fields) is str else getattr(fields, "items", None)
        return Special("namedtuple", tuple(fields)) if fields and all(map(is_constant, fields)) else Unknown()
    if name in ("SimpleNamespace", "Namespace"):
        made = Instance(None, interp.guard)
        made.attributes = dict(call.keywords)
        return made
    if name == "field":
        factory = call.keywords.get("default_factory")
        return interp.call(factory, Call(at, [], {})) if factory else call.keywords.get("default", Unknown())
    if name == "replace" and type(first) is Instance and not call.open_ended:
        made = Instance(first.cls, interp.guard)
        made.attributes = first.attributes | call.keywords
        return made
    if name == "deepcopy":
        return copying.copied(interp, first, at, {})
    if name == "partial" and call.arguments:
        return Partial(first, call.arguments[1:], call.keywords)
    if name == "chain":
        return _chained(interp, call)
    if name == "count":
        return Special("range", call.get(0, "start", 0), number())
    if name in ("wraps", "nullcontext", "lru_cache"):
        return Special("decorator")
    if name == "cast":
        return call.get(1)
    return NotImplemented


def _chained(interp: Interpreter, call: Call) -> Seq:
    chained = interp.new_sequence([])
    for argument in call.arguments:
        is_starred = call.open_ended and type(argument) is Seq and not argument.exact
        parts = argument.items if is_starred else [argument]
        for part in parts:
            sequences.extend(interp, chained, part, call.at, None)
    return chained
