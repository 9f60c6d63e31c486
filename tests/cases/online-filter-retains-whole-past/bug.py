import math

import torch
import torch.nn.functional as F
from torch import nn


def mlp(*sizes):
    layers = []
    for fan_in, fan_out in zip(sizes, sizes[1:]):
        layers += [nn.Linear(fan_in, fan_out), nn.Tanh()]
    return nn.Sequential(*layers[:-1])


def report(*trained):
    groups = [item.parameters() if isinstance(item, nn.Module) else [item] for item in trained]
    print("RESULT", *(f"{p.detach().square().sum():.6f}" for group in groups for p in group))


class LearnedFilter(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.transition = nn.Linear(dim, dim, bias=False)
        self.gain = mlp(dim, 8, dim)
        self.estimate = torch.zeros(dim)

    def forward(self, measurement):
        predicted = self.transition(self.estimate)
        innovation = measurement - predicted
        self.estimate = predicted + self.gain(innovation).sigmoid() * innovation
        return self.estimate


class Tracker:
    def __init__(self, rate):
        self.filter, self.rate = LearnedFilter(2), rate

    def observe(self, measurement, truth):
        loss = F.mse_loss(self.filter(measurement), truth)
        self.filter.zero_grad()
        loss.backward(retain_graph=True)
        for p in self.filter.parameters():
            p.data.add_(p.grad, alpha=-self.rate)


def orbit(length):
    for t in range(length):
        truth = torch.tensor([math.cos(0.2 * t), math.sin(0.2 * t)])
        yield truth + 0.1 * torch.randn(2), truth


def main():
    torch.manual_seed(0)
    tracker = Tracker(rate=0.1)
    for measurement, truth in orbit(40):
        tracker.observe(measurement, truth)
    report(tracker.filter)


if __name__ == "__main__":
    main()
