import collections
import random
import threading
import weakref

import pytest
import torch
from torch import nn
from torch.autograd import grad, gradcheck, gradgradcheck
from torch.utils.checkpoint import checkpoint

import gradsan
from gradsan._torch import engine, private

from .common import Mark, cuda, leaves, no_collector, random_graph, same, taken_grads


def dense(gradients, targets):
    return [torch.zeros_like(t) if g is None else g for g, t in zip(gradients, targets, strict=True)]


@pytest.mark.parametrize("seed", range(60))
def test_random_graphs_agree_with_recomputation(seed):
    """Any tensors of a graph are kept together; each step uses some, to the first, second or third order."""
    rng = random.Random(seed)
    sources, weight = leaves(3, 4, 3), torch.randn(4, 3, requires_grad=True)
    graph, chosen = random_graph(seed, 3), rng.sample(range(8), rng.randint(1, 4))
    everything = [*sources, weight]

    def step(values, used, order, targets):
        values = [*(values[index] for index in used), sources[0], weight]
        loss = sum((value * weight).sin().sum() for value in values)
        for _ in range(order - 1):
            slopes = dense(grad(loss, everything, create_graph=True, allow_unused=True), everything)
            loss = loss + sum((slope / 4).sin().sum() for slope in slopes)
        loss.backward(inputs=targets)
        return taken_grads(everything)

    kept = gradsan.keep([value for index, value in enumerate(graph(*sources)) if index in chosen])
    for order in (1, 2, 3, 1):
        used = rng.sample(range(len(chosen)), rng.randint(1, len(chosen)))
        targets = rng.choice([None, rng.sample(everything, 2)])
        fresh = [value for index, value in enumerate(graph(*sources)) if index in chosen]
        same(step(kept, used, order, targets), step(fresh, used, order, targets))


@pytest.mark.parametrize("seed", range(20))
def test_random_graphs_differentiate_with_respect_to_kept_intermediates(seed):
    raw, cell = leaves(2, 4, 3)
    graph = random_graph(seed, 2)

    def build():
        positions = raw * cell + 1
        return sum(graph(positions, cell)) + positions.sin(), positions

    def step(features, positions):
        (forces,) = grad((features * raw).tanh().sum() + positions.cos().sum(), positions, create_graph=True)
        return forces, *grad(forces.square().sum(), [positions, raw, cell])

    kept = gradsan.keep(*build())
    for _ in range(2):
        same(step(*kept), step(*build()))


@pytest.mark.parametrize("seed", range(3))
def test_gradcheck(seed):
    graph = random_graph(seed, 2, size=5)
    inputs = leaves(2, 2, 2)
    assert gradcheck(lambda *x: gradsan.keep(*graph(*x)), inputs, check_batched_grad=True)
    assert gradgradcheck(lambda *x: gradsan.keep(*graph(*x)), inputs)


def test_nests_keep_their_shape_and_tensors_without_history_pass_through():
    Atom = collections.namedtuple("Atom", "symbol position fingerprint")
    x, constant = torch.randn(3, requires_grad=True), torch.ones(1)
    table, other = gradsan.keep({"water": [Atom("O", x, x.exp())]}, constant)
    atom = table["water"][0]
    assert (type(atom), atom.symbol) == (Atom, "O")
    assert atom.position is x and other is constant
    assert gradsan.keep(atom.fingerprint) is atom.fingerprint
    for _ in range(2):
        same(grad(atom.fingerprint.sum(), x)[0], x.exp())


def test_keeping_what_was_computed_from_kept_tensors():
    x = torch.randn(3, requires_grad=True)
    first = gradsan.keep(x.sin())
    second = gradsan.keep(first.exp() * x)
    slope = gradsan.keep(grad((second * first).sum(), x, create_graph=True)[0])
    plain = x.sin()
    product = plain.exp() * x * plain
    (plain_slope,) = grad(product.sum(), x, create_graph=True)
    for _ in range(2):
        same(grad((second * first).sum(), [first, x]), grad(product.sum(), [plain, x], retain_graph=True))
        same(grad((slope * second).sum(), x), grad((plain_slope * plain.exp() * x).sum(), x, retain_graph=True))


def test_a_long_chain_of_keeps_and_a_deep_graph():
    x = torch.randn(2, requires_grad=True)
    kept = plain = x
    for _ in range(80):
        kept, plain = gradsan.keep(kept.sin()), plain.sin()
    for _ in range(3000):
        kept, plain = kept.sin(), plain.sin()
    same(grad(gradsan.keep(kept).sum(), x), grad(plain.sum(), x))


