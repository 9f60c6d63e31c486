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


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = mlp(8, 16, 6), mlp(3, 16, 8)

    def encode(self, x):
        loc, raw = self.encoder(x).chunk(2, dim=1)
        posterior = torch.distributions.Normal(loc, F.softplus(raw) + 1e-3)
        return posterior.sample()


class Trainer:
    def __init__(self):
        self.model, self.critic = Autoencoder(), mlp(3, 12, 1)
        self.model_opt = torch.optim.Adam(self.model.parameters(), lr=0.01)
        self.critic_opt = torch.optim.Adam(self.critic.parameters(), lr=0.01)

    def train_step(self, x):
        z = self.model.encode(x)
        prior = torch.randn_like(z)
        descend(self.critic_opt, (F.softplus(self.critic(z.detach())) + F.softplus(-self.critic(prior))).mean())
        descend(self.model_opt, F.mse_loss(self.model.decoder(z), x) + 0.1 * F.softplus(-self.critic(z)).mean())


def main():
    torch.manual_seed(0)
    trainer = Trainer()
    for x in torch.randn(20, 16, 8):
        trainer.train_step(x)
    report(trainer.model, trainer.critic)


if __name__ == "__main__":
    main()
