"""Calls of Python's builtins and standard library, of NumPy, and of libraries that are not known."""

from __future__ import annotations

import sys

from gradsan._static.flow import builtin_calls, copying, mappings, sequences, subscripts, unseen_code
from gradsan._static.flow.guards import Value
from gradsan._static.flow.machine import Machine
from gradsan._static.flow.values import Call, Instance, Map, Partial, Seq, Special, Unknown, is_constant, number
from gradsan._static.pytorch import tensors, unseen_modules

# Their results are not tensors, and they neither call backward nor change their arguments' graphs.
_NUMERIC = frozenset(["numpy", "scipy", "sklearn", "math", "cv2", "pandas", "matplotlib", "statistics", "PIL"])
_ONLOOKERS = frozenset(["wandb", "tensorboardX", "tqdm", "rich", "torchvision", "loguru", "mlflow"])
_RUNS_CODE = frozenset(["multiprocessing", "threading", "concurrent", "asyncio", "timeit", "functools"])
_PASS_THROUGH = frozenset(["tqdm", "track", "iter", "cycle", "sorted", "islice"])
_DRAWS = frozenset(["choice", "choices", "sample", "randint", "randrange", "permutation"])


def call(m: Machine, name: str, call_: Call) -> Value:
    home, short = name.partition(".")[0], name.rpartition(".")[2]
    at, first = call_.at, call_.get(0)
    if home == "builtins" and (result := builtin_calls.call_builtin(m, short, call_)) is not NotImplemented:
        return result
    if short in _PASS_THROUGH and call_.arguments:
        if short == "iter" and type(first) is Seq:
            return Special("iterator", first)
        return first
    if short == "trange":
        return Special("range", *call_.arguments)
    if short in _DRAWS and "random" in name:
        if type(first) is Seq and home == "random":
            return subscripts.get_item(m, first, 0, at) if short == "choice" else _samples(m, first)
        drawn = m.opaque(at, call_.values()) if type(first) is Unknown and not first.number else number()
        drawn.drawn = True
        return drawn
    if home in _NUMERIC:
        result = Unknown(tensors.cut(m, at, "numpy", call_.values()))
        result.number = result.node is None
        return result
    if home in sys.stdlib_module_names and (result := _standard(m, short, call_)) is not NotImplemented:
        return result
    if unseen_modules.builds_module(name):
        return unseen_modules.unseen_module()
    if home == "einops" and call_.arguments:
        return tensors.apply(m, at, "clone", call_.arguments[:1])
    if (home in sys.stdlib_module_names and home not in _RUNS_CODE) or home in _ONLOOKERS:
        return m.opaque(at, call_.values())
    return unseen_code.call_unseen_code(m, call_)


def _samples(m: Machine, sequence: Seq) -> Seq:
    m.count_values(len(sequence.items))
    return Seq(list(sequence.items), "list", False, m.guard, m.turns)


def _standard(m: Machine, name: str, call_: Call) -> Value:
    at, first = call_.at, call_.get(0)
    if name == "deque":
        return builtin_calls.new_sequence(m, name, call_)
    if name == "OrderedDict":
        return mappings.dictionary(m, call_)
    if name == "defaultdict":
        table = Map({}, True, m.guard)
        table.factory = first
        return table
    if name == "namedtuple":
        fields = call_.get(1, "field_names")
        fields = fields.replace(",", " ").split() if type(fields) is str else getattr(fields, "items", None)
        return Special("namedtuple", tuple(fields)) if fields and all(map(is_constant, fields)) else Unknown()
    if name in ("SimpleNamespace", "Namespace"):
        made = Instance(None, m.guard)
        made.attributes = dict(call_.keywords)
        return made
    if name == "field":
        factory = call_.keywords.get("default_factory")
        return m.call(factory, Call(at, [], {})) if factory else call_.keywords.get("default", Unknown())
    if name == "replace" and type(first) is Instance and not call_.loose:
        made = Instance(first.of, m.guard)
        made.attributes = first.attributes | call_.keywords
        return made
    if name == "deepcopy":
        return copying.copied(m, first, at, {})
    if name == "partial" and call_.arguments:
        return Partial(first, call_.arguments[1:], call_.keywords)
    if name == "chain":
        chained = Seq([], "list", True, m.guard, m.turns)
        for part in call_.arguments:
            for inner in part.items if call_.loose and type(part) is Seq and not part.exact else [part]:
                sequences.extend(m, chained, inner, at, None)
        return chained
    if name == "count":
        return Special("range", call_.get(0, "start", 0), number())
    if name in ("wraps", "nullcontext", "lru_cache"):
        return Special("decorator")
    return call_.get(1) if name == "cast" else NotImplemented
