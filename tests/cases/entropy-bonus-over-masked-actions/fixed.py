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
    actions: int = 4
    entropy_weight: float = 0.05


class MaskedPolicy(nn.Module):
    def __init__(self, cfg):
        super().__init__()
        self.net = mlp(5, 12, cfg.actions)

    def forward(self, obs, legal):
        logits = self.net(obs).masked_fill(~legal, -1e9)
        return logits.log_softmax(1)


def objective(log_probs, payoff, cfg):
    actions = log_probs.detach().nan_to_num(0.0, neginf=-1e9).exp().multinomial(1)
    gain = (log_probs.gather(1, actions) * payoff.gather(1, actions)).mean()
    entropy = -(log_probs.exp() * log_probs).sum(1).mean()
    return -gain - cfg.entropy_weight * entropy


def main():
    torch.manual_seed(0)
    cfg = Config()
    policy = MaskedPolicy(cfg)
    optimizer = torch.optim.Adam(policy.parameters(), lr=0.01)
    for step, obs in enumerate(torch.randn(15, 16, 5)):
        legal = torch.ones(16, cfg.actions, dtype=torch.bool)
        if step >= 6:
            legal[:, -1] = obs[:, -1] > 0
        descend(optimizer, objective(policy(obs, legal), obs[:, : cfg.actions], cfg))
    report(policy)


if __name__ == "__main__":
    main()
