from collections import defaultdict

import numpy as np
import torch
from torch import nn


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def report(*trained):
    groups = [item.parameters() if isinstance(item, nn.Module) else [item] for item in trained]
    print("RESULT", *(f"{p.detach().square().sum():.6f}" for group in groups for p in group))


class Guide(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.loc, self.log_scale = nn.Parameter(torch.zeros(dim)), nn.Parameter(torch.zeros(dim))

    def negative_elbo(self, x, y):
        w = self.loc + self.log_scale.exp() * torch.randn(8, len(self.loc))
        misfit = 0.5 * (w @ x.T - y).square().sum(1) + 0.5 * w.square().sum(1)
        return misfit.mean() - self.log_scale.sum()


class Recorder:
    def __init__(self):
        self.trace = defaultdict(list)

    def add(self, name, value):
        self.trace[name].append(value.detach().cpu().numpy())

    def tail_average(self, name):
        values = self.trace[name]
        return torch.from_numpy(np.mean(values[len(values) // 2 :], axis=0))


def main():
    torch.manual_seed(0)
    x = torch.randn(30, 3)
    y = x @ torch.tensor([1.0, -2.0, 0.5]) + 0.3 * torch.randn(30)
    guide, recorder = Guide(3), Recorder()
    optimizer = torch.optim.Adam(guide.parameters(), lr=0.1)
    for _ in range(30):
        descend(optimizer, guide.negative_elbo(x, y))
        recorder.add("mean", guide.loc)
    report(guide, recorder.tail_average("mean"))


if __name__ == "__main__":
    main()
