import copy
import random
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import grad, gradcheck

import gradsan

from .common import Mark, cuda, leaves, no_collector, random_graph, same


def one_step_at_a_time(step, sequence, lengths, k2, state, dim=0):
    """The definition: for each chunk, rerun the last k2 steps from the state that was last seen there."""
    states, stop = {0: state}, 0
    for length in lengths:
        stop += length
        start = max(stop - k2, 0)
        state, outputs = states[start], []
        for time in range(start, stop):
            output, state = step(sequence.narrow(dim, time, 1), state)
            states[time + 1] = gradsan.detach(state)
            outputs.append(output)
        yield torch.cat(outputs[-length:], dim)


def train(outputs, parameters, rate):
    """Take a step of descent after each chunk. Returns every output and gradient."""
    seen = []
    for output in outputs:
        gradients = grad(output.sin().sum(), parameters, materialize_grads=True)
        seen += [output.detach(), *gradients]
        with torch.no_grad():
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter -= rate * gradient
    return seen


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize("layout", ["time first", "batch first", "unbatched"])
@pytest.mark.parametrize(("k1", "k2"), [(3, 3), (2, 6), (3, 7), (1, 4), (4, 50)])
def test_layers_with_updates_between_chunks(kind, layout, k1, k2):
    layer = kind(2, 3, num_layers=2, batch_first=layout != "time first")
    twin, dim = copy.deepcopy(layer), int(layout == "batch first")
    sequence = torch.randn({"time first": (12, 2, 2), "batch first": (2, 12, 2), "unbatched": (12, 2)}[layout])
    found = train(map(gradsan.tbptt(layer, k2), sequence.split(k1, dim)), list(layer.parameters()), 0.05)
    expected = one_step_at_a_time(twin, sequence, [k1] * (12 // k1), k2, None, dim)
    same(found, train(expected, list(twin.parameters()), 0.05))


@pytest.mark.parametrize("seed", range(25))
def test_random_steps_and_chunks_of_any_lengths(seed):
    rng = random.Random(seed)
    graph, weights, k2 = random_graph(seed, 4, size=4), leaves(1, 2, 2), rng.randint(1, 8)
    lengths = [rng.randint(1, k2) for _ in range(6)]

    def step(chunk, state):
        outputs = []
        for x in chunk:
            values = graph(x, state["fast"], state["slow"][0], *weights)
            state = {"fast": (sum(values) * weights[0]).tanh(), "slow": [state["slow"][0] / 2 + values[-1].sin()]}
            outputs.append(state["fast"] + state["slow"][0])
        return torch.stack(outputs), state

    sequence, state = torch.randn(sum(lengths), 2, 2), {"fast": torch.randn(2, 2), "slow": [torch.randn(2, 2)]}
    found = train(map(gradsan.tbptt(step, k2, state), sequence.split(lengths)), weights, 0)
    same(found, train(one_step_at_a_time(step, sequence, lengths, k2, state), weights, 0))


@pytest.mark.parametrize("seed", range(8))
def test_a_layer_with_chunks_of_any_lengths(seed):
    rng, layer = random.Random(seed), nn.LSTM(2, 3)
    lengths = [rng.randint(1, 5) for _ in range(7)]
    sequence, weights = torch.randn(sum(lengths), 2, 2), list(layer.parameters())
    found = train(map(gradsan.tbptt(layer, 5 + seed), sequence.split(lengths)), weights, 0)
    same(found, train(one_step_at_a_time(layer, sequence, lengths, 5 + seed, None), weights, 0))


def test_gradcheck_over_a_window_that_covers_the_sequence():
    def last_output(sequence, weight, start):
        def step(chunk, state):
            outputs = [state := (x + state @ weight).tanh() for x in chunk]
            return torch.stack(outputs), state

        run = gradsan.tbptt(step, 7, start)
        return [run(chunk.detach()) for chunk in sequence.split(3)][-1]

    assert gradcheck(last_output, [torch.randn(7, 2), *leaves(1, 2, 2), *leaves(1, 2)])


class Noisy(nn.Module):
    """Draws random numbers from three generators, and has buffers that change and matter."""

    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(3)
        self.cell = nn.GRUCell(2, 3)
        self.mix = nn.utils.parametrizations.spectral_norm(nn.Linear(3, 3))
        self.register_buffer("clock", torch.zeros(()))

    def forward(self, chunk, state):
        outputs = []
        for x in chunk:
            self.clock = self.clock + 1
            state = self.cell(x * random.random() + np.random.rand() + self.clock.sin(), state)
            state = self.mix(nn.functional.dropout(self.norm(state), 0.3))
            outputs.append(state)
        return torch.stack(outputs), state


def seed_all():
    torch.manual_seed(1)
    random.seed(1)
    np.random.seed(1)


def draw_all():
    return torch.rand(1).item(), random.random(), np.random.rand()


@pytest.mark.parametrize("as_function", [False, True])
@pytest.mark.parametrize(("k1", "k2"), [(3, 6), (3, 7), (4, 5)])
def test_dropout_and_batchnorm_with_a_short_last_chunk(as_function, k1, k2):
    model, sequence = Noisy(), torch.randn(14, 4, 2)
    twin = copy.deepcopy(model)
    seed_all()
    run = gradsan.tbptt((lambda x, state: model(x, state)) if as_function else model, k2)
    found = [grad((output := run(chunk)).sum(), model.parameters()) + (output,) for chunk in sequence.split(k1)]  # noqa: RUF005
    after = draw_all()

    for index, result in enumerate(found):
        # One plain run from the beginning, cut where the window starts.
        plain, stop = copy.deepcopy(twin), min(k1 * (index + 1), 14)
        seed_all()
        start = max(stop - k2, 0)
        state = plain(sequence[:start], None)[1].detach() if start else None
        output = plain(sequence[start:stop], state)[0][k1 * index - start :]
        same(result, [*grad(output.sum(), plain.parameters()), output])
    assert after == draw_all()
    same(list(model.buffers()), list(plain.buffers()))


class OverTime(nn.Module):
    """Its result depends on where chunks are cut, by one mask and one mean for each call."""

    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(2)
        self.lstm = nn.LSTM(2, 3, num_layers=3, dropout=0.4)

    def forward(self, chunk, state):
        return self.lstm(self.norm(chunk.flatten(0, 1)).view_as(chunk), state)


@pytest.mark.parametrize("batch", [1, 2])
def test_a_piece_that_cannot_be_cut_again_stays_whole_in_the_window(batch):
    model, chunks = OverTime(), torch.randn(14, batch, 2).split(3)
    plain = copy.deepcopy(model)
    torch.manual_seed(1)
    output = list(map(gradsan.tbptt(model, 6), chunks))[-1]
    torch.manual_seed(1)
    state = None
    for index, chunk in enumerate(chunks):
        expected, state = plain(chunk, gradsan.detach(state) if index == 2 else state)
    same([output, *grad(output.sum(), model.parameters())], [expected, *grad(expected.sum(), plain.parameters())])
    same(list(model.buffers()), list(plain.buffers()))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=cuda)])
