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


class Tap:
    def __init__(self, module):
        self.captured = None
        module.register_forward_hook(self.remember)

    def remember(self, module, inputs, output):
        self.captured = output


def decorrelation(features):
    centred = features - features.mean(0)
    covariance = centred.T @ centred / len(features)
    return covariance.triu(1).square().sum()


class Trainer:
    def __init__(self, penalty_from):
        self.net = mlp(5, 8, 3)
        self.tap = Tap(self.net[1])
        self.penalty_from = penalty_from
        self.optimizer = torch.optim.SGD(self.net.parameters(), lr=0.05)

    def train_step(self, step, x, y):
        self.optimizer.zero_grad()
        loss = F.cross_entropy(self.net(x), y)
        loss.backward()
        if step >= self.penalty_from:
            decorrelation(self.tap.captured).backward()
        self.optimizer.step()


def main():
    torch.manual_seed(0)
    trainer = Trainer(penalty_from=300)
    for step, x in enumerate(torch.randn(320, 12, 5)):
        trainer.train_step(step, x, x[:, :3].argmax(1))
    report(trainer.net)


if __name__ == "__main__":
    main()
