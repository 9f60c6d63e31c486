"""tbptt with chunks, states and outputs that hold more than tensors."""

import array
import copy
import dataclasses
import enum
import functools
import random
import threading
import warnings
from collections import UserList, deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import grad

import gradsan

from .common import same

STEPS = 13
WINDOWS = [(3, 3), (3, 6), (3, 7), (4, 6), (2, 5)]  # The last chunk is short in each.


@pytest.fixture
def cell():
    return nn.GRUCell(2, 3)


@pytest.fixture
def x():
    return torch.randn(STEPS, 3, 2)


def spans(k1):
    return [(start, min(start + k1, STEPS)) for start in range(0, STEPS, k1)]


def assert_exact(step, chunk, cell, k1, k2, initial=lambda: None, feed=None, dim=0):
    """Compare with plain runs from the start of the sequence. `chunk(start, stop)` makes the inputs of those steps."""
    run = gradsan.tbptt(step, k2, initial(), batch_first=bool(dim))
    for start, stop in spans(k1):
        found = run((feed or chunk)(start, stop))
        window = max(stop - k2, 0)
        state = gradsan.detach(step(chunk(0, window), initial())[1]) if window else initial()
        expected = step(chunk(window, stop), state)[0].narrow(dim, start - window, stop - start)
        same(*([output, *grad(output.sin().sum(), cell.parameters())] for output in (found, expected)))


def scan(cell, xs, gains, h):
    """The cell's outputs and last state, when each step first scales the state by its gain."""
    h = torch.ones(xs.shape[1], 3) if h is None else h
    outputs = [h := cell(x, h * gain) for x, gain in zip(xs, gains, strict=False)]
    return torch.stack(outputs), h


GAINS = [(7 * time) % 5 for time in range(STEPS)]


@dataclasses.dataclass
class Notes:
    gains: list
    name: str = "abc"


Gain = enum.Enum("Gain", {f"TIMES_{gain}": gain for gain in GAINS})

# How the gains are packed, and how `step` reads them.
PACKINGS = {
    "list": (list, list),
    "tuple": (tuple, list),
    "array": (np.array, np.ndarray.tolist),
    "deque": (deque, list),
    "bytes": (bytes, list),
    "array.array": (functools.partial(array.array, "i"), list),
    "UserList": (UserList, list),
    "string": (lambda gains: "".join(map(str, gains)), lambda text: map(int, text)),
    "iterator": (iter, lambda gains: gains),
    "enums": (lambda gains: list(map(Gain, gains)), lambda members: [member.value for member in members]),
    "functions": (lambda gains: [lambda g=gain: g for gain in gains], lambda getters: [get() for get in getters]),
    "ragged lists": (lambda gains: [[None] * gain for gain in gains], lambda rows: map(len, rows)),
    "list of dicts": (lambda gains: [{"gain": gain} for gain in gains], lambda steps: [s["gain"] for s in steps]),
    "dict of lists": (lambda gains: {"gains": gains, "name": "ab"}, lambda notes: notes["gains"]),
    "dataclass": (Notes, lambda notes: notes.gains),
    "object": (lambda gains: SimpleNamespace(gains=np.array(gains)), lambda notes: notes.gains.tolist()),
    "square array": (lambda gains: np.outer(gains, [1, 2, 3]), lambda rows: torch.tensor(rows)[:, :, None]),
    "array with time last": (lambda gains: np.outer([1, 2, 3], gains), lambda rows: torch.tensor(rows.T)[:, :, None]),
    "square lists": (lambda gains: [[gain, 1, 2] for gain in gains], lambda rows: torch.tensor(rows)[:, :, None]),
}


@pytest.mark.parametrize(("k1", "k2"), WINDOWS)
@pytest.mark.parametrize("packing", PACKINGS)
def test_data_for_each_step(packing, k1, k2, cell, x):
    pack, unpack = PACKINGS[packing]

    def step(chunk, h):
        return scan(cell, chunk[0], unpack(chunk[1]), h)

    assert_exact(step, lambda start, stop: (x[start:stop], pack(GAINS[start:stop])), cell, k1, k2)


@pytest.mark.parametrize("kind", [list, np.array])
def test_data_for_each_step_with_the_batch_first(kind, cell, x):
    gains = np.outer([1, 0, 2], GAINS)

    def step(chunk, h):
        outputs, h = scan(cell, chunk[0].transpose(0, 1), torch.tensor(chunk[1]).T[:, :, None], h)
        return outputs.transpose(0, 1), h

    def chunk(start, stop):
        return x[start:stop].transpose(0, 1), kind(gains[:, start:stop].tolist())

    assert_exact(step, chunk, cell, 3, 7, dim=1)


