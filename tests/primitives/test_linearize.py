import contextlib
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.autograd import grad, gradcheck, gradgradcheck
from torch.autograd.functional import jacobian

import gradsan
from gradsan._primitives import linear, progress

from .common import cuda, leaves, random_graph, same


def force_step(features, inputs, weight):
    """What training on forces computes: the forces, and their loss's gradient for the model."""
    energy = sum((feature * weight).sin().sum() for feature in features)
    forces = grad(energy, inputs, create_graph=True, materialize_grads=True)
    return *features, *forces, *grad(energy + sum(force.square().sum() for force in forces), weight)


def agrees(fn, x, tolerance=1e-12, reference=None):
    """Check `linearize(fn, x)` against recomputation, and return it."""
    weight = torch.tensor(0.7, dtype=x.dtype, device=x.device, requires_grad=True)
    features = gradsan.linearize(fn, x)
    for _ in range(2):
        same(force_step([features], [x], weight), force_step([(reference or fn)(x)], [x], weight), tolerance)
    return features


def stored(features):
    return linear.link_of(features).jacobian.table()


@pytest.fixture
def passes(monkeypatch):
    """Grows by one for each pass through the function's graph."""
    calls = []
    monkeypatch.setattr(progress.Progress, "advance", lambda self: calls.append(None))
    return calls


def neighbours(count, reach):
    """A descriptor in which each point sees `reach` others, chosen at random."""
    others = torch.stack([torch.randperm(count - 1)[:reach] for _ in range(count)])
    others = (others + torch.arange(count)[:, None] + 1) % count
    return lambda x: (
        (-(x[others.to(x.device)] - x[:, None]).square().sum(2, True) * x.new_tensor([0.1, 0.2, 0.4, 0.8])).exp().sum(1)
    )


@pytest.mark.parametrize("seed", range(30))
def test_random_graphs_agree_with_recomputation(seed):
    rng = random.Random(seed)
    inputs, weight = leaves(2, rng.randint(1, 5), rng.randint(1, 4)), torch.randn((), requires_grad=True)
    graph = random_graph(seed, 2)
    forms = [rng.choice([torch.clone, torch.t, torch.sum, torch.flatten, lambda y: y[None, 1:]]) for _ in range(3)]

    def fn(x):
        return [form(value) for form, value in zip(forms, graph(*x)[-3:], strict=True)]

    features = gradsan.linearize(fn, inputs)
    for _ in range(2):
        same(force_step(features, inputs, weight), force_step(fn(inputs), inputs, weight))


@pytest.mark.parametrize("seed", range(3))
def test_gradcheck(seed):
    graph, inputs = random_graph(seed, 2, size=4), leaves(2, 2, 2)
    assert gradcheck(lambda *x: gradsan.linearize(lambda x: sum(graph(*x)), x), inputs, check_batched_grad=True)

    features = gradsan.linearize(lambda x: sum(graph(*x)), inputs)

    def forces(weight):
        return grad((features * weight).sin().sum(), inputs, create_graph=True, materialize_grads=True)

    assert gradcheck(forces, leaves(1, 2, 2), check_batched_grad=True)
    assert gradgradcheck(forces, leaves(1, 2, 2))


def test_per_atom_tensors_in_dicts():
    molecules = {name: [(s, torch.randn(3, requires_grad=True)) for s in name] for name in ("OHH", "OH")}
    molecules["OH"][0][1].data = molecules["OH"][0][1].data.float()

    def featurize(molecules):
        return {
            name: [(s, sum((x - y).sin() for _, y in atoms), torch.tensor(len(atoms))) for s, x in atoms]
            for name, atoms in molecules.items()
        }

    table, plain = gradsan.linearize(featurize, molecules), featurize(molecules)
    inputs = [x for atoms in molecules.values() for _, x in atoms]
    for name in molecules:
        for (symbol, found, count), expected in zip(table[name], plain[name], strict=True):
            assert (symbol, count) == (expected[0], expected[2])
            slopes = [grad(y.square().sum(), inputs, None, True, allow_unused=True) for y in (found, expected[1])]
            same(*slopes, tolerance=1e-12 if name == "OHH" else 1e-6)


class InNumpy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.x = x.detach().numpy()
        return torch.from_numpy(ctx.x**3)

    @staticmethod
    def backward(ctx, gradient):
        return torch.from_numpy(3 * ctx.x**2 * gradient.detach().numpy())


