import functools
import gc
import math
import pickle
import random
import weakref

import pytest
import torch
from torch import nn
from torch.utils import checkpoint as checkpoints

import gradsan


class Mixed(torch.autograd.Function):
    """Arguments that are no tensors, a result that is never used, and a backward that draws."""

    @staticmethod
    def forward(ctx, factor, x, constant, y):
        ctx.factor = factor
        ctx.save_for_backward(y)
        return x * factor + constant, y * y, x.argmax()

    @staticmethod
    def backward(ctx, first, second, _):
        torch.rand(1), random.random()
        return None, first * ctx.factor, None, 2 * ctx.saved_tensors[0] * second


def transformer():
    model = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    return model(torch.randn(2, 5, 8))[:, 0, 0].square().mean(), list(model.parameters())


def recurrent():
    model = nn.LSTM(3, 4, 2)
    return model(torch.randn(6, 2, 3))[0].sum(), list(model.parameters())


def convolutional():
    model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.ReLU(inplace=True), nn.BatchNorm2d(2), nn.MaxPool2d(2))
    return model(torch.randn(2, 1, 6, 6)).square().sum(), list(model.parameters())


def broadcast_and_promoted():
    a, b = torch.randn(3, requires_grad=True), torch.randn(2, 1, dtype=torch.float64, requires_grad=True)
    return (a * b + a).sin().sum(), [a, b]


def written_in_slices():
    w = torch.randn(4, requires_grad=True)
    buffer = w * 3
    buffer[1:3] = w[:2].exp()
    buffer[3:].sigmoid_()
    return buffer[1], [w]


def custom():
    x, y = torch.randn(3, requires_grad=True), torch.randn(3, requires_grad=True)
    return (Mixed.apply(3.0, x.sin(), torch.ones(3), y)[0] + x + y).square().sum(), [x, y]


def second_order():
    model, x = (
        nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 1, bias=False)),
        torch.randn(3, 2).requires_grad_(),
    )
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    return slope.square().sum(), [x, *model.parameters()]


def intermediate():
    w = torch.randn(4, requires_grad=True)
    first, second = (hidden := w.exp()).chunk(2)
    return (first * 3 + second.sin()).sum(), [w, hidden, first, second]


def sparse():
    table = nn.Embedding(5, 2, sparse=True)
    return table(torch.tensor([1, 1, 3])).sum() + table.weight.square().sum(), [table.weight]


def complex_numbers():
    w = torch.randn(4, requires_grad=True)
    return torch.fft.fft(w).abs().sum(), [w]


def autocast():
    model = nn.Linear(3, 3)
    with torch.autocast("cpu", torch.bfloat16):
        return model(torch.randn(2, 3)).float().square().sum(), list(model.parameters())


def checkpointed():
    model = nn.Sequential(nn.Linear(3, 3), nn.Dropout(), nn.Tanh())
    return checkpoints.checkpoint(model, torch.randn(9, 3), use_reentrant=False).sum(), list(model.parameters())


def primitives():
    x, y = torch.randn(3, requires_grad=True), torch.randn(3, requires_grad=True)
    return (gradsan.keep(x.exp()) * gradsan.linearize(torch.sin, y) + x).sum(), [x, y]


def compiled():
    w = torch.randn(3, requires_grad=True)
    return torch.compile(lambda x: (x * 2).sum(), backend="aot_eager")(w), [w]


@pytest.mark.parametrize(
    "build",
    [
        *(transformer, recurrent, convolutional, broadcast_and_promoted, written_in_slices, custom, second_order),
        *(intermediate, sparse, complex_numbers, autocast, checkpointed, primitives, compiled),
    ],
)
def test_sizes_are_those_of_autograd(build):
    torch.manual_seed(0)
    loss, targets = build()
    trace = gradsan.trace(loss, targets)
    expected = [float(gradient.to_dense().abs().max()) for gradient in torch.autograd.grad(loss, targets)]
    assert [gradient.size for gradient in trace.gradients] == pytest.approx(expected, rel=1e-4, abs=1e-7), trace
    assert all(gradient.way[0].size == 1 and gradient.way[-1].size == gradient.size for gradient in trace.gradients)


