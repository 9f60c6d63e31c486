from dataclasses import dataclass, field

import torch
from torch import nn


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def report(*trained):
    groups = [item.parameters() if isinstance(item, nn.Module) else [item] for item in trained]
    print("RESULT", *(f"{p.detach().square().sum():.6f}" for group in groups for p in group))


@dataclass
class Rollout:
    log_probs: list = field(default_factory=list)
    values: list = field(default_factory=list)
    rewards: list = field(default_factory=list)


class Worker:
    def __init__(self):
        self.cell, self.policy, self.value = nn.GRUCell(2, 6), nn.Linear(6, 2), nn.Linear(6, 1)
        self.nets = nn.ModuleList([self.cell, self.policy, self.value])
        self.optimizer = torch.optim.Adam(self.nets.parameters(), lr=0.01)
        self.hidden, self.rollout = torch.zeros(6), Rollout()

    def interact(self):
        obs = torch.randn(2)
        self.hidden = self.cell(obs, self.hidden)
        log_probs = self.policy(self.hidden).log_softmax(0)
        action = log_probs.exp().multinomial(1).item()
        self.rollout.log_probs.append(log_probs[action])
        self.rollout.values.append(self.value(self.hidden))
        self.rollout.rewards.append(float(action == int(obs[0] > 0)))

    def update(self):
        rollout, self.rollout = self.rollout, Rollout()
        advantage = torch.tensor(rollout.rewards) - torch.cat(rollout.values)
        descend(self.optimizer, (advantage.square() - torch.stack(rollout.log_probs) * advantage.detach()).mean())
        self.hidden = self.hidden.detach()


def main():
    torch.manual_seed(0)
    worker = Worker()
    for step in range(1, 601):
        worker.interact()
        if step % 150 == 0:
            worker.update()
    report(worker.nets)


if __name__ == "__main__":
    main()
