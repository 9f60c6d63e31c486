import copy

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


class TD3:
    def __init__(self):
        self.actor = mlp(3, 12, 1)
        self.critics = nn.ModuleList(mlp(4, 12, 1) for _ in range(2))
        self.targets = copy.deepcopy(self.critics)
        self.actor_opt = torch.optim.Adam(self.actor.parameters(), lr=0.01)
        self.critic_opt = torch.optim.Adam(self.critics.parameters(), lr=0.01)

    def update(self, step, obs, action, reward, following):
        with torch.no_grad():
            smoothed = (self.actor(following).tanh() + 0.1 * torch.randn_like(action)).clamp(-1, 1)
            pair = torch.cat([following, smoothed], 1)
            backup = reward + 0.9 * torch.min(*(q(pair) for q in self.targets))
        pair = torch.cat([obs, action], 1)
        descend(self.critic_opt, sum(F.mse_loss(q(pair), backup) for q in self.critics))
        if step % 3 == 0:
            descend(self.actor_opt, -self.critics[0](torch.cat([obs, self.actor(obs).tanh()], 1)).mean())
            for slow, fast in zip(self.targets.parameters(), self.critics.parameters()):
                slow.data.copy_(0.9 * slow.data + 0.1 * fast.data)


def main():
    torch.manual_seed(0)
    agent = TD3()
    for step in range(30):
        obs, action = torch.randn(16, 3), 2 * torch.rand(16, 1) - 1
        agent.update(step, obs, action, -(action - obs[:, :1]).square(), 0.9 * obs + 0.1 * action)
    report(agent.actor, agent.critics, agent.targets)


if __name__ == "__main__":
    main()
