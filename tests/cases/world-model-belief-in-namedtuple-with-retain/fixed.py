from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

from rssm import RSSM, Belief


def report(*trained):
    groups = [item.parameters() if isinstance(item, nn.Module) else [item] for item in trained]
    print("RESULT", *(f"{p.detach().square().sum():.6f}" for group in groups for p in group))


@dataclass
class Carry:
    belief: Belief
    frames: int = 0


class WorldTrainer:
    def __init__(self, batch):
        self.model = RSSM(obs=3, deter=8, stoch=4)
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=0.01)
        self.carry = Carry(Belief(torch.zeros(batch, 8), torch.zeros(batch, 4)))

    def train_chunk(self, chunk):
        belief, loss = self.carry.belief, 0.0
        for obs in chunk:
            belief, prediction = self.model(belief, obs)
            loss = loss + F.mse_loss(prediction, obs)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.carry = Carry(Belief(*(part.detach() for part in belief)), self.carry.frames + len(chunk))


def main():
    torch.manual_seed(0)
    trainer = WorldTrainer(batch=5)
    for step, chunk in enumerate(torch.randn(32, 5, 3).cumsum(0).split(4)):
        trainer.train_chunk(0.2 * chunk)
    report(trainer.model)


if __name__ == "__main__":
    main()
