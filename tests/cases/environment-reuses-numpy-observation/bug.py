import numpy as np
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


class Corridor:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.obs = np.zeros(2, dtype=np.float32)

    def reset(self):
        self.obs[:] = self.rng.normal(size=2)
        return self.obs

    def step(self, action):
        self.obs[1] = 0.8 * self.obs[1] + 0.3 * (action - 1)
        self.obs[0] += self.obs[1]
        return self.obs, -abs(float(self.obs[0]))


class Agent:
    def __init__(self):
        self.policy = mlp(2, 12, 3)
        self.optimizer = torch.optim.SGD(self.policy.parameters(), lr=0.05)
        self.log_probs = []

    def act(self, observation):
        state = torch.from_numpy(observation)
        dist = torch.distributions.Categorical(logits=self.policy(state))
        action = dist.sample()
        self.log_probs.append(dist.log_prob(action))
        return action.item()

    def finish(self, rewards):
        returns = torch.tensor(rewards).flip(0).cumsum(0).flip(0)
        descend(self.optimizer, -(torch.stack(self.log_probs) * (returns - returns.mean())).mean())
        self.log_probs.clear()


def main():
    torch.manual_seed(0)
    env, agent = Corridor(0), Agent()
    for episode in range(8):
        obs, rewards = env.reset(), []
        for _ in range(6):
            obs, reward = env.step(agent.act(obs))
            rewards.append(reward)
        agent.finish(rewards)
    report(agent.policy)


if __name__ == "__main__":
    main()