def train(look):
    """Everything that a program could notice, with hooks of every kind."""
    torch.manual_seed(0)
    random.seed(0)
    fired = []
    block = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout())
    model = nn.Sequential(nn.Linear(3, 3), block)
    model[0].register_full_backward_hook(lambda *_: fired.append("module"))
    model[0].weight.register_hook(lambda _: fired.append("leaf"))
    model[0].bias.register_post_accumulate_grad_hook(lambda _: fired.append("accumulated"))
    optimizer, retained = torch.optim.SGD(model.parameters(), 0.1), []
    for _ in range(2):
        hidden = model[0](torch.randn(4, 3, requires_grad=True))
        hidden.retain_grad()
        hidden.register_hook(lambda _: fired.append("tensor"))
        hidden.grad_fn.register_prehook(lambda _: fired.append("node"))
        out = checkpoints.checkpoint(block, hidden, use_reentrant=False)
        loss = Mixed.apply(2.0, out, torch.ones(3), hidden)[0].square().mean()
        if look:
            assert {each.status for each in gradsan.trace(loss, [model, hidden]).gradients} <= {
                "ok",
                "vanishing",
                "zero",
            }
            assert gradsan.describe(loss).operations
            assert hidden.grad is None
        loss.backward()
        optimizer.step()
        retained.append(hidden.grad)
    tensors = [*model.state_dict().values(), *(p.grad for p in model.parameters()), *retained, torch.rand(3)]
    return fired, random.random(), [tensor.tolist() for tensor in tensors]


def test_a_program_cannot_tell():
    assert train(look=True) == train(look=False)


def test_a_watcher_sees_no_pass():
    with gradsan.watch(quiet=True) as watcher:
        loss, targets = transformer()
        gradsan.trace(loss, targets), gradsan.describe(loss)
        loss.backward()
    assert watcher.findings == []
    assert "saw 1 backward pass" in watcher.notes[-1]


def test_zero():
    w = torch.randn(3, requires_grad=True)
    rounded = (w * 2).round()
    gradient = gradsan.trace(rounded.exp().sum(), w)["w"]
    assert (gradient.status, gradient.size) == ("zero", 0)
    assert "the Round that made `rounded`" in gradient.reason
    assert [step.operation for step in gradient.way] == ["Sum", "Exp", "Round", "Mul", "leaf"]
    assert "cancel" in gradsan.trace((w - w).sum(), w)[0].reason


def test_nan_is_blamed_on_the_first_operation():
    w = torch.zeros(3, requires_grad=True)
    gradient = gradsan.trace((w * w).sum().sqrt() + w.sum(), w)[0]
    assert gradient.status == "nan" and math.isnan(gradient.size)
    assert "Sqrt" in gradient.reason


@pytest.mark.parametrize(
    ("step", "status", "words"),
    [(torch.sigmoid, "vanishing", "the Sigmoid operations"), (lambda x: x * 3, "exploding", "the Mul operations")],
)
def test_drift(step, status, words):
    start = torch.ones(2, requires_grad=True)
    trace = gradsan.trace(functools.reduce(lambda x, _: step(x), range(30), start).sum(), start)
    assert trace[0].status == status
    assert words in trace[0].reason
    assert len(str(trace).splitlines()) < 30


def test_one_saturated_step():
    w = torch.ones(2, requires_grad=True)
    gate = torch.sigmoid(w * -30)
    assert "the Sigmoid that made `gate`" in gradsan.trace(gate.sum(), w)[0].reason


def test_cuts():
    encoder, head, spare = nn.Linear(2, 2), nn.Linear(2, 1), nn.Linear(2, 2)
    head.bias.requires_grad_(False)
    features = encoder(torch.randn(3, 2))
    trace = gradsan.trace(head(features.detach()).sum(), [encoder, head, spare])
    assert [each.status for each in trace.gradients] == ["cut", "cut", "ok", "frozen", "cut", "cut"]
    assert "uses the values of `features` without their history" in trace["encoder.weight"].reason
    assert "was not used" in trace["spare.weight"].reason
    loss = torch.tensor(features.sum().item())
    assert "`loss` has no graph; its graph gets as far as `features`" in gradsan.trace(loss, encoder)["bias"].reason


def test_a_lazy_module_that_never_ran_is_cut():
    assert gradsan.trace(torch.ones((), requires_grad=True), nn.LazyLinear(2))["weight"].status == "cut"


def test_a_backward_that_returns_none():
    class Wall(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, gradient: None)

    w = torch.ones(2, requires_grad=True)
    gradient = gradsan.trace(Wall.apply(w.exp()).sum(), w)[0]
    assert (gradient.status, gradient.reason) == ("cut", "Wall hands no gradient on to it")


def test_a_freed_part_blocks_only_what_is_behind_it():
    old, new = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)
    stale = old.exp()
    stale.sum().backward()
    trace = gradsan.trace((stale * new + old).sum(), {"old": old, "new": new})
    assert (trace["old"].status, trace["old"].size, trace["new"].status) == ("blocked", None, "ok")
    assert "the Exp that made `stale` needs values that an earlier backward has freed" in trace["old"].reason