@pytest.mark.parametrize(("k1", "k2"), WINDOWS)
@pytest.mark.parametrize("kind", [list, tuple, np.array])
@pytest.mark.parametrize("read", [sum, lambda constant: torch.tensor(constant), lambda constant: constant[-1]])
def test_a_constant_as_long_as_the_chunk_is_not_cut(read, kind, k1, k2, cell, x):
    def step(chunk, h):
        return scan(cell, chunk["x"], [gain * read(chunk["constant"]) for gain in chunk["gains"]], h)

    def chunk(start, stop):
        return {"x": x[start:stop], "gains": GAINS[start:stop], "constant": kind([0.1, 0.2, 0.4])}

    assert_exact(step, chunk, cell, k1, k2)


def test_flags_that_change_only_the_gradient(cell, x):
    def step(chunk, h):
        h, outputs = torch.ones(3, 3) if h is None else h, []
        for inputs, gain in zip(*chunk, strict=False):
            outputs.append(h := cell(inputs, h if gain else h.detach()))
        return torch.stack(outputs), h

    assert_exact(step, lambda start, stop: (x[start:stop], GAINS[start:stop]), cell, 3, 7)


@pytest.mark.parametrize(("k1", "k2"), WINDOWS)
def test_a_chunk_that_the_program_reuses(k1, k2, cell, x):
    notes = Notes([])

    def refilled(start, stop):
        notes.gains[:] = GAINS[start:stop]
        return x[start:stop], notes

    def step(chunk, h):
        return scan(cell, chunk[0], chunk[1].gains, h)

    assert_exact(step, lambda start, stop: (x[start:stop], Notes(GAINS[start:stop])), cell, k1, k2, feed=refilled)


@pytest.mark.parametrize(("k1", "k2"), WINDOWS)
def test_a_chunk_that_step_uses_up_and_the_program_refills_alike(k1, k2, cell, x):
    queue = deque()

    def refilled(start, stop):
        queue.clear()
        queue.extend([0.5] * (stop - start))
        return x[start:stop], queue

    def step(chunk, h):
        return scan(cell, chunk[0], [chunk[1].popleft() for _ in chunk[0]], h)

    assert_exact(step, lambda start, stop: (x[start:stop], deque([0.5] * (stop - start))), cell, k1, k2, feed=refilled)


class Clock:
    def __init__(self):
        self.time = 0
        self.lock = threading.Lock()
        self.itself = self

    def tick(self):
        with self.lock:
            self.itself.time += 1
        return self.time


def shared_array():
    counts = np.zeros(1)
    return SimpleNamespace(counts=counts), counts


# How to make something that changes, and how to advance it and read a number from it.
STATES = {
    "array": (lambda: np.zeros(1), lambda clock: np.add(clock, 1, out=clock)[0]),
    "array that returns to its start": (lambda: np.zeros(1), lambda bit: np.subtract(1, bit, out=bit)[0]),
    "deque": (lambda: deque([1, 2], 2), lambda last: last.append(sum(last) % 7) or last[-1]),
    "set": (set, lambda seen: seen.add(len(seen)) or len(seen)),
    "bytearray": (bytearray, lambda log: log.append(0) or len(log)),
    "dataclass": (lambda: Notes([]), lambda notes: notes.gains.append(0) or len(notes.gains)),
    "object with a lock and a cycle": (Clock, Clock.tick),
    "two names for one array": (shared_array, lambda pair: np.add(pair[1], 1, out=pair[1])[0] + pair[0].counts[0]),
    "iterator": (lambda: iter(range(100)), next),
    "Python generator of numbers": (lambda: random.Random(0), random.Random.random),
    "NumPy generator": (lambda: np.random.default_rng(0), lambda rng: rng.random()),
    "torch generator": (lambda: torch.Generator().manual_seed(0), lambda rng: torch.rand((), generator=rng)),
}


@pytest.mark.parametrize(("k1", "k2"), WINDOWS)
@pytest.mark.parametrize("name", STATES)
def test_a_state_that_step_changes_in_place(name, k1, k2, cell, x):
    make, advance = STATES[name]

    def step(chunk, state):
        outputs, h = scan(cell, chunk, [np.cos(float(advance(state[1]))) for _ in chunk], state[0])
        return outputs, (h, state[1])

    assert_exact(step, lambda start, stop: x[start:stop], cell, k1, k2, lambda: (None, make()))