class Once(InNumpy):
    backward = staticmethod(torch.autograd.function.once_differentiable(InNumpy.backward))


class Undetached(InNumpy):
    @staticmethod
    def backward(ctx, gradient):
        return torch.from_numpy(3 * ctx.x**2 * gradient.numpy())


@pytest.mark.parametrize(
    "fn",
    [
        pytest.param(lambda x: InNumpy.apply(x) + x.sin(), id="numpy"),
        pytest.param(lambda x: 1e-10 * InNumpy.apply(x) + x.sin(), id="numpy-small-term"),
        pytest.param(lambda x: Once.apply(x) + x.sin(), id="once-differentiable"),
        pytest.param(Undetached.apply, id="numpy-raises"),
        pytest.param(lambda x: torch.cdist(x, x), id="cdist"),
        pytest.param(lambda x: (x[:, None] - x).norm(dim=2), id="norm-at-zero"),
        pytest.param(lambda x: torch.linalg.eigvalsh(x.T @ x), id="eigenvalues"),
        pytest.param(lambda x: torch.fft.rfft(x).abs(), id="complex-inside"),
        pytest.param(lambda x: nn.functional.embedding(torch.tensor([0, 2]), x, sparse=True), id="sparse-backward"),
        pytest.param(lambda x: x, id="identity"),
        pytest.param(lambda x: x.round(), id="flat"),
        pytest.param(lambda x: x * 0, id="zero"),
        pytest.param(lambda x: x.softmax(1).sum(1), id="cancels-to-zero"),
        pytest.param(lambda x: x[:0], id="no-rows"),
        pytest.param(lambda x: x[:, :0], id="no-features"),
    ],
)
def test_any_function(fn):
    """The reference is the dense Jacobian: through some of these, recomputation cannot train forces at all."""
    (x,) = leaves(1, 5, 3)
    y = fn(x)
    rows = [grad(value, x, retain_graph=True)[0].to_dense() for value in y.flatten()]
    dense = torch.stack(rows).flatten(1) if rows else torch.zeros(0, 15)
    agrees(fn, x, reference=lambda x: y.detach() + (dense @ (x - x.detach()).flatten()).view_as(y))


@pytest.mark.parametrize("context", [contextlib.nullcontext, torch.autograd.graph.save_on_cpu])
def test_large_outer_products(context):
    centres, others = torch.randint(6, (2, 2000))

    def fn(x):
        product = x[centres].sin()[:, :, None] * (x[others] - x[centres]).repeat(1, 2).cos()[:, None]
        return x.new_zeros(6, 3, 6).index_add(0, centres, product) / 100

    with context():
        agrees(fn, *leaves(1, 6, 3))


def test_an_empty_input():
    agrees(lambda x: x.sum(0) + 1, *leaves(1, 0, 3))


@pytest.mark.parametrize(
    ("make", "shape", "most_passes", "most_values"),
    [
        pytest.param(lambda: torch.sin, (40, 100), 250, 4000, id="elementwise"),
        pytest.param(lambda: InNumpy.apply, (40, 100), 250, 4000, id="elementwise-by-rows"),
        pytest.param(lambda: lambda x: (x @ x.mT).sin(), (200, 4, 3), 300, 200 * 16 * 12, id="batch-of-samples"),
        pytest.param(lambda: lambda x: x.sin().sum(), (5000,), 5, 5000, id="scalar"),
        pytest.param(lambda: neighbours(100, 9), (100, 3), 140, 100 * 10 * 3 * 4, id="neighbours"),
    ],
)
def test_sparsity_saves_passes_and_room(make, shape, most_passes, most_values, passes):
    fn = make()
    features = agrees(fn, *leaves(1, *shape), reference=(lambda x: x**3) if fn == InNumpy.apply else None)
    assert len(passes) <= most_passes
    assert stored(features).values.numel() <= most_values


@pytest.mark.parametrize("seed", range(10))
def test_every_entry_of_random_neighbour_graphs(seed):
    torch.manual_seed(seed)
    count = 48 + seed
    fn, x = neighbours(count, 2 + 2 * seed), torch.randn(count, 2 + seed % 2, requires_grad=True)
    features = gradsan.linearize(fn, x)
    found = torch.stack([grad(value, x)[0] for value in features.view(-1)]).view(*features.shape, *x.shape)
    same(found, jacobian(fn, x, vectorize=True))


