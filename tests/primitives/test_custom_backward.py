"""linearize through hooks and custom Functions: every term is there, however small, or the function is refused."""

import pytest
import torch
from torch.autograd import grad
from torch.autograd.functional import jacobian
from torch.utils.checkpoint import checkpoint

import gradsan
from gradsan import LinearizedDataset

from .common import leaves, same

DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.float16]


class Through(torch.autograd.Function):
    """Gives `forward(x)`, and has `backward(gradient, x)` for its backward."""

    @staticmethod
    def forward(ctx, x, forward, backward):
        ctx.save_for_backward(x)
        ctx.backward = backward
        return forward(x)

    @staticmethod
    def backward(ctx, gradient):
        return ctx.backward(gradient, *ctx.saved_tensors), None, None


def by_function(x, change):
    return Through.apply(x, torch.clone, lambda gradient, x: change(gradient))


def by_tensor_hook(x, change):
    y = x * 1
    y.register_hook(change)
    return y


def by_node_hook(x, change):
    y = x.clone()
    y.grad_fn.register_hook(lambda sent, received: (change(sent[0]),))
    return y


def by_function_on_a_view(x, change):
    class InPlace(torch.autograd.Function):
        @staticmethod
        def forward(ctx, view):
            ctx.mark_dirty(view)
            return view

        @staticmethod
        def backward(ctx, gradient):
            return change(gradient)

    y = x * 1
    InPlace.apply(y[:])
    return y


ROUTES = [by_function, by_tensor_hook, by_node_hook, by_function_on_a_view]


def assert_every_entry(fn, x, roundings=8):
    """Each entry of the Jacobian is right relative to its own size."""
    features, plain = gradsan.linearize(fn, x), fn(x)
    found, expected = (
        torch.stack([grad(value, x, retain_graph=True)[0] for value in y.flatten()]) for y in (features, plain)
    )
    torch.testing.assert_close(found, expected, rtol=roundings * torch.finfo(features.dtype).eps, atol=0)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("route", ROUTES)
def test_a_small_feature_beside_a_large_one(route, dtype):
    large = 1e3 if dtype == torch.float16 else 1e20
    x = torch.rand(6, dtype=dtype, requires_grad=True)
    assert_every_entry(lambda x: torch.stack([large * x, route(x, torch.detach).sin()], 1), x)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("route", [by_function, by_tensor_hook, by_node_hook])
def test_a_term_that_is_small_for_its_feature_and_for_its_input(route, dtype):
    large = 1e3 if dtype == torch.float16 else 1e20
    x = torch.rand(6, dtype=dtype, requires_grad=True)
    assert_every_entry(lambda x: large * x + route(x, torch.detach).sin().roll(1), x)