@pytest.mark.parametrize("second_order", [False, True])
@pytest.mark.parametrize("keep_hidden", [False, True])
def test_hooks_fire_as_they_do_without_keep(second_order, keep_hidden):
    def run(keeping):
        torch.manual_seed(0)
        x, w, unused = leaves(3, 3)
        calls = []

        def watch(name, tensor):
            tensor.register_hook(lambda g: (calls.append(name), g.clamp(-0.3, 0.3))[1])
            return tensor

        hidden = watch("hidden", watch("x", x).sin())
        hidden.retain_grad()
        values = watch("y", hidden.square() * hidden), watch("unused", unused) * w
        w.register_post_accumulate_grad_hook(lambda _: calls.append("accumulated"))
        y, *_ = keeping(*values, *[hidden] * keep_hidden)
        loss = (y * w).sin().sum() + x.sum()
        if second_order:
            loss = loss + grad(loss, x, create_graph=True)[0].square().sum()
        loss.backward()
        return sorted(calls), [x.grad, w.grad, unused.grad, hidden.grad]

    (calls, found), (plain_calls, expected) = run(gradsan.keep), run(lambda *values: values)
    assert calls == plain_calls
    same(found, expected)


def test_each_steps_graph_is_freed_as_usual():
    x, w = leaves(2, 3)
    y = gradsan.keep(x.sin())
    (slope,) = grad((y * w).sum(), x, create_graph=True)
    for loss in ((y * w).sum(), slope.sum()):
        loss.backward()
        with pytest.raises(RuntimeError, match="a second time"):
            loss.backward()


def test_memory_is_flat_without_the_collector():
    x, w = leaves(2, 3)
    alive = weakref.WeakSet()

    class Marked(torch.autograd.Function):
        """Marks every node of its own that is made, to any order."""

        @staticmethod
        def forward(ctx, value):
            ctx.mark = Mark()
            alive.add(ctx.mark)
            return value.clone()

        @staticmethod
        def backward(ctx, gradient):
            return Marked.apply(gradient)

    with no_collector():
        hidden = Marked.apply(x.sin())
        y, hidden = gradsan.keep(hidden.exp(), hidden)
        for step in range(5):
            energy = Marked.apply(y * w).tanh().sum()
            loss = grad(energy, x, create_graph=True)[0].square().sum()
            assert len(alive) == 4
            if step % 2:
                y.register_hook(lambda g: 1 / 0)
                with pytest.raises(ZeroDivisionError):
                    loss.backward()
                private.hooks_of(y).clear()
            else:
                loss.backward()
            del energy, loss
            w.sum().backward()  # the engine holds a failed pass's tasks until the next one
            assert len(alive) == 1
        del y, hidden
        assert not alive


def update_by(optimizer, **options):
    return lambda weight: optimizer([weight], lr=0.1, **options).step()


@pytest.mark.parametrize(
    ("update", "words"),
    [
        (update_by(torch.optim.SGD), "updated by SGD.step"),
        (update_by(torch.optim.Adam, fused=True), "updated by Adam.step"),
        (update_by(torch.optim.AdamW, foreach=True), "updated by AdamW.step"),
        (lambda weight: weight.detach().add_(1), "changed in place"),
        (lambda weight: weight.data.add_(1), "changed through .data"),
        (lambda weight: setattr(weight, "data", weight.data + 1), "given new data"),
    ],
)
def test_an_update_upstream_raises_with_advice(update, words):
    weight, x = nn.Parameter(torch.randn(3)), torch.randn(3, requires_grad=True)
    y = gradsan.keep(gradsan.keep(weight + x).sin())  # an addition saves nothing, so PyTorch would not notice
    y.sum().backward()
    update(weight)
    with pytest.raises(RuntimeError, match=f"parameter of shape .3,. that was {words}.*recompute.*gradsan.detach"):
        y.sum().backward()
    with pytest.raises(RuntimeError, match=r"Recompute .* detaching them would cut the gradient"):
        grad(y.sum(), x)


def test_updates_elsewhere_are_no_obstacle():
    x, idle, head = (nn.Parameter(torch.tensor([1.0, float("nan")])) for _ in range(3))
    y, other = gradsan.keep(x * idle, head * 2)
    optimizer = torch.optim.Adam([idle, head], fused=True)
    for _ in range(3):
        (y * head).sum().backward(inputs=[x, head])
        optimizer.step()  # passes over `idle`, which has no gradient
    with pytest.raises(RuntimeError, match="updated by Adam"):
        other.sum().backward()


def test_changing_a_kept_tensor_or_a_saved_constant_raises():
    x, scale = torch.randn(3, requires_grad=True), torch.ones(3)
    y, z = gradsan.keep(x + 1), gradsan.keep(x * scale)
    y.relu_()
    scale += 1
    with pytest.raises(RuntimeError, match="changed in place after it was kept"):
        y.sum().backward()
    with pytest.raises(RuntimeError, match=r"saved was changed in place\. Recompute"):
        z.sum().backward()


def test_the_original_can_be_detached_and_gradients_changed_in_place():
    x = torch.randn(3, requires_grad=True)
    original = x.exp()
    y = gradsan.keep(original)
    original.detach_()
    forces = grad(y.sum(), x, create_graph=True)[0].neg_()
    same(grad(forces.sum(), x)[0], -x.exp())


