from contextlib import contextmanager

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


@contextmanager
def frozen(module):
    module.requires_grad_(False)
    try:
        yield
    finally:
        module.requires_grad_(True)


class Gan:
    def __init__(self):
        self.G, self.D = mlp(3, 12, 2), mlp(2, 12, 1)
        self.g_opt = torch.optim.Adam(self.G.parameters(), lr=0.005, betas=(0.0, 0.99))
        self.d_opt = torch.optim.Adam(self.D.parameters(), lr=0.005, betas=(0.0, 0.99))

    def regularise(self, real):
        real = real.detach().requires_grad_()
        scores = self.D(real)
        (slope,) = torch.autograd.grad(scores.sum(), real, create_graph=True)
        descend(self.d_opt, 2 * slope.square().sum(1).mean() + 0 * scores[0, 0])

    def train_step(self, step, real):
        with frozen(self.G):
            fake = self.G(torch.randn(16, 3))
            descend(self.d_opt, F.softplus(self.D(fake)).mean() + F.softplus(-self.D(real)).mean())
        if step % 4 == 0:
            self.regularise(real)
        with frozen(self.D):
            descend(self.g_opt, F.softplus(-self.D(self.G(torch.randn(16, 3)))).mean())


def main():
    torch.manual_seed(0)
    gan = Gan()
    for step, real in enumerate(0.3 * torch.randn(24, 16, 2) + 1):
        gan.train_step(step, real)
    report(gan.G, gan.D)


if __name__ == "__main__":
    main()