@pytest.mark.parametrize("name", STATES)
def test_reset_starts_from_the_state_as_it_was(name, cell, x):
    make, advance = STATES[name]

    def step(chunk, state):
        return chunk + float(advance(state)), state

    run = gradsan.tbptt(step, 3, make())
    first = run(x[:3])
    saved = run.state
    second = run(x[:3])
    run.reset()
    same(run(x[:3]), first)
    run.reset(saved)
    same(run(x[:3]), second)


def test_an_array_given_as_the_state_is_left_alone(x):
    clock = np.zeros(1)
    run = gradsan.tbptt(lambda chunk, state: (chunk, np.add(state, 1, out=state)), 3, clock)
    run(x[:3])
    assert (clock.tolist(), run.state.tolist()) == ([0], [1])


@pytest.mark.parametrize(("k1", "k2"), WINDOWS)
def test_objects_keep_their_identity_and_models_their_gradients(k1, k2, cell, x):
    task, sentinel = Clock(), object()
    table = {task: 0.5, sentinel: 1.5}

    def step(chunk, state):
        xs, key, other = chunk
        h, tools = state
        tools.calls += 1
        outputs, h = scan(tools.cell, xs, [table[key] * table[other] * table[tools.key]] * len(xs), h)
        return outputs, (h, tools)

    def initial():
        return None, SimpleNamespace(cell=functools.partial(cell), calls=0, key=sentinel)

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_exact(step, lambda start, stop: (x[start:stop], task, sentinel), cell, k1, k2, initial)


def test_an_object_that_collects_results_gets_each_once_with_its_graph(cell, x):
    def step(chunk, h):
        outputs, h = scan(cell, chunk[0], [1] * 3, h)
        chunk[1].gains.extend(outputs)
        return outputs, h

    run, collectors = gradsan.tbptt(step, 7), [Notes([]) for _ in range(3)]
    outputs = [run((part, notes)) for part, notes in zip(x.split(3), collectors, strict=False)]
    same([torch.stack(notes.gains) for notes in collectors], outputs)
    assert all(output.requires_grad for notes in collectors for output in notes.gains)


@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (lambda start, stop: start, lambda start, steps: GAINS[start : start + steps]),
        (lambda start, stop: start == 3, lambda is_new, steps: [not is_new] + [1] * (steps - 1)),
        (lambda start, stop: dict(enumerate(GAINS[start:stop])), lambda gains, steps: map(gains.get, range(steps))),
        (lambda start, stop: {2}, lambda ends, steps: [time not in ends for time in range(steps)]),
    ],
)
def test_data_that_refers_to_the_start_of_the_chunk_is_refused_if_that_must_be_cut(pack, unpack, cell, x):
    def step(chunk, h):
        return scan(cell, chunk[0], unpack(chunk[1], len(chunk[0])), h)

    feed = [(x[start:stop], pack(start, stop)) for start, stop in spans(3)]
    with pytest.raises(ValueError, match="give that an entry for each step"):
        list(map(gradsan.tbptt(step, 7), feed))
    h, run = None, gradsan.tbptt(step, 6)
    for chunk in feed[:-1]:
        expected, h = step(chunk, h)
        same(run(chunk), expected)


def test_a_list_with_a_tensor_for_each_step_is_refused_if_it_must_be_cut(cell, x):
    masks = list(torch.rand(3, 3, 1))
    with pytest.raises(ValueError, match="stack those"):
        gradsan.tbptt(lambda chunk, h: scan(cell, *chunk, h), 7)((x[:3], masks))


def test_a_generator_is_refused_only_if_it_is_needed_again(cell, x):
    def step(chunk, h):
        return scan(cell, chunk[0], chunk[1], h)

    def chunk(start, stop):
        return x[start:stop], (gain for gain in GAINS[start:stop])

    same(gradsan.tbptt(step, 3)(chunk(0, 3)), step(chunk(0, 3), None)[0])
    for k2 in (6, 7):
        with pytest.raises(TypeError, match="can be read only once"):
            assert_exact(step, chunk, cell, 3, k2)