def test_inner_backward_is_not_run():
    class Inner(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, gradient: fill() or gradient)

    def fill():
        with torch.enable_grad():
            model.weight.sum().backward()

    model, x = nn.Linear(2, 2), torch.ones(2, requires_grad=True)
    trace = gradsan.trace(checkpoints.checkpoint(model, x, use_reentrant=True).sum(), [x, model])
    assert {each.status for each in trace.gradients} == {"unknown"}
    assert gradsan.trace(Inner.apply(x).sum(), x)[0].status == "unknown"
    assert model.weight.grad is None


def test_a_selective_checkpoint_is_left_for_the_real_backward():
    x = torch.ones(2, 2, requires_grad=True)
    contexts = functools.partial(checkpoints.create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    loss = checkpoints.checkpoint(lambda x: (x @ x).sin(), x, use_reentrant=False, context_fn=contexts).sum()
    assert gradsan.trace(loss, x)[0].status == "unknown"
    loss.backward()
    assert x.grad is not None


@pytest.mark.skipif(not hasattr(torch.autograd.Function, "clear_saved_tensors_on_access"), reason="an older torch")
def test_saved_tensors_that_serve_once_are_left_alone():
    class Once(Mixed):
        clear_saved_tensors_on_access = True

    x = torch.ones(3, requires_grad=True)
    loss = Once.apply(2.0, x, torch.ones(3), x)[0].sum()
    assert (gradsan.trace(loss, x)[0].status, gradsan.describe(loss).can_backward) == ("unknown", None)
    loss.backward()
    assert x.grad.tolist() == [2, 2, 2]


def test_an_output_of_many_numbers_does_not_cancel():
    w = torch.randn(2, 5, requires_grad=True)
    trace = gradsan.trace(w.softmax(1), w)
    assert trace[0].status == "ok" and "random weights" in trace.notes[0]
    assert trace == gradsan.trace(w.softmax(1), w)


def test_stale_views_are_not_rebuilt():
    w = torch.tensor([1.0, 2.0, 3.0], requires_grad=True)
    base = w * 1
    view = base[:2]
    base.mul_(torch.tensor([5.0, 7.0, 100.0]))
    second, loss = base[1], (base * torch.tensor([1.0, 2.0, 9.0])).sum()
    built = torch.autograd._get_sequence_nr()
    trace = gradsan.trace(loss, view)
    assert torch.autograd._get_sequence_nr() == built
    assert trace[0].size == 2 and "measured at the base" in trace.notes[0]
    assert gradsan.trace(second, w)[0].size == 7


def test_it_works_where_gradients_are_off():
    w = torch.ones((), requires_grad=True)
    loss = w * 3
    for context in (torch.no_grad, torch.inference_mode):
        with context():
            assert (gradsan.trace(loss, w)[0].size, gradsan.trace(w, w)[0].size) == (3, 1)


def test_a_deep_trace_is_plain_data_and_holds_nothing():
    w = torch.ones(1, requires_grad=True)
    state = functools.reduce(lambda x, _: x + 1, range(2000), w)
    state.grad_fn.metadata["mark"] = mark = nn.Identity()
    watcher = weakref.ref(mark)
    gc.disable()
    try:
        trace = gradsan.trace(state, w)
        del state, mark
        assert watcher() is None
    finally:
        gc.enable()
    assert len(trace[0].way) == 2001
    assert pickle.loads(pickle.dumps(trace)) == trace


def test_forms_of_wrt():
    model = nn.Linear(2, 1)
    loss = model(torch.ones(2)).sum()

    def names(wrt):
        return [gradient.name for gradient in gradsan.trace(loss, wrt).gradients]

    assert names(model) == names(model.named_parameters()) == ["weight", "bias"]
    assert names(model.parameters()) == names([model, model.bias]) == ["model.weight", "model.bias"]
    assert names({"net": model}) == ["net.weight", "net.bias"]


def test_bad_input():
    w = torch.ones(1, requires_grad=True)
    with pytest.raises(TypeError, match="as `output`, not float"):
        gradsan.trace(1.0, w)
    with pytest.raises(TypeError, match="not str"):
        gradsan.trace(w, "w")
    with pytest.raises(TypeError, match="found int"):
        gradsan.trace(w, [w, 3])
    with pytest.raises(ValueError, match="without parameters"):
        gradsan.trace(w, nn.ReLU())
    with pytest.raises(KeyError, match="it has `w`"):
        gradsan.trace(w, w)["v"]
    with pytest.raises(RuntimeError, match=r"torch\.func"):
        torch.func.grad(lambda x: gradsan.trace(x, x))(w)
