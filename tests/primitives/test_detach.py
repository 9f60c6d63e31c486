import collections
import dataclasses
import types
import typing

import pytest
import torch
from torch import nn

import gradsan


class Pair(typing.NamedTuple):
    h: torch.Tensor
    label: str = "pair"


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    h: torch.Tensor
    double: torch.Tensor = dataclasses.field(init=False)

    def __post_init__(self):
        object.__setattr__(self, "double", self.h * 2)


class Plain:
    def __init__(self, h):
        self.h = h


class Private:
    __slots__ = ("__h", "unset")

    def __init__(self, h):
        self.__h = h

    @property
    def h(self):
        return self.__h


class Output(collections.OrderedDict):
    """Holds each value as an item and as an attribute, as model outputs often do."""

    def __setitem__(self, key, value):
        super().__setitem__(key, value)
        setattr(self, key, value)


def with_history():
    return torch.randn(3, 2, requires_grad=True).tanh()


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda h: h, lambda nest: nest),
        (lambda h: (1, [None, {"a": (h,)}]), lambda nest: nest[1][1]["a"][0]),
        (Pair, lambda nest: nest.h),
        (Frozen, lambda nest: nest.h),
        (Frozen, lambda nest: nest.double),
        (Plain, lambda nest: nest.h),
        (Private, lambda nest: nest.h),
        (lambda h: Output(h=h), lambda nest: nest.h),
        (lambda h: Output(h=h), lambda nest: nest["h"]),
        (lambda h: types.SimpleNamespace(h=h), lambda nest: nest.h),
        (lambda h: collections.deque([h], maxlen=2), lambda nest: nest[0]),
        (lambda h: collections.defaultdict(list, a=h), lambda nest: nest["a"]),
        (lambda h: collections.UserDict(a=h), lambda nest: nest["a"]),
        (lambda h: collections.UserList([h]), lambda nest: nest[0]),
        (lambda h: types.MappingProxyType({"a": h}), lambda nest: nest["a"]),
        (lambda h: {h}, lambda nest: next(iter(nest))),
        (lambda h: h.max(0), lambda nest: nest.values),
        (lambda h: nn.utils.rnn.pack_sequence([h]), lambda nest: nest.data),
        (lambda h: torch.distributions.Normal(h, 1.0), lambda nest: nest.loc),
    ],
)
def test_history_is_cut_and_the_original_keeps_its_own(wrap, unwrap):
    nest = wrap(with_history())
    result = gradsan.detach(nest)
    assert type(result) is type(nest)
    assert not unwrap(result).requires_grad
    assert unwrap(result).data_ptr() == unwrap(nest).data_ptr()
    assert unwrap(nest).grad_fn is not None


def test_everything_but_the_history_is_as_it_was():
    h, model, settings = with_history(), nn.Linear(1, 1), Plain(3)
    nest = [collections.deque([h], maxlen=2), collections.defaultdict(list, a=h), Pair(h, "x"), model, settings]
    queue, table, pair, same_model, same_settings = gradsan.detach(nest)
    assert (queue.maxlen, table.default_factory, pair.label) == (2, list, "x")
    assert queue[0] is table["a"] is pair.h
    assert same_model is model and same_settings is settings
    assert gradsan.detach(None) is None


def test_a_cycle_is_refused_only_if_it_holds_tensors():
    loop = Plain(None)
    loop.h = loop
    assert gradsan.detach([loop])[0] is loop
    loop.state = with_history()
    with pytest.raises(ValueError, match="contains itself"):
        gradsan.detach(loop)


@pytest.mark.parametrize("thing", [nn.Linear(1, 1), iter([])])
def test_what_cannot_be_copied_is_refused(thing):
    with pytest.raises(TypeError, match="pass the tensors"):
        gradsan.detach(thing)
