"""The program's stack of function modes is exactly as it would be, wherever a watch opens, closes or steps aside.

Each seed gives a random program of nested blocks. It runs once plainly and once watched, on a schedule so short that
windows open and close all the time, and both runs must see the same.
"""

import contextlib
import random

import pytest
import torch
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack

import gradsan
from gradsan._model import schedule
from gradsan._watch.mode import Mode
from gradsan._watch.sites import Sites
from gradsan._watch.tape_writer import TapeWriter

BLOCKS = ["device", "device", "mode", "mode", "training mode", "failing"]
STEPS = ["train"] * 6 + ["eval", "new optimizer", "default device", "open watch", "close watch", "fault"]
DEEPEST = 4
UNDERFLOW = repr(RuntimeError("trying to pop from empty mode stack"))


class Expected(Exception):
    pass


class Counting(TorchFunctionMode):
    def __init__(self, name, action=None):
        self.name, self.action, self.calls = name, action, 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.calls += 1
        if self.action is not None and func is torch.cos:
            self.action()  # while torch holds this mode off the stack
        return func(*args, **(kwargs or {}))


def random_program(rng, depth=0):
    program = []
    for _ in range(rng.randint(2, 6)):
        choice = rng.choice(["cpu", "meta", None])
        if depth < DEEPEST and rng.random() < 0.35:
            program.append((rng.choice(BLOCKS), choice, random_program(rng, depth + 1)))
        else:
            program.append((rng.choice(STEPS), choice, []))
    return program


class Run:
    def __init__(self, watched, monkeypatch):
        self.watched, self.monkeypatch = watched, monkeypatch
        self.model = torch.nn.Linear(2, 1)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)
        self.watches, self.seen, self.steps_under_our_mode = [], [], 0

    def execute(self, program):
        for action, choice, body in program:
            try:
                self.perform(action, choice, body)
            except (Expected, AssertionError, RuntimeError) as error:  # torch refuses some orders of default devices
                self.seen.append(repr(error))
            self.look()

    def perform(self, action, choice, body):
        match action:
            case "device":
                with torch.device(choice or "cpu"):
                    self.execute(body)
            case "mode":
                with Counting(len(self.seen)):
                    self.execute(body)
            case "training mode":
                with Counting(len(self.seen), self.train):
                    torch.cos(torch.ones(1))
                    self.execute(body)
            case "failing":
                with Counting(len(self.seen)), torch.device("cpu"):
                    self.execute(body)
                    raise Expected
            case "train":
                self.train()
            case "eval":
                self.model.eval()
            case "new optimizer":
                self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)
            case "default device":
                torch.set_default_device(choice)
            case "open watch":
                self.open_watch(every_step=choice is None)
            case "close watch":
                self.close_watch()
            case "fault":
                with self.monkeypatch.context() as patch:
                    patch.setattr(TapeWriter, "finish", None)
                    self.train()
                self.open_watch()

    def train(self):
        self.optimizer.zero_grad()
        loss = self.model(torch.ones(2, device="cpu")).square().sum()
        self.steps_under_our_mode += any(isinstance(mode, Mode) for mode in _get_current_function_mode_stack())
        loss.backward()
        self.optimizer.step()

    def open_watch(self, every_step=False):
        if self.watched:
            self.watches.append(gradsan.watch(every_step, quiet=True).__enter__())

    def close_watch(self):
        if self.watches:
            self.watches.pop().__exit__(None, None, None)

    def look(self):
        modes = [mode for mode in _get_current_function_mode_stack() if not isinstance(mode, Mode)]
        stack = [(mode.name, mode.calls) if isinstance(mode, Counting) else mode.device for mode in modes]
        self.seen.append((stack, torch.empty(0).device))


def run(program, watched, monkeypatch):
    outcome = Run(watched, monkeypatch)
    try:
        outcome.open_watch()
        outcome.execute(program)
    finally:
        while outcome.watches:
            outcome.close_watch()
        outcome.seen.append(len(_get_current_function_mode_stack()))
        with contextlib.suppress(AssertionError):
            torch.set_default_device(None)
        torch._GLOBAL_DEVICE_CONTEXT.device_context = None
        while torch._C._len_torch_function_stack():
            torch._C._pop_torch_function_stack()
    return outcome


@pytest.fixture
def short_schedule(monkeypatch):
    """Also lets a fault of ours step aside, as it does outside the tests."""
    monkeypatch.delenv("GRADSAN_RAISE")
    monkeypatch.setattr(Sites, "frames", lambda *arguments: [])  # searching pytest's heap for names is slow
    real_init = schedule.Schedule.__init__

    def shorten(rng):
        first = rng.randint(1, 3)
        monkeypatch.setattr(schedule, "PERIOD", rng.choice([3, 4, 7]))
        monkeypatch.setattr(schedule, "SURE_ITERATIONS", 1)
        monkeypatch.setattr(schedule, "GLANCE_OPS", rng.randint(1, 5))
        monkeypatch.setattr(schedule.Schedule, "open", _one_turn)
        monkeypatch.setattr(schedule.Schedule, "__init__", lambda *args: real_init(*args, until=first, sure=1))

    return shorten


def _one_turn(self, turn, turns, stretch_ops=schedule.STRETCH_OPS, real_open=schedule.Schedule.open):
    real_open(self, turn, min(turns, 1), stretch_ops)


@pytest.mark.parametrize("first_seed", [0, pytest.param(25, marks=pytest.mark.slow)])
def test_random_programs_see_their_own_modes_only(first_seed, short_schedule, monkeypatch):
    watched_steps = 0
    for seed in range(first_seed, first_seed + 25):
        rng = random.Random(seed)
        short_schedule(rng)
        program = random_program(rng) + random_program(rng)
        plain, watched = run(program, False, monkeypatch), run(program, True, monkeypatch)
        # A default device that is set inside a device block can leave a later block with no mode to pop.
        # That program has crashed, so the comparison ends there.
        end = plain.seen.index(UNDERFLOW) if UNDERFLOW in plain.seen else None
        assert watched.seen[:end] == plain.seen[:end], seed
        watched_steps += watched.steps_under_our_mode
    assert watched_steps > 25


def test_a_window_that_opens_in_a_device_block_leaves_it_behind(diagnose):
    source = """
        model = nn.Linear(4, 1)
        for step in range(60):
            model(torch.randn(8, 4)).square().mean().backward()
        with torch.device("meta"):
            empty = nn.Linear(4, 1).eval()
        print(torch.zeros(1).device)
    """
    assert diagnose(source).out == "cpu\n"


@pytest.mark.parametrize("setting", ["torch.set_default_device('cpu')", "torch.device('cpu').__enter__()"])
def test_a_default_device_hides_no_read_of_a_gradient(diagnose, setting):
    source = f"""
        {setting}
        w = torch.ones(3, requires_grad=True)
        for step in range(8):
            w.square().sum().backward()
            with torch.no_grad():
                w -= 0.1 * w.grad
    """
    diagnose(source).only("uncleared-grad", "w")
