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
    steps: int = 25
    rate: float = 0.3
    closeness: float = 0.5


class Counterfactual:
    def __init__(self, classifier, x, cfg):
        self.classifier, self.x, self.cfg = classifier.requires_grad_(False), x, cfg
        self.delta = torch.zeros_like(x, requires_grad=True)

    def objective(self, wanted):
        flip = F.cross_entropy(self.classifier(self.x + self.delta), wanted, reduction="sum")
        return flip + self.cfg.closeness * self.delta.square().sum()

    def search(self, wanted):
        for _ in range(self.cfg.steps):
            self.objective(wanted).backward()
            with torch.no_grad():
                self.delta -= self.cfg.rate * self.delta.grad


def main():
    torch.manual_seed(0)
    classifier, x = mlp(5, 12, 2), torch.randn(6, 5)
    attack = Counterfactual(classifier, x, Config())
    attack.search(wanted=torch.ones(6, dtype=torch.long))
    report(attack.delta)


if __name__ == "__main__":
    main()
