import copy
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
class Config:
    tasks: int = 12
    inner_steps: int = 4
    inner_rate: float = 0.02
    outer_rate: float = 0.5


class Reptile:
    def __init__(self, cfg):
        self.cfg, self.net = cfg, mlp(1, 16, 1)

    def adapt(self, x, y):
        for _ in range(self.cfg.inner_steps):
            self.net.zero_grad()
            F.mse_loss(self.net(x), y).backward()
            for p in self.net.parameters():
                p.data = p.data - self.cfg.inner_rate * p.grad

    def meta_step(self, x, y):
        before = copy.deepcopy(self.net.state_dict())
        self.adapt(x, y)
        after = self.net.state_dict()
        self.net.load_state_dict({k: before[k].lerp(after[k], self.cfg.outer_rate) for k in before})


def main():
    torch.manual_seed(0)
    learner = Reptile(Config())
    for _ in range(learner.cfg.tasks):
        x = 6 * torch.rand(10, 1) - 3
        learner.meta_step(x, (1 + torch.rand(1)) * torch.sin(x + torch.rand(1)))
    report(learner.net)


if __name__ == "__main__":
    main()
