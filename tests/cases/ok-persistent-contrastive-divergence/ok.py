import torch
import torch.nn.functional as F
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


class Sampler:
    def __init__(self, energy, size):
        self.energy, self.buffer = energy, torch.randn(size, 2)

    def draw(self, count, steps=5, rate=0.05):
        rows = torch.randperm(len(self.buffer))[:count]
        x = self.buffer[rows]
        for _ in range(steps):
            x.requires_grad_()
            (grad,) = torch.autograd.grad(self.energy(x).sum(), x)
            x = (x - rate * grad + 0.05 * torch.randn_like(x)).detach()
            x.clamp_(-3, 3)
        self.buffer[rows] = x
        return x


def contrastive_divergence(energy, real, fake):
    low, high = energy(real), energy(fake)
    return low.mean() - high.mean() + 0.1 * (low.square() + high.square()).mean()


def main():
    torch.manual_seed(0)
    energy = mlp(2, 16, 1)
    sampler = Sampler(energy, size=48)
    optimizer = torch.optim.Adam(energy.parameters(), lr=0.01)
    for real in F.normalize(torch.randn(15, 16, 2), dim=2):
        descend(optimizer, contrastive_divergence(energy, real, sampler.draw(16)))
    report(energy, sampler.buffer)


if __name__ == "__main__":
    main()
