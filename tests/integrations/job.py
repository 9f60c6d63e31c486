"""One rank of a job. Its arguments name the programs to run, in turn. Faulty lines end in a comment that names them."""

import contextlib
import os
import signal
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel


class Net(nn.Module):
    def __init__(self, spare=False):
        super().__init__()
        self.body, self.norm, self.head = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 1)  # layers
        self.spare = nn.Linear(4, 1) if spare else None  # spare
        self.register_buffer("scale", torch.ones(4))

    def forward(self, x, way="plain"):
        hidden = self.norm(self.body(x)).tanh()
        if way == "scaled":
            self.scale = 0.5 * self.scale + 0.5 * x.abs().mean(0)
            hidden = hidden * self.scale  # scaled
        if way == "cloned":
            self.scale = 0.5 * self.scale + 0.5 * x.abs().mean(0)
            hidden = hidden * self.scale.clone()
        if way == "detached":
            hidden = hidden.detach()  # detached
        if way == "two outputs":
            return self.head(hidden), self.spare(hidden)  # two outputs
        return self.head(hidden) + (self.spare(hidden) if way == "branch" else 0)


def say(*words):
    os.write(1, f"{RANK} {words}\n".encode())  # in one piece, as both ranks write


def train(model, loss_of, steps=6, clear=True):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(steps):
        if clear:
            optimizer.zero_grad()
        loss_of(torch.randn(8, 4), step).square().mean().backward()
        optimizer.step()  # step
    return model


def wrapped(spare=False, norm=True, **options):
    net = Net(spare)
    net.norm = net.norm if norm else nn.Identity()
    return DistributedDataParallel(net, **options)


def sharded():
    from torch.distributed.fsdp import fully_shard

    net = Net()
    fully_shard(net.body)
    return fully_shard(net) or net


def ddp():
    model = wrapped()
    return train(model, lambda x, step: model(x))


def ddp_searching():
    model = wrapped(spare=True, find_unused_parameters=True)
    return train(model, lambda x, step: model(x, "branch" if step % 2 else "plain"))


def ddp_two_calls():
    model = wrapped(norm=False)
    return train(model, lambda x, step: model(x, "cloned") + model(2 * x, "cloned"))


def ddp_compiled():
    model = torch.compile(wrapped(), backend="eager")
    train(model, lambda x, step: model(x))
    say("frames compiled", dict(torch._dynamo.utils.counters["frames"]))
    return model


def fsdp():
    model = sharded()
    return train(model, lambda x, step: model(x))


def unused():
    model = wrapped(spare=True)
    train(model, lambda x, step: model(x))


def detached():
    model = wrapped()
    train(model, lambda x, step: model(x, "detached"))


def left_out():
    model = wrapped(spare=True)
    train(model, lambda x, step: model(x, "two outputs")[0])


def late_branch():
    model = wrapped()
    train(model, lambda x, step: model(x, "detached" if step == 59 else "plain"), steps=61)


def broadcast():
    model = wrapped(norm=False)
    train(model, lambda x, step: model(x, "scaled") + model(2 * x, "scaled"))  # broadcast


def norm_twice():
    model = wrapped()
    train(model, lambda x, step: model(x) + model(2 * x))  # norm twice


def fsdp_carried():
    model, state = sharded(), [0.0]

    def loss_of(x, step):
        state[0] = model(x + state[0])  # carried
        return state[0]

    train(model, loss_of)


def fsdp_uncleared():
    model = sharded()
    train(model, lambda x, step: model(x), clear=False)


def fsdp_leak():
    model, outputs = sharded(), []

    def loss_of(x, step):
        outputs.append(model(x))  # leak
        return outputs[-1]

    train(model, loss_of, steps=12)


def fsdp_stale():
    encoder, model = sharded(), nn.Linear(1, 1)
    features = encoder(torch.randn(8, 4))  # stale
    train(nn.ModuleList([encoder, model]), lambda x, step: model(features))


def fsdp_cut():
    model, last = sharded(), nn.Linear(1, 1)
    train(nn.ModuleList([model, last]), lambda x, step: last(model(x).data))  # frozen


def fsdp_nan():
    model = sharded()
    train(model, lambda x, step: (-1 - model(x).abs()).sqrt())  # root


def fsdp_nan_gradient():
    model = sharded()
    train(model, lambda x, step: (0 * model(x)).sqrt())  # zero


def fsdp_accumulating():
    model = sharded()
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(18):
        model.set_requires_gradient_sync(step % 3 != 0)
        model(torch.randn(8, 4)).square().mean().backward()
        if step % 3 == 2:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad(set_to_none=step < 6)
    return model


def step_under_no_sync():
    model = wrapped(norm=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(6):
        model(torch.randn(8, 4)).square().mean().backward()
        with model.no_sync():
            model(torch.randn(8, 4)).square().mean().backward()  # last pass
        optimizer.step()
        optimizer.zero_grad()


def unfrozen_after_wrapping():
    net = Net()
    net.body.requires_grad_(False)
    model = DistributedDataParallel(net)
    net.body.requires_grad_(True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(6):
        model(torch.randn(8, 4)).square().mean().backward()  # unfrozen
        optimizer.step()
        optimizer.zero_grad()


def local_sgd():
    model = wrapped(norm=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(10):
        with model.no_sync():
            model(torch.randn(8, 4)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 5 == 4:
            for parameter in model.parameters():
                dist.all_reduce(parameter.data)
                parameter.data /= 2


def fsdp_rate_zero():
    model = sharded()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    for _ in range(12):
        model(torch.randn(8, 4)).square().mean().backward()
        optimizer.step()  # rate zero
        optimizer.zero_grad()


def fsdp_discarded():
    model = sharded()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(12):
        optimizer.zero_grad()  # discarded
        model(torch.randn(8, 4)).square().mean().backward()
        if step % 2:
            optimizer.step()


def kill_rank_1():
    dist.barrier()
    if RANK == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    dist.barrier()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    RANK = dist.get_rank()
    for name in sys.argv[1:]:
        torch.manual_seed(RANK)
        with contextlib.suppress(*[RuntimeError] * name.endswith("?")):
            if (model := globals()[name.rstrip("?")]()) is not None:
                sums = [getattr(p, "to_local", p.detach)().double().sum().item() for p in model.parameters()]
                collectives = dist.group.WORLD._get_sequence_number_for_group()
                say(name, sums, torch.rand(1).item(), collectives)
    dist.destroy_process_group()
