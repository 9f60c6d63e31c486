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
class Config:
    batches: int = 300
    epochs: int = 2
    temperature: float = 2.0


class Oracle:
    def __init__(self, teacher):
        self.teacher = teacher.eval()
        self.memo = {}

    def __call__(self, key, x):
        if key not in self.memo:
            self.memo[key] = self.teacher(x)
        return self.memo[key]


class Distiller:
    def __init__(self, cfg):
        self.cfg = cfg
        self.oracle = Oracle(mlp(5, 16, 3))
        self.student = nn.Linear(5, 3)
        self.optimizer = torch.optim.SGD(self.student.parameters(), lr=0.1)

    def train_step(self, key, x):
        soft = (self.oracle(key, x) / self.cfg.temperature).softmax(1)
        descend(self.optimizer, F.cross_entropy(self.student(x) / self.cfg.temperature, soft))


def main():
    torch.manual_seed(0)
    cfg = Config()
    data = torch.randn(cfg.batches, 8, 5)
    distiller = Distiller(cfg)
    for step in range(cfg.epochs * cfg.batches):
        distiller.train_step(step % cfg.batches, data[step % cfg.batches])
    report(distiller.student)


if __name__ == "__main__":
    main()
