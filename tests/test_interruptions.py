"""An exception of the program's that is raised while our code runs reaches the program, and the watch goes on."""

import ctypes
import dis
import functools
import gc
import inspect
import itertools
import random
import signal
import sys
import threading

import pytest
import torch

import gradsan
from gradsan._deep import Stop
from gradsan._model import schedule
from gradsan._ownership.code import is_ours
from gradsan._watch.tape import Tape


class Preempted(Exception):
    pass


class Training:
    def __init__(self):
        self.model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Tanh(), torch.nn.Linear(2, 1))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01)

    def step(self):
        self.optimizer.zero_grad()
        self.model(torch.ones(3, 2)).square().mean().sqrt().backward()
        self.optimizer.step()


class Interrupter:
    """Raises at the nth moment in our code at which Python could run a signal handler, as a trace function."""

    def __init__(self, moment, error):
        self.left, self.error = moment, error

    def __call__(self, frame, event, argument):
        if not is_ours(frame.f_code):
            return None
        frame.f_trace_opcodes = True
        entered = event == "call" and not frame.f_code.co_flags & inspect.CO_GENERATOR  # which may just be closing
        if entered or (event == "opcode" and frame.f_lasti in checkpoints(frame.f_code)):
            self.left -= 1
            if self.left == 0:
                raise self.error
        return self


@functools.cache
def checkpoints(code):
    """Python looks for signals on entering a function, after a call, and when a loop goes round."""
    offsets = set()
    for instruction, following in itertools.pairwise(dis.get_instructions(code)):
        if "JUMP_BACKWARD" in instruction.opname:
            offsets.add(instruction.offset)
        elif instruction.opname.startswith("CALL") and _handler(code, instruction) == _handler(code, following):
            offsets.add(following.offset)
    return offsets


def _handler(code, instruction):
    entries = dis.Bytecode(code).exception_entries
    return next((entry.target for entry in entries if entry.start <= instruction.offset < entry.end), None)


def state_of_the_process():
    return gc.isenabled(), torch._C._is_torch_function_enabled(), sys.getprofile()


@pytest.mark.parametrize("every_step", [False, True], ids=["sampled", "every-step"])
@pytest.mark.parametrize("kind", [Preempted, RuntimeError, ValueError, KeyboardInterrupt])
def test_at_any_moment(kind, every_step, monkeypatch):
    monkeypatch.setattr(schedule, "PERIOD", 7)
    rng, interrupted = random.Random(f"{kind} {every_step}"), 0
    before = state_of_the_process()
    with gradsan.watch(every_step, quiet=True) as watcher:
        training = Training()
        for _ in range(120):
            interrupter, caught = Interrupter(rng.randint(1, 900), kind("stop")), None
            tracer = sys.gettrace()
            try:
                sys.settrace(interrupter)
                for _ in range(3):
                    training.step()
            except kind as error:
                caught = error.with_traceback(None)  # its frames would hold the graph
            finally:
                sys.settrace(tracer)
            assert caught is (interrupter.error if interrupter.left == 0 else None)
            interrupted += caught is not None
            training.step()
            assert state_of_the_process() == before
        assert watcher.findings == []
        loss = training.model(torch.ones(2)).sum()
        loss.backward()
        with pytest.raises(RuntimeError, match="second time"):
            loss.backward()
    assert interrupted > 30
    assert [finding.kind for finding in watcher.findings] == ["shared-forward"]
    assert torch._C._len_torch_function_stack() == 0


def forgetful(number, frame):
    del number, frame
    raise RuntimeError("stop")


def once(number, frame):
    signal.signal(number, signal.SIG_IGN)
    raise RuntimeError("stop")


def with_arguments(text, *details):
    raise RuntimeError(text)


@pytest.fixture
def handling():
    original = signal.getsignal(signal.SIGTERM)
    yield functools.partial(signal.signal, signal.SIGTERM)
    signal.signal(signal.SIGTERM, original)


@pytest.mark.parametrize("handler", [forgetful, once, functools.partial(with_arguments, "stop")])
def test_signal_handlers_of_every_form(handler, handling, monkeypatch):
    handling(handler)
    with gradsan.watch(quiet=True) as watcher:
        with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="stop"):
            patch.setattr(Tape, "note_maker", staticmethod(lambda *details: signal.raise_signal(signal.SIGTERM)))
            torch.ones(1, requires_grad=True).exp()
        Training().step()
    assert watcher.notes[-1] == "saw 1 backward pass; found no fault"


@pytest.mark.parametrize("kind", [Preempted, TimeoutError])
def test_a_time_limit_that_another_thread_plants(kind, monkeypatch):
    def plant(*details):
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(threading.get_ident()), ctypes.py_object(kind))

    monkeypatch.setattr(Tape, "note_maker", plant)
    with gradsan.watch(quiet=True), pytest.raises(kind):
        torch.ones(1, requires_grad=True).exp()


def test_a_signal_that_lands_in_a_finalizer_of_ours(diagnose):
    """Python drops what a `__del__` raises. The signal is sent by C code, as the tuple dies, just before ours runs."""
    source = """
        import _thread, functools, signal, sys
        from gradsan._deep import Stop
        class Trigger:
            __del__ = staticmethod(functools.partial(_thread.interrupt_main, signal.SIGTERM))
        signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(7))
        dying = Stop(None), Trigger()
        del dying
        print("went on")
    """
    done = diagnose(source)
    assert (done.status, done.out) == (7, "")
    assert "Exception ignored" not in done.err


def test_a_traceback_with_an_entry_that_has_no_line():
    def stopped():
        raise Preempted

    stopped.__code__ = stopped.__code__.replace(co_linetable=b"")
    with pytest.raises(Preempted), gradsan.watch(quiet=True):
        stopped()


def test_a_finalizer_of_ours_whose_object_was_never_finished(monkeypatch):
    dropped = []
    monkeypatch.setattr(sys, "unraisablehook", dropped.append)
    object.__new__(Stop)
    assert dropped == []


def test_a_handler_that_stops_backward_is_no_fault_of_the_graph(handling):
    handling(once)
    with gradsan.watch(quiet=True) as watcher, pytest.raises(RuntimeError, match="stop"):
        w = torch.ones(1, requires_grad=True)
        w.register_hook(lambda grad: signal.raise_signal(signal.SIGTERM))
        w.exp().backward()
    assert watcher.findings == []
