"""Random graphs, and the comparison with plain recomputation."""

import contextlib
import gc
import random

import pytest
import torch

# In a process without a device, tests/conftest.py leaves these tests to test_on_device.py.
cuda = pytest.mark.cuda

OPERATIONS = [
    lambda a, b: a * b,
    lambda a, b: a + b,
    lambda a, b: a - 0.5 * b.roll(1, 0),
    lambda a, b: a.tanh(),
    lambda a, b: a.sin().exp() / 2,
    lambda a, b: a / (1 + b.square()),
    lambda a, b: (a @ b.T @ a / 8).tanh(),
    lambda a, b: a.softmax(1),
    lambda a, b: a.cumsum(0) / 2,
    lambda a, b: torch.where(a > b, a, b.sigmoid()),
    lambda a, b: a.index_select(0, torch.arange(len(a)) // 2),
    lambda a, b: torch.stack(a.unbind(1)[::-1], 1),
    lambda a, b: a.clone().index_add_(0, torch.arange(len(a)) // 2, b) / 2,
    lambda a, b: a.reshape(-1).flip(0).view_as(a),
]


def random_graph(seed, inputs, size=8):
    """A function from `inputs` matrices of one shape to a list of all the `size` values that it computes."""
    rng = random.Random(seed)
    steps = [(rng.choice(OPERATIONS), rng.randrange(n), rng.randrange(n)) for n in range(inputs, inputs + size)]

    def graph(*values):
        values = list(values)
        for operation, a, b in steps:
            values.append(operation(values[a], values[b]))
        return values[inputs:]

    return graph


def leaves(count, *shape):
    return [torch.randn(*shape, requires_grad=True) for _ in range(count)]


def same(found, expected, tolerance=1e-12):
    """Equal to within `tolerance` of the largest value, and None in the same places."""
    if isinstance(expected, list | tuple):
        for one, other in zip(found, expected, strict=True):
            same(one, other, tolerance)
    elif expected is None or found is None:
        assert found is expected
    else:
        scale = max(1.0, expected.abs().max().item()) if expected.numel() else 1.0
        torch.testing.assert_close(found, expected, rtol=0, atol=tolerance * scale)


def taken_grads(tensors):
    grads = [tensor.grad for tensor in tensors]
    for tensor in tensors:
        tensor.grad = None
    return grads


@contextlib.contextmanager
def no_collector():
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


class Mark:
    """Put in a node's metadata, it lives as long as the node."""
