from collections import namedtuple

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


Output = namedtuple("Output", "z reconstruction kl")


def permute_dims(codes):
    return torch.stack([column[torch.randperm(len(column))] for column in codes.T], dim=1)


class FactorVAE:
    def __init__(self):
        self.encoder, self.decoder, self.critic = mlp(8, 16, 6), mlp(3, 16, 8), mlp(3, 16, 1)
        self.vae_opt = torch.optim.Adam([*self.encoder.parameters(), *self.decoder.parameters()], lr=0.01)
        self.critic_opt = torch.optim.Adam(self.critic.parameters(), lr=0.005)

    def run(self, x):
        mu, logvar = self.encoder(x).chunk(2, dim=1)
        z = mu + (0.5 * logvar).exp() * torch.randn_like(mu)
        return Output(z, self.decoder(z), 0.5 * (mu.square() + logvar.exp() - logvar - 1).mean())

    def update_critic(self, codes):
        joint, product = self.critic(codes), self.critic(permute_dims(codes))
        descend(self.critic_opt, F.softplus(-joint).mean() + F.softplus(product).mean())

    def update(self, x):
        out = self.run(x)
        total_correlation = self.critic(out.z).mean()
        descend(self.vae_opt, F.mse_loss(out.reconstruction, x) + out.kl + 4 * total_correlation)
        self.update_critic(out.z)


def main():
    torch.manual_seed(0)
    model = FactorVAE()
    for step, x in enumerate(torch.randn(12, 24, 8)):
        model.update(x)
    report(model.encoder, model.decoder, model.critic)


if __name__ == "__main__":
    main()
