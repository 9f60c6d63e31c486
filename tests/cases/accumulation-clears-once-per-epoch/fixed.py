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
    epochs: int = 3
    accumulate: int = 4
    lr: float = 0.05


class Trainer:
    def __init__(self, cfg):
        self.cfg, self.model = cfg, mlp(6, 12, 3)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=cfg.lr)

    def backward(self, x):
        loss = F.cross_entropy(self.model(x), x[:, :3].argmax(1))
        (loss / self.cfg.accumulate).backward()

    def run_epoch(self, batches):
        self.optimizer.zero_grad()
        for index, x in enumerate(batches, start=1):
            self.backward(x)
            if index % self.cfg.accumulate == 0:
                self.optimizer.step()
                self.optimizer.zero_grad()


def main():
    torch.manual_seed(0)
    trainer, data = Trainer(Config()), torch.randn(20, 8, 6)
    for _ in range(trainer.cfg.epochs):
        trainer.run_epoch(data[torch.randperm(len(data))])
    report(trainer.model)


if __name__ == "__main__":
    main()
