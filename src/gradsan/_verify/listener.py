"""Hear each call of a custom Function and its backward, keep a few, and have them judged when the pass is over."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.utils.checkpoint
from torch import Tensor

from gradsan._kinds.wrong_gradient import Reason
from gradsan._model.sites import Site
from gradsan._torch import functions, private
from gradsan._torch.walk import walk
from gradsan._verify.accounts import FunctionAccount, Test, backward_of, new_account
from gradsan._verify.call import Call, Operand, copy_of, is_plain
from gradsan._verify.checkpoints import Checkpoints
from gradsan._verify.habits import Study
from gradsan._verify.judge import Judge
from gradsan._verify.state import Snapshot
from gradsan._watch import tensors
from gradsan._watch.sites import Sites

_KEY = "gradsan call"  # in a node's metadata
_AUTOCAST_DEVICES = ("cpu", *tensors.EAGER_DEVICES)
_NO_INPUT = "none of its inputs requires a gradient, so its backward never runs"
_NO_BACKWARD = "no gradient other than zero has reached it"


class _Kept(NamedTuple):
    call: Call
    account: FunctionAccount
    sort: object


class _Depth(threading.local):
    forwards = 0


class FunctionListener:
    def __init__(
        self,
        sites: Sites,
        checkpoints: Checkpoints,
        iterations: Callable[[], int],
        own_work: Callable[[], contextlib.AbstractContextManager[None]],
    ) -> None:
        self.accounts: dict[object, FunctionAccount] = {}
        self.unseen: dict[str, str] = {}  # why each of these functions is out of reach
        self._sites = sites
        self._checkpoints = checkpoints
        self._iterations = iterations
        self._own_work = own_work
        self._by_class: dict[type, FunctionAccount | None] = {}
        self._finished: list[_Kept] = []
        self._depth = _Depth()
        self._is_judging = False

    @property
    def is_inside_forward(self) -> bool:
        return bool(self._depth.forwards)

    def apply(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        kept = None
        if function is torch.utils.checkpoint.CheckpointFunction:
            args = self._checkpoints.reentrant(args)
        elif torch.is_grad_enabled() and not self._is_judging:
            with self._own_work(), private.unobserved():
                kept = self._before_forward(function, args, kwargs)
        study = Study(self._sites, tensors.tensors_in(args, depth=0)) if kept else None
        self._depth.forwards += 1
        try:
            with study or contextlib.nullcontext():
                result = functions.plain_apply(function, args, kwargs)
        finally:
            self._depth.forwards -= 1
        if kept and study:
            with self._own_work(), private.unobserved():
                kept.call.habits = study.habits
                self._after_forward(kept, result if isinstance(result, tuple) else (result,))
        return result

    def around_backward(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def apply(node: Any, *incoming: Any) -> Any:
            kept = None if self._is_judging else node.metadata.get(_KEY)
            if kept is None:
                return original(node, *incoming)
            call = kept.call
            with self._own_work(), private.unobserved():
                is_telling = _is_telling([incoming[position] for position in call.outputs])
                if is_telling:
                    del node.metadata[_KEY]
                    call.iteration = self._iterations()
                    call.incoming = [copy_of(one) for one in incoming]
                    call.changes = call.state.changes()
                    before = call.state.generators_now()
            if not is_telling:
                return original(node, *incoming)
            result, call.gradients = call.gradients_of(lambda: original(node, *incoming))
            call.backward_draws = before.moved()
            self._finished.append(kept)
            return result

        return apply

    def pass_starts(self, roots: list[Tensor]) -> None:
        if self._iterations() < 2 and not private.transforming():
            for node in walk(root.grad_fn for root in roots).nodes:
                if (name := functions.native_function(node)) is not None:
                    self.unseen[name] = "it is a Function written in C++"
        for account in self.accounts.values():
            account.forget_waiting()  # A reentrant checkpoint makes its calls during the pass.

    def judge_calls(self) -> None:
        """The pass is over, so nothing that a replay does can reach its gradients."""
        self._is_judging = True
        try:
            while self._finished:
                call, account, sort = self._finished.pop()
                verdicts = Judge(call, self._sites).verdicts()
                for operand, verdict in verdicts.items():
                    is_new = not any(operand.name in test.verdicts for test in account.tests)
                    if verdict.reason is Reason.NOT_AN_INPUT and operand.original is not None and is_new:
                        account.starved[operand.name] = operand.original
                named = {operand.name: verdict for operand, verdict in verdicts.items()}
                call.habits.outer.clear()
                account.tested(
                    sort, Test(call.site, call.iteration, named, call.habits, call.forward_draws, call.changes)
                )
        finally:
            self._is_judging = False
        for account in self.accounts.values():
            account.pass_ended()

    def _account_of(self, function: Any) -> FunctionAccount | None:
        """None for torch's own. A class that is made anew for each call keeps one account."""
        if function not in self._by_class:
            account = new_account(function)
            is_torchs = account.module.partition(".")[0] == "torch" or backward_of(function) is None
            is_ours = account.module.partition(".")[0] == "gradsan"
            key = (account.name, account.backward)
            self._by_class[function] = None if is_torchs or is_ours else self.accounts.setdefault(key, account)
        return self._by_class[function]

    def _before_forward(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Kept | None:
        if functions.is_transformed(function):
            self.unseen[function.__name__.removesuffix("Generated")] = "it runs inside `torch.func`"
            return None
        given = tensors.tensors_in(args, depth=0)
        if (account := self._account_of(function)) is None:
            return None
        if not any(tensor.requires_grad for tensor in given):
            account.obstacle = account.obstacle or _NO_INPUT
            return None
        if not all(is_plain(tensor) for tensor in given if tensor.requires_grad):
            account.obstacle = "its inputs are sparse, distributed or otherwise no plain tensors"
            return None
        if account.obstacle in (None, _NO_INPUT):
            account.obstacle = _NO_BACKWARD
        site = self._sites.here(sys._getframe())
        sort = (site, *map(_sort_of, args))
        if not account.wants(sort, self._iterations() + (not private.inside_backward())):
            return None
        return _Kept(_new_call(function, account, site, args, kwargs), account, sort)

    def _after_forward(self, kept: _Kept, results: tuple[Any, ...]) -> None:
        call = kept.call
        call.forward_draws = call.state.generators.moved()
        outputs = {index: one for index, one in enumerate(results) if isinstance(one, Tensor) and one.requires_grad}
        if not all(map(is_plain, outputs.values())):
            kept.account.obstacle = "its results are sparse, distributed or otherwise no plain tensors"
            return
        node: private.RawNode = next((output.grad_fn for output in outputs.values()), None)
        if node is None or private.function_of(node) is not call.function:
            return
        call.outputs = {index: output.detach().clone() for index, output in outputs.items()}
        for reference, before in call.habits.outer:
            tensor = reference()
            if tensor is None or not is_plain(tensor) or any(tensor is result for result in results):
                continue
            is_trained = tensor.requires_grad and tensor.is_leaf and id(tensor) in call.state.paths
            if before is not None or tensor.is_leaf:
                name = call.state.paths.get(id(tensor), "")
                call.operands.append(
                    Operand(name, tensor.detach() if before is None else before, [], is_trained, tensor)
                )
        node.metadata[_KEY] = kept


def _is_telling(incoming: list[Tensor | None]) -> bool:
    """Every backward is right about a gradient of zeros."""
    given = [gradient for gradient in incoming if gradient is not None]
    return all(map(tensors.is_readable, given)) and any(bool(gradient.to_dense().any()) for gradient in given)


def _sort_of(argument: object) -> object:
    """Calls that differ in this may take another way through the backward."""
    if isinstance(argument, Tensor):
        return argument.requires_grad, argument.dtype, () if argument.is_nested else tuple(argument.shape)
    return argument if type(argument) in (bool, str, type(None)) else None


def _new_call(
    function: Any, account: FunctionAccount, site: Site, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Call:
    others = [(account.name_of(index), one) for index, one in enumerate(args) if not isinstance(one, Tensor)]
    state = Snapshot([*others, *kwargs.items(), ("", function), ("", backward_of(function))])
    operands: dict[int, Operand] = {}
    rest = list(args)
    for position, tensor in enumerate(args):
        if not isinstance(tensor, Tensor) or not is_plain(tensor):
            continue
        if id(tensor) not in operands:
            path = state.paths.get(id(tensor))
            name = account.name_of(position)
            is_shared = path is not None or (tensor.is_leaf and tensor.requires_grad)
            name = path if path and "[" in name else name
            operands[id(tensor)] = Operand(
                name, tensor.detach().clone(), [], tensor.requires_grad, tensor if is_shared else None
            )
        operands[id(tensor)].positions.append(position)
        rest[position] = None
    autocast = {one: torch.get_autocast_dtype(one) for one in _AUTOCAST_DEVICES if torch.is_autocast_enabled(one)}
    return Call(function, site, rest, kwargs, list(operands.values()), state, autocast)
