import torch
import torch.nn.functional as F
from torch import nn

from layers import GraphConv


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def report(*trained):
    groups = [item.parameters() if isinstance(item, nn.Module) else [item] for item in trained]
    print("RESULT", *(f"{p.detach().square().sum():.6f}" for group in groups for p in group))


class GatedGCN(nn.Module):
    def __init__(self, edges, features, classes):
        super().__init__()
        self.register_buffer("edges", edges)
        self.gate_logits = nn.Parameter(torch.zeros_like(edges))
        self.conv = GraphConv(features, 16, cached=True)
        self.classify = nn.Linear(16, classes)

    def forward(self, x):
        gated = self.edges * self.gate_logits.sigmoid()
        return self.classify(self.conv(x, gated).tanh())


def main():
    torch.manual_seed(0)
    edges = (torch.rand(20, 20) < 0.2).float()
    x, labels = torch.randn(20, 6), torch.randint(3, (20,))
    model = GatedGCN(edges, 6, 3)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    for step in range(15):
        descend(optimizer, F.cross_entropy(model(x)[:14], labels[:14]))
    report(model)


if __name__ == "__main__":
    main()
