from dataclasses import dataclass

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


@dataclass
class Collocation:
    points: torch.Tensor

    @property
    def t(self):
        return self.points[:, 1:]


def derivative(output, wrt):
    return torch.autograd.grad(output.sum(), wrt, create_graph=True)[0]


class Advection:
    def __init__(self, speed):
        self.net, self.speed = mlp(2, 16, 1), speed

    def residual(self, batch):
        u = self.net(batch.points)
        u_x = derivative(u, batch.points)[:, :1]
        u_t = derivative(u, batch.points)[:, 1:]
        return (u_t + self.speed * u_x).square().mean()

    def initial(self, x):
        return F.mse_loss(self.net(F.pad(x, (0, 1))), torch.sin(3 * x))


def main():
    torch.manual_seed(0)
    problem = Advection(speed=0.5)
    optimizer = torch.optim.Adam(problem.net.parameters(), lr=0.01)
    for step in range(15):
        batch = Collocation(torch.rand(32, 2, requires_grad=True))
        loss = problem.residual(batch) + problem.initial(torch.rand(16, 1))
        optimizer.zero_grad()
        loss.backward(inputs=list(problem.net.parameters()))
        optimizer.step()
    report(problem.net)


if __name__ == "__main__":
    main()
