from contextlib import contextmanager

import torch
from torch import nn


def mlp(*sizes):
    layers = []
    for fan_in, fan_out in zip(sizes, sizes[1:]):
        layers += [nn.Linear(fan_in, fan_out), nn.Tanh()]
    return nn.Sequential(*layers[:-1])


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def report(*trained):
    groups = [item.parameters() if isinstance(item, nn.Module) else [item] for item in trained]
    print("RESULT", *(f"{p.detach().square().sum():.6f}" for group in groups for p in group))


class ActNorm(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.shift, self.log_scale = nn.Parameter(torch.zeros(dim)), nn.Parameter(torch.zeros(dim))
        self.ready = False

    def forward(self, x):
        if not self.ready:
            self.shift.data.copy_(-x.mean(0))
            self.log_scale.data.copy_(-x.std(0).log())
            self.ready = True
        return (x + self.shift) * self.log_scale.exp(), self.log_scale.sum()


class Flow(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.coupling = ActNorm(2), mlp(1, 8, 2)

    def forward(self, x):
        h, log_det = self.norm(x)
        log_scale, shift = self.coupling(h[:, :1]).unbind(1)
        z = torch.empty_like(h)
        z[:, 0] = h[:, 0]
        z[:, 1] = h[:, 1] * log_scale.exp() + shift
        return (0.5 * z.square().sum(1) - log_det - log_scale).mean()


@contextmanager
def swapped(params, averages):
    backup = [p.data for p in params]
    for p, average in zip(params, averages):
        p.data = average
    yield
    for p, original in zip(params, backup):
        p.data = original


def main():
    torch.manual_seed(0)
    flow, scores = Flow(), []
    params = list(flow.parameters())
    optimizer, averages = torch.optim.Adam(params, lr=0.02), [p.detach().clone() for p in params]
    for step, x in enumerate(2 * torch.randn(24, 32, 2).cumsum(2) + 1):
        descend(optimizer, flow(x))
        averages = [average.lerp(p.detach(), 0.2) for average, p in zip(averages, params)]
        if step % 6 == 5:
            with swapped(params, averages), torch.no_grad():
                scores.append(flow(x))
    report(flow, torch.stack(scores))


if __name__ == "__main__":
    main()
