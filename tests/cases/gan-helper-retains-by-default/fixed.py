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


def update(optimizer, loss, clip=5.0):
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], clip)
    optimizer.step()


class Gan:
    def __init__(self):
        self.G, self.D = mlp(4, 48, 2), mlp(2, 48, 1)
        self.g_opt = torch.optim.Adam(self.G.parameters(), lr=0.003)
        self.d_opt = torch.optim.Adam(self.D.parameters(), lr=0.003)

    def train_step(self, real):
        with torch.no_grad():
            fake = self.G(torch.randn(len(real), 4))
        self.loss_d = F.softplus(-self.D(real)).mean() + F.softplus(self.D(fake)).mean()
        update(self.d_opt, self.loss_d)
        self.loss_g = F.softplus(-self.D(self.G(torch.randn(len(real), 4)))).mean()
        update(self.g_opt, self.loss_g)


def main():
    torch.manual_seed(0)
    gan = Gan()
    for real in 0.5 * torch.randn(20, 64, 2) + 1:
        gan.train_step(real)
    report(gan.G, gan.D)


if __name__ == "__main__":
    main()