def test_a_layers_own_dropout_is_replayed(device):
    layer, chunks = nn.LSTM(2, 3, 2, dropout=0.5).to(device), torch.randn(6, 2, 2, device=device).split(2)
    results = []
    for k2 in (2, 6):
        torch.manual_seed(1)
        results.append(list(map(gradsan.tbptt(layer, k2), chunks)))
    same(*results)


def test_reset_and_state():
    layer, start, (first, second) = nn.GRU(2, 3), torch.randn(1, 1, 3), torch.randn(2, 4, 1, 2)
    run = gradsan.tbptt(layer, 8, start)
    run(first)
    same(run.state, layer(first, start)[1])
    assert not run.state.requires_grad
    for given in (None, torch.randn(1, 1, 3)):
        run.reset(given)
        outputs = run(second), layer(second, start if given is None else given)[0]
        same(*([output, *grad(output.sum(), layer.parameters())] for output in outputs))


def test_a_learned_initial_state_and_chunks_that_want_gradients():
    layer, start, chunks = nn.GRU(2, 3), nn.Parameter(torch.randn(1, 1, 3)), leaves(3, 2, 1, 2)
    run = gradsan.tbptt(layer, 5, start)
    run(chunks[0]).sum().backward()
    same(grad(run(chunks[1]).sum(), start), grad(layer(torch.cat(chunks[:2]), start)[0][2:].sum(), start))
    state = layer(chunks[0][:1], start)[1].detach()
    same(grad(run(chunks[2]).sum(), chunks), grad(layer(torch.cat(chunks)[1:], state)[0][3:].sum(), chunks))


def test_nests_of_inputs_and_outputs_and_a_step_that_overwrites_its_arguments():
    (weight,), sequence = leaves(1, 1), torch.randn(2, 9)

    def step(chunk, state):
        totals = state[0] + (chunk["x"].mul_(2) * weight * chunk["mask"]).cumsum(1)
        state[0].copy_(totals[:, -1:])
        return {"totals": totals, "name": "sum"}, state

    run, buffer = gradsan.tbptt(step, 5, [torch.zeros(2, 1)], batch_first=True), torch.empty(2, 3)
    for part in sequence.split(3, 1):
        output = run({"x": buffer.copy_(part), "mask": torch.ones(2, 3)})
    same(output["totals"], 2 * weight * sequence.cumsum(1)[:, 6:])
    same(grad(output["totals"][:, -1].sum(), weight)[0], 2 * sequence[:, 4:].sum()[None])


