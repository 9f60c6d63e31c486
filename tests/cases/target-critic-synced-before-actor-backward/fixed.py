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


@torch.no_grad()
def polyak(target, source, tau):
    for slow, fast in zip(target.parameters(), source.parameters()):
        slow.lerp_(fast, tau)


class Agent:
    def __init__(self):
        self.actor, self.critic = mlp(3, 12, 1), mlp(4, 12, 1)
        self.target_critic = copy.deepcopy(self.critic).requires_grad_(False)
        self.actor_opt = torch.optim.Adam(self.actor.parameters(), lr=0.01)
        self.critic_opt = torch.optim.Adam(self.critic.parameters(), lr=0.01)

    def target_value(self, obs):
        return self.target_critic(torch.cat([obs, self.actor(obs).tanh()], 1))

    def learn(self, obs, action, reward, following):
        with torch.no_grad():
            backup = reward + 0.9 * self.target_value(following)
        descend(self.critic_opt, F.mse_loss(self.critic(torch.cat([obs, action], 1)), backup))
        actor_loss = -self.target_value(obs).mean()
        descend(self.actor_opt, actor_loss)
        polyak(self.target_critic, self.critic, tau=0.1)


def main():
    torch.manual_seed(0)
    agent = Agent()
    for step in range(12):
        obs, action = torch.randn(16, 3), 2 * torch.rand(16, 1) - 1
        agent.learn(obs, action, -(action - obs[:, :1]).square(), 0.9 * obs + 0.1 * action)
    report(agent.actor, agent.critic)


if __name__ == "__main__":
    main()