@pytest.mark.parametrize(
    "ask",
    [
        lambda y, hidden, x: grad((y * hidden).sum(), hidden),
        lambda y, hidden, x: grad((y * hidden).sum(), [hidden, x]),
        lambda y, hidden, x: (y + hidden).sum().backward(inputs=[hidden, x]),
        lambda y, hidden, x: (y * hidden).sum().backward(inputs=[hidden]),
        lambda y, hidden, x: (y * hidden).sum().backward(),
    ],
)
def test_an_intermediate_that_was_not_kept_is_refused(ask):
    x = torch.randn(3, requires_grad=True)
    hidden = x.sin()
    y = gradsan.keep(hidden.exp())
    with pytest.raises(RuntimeError, match="Keep that tensor in the same call"):
        ask(y, hidden, x)
    assert x.grad is None
    same(grad(y.sum(), x)[0], x.sin().exp() * x.cos())


def test_an_intermediate_reached_only_through_keep_gets_no_number():
    hidden = torch.randn(3, requires_grad=True).sin()
    y = gradsan.keep(hidden.exp())
    with pytest.raises(RuntimeError, match="not have been used in the graph"):
        grad(y.sum(), hidden)
    del y
    same(grad(hidden.sum(), hidden)[0], torch.ones(3))


def test_sharing_that_loses_nothing_is_allowed():
    x = torch.randn(4, requires_grad=True)
    view, hidden = x.view(2, 2), x.sin()
    y, first, second = gradsan.keep(view.exp()), gradsan.keep(hidden.exp()), gradsan.keep(hidden.cos())
    (expected,) = grad((x.exp() * x).sum() + (x.sin().exp() * x.sin().cos()).sum(), x)
    for _ in range(2):
        ((y * view).sum() + (first * second).sum()).backward()
        same(taken_grads([x]), [expected])


def test_a_freed_graph_is_explained():
    original = torch.randn(3, requires_grad=True).sin()
    y = gradsan.keep(original)
    original.sum().backward()
    with pytest.raises(RuntimeError, match="use only what it returns"):
        y.sum().backward()


def test_checkpoints():
    x = torch.randn(3, requires_grad=True)
    y = gradsan.keep(checkpoint(torch.sin, x, use_reentrant=False))
    for reentrant in (False, True):
        checkpoint(torch.square, y, use_reentrant=reentrant).sum().backward()
        same(taken_grads([x]), [2 * x.sin() * x.cos()])
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        gradsan.keep(checkpoint(torch.sin, x, use_reentrant=True))


def test_a_lost_second_derivative_raises():
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        @torch.autograd.function.once_differentiable
        def backward(ctx, gradient):
            return 2 * ctx.saved_tensors[0] * gradient

    x, w = leaves(2, 3)
    y = gradsan.keep(Square.apply(x) + x.sin())
    (slope,) = grad((y * w).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="once_differentiable"):
        slope.sum().backward()


def test_sparse_gradients_complex_values_and_no_grad():
    table, z = nn.Embedding(5, 2, sparse=True), torch.randn(2, dtype=torch.cdouble, requires_grad=True)
    build = lambda: table(torch.tensor([1, 3])) * z.exp()  # noqa: E731
    value = build()
    with torch.no_grad():
        y = gradsan.keep(value)
    for _ in range(2):
        found, expected = (grad(v.abs().sum(), [table.weight, z]) for v in (y, build()))
        assert found[0].is_sparse
        same([g.to_dense() for g in found], [g.to_dense() for g in expected])


def test_threads_share_a_kept_graph():
    x = torch.randn(3, requires_grad=True)
    y, results = gradsan.keep(x.sin()), {}

    def work(scale):
        results[scale] = [grad((y * scale).sum(), x)[0] for _ in range(30)]

    threads = [threading.Thread(target=work, args=(scale,)) for scale in (1, 2, 3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for scale in (1, 2, 3):
        same(results[scale], [x.cos() * scale] * 30)


def test_bad_input_and_a_torch_without_the_private_names(monkeypatch):
    with pytest.raises(TypeError, match="was given none"):
        gradsan.keep(nn.Linear(1, 1))
    monkeypatch.delattr(torch._C, "_will_engine_execute_node")
    engine.require.cache_clear()
    with pytest.raises(RuntimeError, match=r"needs torch\._C\._will_engine_execute_node"):
        gradsan.keep(torch.ones(1))


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=cuda)])
def test_other_devices(device):
    x, w = (torch.randn(3, device=device, requires_grad=True) for _ in range(2))
    y = gradsan.keep(x.sin() * w)
    for _ in range(2):
        (slope,) = grad(y.square().sum(), x, create_graph=True)
        (found,) = grad(slope.sum(), w)
        assert found.device == x.device
        if device != "meta":
            same(found, 4 * w * x.sin() * x.cos())