class Regularised(nn.Module):
    """Its masks and statistics depend on where a chunk is cut."""

    def __init__(self, noise):
        super().__init__()
        self.noise = noise
        self.norm = nn.BatchNorm1d(2)
        self.lstm = nn.LSTM(2, 3, num_layers=3, dropout=0.4)

    def forward(self, chunk, state):
        x, gains = chunk
        x = x * torch.as_tensor(gains)[: len(x), None, None]
        if self.noise:
            x = x + torch.rand(()) * torch.randn_like(x)
        return self.lstm(self.norm(x.flatten(0, 1)).view_as(x), state)


@pytest.mark.parametrize("noise", [False, True])
def test_with_dropout_a_list_does_what_a_tensor_does(noise, x):
    original, results = Regularised(noise), []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for kind in (torch.tensor, list):
            model = copy.deepcopy(original)
            run, seen = gradsan.tbptt(model, 7), []
            torch.manual_seed(1)
            for start, stop in spans(3):
                output = run((x[start:stop], kind(GAINS[start:stop])))
                seen += [output, *grad(output.sum(), model.parameters())]
            results.append([*seen, *model.buffers(), torch.rand(1)])
            assert all(module.training for module in model.modules())
    same(*results)
    assert ["cannot check how to cut" in str(warning.message) for warning in caught] == [True] * noise


def test_a_constant_is_tried_once_and_without_gradients_never(cell, x):
    steps = []

    def step(chunk, h):
        steps.append(len(chunk[0]))
        return scan(cell, chunk[0], [chunk[1]] * 3, h)

    run = gradsan.tbptt(step, 7)
    with torch.no_grad():
        run((x[:3], 0.5))
    assert sum(steps) == 3
    run.reset()
    for part in x[:12].split(3):
        steps.clear()
        run((part, 0.5))
    assert sum(steps) == 7


def test_weights_get_gradients_under_autocast_after_a_trial(x):
    layer = nn.Linear(2, 2).float()
    with torch.autocast("cpu"):
        output = gradsan.tbptt(lambda chunk, state: (layer(chunk[0]), state), 7)((x[:3].float(), "name"))
    same(grad(output.sum(), layer.bias)[0], torch.full((2,), 9.0, dtype=torch.float32))


@pytest.mark.parametrize(("k1", "k2"), [(3, 7), (4, 6)])
def test_outputs_that_are_not_tensors_cover_the_whole_chunk(k1, k2, cell):
    def step(chunk, h):
        outputs, h = scan(cell, chunk, [1] * len(chunk), h)
        data = {
            "flags": [False] * len(chunk),
            "text": "-" * len(chunk),
            "steps": len(chunk),
            "sizes": [5, 6],
            "signs": outputs.detach().sign().numpy().T,
            "positive": [time for time, output in enumerate(outputs) if output[0, 0] > 0],
        }
        return (list(outputs), data), h

    chunk = torch.randn(k1, 2, 2)
    (found, data), (expected, expected_data) = gradsan.tbptt(step, k2)(chunk), step(chunk, None)[0]
    np.testing.assert_equal(data, expected_data)
    same(*([*outputs, *grad(sum(outputs).sum(), cell.parameters())] for outputs in (found, expected)))


def test_random_outputs_are_joined_or_refused(x):
    def step(chunk, state, summary=list):
        noise = torch.rand(len(chunk))
        return (noise, summary(noise.tolist())), state

    noise, values = gradsan.tbptt(step, 7)(x[:3])
    assert noise.tolist() == values
    with pytest.raises(ValueError, match="cannot join the float"):
        gradsan.tbptt(functools.partial(step, summary=max), 7)(x[:3])


class Wrapper:
    """It cannot be unpickled: before it has `inner`, every lookup recurses."""

    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)


def long_chain():
    return functools.reduce(lambda rest, _: SimpleNamespace(gains=[0.5], rest=rest), range(3000), None)


@pytest.mark.parametrize("make", [lambda: Wrapper(Notes([0.5])), long_chain])
def test_a_constant_that_cannot_be_copied_is_shared(make, cell, x):
    settings = make()

    def step(chunk, state):
        outputs, h = scan(cell, chunk[0], [chunk[1].gains[0] * state[1].gains[0]] * len(chunk[0]), state[0])
        return outputs, (h, state[1])

    assert_exact(step, lambda start, stop: (x[start:stop], settings), cell, 3, 7, lambda: (None, settings))


def test_a_state_that_changes_and_cannot_be_copied_is_refused(x):
    run = gradsan.tbptt(lambda chunk, state: (state.gains.append(0) or chunk, state), 6, Wrapper(Notes([])))
    with pytest.raises(TypeError, match="no copy can be made"):
        list(map(run, x.split(3)))
