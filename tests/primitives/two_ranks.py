"""Each primitive under DistributedDataParallel, against the mean of plain gradients. Run by test_distributed."""

import copy
import datetime
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.autograd import grad
from torch.nn.parallel import DistributedDataParallel

import gradsan


def check_averaged(model, twin):
    for found, expected in zip(model.parameters(), twin.parameters(), strict=True):
        dist.all_reduce(expected.grad)
        torch.testing.assert_close(found.grad, expected.grad / 2, rtol=0, atol=1e-12)
        with torch.no_grad():
            found -= 0.01 * found.grad
            expected.copy_(found)
        found.grad = expected.grad = None


def wrapped(module, **options):
    return DistributedDataParallel(module, **options), copy.deepcopy(module)


def network():
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))


def forces(prepare, **options):
    model, twin = wrapped(network(), **options)
    x = torch.randn(5, 3, requires_grad=True)
    features = prepare(x)
    for _ in range(3):
        for net, inputs in ((model, features), (twin, x.sin())):
            energy = net(inputs).sum()
            (energy + grad(energy, x, create_graph=True)[0].square().sum()).backward()
        check_averaged(model, twin)


def parameters_upstream_of_keep():
    """A part of the model is computed once for several batches, whose gradients accumulate."""
    model, twin = wrapped(network())
    scale = gradsan.keep(model.module[0].weight.exp().sum())
    for _ in range(3):
        x = torch.randn(5, 3)
        (model(x).sum() * scale).backward()
        (twin(x).sum() * twin[0].weight.exp().sum()).backward()
    check_averaged(model, twin)


def kept_output():
    model, twin = wrapped(network())
    x = torch.randn(5, 3, requires_grad=True)
    output = gradsan.keep(model(x))
    output.sum().backward()
    twin(x).sum().backward()
    torch.testing.assert_close(grad(output.sum(), x), grad(twin(x).sum(), x))
    with pytest.raises(RuntimeError, match="one backward pass for each forward"):
        output.sum().backward()
    check_averaged(model, twin)
    with pytest.raises(RuntimeError, match="one backward pass for each forward"):
        gradsan.keep(DistributedDataParallel(network(), find_unused_parameters=True)(x))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.lstm = nn.BatchNorm1d(2), nn.LSTM(2, 3, 2, dropout=0.3)

    def forward(self, chunk, state):
        return self.lstm(self.norm(chunk.flatten(0, 1)).view_as(chunk), state)


def truncation(module, dim):
    model, twin = wrapped(module)
    runs = gradsan.tbptt(model, 7), gradsan.tbptt(lambda *arguments: twin(*arguments), 7, batch_first=dim == 1)
    for chunk in torch.randn(14, 4, 2).movedim(0, dim).split(3, dim):
        for run in runs:
            torch.manual_seed(dist.get_rank() + chunk.numel())
            run(chunk).sum().backward()
        check_averaged(model, twin)
    for found, expected in zip(model.buffers(), twin.buffers(), strict=True):
        if dist.get_rank() == 0:  # whose buffers the others are given
            torch.testing.assert_close(found, expected)


if __name__ == "__main__":
    rank, store = int(sys.argv[1]), dist.FileStore(sys.argv[2], 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=datetime.timedelta(seconds=120))
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(rank)
    for unused in (False, True):
        forces(lambda x: gradsan.keep(x.sin()), find_unused_parameters=unused)
        forces(lambda x: gradsan.linearize(torch.sin, x), find_unused_parameters=unused)
    parameters_upstream_of_keep()
    kept_output()
    truncation(nn.GRU(2, 3, batch_first=True), 1)
    truncation(Recurrent(), 0)
    dist.barrier()
    dist.destroy_process_group()
    print("agreed")
