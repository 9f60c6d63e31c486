import copy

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


class Dino:
    def __init__(self):
        self.student = mlp(8, 16, 6)
        self.teacher = copy.deepcopy(self.student)
        self.centre = torch.zeros(6)
        self.optimizer = torch.optim.AdamW(self.student.parameters(), lr=0.01)

    def loss(self, views):
        with torch.no_grad():
            raw = [self.teacher(view) for view in views]
        targets = [((r - self.centre) / 0.1).softmax(1) for r in raw]
        self.centre.lerp_(torch.cat(raw).mean(0), 0.1)
        return sum(F.cross_entropy(self.student(v) / 0.2, t) for v, t in zip(views, reversed(targets)))

    def train_step(self, step, x):
        self.optimizer.zero_grad()
        self.loss([x + 0.2 * torch.randn_like(x) for _ in range(2)]).backward()
        if step < 3:
            for p in self.student[-1].parameters():
                p.grad = None
        self.optimizer.step()
        for slow, fast in zip(self.teacher.parameters(), self.student.parameters()):
            slow.data.mul_(0.95).add_(fast.data, alpha=0.05)


def main():
    torch.manual_seed(0)
    dino = Dino()
    for step, x in enumerate(torch.randn(25, 16, 8)):
        dino.train_step(step, x)
    report(dino.student, dino.teacher)


if __name__ == "__main__":
    main()
