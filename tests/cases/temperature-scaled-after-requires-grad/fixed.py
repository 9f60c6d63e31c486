import math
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
    initial_alpha: float = 0.2
    target_entropy: float = 0.6
    lr: float = 0.02


class Temperature:
    def __init__(self, cfg):
        self.target = cfg.target_entropy
        self.log_alpha = torch.full((1,), math.log(cfg.initial_alpha), requires_grad=True)
        self.optimizer = torch.optim.Adam([self.log_alpha], lr=cfg.lr)

    def tune(self, entropy):
        descend(self.optimizer, (self.log_alpha * (entropy.detach() - self.target)).sum())


def main():
    torch.manual_seed(0)
    cfg = Config()
    policy, temperature = mlp(4, 12, 3), Temperature(cfg)
    optimizer = torch.optim.Adam(policy.parameters(), lr=cfg.lr)
    for obs in torch.randn(20, 16, 4):
        dist = torch.distributions.Categorical(logits=policy(obs))
        entropy = dist.entropy().mean()
        value = (dist.probs * obs[:, :3]).sum(1).mean()
        descend(optimizer, -value - temperature.log_alpha.exp().item() * entropy)
        temperature.tune(entropy)
    report(policy, temperature.log_alpha)


if __name__ == "__main__":
    main()
