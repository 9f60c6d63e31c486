"""Nests: tensors inside any arrangement of containers and plain objects."""

from __future__ import annotations

import copy
import enum
import logging
import types
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

Nest = TypeVar("Nest")

# These may hold tensors, but a copy of one would no longer be the model, optimizer or logger.
_CLOSED = (
    type,
    types.ModuleType,
    types.FunctionType,
    types.MethodType,
    enum.Enum,
    logging.Logger,
    torch.nn.Module,
    torch.optim.Optimizer,
)
_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
PLAIN_CONTAINERS = (tuple, list, dict)


def detach(nested: Nest) -> Nest:
    """A copy of `nested` in which every tensor is detached, with the same structure and types.

    Tuples, lists, dicts, sets, deques, named tuples, dataclasses and plain objects are followed to any
    depth. `nested` is left as it was, and the new tensors share memory with the old.
    """
    if isinstance(nested, torch.nn.Module | Iterator):
        raise TypeError(
            f"gradsan.detach returns a detached copy of state, and cannot copy a {type(nested).__name__}: "
            "pass the tensors, as in `self.hidden = gradsan.detach(self.hidden)`"
        )
    return mapped(nested, Tensor.detach)


def tensors(nested: object) -> list[Tensor]:
    """The distinct tensors of `nested`, in order."""
    if isinstance(nested, Tensor):
        return [nested]
    found, seen, stack = [], {}, [nested]
    while stack:
        item = stack.pop()
        if type(item) in _ATOMS or id(item) in seen:
            continue
        seen[id(item)] = item
        if isinstance(item, Tensor):
            found.append(item)
        else:
            stack.extend(reversed(parts(item)))
    return found


def is_atom(item: object) -> bool:
    return type(item) in _ATOMS


def is_closed(item: object) -> bool:
    """Whether `item` is a model, an optimizer, a function or the like, which is never entered or copied."""
    return isinstance(item, _CLOSED)


def objects(nested: object) -> list[Any]:
    """The distinct parts that `mapped` leaves as they are, though they can change: arrays, sets, plain objects."""
    found, seen, stack = [], set(), [nested]
    while stack:
        item = stack.pop()
        if isinstance(item, Tensor) or is_atom(item) or id(item) in seen or is_closed(item):
            continue
        seen.add(id(item))
        if type(item) in PLAIN_CONTAINERS or tensors(item):
            stack.extend(parts(item))
        else:
            found.append(item)
    return found


def cloned(nested: Nest) -> Nest:
    """`nested` with tensors and plain containers that can be overwritten freely. The tensors keep their history."""
    return mapped(nested, Tensor.clone)


def replaced(nested: Nest, old: list[Tensor], new: list[Tensor]) -> Nest:
    """`nested` with each tensor of `old` exchanged for its partner in `new`."""
    partners = dict(zip(map(id, old), new, strict=True))
    return mapped(nested, lambda tensor: partners.get(id(tensor), tensor))


def mapped(nested: Nest, change: Callable[[Tensor], Tensor], substitutes: dict[int, Any] | None = None) -> Nest:
    """`nested` with `change` applied to each tensor. What appears twice in it appears twice in the result.

    A part whose id is in `substitutes` is exchanged for the value given there.
    """
    result: Nest = _mapped(nested, change, dict(substitutes or {}))
    return result


def _mapped(item: Any, change: Callable[[Tensor], Tensor], done: dict[int, Any]) -> Any:
    if type(item) in _ATOMS:
        return item
    if id(item) in done:
        if done[id(item)] is None:
            raise ValueError(f"this {type(item).__name__} holds tensors and contains itself, so it cannot be copied")
        return done[id(item)]
    if isinstance(item, Tensor):
        result = change(item)
    elif type(item) in PLAIN_CONTAINERS or tensors(item):
        done[id(item)] = None  # This marks it as under way, so that a cycle is noticed.
        result = rebuilt(item, [_mapped(part, change, done) for part in parts(item)])
    else:
        result = item
    done[id(item)] = result
    return result


def attributes(item: object) -> dict[str, Any]:
    """What `item` stores in its `__dict__` and slots, read without running properties."""
    if isinstance(item, _CLOSED):
        return {}
    found = dict(getattr(item, "__dict__", ()))
    for owner in type(item).__mro__:
        if "__slots__" in vars(owner):
            for name, slot in vars(owner).items():
                if isinstance(slot, types.MemberDescriptorType) and hasattr(item, name):
                    found[name] = slot.__get__(item)
    return found


def _elements(item: object) -> list[Any]:
    if isinstance(item, dict | types.MappingProxyType):
        return list(item.values())
    return list(item) if isinstance(item, tuple | list | deque | set | frozenset) else []


def parts(item: object) -> list[Any]:
    """The elements of `item`, then its attributes."""
    if type(item) in PLAIN_CONTAINERS:
        return _elements(item)
    return [*_elements(item), *attributes(item).values()]


def rebuilt(item: Any, new: list[Any]) -> Any:
    """A copy of `item` whose `parts` are `new`."""
    kind = type(item)
    if kind is tuple or kind is list:
        return kind(new)
    if kind is dict or kind is types.MappingProxyType:
        return kind(dict(zip(item, new, strict=True)))
    names = list(attributes(item))
    elements = new[: len(new) - len(names)]
    result: Any
    if isinstance(item, tuple) and not hasattr(kind, "n_fields"):  # Only torch.return_types have n_fields.
        result = tuple.__new__(kind, elements)
    elif isinstance(item, tuple | set | frozenset):
        result = kind(elements)
    else:
        result = copy.copy(item)
        if result is item:
            raise TypeError(f"this {kind.__name__} holds tensors, but copy.copy does not copy it")
        if isinstance(item, dict | list | deque):
            keys = item if isinstance(item, dict) else range(len(item))
            for key, element in zip(keys, elements, strict=True):
                result[key] = element
    for name, value in zip(names, new[len(elements) :], strict=True):
        if name in getattr(item, "__dict__", ()):
            vars(result)[name] = value
        else:
            object.__setattr__(result, name, value)
    return result


def described(tensor: Tensor) -> str:
    """How a message refers to a tensor whose name is not known."""
    return f"a {'parameter' if isinstance(tensor, torch.nn.Parameter) else 'tensor'} of shape {tuple(tensor.shape)}"