@pytest.mark.parametrize(("k1", "k2"), [(4, 4), (4, 12), (4, 10)])
def test_each_chunk_runs_k2_steps_and_nothing_piles_up(k1, k2):
    layer, steps, alive = nn.GRU(2, 3), [], weakref.WeakSet()

    def step(chunk, state):
        steps.append(len(chunk))
        output, state = layer(chunk, state)
        alive.add(state.grad_fn.metadata.setdefault("mark", Mark()))
        return output, state

    run = gradsan.tbptt(step, k2)
    with no_collector():
        for index in range(1, 8):
            steps.clear()
            run(torch.randn(k1, 1, 2)).sum().backward()
            assert sum(steps) == min(k2, index * k1)
            assert not alive
            assert sum(piece.stop - piece.start for piece in run._pieces) <= k2


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients_nothing_is_run_twice(mode):
    layer, sequence, steps = nn.GRU(2, 3), torch.randn(15, 1, 2), []
    layer.register_forward_pre_hook(lambda module, args: steps.append(len(args[0])))
    run = gradsan.tbptt(layer, 6)
    with mode():
        outputs = [run(chunk) for chunk in sequence[:12].split([9, 3])]
    assert sum(steps) == 12
    outputs.append(run(sequence[12:]))
    same(torch.cat(outputs), layer(sequence)[0])


def test_what_hangs_on_an_earlier_graph_is_refused():
    layer, embedding = nn.GRU(2, 3), nn.Embedding(4, 2)
    tokens = torch.tensor([[1], [2]])
    for k2 in (2, 4):
        run = gradsan.tbptt(layer, k2)
        run(embedding(tokens)).sum().backward()
        if k2 == 2:
            run(embedding(tokens)).sum().backward()
    with pytest.raises(RuntimeError, match="Move the embedding or encoder into `step`"):
        run(embedding(tokens))
    run = gradsan.tbptt(layer, 4, leaves(1, 1, 1, 3)[0].tanh())
    run(torch.ones(2, 1, 2))
    with pytest.raises(RuntimeError, match="initial state"):
        run(torch.ones(2, 1, 2))


def test_a_refused_chunk_changes_nothing():
    model, chunks = Noisy(), torch.randn(6, 4, 2).split(2)
    results = []
    for fail in (False, True):
        run = gradsan.tbptt(copy.deepcopy(model), 4)
        seed_all()
        run(chunks[0])
        if fail:
            with pytest.raises(ValueError, match="more than k2=4"):
                run(torch.ones(5, 4, 2))
        results.append(run(chunks[1]))
    same(*results)


GRU = nn.GRU(2, 3, batch_first=True).double()


@pytest.mark.parametrize(
    ("use", "error", "words"),
    [
        (lambda: gradsan.tbptt(GRU, 0), ValueError, "at least 1"),
        (lambda: gradsan.tbptt(GRU, 2.5), ValueError, "at least 1"),
        (lambda: gradsan.tbptt(4, GRU), TypeError, "module or function first"),
        (lambda: gradsan.tbptt(nn.GRUCell(2, 3), 4), TypeError, "loops over the chunk"),
        (lambda: gradsan.tbptt(nn.GRU(2, 3, bidirectional=True), 4), ValueError, "whole sequence"),
        (lambda: gradsan.tbptt(GRU, 4, batch_first=False), ValueError, "the layer has batch_first=True"),
        (lambda: gradsan.tbptt(lambda *a: GRU(*a), 4)(torch.ones(2, 2, 2)), ValueError, "cannot tell which dimension"),
        (lambda: gradsan.tbptt(GRU, 4)(torch.ones(1, 0, 2)), ValueError, "same number of steps"),
        (lambda: gradsan.tbptt(max, 4)([torch.ones(1), torch.ones(2)]), ValueError, "same number of steps"),
        (lambda: gradsan.tbptt(GRU, 4)([1, 2]), TypeError, "holds none"),
        (lambda: gradsan.tbptt(GRU, 4)(nn.utils.rnn.pack_sequence([torch.ones(2, 2)])), TypeError, "PackedSequence"),
        (lambda: gradsan.tbptt(lambda x, s: x, 4)(torch.ones(2)), TypeError, r"must return \(outputs, state\)"),
        (lambda: gradsan.tbptt(lambda x, s: (x.sum(), s), 4)(torch.ones(3)), ValueError, "an output for each step"),
    ],
)
def test_bad_input(use, error, words):
    with pytest.raises(error, match=words):
        use()
