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


class Dreamer:
    def __init__(self, horizon):
        self.horizon = horizon
        self.dynamics, self.actor = mlp(3, 16, 2), mlp(2, 8, 1)
        self.optimizers = {
            "model": torch.optim.Adam(self.dynamics.parameters(), lr=0.01),
            "actor": torch.optim.Adam(self.actor.parameters(), lr=0.01),
        }

    def predict(self, state, action):
        return state + self.dynamics(torch.cat([state, action], dim=1))

    def imagine(self, state):
        cost = 0.0
        for _ in range(self.horizon):
            state = self.predict(state, self.actor(state))
            cost = cost + state.square().mean()
        return cost

    def update(self, state, action, following):
        descend(self.optimizers["model"], F.mse_loss(self.predict(state, action), following))
        losses = {}
        losses["actor"] = self.imagine(state)
        for name, loss in losses.items():
            descend(self.optimizers[name], loss)


def main():
    torch.manual_seed(0)
    agent = Dreamer(horizon=3)
    for step in range(10):
        state, action = torch.randn(16, 2), torch.randn(16, 1)
        agent.update(state, action, state + 0.1 * torch.cat([state[:, 1:], action], dim=1))
    report(agent.dynamics, agent.actor)


if __name__ == "__main__":
    main()
