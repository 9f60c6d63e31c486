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


class RunningScale(nn.Module):
    def __init__(self, width, momentum=0.1):
        super().__init__()
        self.momentum = momentum
        self.register_buffer("second_moment", torch.ones(width))

    def forward(self, h):
        if self.training:
            self.second_moment.mul_(1 - self.momentum).add_(h.square().mean(0), alpha=self.momentum)
        return h * (self.second_moment + 1e-5).rsqrt()


class VAE(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.whiten = mlp(8, 16, 12), RunningScale(12)
        self.moments, self.decoder = nn.Linear(12, 6), mlp(3, 16, 8)

    def forward(self, x):
        mu, logvar = self.moments(self.whiten(self.trunk(x))).chunk(2, dim=1)
        z = mu + torch.randn_like(mu) * (0.5 * logvar).exp()
        kl = 0.5 * (mu.square() + logvar.exp() - logvar - 1).mean()
        return F.mse_loss(self.decoder(z), x) + 0.1 * kl


def main():
    torch.manual_seed(0)
    model = VAE()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for step, x in enumerate(torch.randn(14, 20, 8)):
        descend(optimizer, model(x))
    report(model)


if __name__ == "__main__":
    main()