def test_a_column_far_smaller_than_the_others_keeps_its_precision():
    inner, scale, x = neighbours(60, 5), torch.ones(60, 3), torch.randn(60, 3, requires_grad=True)
    scale[7, 1] = 1e-20
    found, expected = (
        grad(y.sum(), x)[0] for y in (gradsan.linearize(lambda x: inner(x * scale), x), inner(x * scale))
    )
    same(found / scale, expected / scale)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.1), (torch.float16, 0.02)])
def test_other_dtypes(dtype, tolerance):
    agrees(neighbours(40, 4), torch.randn(40, 3, dtype=dtype, requires_grad=True), tolerance)


@cuda
def test_cuda():
    agrees(neighbours(200, 4), torch.randn(200, 3, device="cuda", requires_grad=True))


def test_the_default_device_is_not_assumed():
    fn, x = neighbours(150, 4), torch.randn(150, 3, requires_grad=True)
    with torch.device("meta"):
        features = gradsan.linearize(fn, x)
        (found,) = grad(features.sum(), x)
    same(found, grad(fn(x).sum(), x)[0])


def test_the_program_is_undisturbed():
    (x,), calls = leaves(1, 50, 3), []
    x.register_hook(calls.append)
    state = torch.get_rng_state()
    with torch.no_grad():
        features = gradsan.linearize(lambda x: nn.functional.dropout(x.sin()), x)
    after = torch.get_rng_state()
    assert not calls and x.grad is None
    torch.set_rng_state(state)
    plain = nn.functional.dropout(x.sin())
    assert torch.equal(after, torch.get_rng_state())
    features.sum().backward()
    assert len(calls) == 1
    same([features, x.grad], [plain, *grad(plain.sum(), x)])


def force_loss(features, x, weight):
    energy = (features * weight).sin().sum() + x.square().sum()
    return energy + grad(energy, x, create_graph=True)[0].neg_().square().sum()


def test_plain_backward_trains_the_model_and_leaves_no_partial_gradient():
    x, weight = leaves(2, 3)
    features = gradsan.linearize(torch.exp, x)
    force_loss(features, x, weight).backward()
    same(weight.grad, grad(force_loss(x.exp(), x, weight), weight)[0])
    assert x.grad is None
    (features + x).sum().backward()
    same(x.grad, x.exp() + 1)


@pytest.mark.parametrize(
    "ask",
    [
        lambda features, x, weight: grad(force_loss(features, x, weight), x),
        lambda features, x, weight: force_loss(features, x, weight).backward(inputs=[x, weight]),
        lambda features, x, weight: grad(grad(features.sum(), x, create_graph=True)[0].sum(), x, allow_unused=True),
        lambda features, x, weight: grad(grad(force_loss(features, x, weight), weight, create_graph=True)[0].sum(), x),
    ],
)
def test_a_second_derivative_is_refused(ask):
    x, weight = leaves(2, 3)
    with pytest.raises(RuntimeError, match="first derivatives only"):
        ask(gradsan.linearize(torch.exp, x), x, weight)
    assert x.grad is None


@pytest.mark.parametrize("make", [lambda: nn.Parameter(torch.randn(3)), lambda: leaves(1, 3)[0] * 2])
def test_plain_backward_refuses_to_starve_what_may_be_trained(make):
    x, (weight,) = make(), leaves(1, 3)
    features = gradsan.linearize(torch.exp, x)
    force_loss(features, x, weight).backward(inputs=[weight])
    with pytest.raises(RuntimeError, match="first derivatives only"):
        force_loss(features, x, weight).backward()


def test_a_mixed_derivative_that_needs_only_the_jacobian_is_exact():
    x, weight = leaves(2, 3)
    found, expected = (
        grad(grad((y * weight).sin().sum(), weight, create_graph=True)[0].sum(), x)
        for y in (gradsan.linearize(torch.exp, x), x.exp())
    )
    same(found, expected)


@pytest.mark.parametrize("prepare", [lambda x: gradsan.keep(x.sin()), lambda x: gradsan.linearize(torch.sin, x)])
def test_batched_gradients_are_exact_or_refused(prepare):
    (x,) = leaves(1, 3)
    y = prepare(x)
    same(grad(y, x, torch.eye(3), is_grads_batched=True)[0], x.cos().diag())
    same(torch.vmap(lambda row: grad(y, x, row)[0])(torch.eye(3)), x.cos().diag())
    with pytest.raises(RuntimeError, match="graph of a batched gradient"):
        grad(y, x, torch.eye(3), is_grads_batched=True, create_graph=True)


