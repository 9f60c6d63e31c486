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
    warmup: int = 300
    steps: int = 315
    weight: float = 0.3


class Adaptation:
    def __init__(self, cfg):
        self.cfg = cfg
        self.extractor, self.classifier, self.adversary = nn.Linear(4, 6), nn.Linear(6, 2), mlp(6, 8, 1)
        self.main_opt = torch.optim.SGD([*self.extractor.parameters(), *self.classifier.parameters()], lr=0.05)
        self.adversary_opt = torch.optim.SGD(self.adversary.parameters(), lr=0.05)

    def domain_loss(self, source, target):
        return F.softplus(-self.adversary(source)).mean() + F.softplus(self.adversary(target)).mean()

    def train_step(self, step, x, y, shifted):
        source = self.extractor(x).tanh()
        loss = F.cross_entropy(self.classifier(source), y)
        if step >= self.cfg.warmup:
            target = self.extractor(shifted).tanh()
            descend(self.adversary_opt, self.domain_loss(source.detach(), target.detach()))
            confusion = self.domain_loss(target, source)
            loss = loss + self.cfg.weight * confusion
        descend(self.main_opt, loss)


def main():
    torch.manual_seed(0)
    trainer = Adaptation(Config())
    for step, x in enumerate(torch.randn(trainer.cfg.steps, 12, 4)):
        trainer.train_step(step, x, (x[:, 0] > 0).long(), torch.randn(12, 4) + 1)
    report(trainer.extractor, trainer.classifier, trainer.adversary)


if __name__ == "__main__":
    main()
