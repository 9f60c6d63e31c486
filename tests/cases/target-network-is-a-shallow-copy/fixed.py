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


class DQN:
    def __init__(self, sync_every):
        self.online = mlp(4, 16, 2)
        self.target = copy.deepcopy(self.online)
        self.sync_every = sync_every
        self.optimizer = torch.optim.Adam(self.online.parameters(), lr=0.01)

    def learn(self, step, obs, actions, rewards, following):
        with torch.no_grad():
            backup = rewards + 0.9 * self.target(following).amax(1, keepdim=True)
        descend(self.optimizer, F.smooth_l1_loss(self.online(obs).gather(1, actions), backup))
        if step % self.sync_every == 0:
            self.target.load_state_dict(self.online.state_dict())


def transitions(count):
    for obs in torch.randn(count, 16, 4):
        actions = torch.randint(2, (16, 1))
        yield obs, actions, obs.gather(1, actions), obs.roll(1, dims=1)


def main():
    torch.manual_seed(0)
    agent = DQN(sync_every=10)
    for step, batch in enumerate(transitions(35), start=1):
        agent.learn(step, *batch)
    report(agent.online, agent.target)


if __name__ == "__main__":
    main()
