import torch
import torch.nn.functional as F
from torch import nn

from memory_fixed import NodeMemory


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def report(*trained):
    groups = [item.parameters() if isinstance(item, nn.Module) else [item] for item in trained]
    print("RESULT", *(f"{p.detach().square().sum():.6f}" for group in groups for p in group))


class LinkPredictor(nn.Module):
    def __init__(self, nodes, width):
        super().__init__()
        self.memory = NodeMemory(nodes, width)
        self.score = nn.Bilinear(width, width, 1)

    def forward(self, sources, targets, negatives):
        src, dst, neg = (self.memory.read(ids) for ids in (sources, targets, negatives))
        self.memory.post(sources, dst)
        self.memory.post(targets, src)
        return self.score(src, dst) - self.score(src, neg)


def events(nodes, batches):
    for _ in range(batches):
        sources = torch.randperm(nodes)[:5]
        yield sources, (sources + 1) % nodes, torch.randint(nodes, (5,))


def main():
    torch.manual_seed(0)
    model = LinkPredictor(nodes=12, width=6)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    for step, batch in enumerate(events(12, 15)):
        descend(optimizer, F.softplus(-model(*batch)).mean())
    report(model)


if __name__ == "__main__":
    main()
