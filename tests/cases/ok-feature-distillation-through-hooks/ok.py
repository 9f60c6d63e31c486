from functools import partial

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


class Taps:
    def __init__(self, net, layers):
        self.features = {}
        for index in layers:
            net[index].register_forward_hook(partial(self.keep, index))

    def keep(self, index, module, inputs, output):
        self.features[index] = output


class HintTrainer:
    def __init__(self):
        self.teacher, self.student = mlp(6, 20, 20, 3).requires_grad_(False), mlp(6, 8, 8, 3)
        self.adapters = nn.ModuleDict({str(i): nn.Linear(8, 20) for i in (1, 3)})
        self.theirs, self.ours = Taps(self.teacher, (1, 3)), Taps(self.student, (1, 3))
        self.optimizer = torch.optim.Adam([*self.student.parameters(), *self.adapters.parameters()], lr=0.01)

    def train_step(self, x):
        loss = F.mse_loss(self.student(x), self.teacher(x))
        for index, hint in self.theirs.features.items():
            loss += 0.5 * F.mse_loss(self.adapters[str(index)](self.ours.features[index]), hint)
        descend(self.optimizer, loss)


def main():
    torch.manual_seed(0)
    trainer = HintTrainer()
    for x in torch.randn(30, 16, 6):
        trainer.train_step(x)
    report(trainer.student, trainer.adapters)


if __name__ == "__main__":
    main()