def test_a_moved_input_is_refused():
    (x,) = leaves(1, 3)
    features = gradsan.linearize(torch.exp, x)
    features.sum().backward()
    torch.optim.Adam([x], fused=True).step()
    with pytest.raises(RuntimeError, match=r"updated by Adam.*Recompute"):
        features.sum().backward()


def clipped(x):
    y = x * 1
    y.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
    return y


@pytest.mark.parametrize(
    ("fn", "error", "words"),
    [
        (lambda x: nn.Linear(3, 2)(x), ValueError, "also uses a parameter of shape"),
        (lambda x: x.detach().sin(), ValueError, "nothing that `fn` returns has a gradient"),
        (lambda x: (x[:, None] - x).square().sum(2).sqrt(), ValueError, "NaN or infinite"),
        (clipped, ValueError, "not a fixed linear map"),
        (torch.fft.fft, TypeError, "view_as_real"),
        (torch.Tensor.to_sparse, TypeError, "dense tensors"),
        (None, TypeError, "takes a function first"),
    ],
)
def test_what_cannot_be_exact_is_refused(fn, error, words):
    with pytest.raises(error, match=words):
        gradsan.linearize(fn, *leaves(1, 4, 3))


def test_bad_arguments():
    with pytest.raises(ValueError, match="requires_grad_"):
        gradsan.linearize(torch.sin, torch.ones(3))
    with pytest.raises(ValueError, match="max_bytes must be"):
        gradsan.linearize(torch.sin, *leaves(1, 3), max_bytes="1GB")


def test_a_jacobian_too_large_is_refused_at_once_with_its_size(passes):
    with pytest.raises(MemoryError, match=r"1,000,000 outputs by 1,000,000 inputs would take about 8000\.0 GB"):
        gradsan.linearize(lambda x: x / x.norm(), *leaves(1, 1_000_000))
    assert len(passes) < 20
    with pytest.raises(MemoryError, match=r"the limit is 1\.0 kB"):
        gradsan.linearize(lambda x: x / x.norm(), *leaves(1, 50), max_bytes=1000)


def test_one_dense_column_among_sparse_ones_still_meets_the_limit():
    with pytest.raises(MemoryError):
        gradsan.linearize(lambda x: x[0] * torch.ones(10_000), *leaves(1, 300), max_bytes=10_000)


@pytest.mark.parametrize("terminal", [False, True])
def test_only_long_work_shows_progress(terminal, monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(terminal)))
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    if terminal:
        monkeypatch.setenv("FORCE_COLOR", "1")
    (x,) = leaves(1, 3)
    monkeypatch.setattr(progress, "QUIET_SECONDS", 1e9)
    gradsan.linearize(torch.sin, x)
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    gradsan.linearize(torch.sin, x, progress=False)
    gradsan.LinearizedDataset([x], lambda x: (x, gradsan.linearize(torch.sin, x)), progress=False)
    assert capsys.readouterr() == ("", "")
    gradsan.linearize(torch.sin, x)
    assert "passes" in capsys.readouterr().err
    gradsan.LinearizedDataset([x, x], lambda x: (x, gradsan.linearize(torch.sin, x)))
    out, err = capsys.readouterr()
    assert not out and "samples" in err and "passes" not in err


def test_a_pass_leaves_nothing_behind_for_the_next():
    (x,) = leaves(1, 4, 3)
    features = gradsan.linearize(torch.sin, x)
    (first,) = grad(features.sum(), x)
    grad(features, x, torch.full_like(x, torch.nan))
    same([first, *grad(features, x, 2 * torch.ones_like(x))], [x.cos(), 2 * x.cos()])


def test_a_first_pass_in_inference_mode_does_not_spoil_later_ones():
    (x,) = leaves(1, 4, 3)
    dataset = gradsan.LinearizedDataset([(x, gradsan.linearize(torch.sin, x))]).to("cpu")
    (x, features), ones = dataset[0], torch.ones(4, 3)
    with torch.inference_mode():
        same(grad(features, x, ones), [x.cos()])
    same(grad(features, x, ones), [x.cos()])


def test_threads_may_share_features():
    (x,) = leaves(1, 200, 30)
    features = gradsan.linearize(torch.sin, x)
    scales = range(200)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda scale: grad(scale * features.sum(), x)[0], scales))
    same(found, [scale * x.cos() for scale in scales])
