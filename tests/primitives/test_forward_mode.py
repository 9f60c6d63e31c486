"""Forward mode and torch.func give through each primitive what they give without it."""

import pytest
import torch
from torch import func
from torch.autograd import forward_ad, grad

import gradsan

from .common import leaves, random_graph, same

PREPARED = {
    "keep": lambda fn, x: gradsan.keep(fn(x)),
    "linearize": gradsan.linearize,
}


def tangent_of(tensor):
    return forward_ad.unpack_dual(tensor).tangent


def dual(x):
    return forward_ad.make_dual(x, torch.linspace(1, 2, x.numel()).view_as(x))


def step(chunk, state):
    state = torch.zeros(()) if state is None else state
    outputs = [state := (0.7 * state + x).sin() for x in chunk]
    return torch.stack(outputs), state


def truncated(x):
    run = gradsan.tbptt(step, 3)
    return torch.cat([run(chunk) for chunk in x.split(2)])


def truncated_by_hand(x):
    outputs = [step(x[:2], None)[0]]
    for stop in (4, 6):
        state = step(x[: stop - 3], None)[1].detach()
        outputs.append(step(x[stop - 3 : stop], state)[0][1:])
    return torch.cat(outputs)


def in_dual_level(fn, x):
    with forward_ad.dual_level():
        return tangent_of(fn(dual(x)))


TRANSFORMS = {
    "dual": in_dual_level,
    "dual without grad": torch.no_grad()(in_dual_level),
    "jvp": lambda fn, x: func.jvp(fn, (x,), (x.cos(),))[1],
    "jvp without grad": torch.no_grad()(lambda fn, x: func.jvp(fn, (x,), (x.cos(),))[1]),
    "grad": lambda fn, x: func.grad(lambda x: fn(x).sum())(x),
    "jacrev": lambda fn, x: func.jacrev(fn)(x),
    "jacfwd": lambda fn, x: func.jacfwd(fn)(x),
    "hessian": lambda fn, x: func.hessian(fn)(x),
    "vmap": lambda fn, x: func.vmap(fn)(torch.stack([x, x.cos()])),
    "vmap of grad": lambda fn, x: func.vmap(func.grad(lambda x: fn(x).sum()))(torch.stack([x, x.cos()])),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("primitive", ["keep", "linearize", "detach", "tbptt"])
def test_every_transform_through_every_primitive(primitive, transform):
    (weight,), x = leaves(1, 6), torch.randn(6)
    found, expected = {
        "keep": (lambda x: gradsan.keep((x * weight).sin()) * x, lambda x: (x * weight).sin() * x),
        "linearize": (lambda x: gradsan.linearize(torch.sin, x) * x, lambda x: x.sin() * x),
        "detach": (lambda x: gradsan.detach([x.sin()])[0] * x, lambda x: x.sin().detach() * x),
        "tbptt": (truncated, truncated_by_hand),
    }[primitive]
    same(TRANSFORMS[transform](found, x), TRANSFORMS[transform](expected, x))


@pytest.mark.parametrize("seed", range(10))
def test_kept_tangents_can_be_trained_on_again_and_again(seed):
    graph, (x, weight) = random_graph(seed, 2, size=5), leaves(2, 2, 2)

    def derivatives(values):
        outputs = [value * dual(torch.ones(2, 2)) for value in values]
        loss = sum(tangent_of(output).square().sum() + output.sum() for output in outputs)
        gradients = grad(loss, [x, weight], materialize_grads=True)
        return [*map(tangent_of, outputs), *gradients]

    with forward_ad.dual_level():
        kept = gradsan.keep(graph(dual(x), weight))
        for _ in range(2):
            same(derivatives(kept), derivatives(graph(dual(x), weight)))


def test_a_hessian_vector_product_by_forward_over_backward():
    (x,) = leaves(1, 3)
    hessian = func.hessian(lambda x: x.sin().exp().sum())(x)
    with forward_ad.dual_level():
        start = dual(x)
        y, start = gradsan.keep(start.sin(), start)
        z = gradsan.keep(y.exp())
        for _ in range(2):
            same(tangent_of(grad(z.sum(), start)[0]), hessian @ tangent_of(start))


@pytest.mark.parametrize("form", [lambda y: y.expand(2, 2, 3), torch.t, lambda y: y[1:, ::2], lambda y: y.sum()])
def test_a_kept_view_has_its_tangent_and_leaves_the_original_alone(form):
    (x,) = leaves(1, 2, 3)
    with forward_ad.dual_level():
        y = form(dual(x).sin())
        expected = form(x.cos() * tangent_of(dual(x)))
        same([tangent_of(gradsan.keep(y)), tangent_of(y)], [expected, expected])


@pytest.mark.parametrize(("primitive", "create_graph"), [("keep", False), ("linearize", False), ("linearize", True)])
def test_forces_have_a_tangent_when_the_model_has_one(primitive, create_graph):
    x, weight = leaves(2, 3)
    features = PREPARED[primitive](torch.exp, x)

    def derivatives(features):
        with forward_ad.dual_level():
            (forces,) = grad((features * dual(weight)).sin().sum(), x, create_graph=create_graph)
            if not create_graph:
                return tangent_of(forces)
            return tangent_of(forces), tangent_of(grad(forces.square().sum(), weight)[0])

    same(derivatives(features), derivatives(x.exp()))


def test_a_tangent_that_would_be_lost_is_refused():
    x, weight = leaves(2, 3)
    with forward_ad.dual_level():
        scale = dual(torch.ones(3))
        with pytest.raises(ValueError, match="Pass the tensor in `x`"):
            gradsan.linearize(lambda x: x * scale, x)
        kept = gradsan.keep((dual(x) * weight).sin())
        with pytest.raises(RuntimeError, match="leave out create_graph=True"):
            grad(kept.sum(), weight, create_graph=True)
