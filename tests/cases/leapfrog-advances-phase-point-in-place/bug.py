import math
from dataclasses import dataclass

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


@dataclass
class PhasePoint:
    position: torch.Tensor
    velocity: torch.Tensor


class Leapfrog(nn.Module):
    def __init__(self, dt):
        super().__init__()
        self.force, self.dt = mlp(2, 16, 2), dt

    def kick(self, point):
        point.velocity = point.velocity + 0.5 * self.dt * self.force(point.position)

    def drift(self, point):
        point.position += self.dt * point.velocity

    def forward(self, position, velocity, steps):
        point = PhasePoint(position.clone(), velocity.clone())
        for _ in range(steps):
            self.kick(point)
            self.drift(point)
            self.kick(point)
        return point


def main():
    torch.manual_seed(0)
    model = Leapfrog(dt=0.1)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for step, (q, v) in enumerate(torch.randn(10, 2, 16, 2)):
        end = model(q, v, steps=4)
        descend(optimizer, F.mse_loss(end.position, q * math.cos(0.4) + v * math.sin(0.4)))
    report(model)


if __name__ == "__main__":
    main()
