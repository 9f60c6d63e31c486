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


class UncertaintyWeighting(nn.Module):
    def __init__(self, tasks):
        super().__init__()
        self.log_vars = nn.Parameter(torch.zeros(tasks))

    def forward(self, *losses):
        return (torch.stack(losses) * (-self.log_vars).exp() + self.log_vars).sum()


class Trainer:
    def __init__(self):
        self.model, self.criterion = mlp(6, 16, 4), UncertaintyWeighting(2)
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=0.02)

    def train_step(self, x):
        out = self.model(x)
        semantic = F.cross_entropy(out[:, :3], x[:, :3].argmax(1))
        depth = F.l1_loss(out[:, 3], 3 * x[:, 3].abs())
        descend(self.optimizer, self.criterion(semantic, depth))


def main():
    torch.manual_seed(0)
    trainer = Trainer()
    for x in torch.randn(25, 16, 6):
        trainer.train_step(x)
    report(trainer.model, trainer.criterion)


if __name__ == "__main__":
    main()
