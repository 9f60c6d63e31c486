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
class Privacy:
    clip: float = 1.0
    noise: float = 0.3


class PrivateTrainer:
    def __init__(self, model, privacy):
        self.model, self.privacy = model, privacy
        self.params = list(model.parameters())
        self.optimizer = torch.optim.SGD(self.params, lr=0.2)

    def train_step(self, xs, ys):
        sums = [torch.zeros_like(p) for p in self.params]
        for x, y in zip(xs, ys):
            self.model.zero_grad(set_to_none=False)
            F.cross_entropy(self.model(x), y).backward()
            nn.utils.clip_grad_norm_(self.params, self.privacy.clip)
            for total, p in zip(sums, self.params):
                total += p.grad
        for total, p in zip(sums, self.params):
            p.grad = (total + self.privacy.noise * torch.randn_like(total)) / len(xs)
        self.optimizer.step()


def main():
    torch.manual_seed(0)
    trainer = PrivateTrainer(mlp(4, 8, 2), Privacy())
    for xs in torch.randn(10, 8, 4):
        trainer.train_step(xs, (xs[:, 0] > 0).long())
    report(trainer.model)


if __name__ == "__main__":
    main()
