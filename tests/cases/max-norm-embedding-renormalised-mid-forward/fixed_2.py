from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def report(*trained):
    groups = [item.parameters() if isinstance(item, nn.Module) else [item] for item in trained]
    print("RESULT", *(f"{p.detach().square().sum():.6f}" for group in groups for p in group))


@dataclass
class Config:
    entities: int = 20
    relations: int = 3
    width: int = 6
    spread_weight: float = 0.01


class KnowledgeGraph(nn.Module):
    def __init__(self, cfg):
        super().__init__()
        self.cfg = cfg
        self.entities = nn.Embedding(cfg.entities, cfg.width, max_norm=1.0)
        self.relations = nn.Embedding(cfg.relations, cfg.width)

    def spread(self):
        return self.entities.weight.square().mean()

    def distance(self, heads, relations, tails):
        return (self.entities(heads) + self.relations(relations) - self.entities(tails)).square().sum(1)

    def forward(self, heads, relations, tails):
        corrupted = torch.randint_like(tails, self.cfg.entities)
        gap = self.distance(heads, relations, tails) - self.distance(heads, relations, corrupted)
        return F.softplus(gap).mean() + self.cfg.spread_weight * self.spread()


def main():
    torch.manual_seed(0)
    cfg = Config()
    model = KnowledgeGraph(cfg)
    optimizer = torch.optim.Adagrad(model.parameters(), lr=0.1)
    for step in range(12):
        heads, relations = torch.randint(cfg.entities, (16,)), torch.randint(cfg.relations, (16,))
        descend(optimizer, model(heads, relations, (heads + relations + 1) % cfg.entities))
    report(model)


if __name__ == "__main__":
    main()