def test_a_detached_gradient_times_a_saved_tensor():
    """The product has a graph, but not one that leads to the gradient."""
    assert_every_entry(
        lambda x: 1e20 * x + Through.apply(x, torch.sin, lambda gradient, x: gradient.detach() * x.cos()).roll(1),
        *leaves(1, 6),
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("share", [0, 0.5])
def test_one_function_whose_backward_is_differentiable_in_part(share, dtype):
    large = 1e3 if dtype == torch.float16 else 1e12

    def backward(gradient, x):
        return large * gradient[0] + share * gradient[1] + (1 - share) * gradient[1].detach()

    x = torch.rand(6, dtype=dtype, requires_grad=True)
    assert_every_entry(lambda x: Through.apply(x, lambda x: torch.stack([large * x, x]), backward), x)


def largest_half(gradient):
    return gradient * (gradient.abs() >= gradient.abs().median())


NOT_LINEAR = {
    "clamp": lambda gradient: gradient.clamp(-100, 100),
    "clamp in place": lambda gradient: gradient.clamp_(-100, 100),
    "clamp above": lambda gradient: gradient.clamp(max=100),
    "clamp below": lambda gradient: gradient.clamp(min=-100),
    "soft clamp": lambda gradient: 500 * (gradient / 500).tanh(),
    "clip the norm": lambda gradient: gradient * (500 / gradient.float().norm()).clamp(max=1),
    "skip outliers": lambda gradient: gradient * (gradient.abs().max() < 500),
    "normalise": lambda gradient: gradient / gradient.norm(),
    "sign": torch.sign,
    "positive part": torch.relu,
    "size": torch.abs,
    "largest half": largest_half,
    "mean of what is there": lambda gradient: gradient / gradient.count_nonzero().clamp(min=1),
    "dropout": lambda gradient: torch.nn.functional.dropout(gradient, 0.5),
}
NOT_LINEAR_BEYOND_FLOAT16 = {
    "clamp far out": lambda gradient: gradient.clamp(-1e12, 1e12),
    "drop the small": lambda gradient: gradient * (gradient.abs() > 1e-9),
    "round": lambda gradient: (gradient * 1e6).round() / 1e6,
    "offset": lambda gradient: gradient + 1e-10,
    "noise": lambda gradient: gradient + 1e-10 * torch.randn_like(gradient),
}


def assert_refused(fn, dtype=torch.float64):
    with pytest.raises(ValueError, match="not a fixed linear map"):
        gradsan.linearize(fn, torch.rand(12, dtype=dtype, requires_grad=True))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", [*NOT_LINEAR, *NOT_LINEAR_BEYOND_FLOAT16])
def test_a_backward_that_is_not_linear_is_refused(name, dtype):
    if dtype == torch.float16 and name not in NOT_LINEAR:
        pytest.skip("float16 cannot hold the threshold")
    change = (NOT_LINEAR | NOT_LINEAR_BEYOND_FLOAT16)[name]
    large = 10 if dtype == torch.float16 else 1e15
    for route in ROUTES:
        assert_refused(lambda x, route=route: route(x.sin(), change), dtype)
        assert_refused(lambda x, route=route: large * x + route(x, change), dtype)


def test_a_hook_on_the_input_itself_is_refused():
    assert_refused(lambda x: (x.register_hook(NOT_LINEAR["clamp"]), x.sin())[1])


@pytest.mark.parametrize("name", ["clamp", "positive part", "largest half"])
def test_one_function_that_clips_only_its_small_output_is_refused(name):
    def backward(gradient, x):
        return 1e12 * gradient[0] + NOT_LINEAR[name](gradient[1])

    assert_refused(lambda x: Through.apply(x, lambda x: torch.stack([1e12 * x, x]), backward), torch.float32)


@pytest.mark.parametrize("limit", [None, 1e4])
def test_an_infinite_derivative_made_finite_is_refused(limit):
    def fn(x):
        return by_tensor_hook(x - x.detach(), lambda gradient: gradient.nan_to_num(0, limit, limit and -limit)).sqrt()

    assert_refused(fn)


def distances(x, limit=None):
    squares = (x[:, None] - x).square().sum(2)
    return by_tensor_hook(squares, lambda gradient: gradient.nan_to_num(0, limit, limit and -limit)).sqrt()


def in_float16(gradient):
    return gradient.half().to(gradient.dtype)


def sanity_check(gradient):
    assert gradient.abs().max() < 1e6


LINEAR = {
    "reversal": lambda x: by_function(x.sin(), lambda gradient: -0.3 * gradient),
    "scaling in place": lambda x: by_tensor_hook(x.sin(), lambda gradient: gradient.mul_(2)),
    "mask": lambda x: by_tensor_hook(x.sin(), lambda gradient: gradient * (x > 0)),
    "straight through": lambda x: Through.apply(x, torch.round, lambda gradient, x: gradient),
    "centring": lambda x: by_function(x.sin(), lambda gradient: gradient - gradient.mean()),
    "nan_to_num with nothing to do": lambda x: by_tensor_hook(x.sin(), torch.nan_to_num),
    "distance to itself": distances,
    "distance to itself, limited": lambda x: distances(x, 1e4),
    "cancels to zero": lambda x: by_function(x, torch.clone).softmax(1).sum(1),
    "tails": lambda x: (-30 * by_function(x, torch.clone).square()).exp(),
    "a hook that asserts": lambda x: by_tensor_hook(x.sin(), sanity_check),
    "complex inside": lambda x: torch.fft.rfft(by_function(x, torch.clone)).abs(),
    "sparse backward": lambda x: torch.embedding(by_function(x, torch.clone), torch.tensor([0, 2]), sparse=True),
    "checkpoint": lambda x: checkpoint(lambda x: by_function(x.sin(), torch.clone).exp(), x, use_reentrant=False),
    "kept": lambda x: gradsan.keep(x.sin()),
}


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("name", LINEAR)
def test_a_linear_backward_is_accepted(name, dtype):
    x = torch.randn(5, 3, dtype=dtype, requires_grad=True)
    features, plain = gradsan.linearize(LINEAR[name], x), LINEAR[name](x)
    weights = torch.randn_like(plain)
    expected = grad(plain, x, weights.clone())[0].to_dense()
    same(grad(features, x, weights)[0], expected, 100 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("change", [in_float16, lambda gradient: gradient.bfloat16().to(gradient.dtype)])
def test_lower_precision_hidden_in_a_function_is_accepted(change):
    (x,) = leaves(1, 5, 3)
    same(grad(gradsan.linearize(lambda x: by_function(x, change).sin(), x).sum(), x)[0], x.cos(), 1e-2)


@pytest.mark.parametrize("gain", [1e-9, 1e9])
def test_float16_features_of_a_wider_input(gain, tmp_path):
    x = (torch.rand(4, dtype=torch.float32) * 1e-9).requires_grad_()

    def fn(x):
        return torch.stack([x, gain * x]).half()

    assert_every_entry(fn, x)
    data = LinearizedDataset([(x, gradsan.linearize(fn, x))])
    with pytest.raises(ValueError, match=r"save `dataset.to\(torch.float32\)`"):
        data.save(tmp_path / "data.pt")
    data.to(torch.float32).save(tmp_path / "data.pt")
    ((loaded, features),) = LinearizedDataset.load(tmp_path / "data.pt")
    torch.testing.assert_close(grad(features[1].sum(), loaded)[0], torch.full_like(x, gain), rtol=1e-3, atol=0)


def test_float16_features_of_ordinary_size_are_saved_and_trained_on(tmp_path):
    x, weight = torch.rand(4, dtype=torch.float32, requires_grad=True), torch.ones(4, requires_grad=True)
    data = LinearizedDataset([(x, gradsan.linearize(lambda x: x.sin().half(), x))])
    data.save(tmp_path / "data.pt")
    for inputs, features in (data[0], LinearizedDataset.load(tmp_path / "data.pt")[0]):
        (forces,) = grad((features * weight).sum(), inputs, create_graph=True)
        same([forces, grad(forces.sum(), weight)[0].float()], [x.cos(), x.cos()], 2e-3)


def test_a_large_sparse_jacobian_in_bfloat16_loses_no_entry():
    """With few bits, the random sums that look for the non-zero rows often cancel."""
    x = torch.zeros(100_000, dtype=torch.bfloat16, requires_grad=True)
    features = gradsan.linearize(lambda x: x[1::2] - x[::2], x)
    assert torch.equal(grad(features.sum(), x)[0], grad((x[1::2] - x[::2]).sum(), x)[0])


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_points_with_features_and_inputs_of_unlike_sizes(scale):
    others = (torch.arange(60)[:, None] + torch.arange(1, 5)) % 60
    units = torch.ones(60, 3, dtype=torch.float32)
    units[7, 1] = 1e-8

    def fn(x):
        x = x * units
        return (x[others] - x[:, None]).square().sum((1, 2))[:, None] * x.new_tensor([scale, 1])

    x = torch.randn(60, 3, dtype=torch.float32, requires_grad=True)
    features = gradsan.linearize(fn, x)
    for feature, size in enumerate([scale, 1]):
        found = torch.stack([grad(value, x)[0] for value in features[:, feature]])
        same(found / units / size, jacobian(fn, x)[:, feature] / units / size, 1e-4)
