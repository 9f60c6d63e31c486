from dataclasses import dataclass

import torch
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


@dataclass
class Config:
    initial_log_std: float = -0.5
    log_std_range: tuple = (-5.0, 0.5)


class GaussianPolicy(nn.Module):
    def __init__(self, cfg):
        super().__init__()
        self.cfg, self.mean = cfg, mlp(3, 12, 2)
        self.log_std = nn.Parameter(torch.full((2,), cfg.initial_log_std))

    def forward(self, obs):
        std = self.log_std.clamp(*self.cfg.log_std_range).exp()
        return torch.distributions.Normal(self.mean(obs), std)


def policy_gradient_loss(policy, obs):
    dist = policy(obs)
    actions = dist.sample()
    rewards = -(actions - obs[:, :2]).square().sum(1)
    return -(dist.log_prob(actions).sum(1) * (rewards - rewards.mean())).mean()


def main():
    torch.manual_seed(0)
    policy = GaussianPolicy(Config())
    optimizer = torch.optim.Adam(policy.parameters(), lr=0.02)
    for obs in torch.randn(25, 32, 3):
        descend(optimizer, policy_gradient_loss(policy, obs))
    report(policy)


if __name__ == "__main__":
    main()
