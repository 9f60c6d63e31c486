from collections import defaultdict

import torch
import torch.nn.functional as F
from torch import nn

from utils import AverageMeter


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


class Trainer:
    def __init__(self):
        self.model = mlp(6, 24, 3)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)
        self.meters = defaultdict(AverageMeter)

    def train_step(self, x, y):
        logits = self.model(x)
        loss = F.cross_entropy(logits, y)
        descend(self.optimizer, loss)
        self.meters["accuracy"].update((logits.argmax(1) == y).float().mean(), len(x))
        self.meters["loss"].update(loss.detach(), len(x))


def main():
    torch.manual_seed(0)
    trainer = Trainer()
    for x in torch.randn(80, 16, 6):
        trainer.train_step(x, x[:, :3].argmax(1))
    report(trainer.model, trainer.meters["loss"].avg)


if __name__ == "__main__":
    main()
