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


class Replay:
    def __init__(self, size):
        self.obs, self.actions = torch.randn(size, 4), torch.randint(2, (size, 1))
        self.rewards = self.obs.gather(1, self.actions)[:, 0]
        self.priorities = torch.ones(size)

    def sample(self, count):
        rows = torch.multinomial(self.priorities, count)
        return rows, self.obs[rows], self.actions[rows], self.rewards[rows]

    def reprioritise(self, rows, errors):
        self.priorities[rows] = (errors.abs() + 0.01) ** 0.6


class Agent:
    def __init__(self):
        self.q, self.replay = mlp(4, 16, 2), Replay(200)
        self.optimizer = torch.optim.Adam(self.q.parameters(), lr=0.01)

    def learn(self):
        rows, obs, actions, rewards = self.replay.sample(16)
        td = self.q(obs).gather(1, actions)[:, 0] - rewards
        descend(self.optimizer, td.square().mean())
        self.replay.reprioritise(rows, td)


def main():
    torch.manual_seed(0)
    agent = Agent()
    for _ in range(70):
        agent.learn()
    report(agent.q)


if __name__ == "__main__":
    main()
