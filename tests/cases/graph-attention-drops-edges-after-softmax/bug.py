import torch
import torch.nn.functional as F
from torch import nn

from gat import GraphAttention


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def report(*trained):
    groups = [item.parameters() if isinstance(item, nn.Module) else [item] for item in trained]
    print("RESULT", *(f"{p.detach().square().sum():.6f}" for group in groups for p in group))


class NodeClassifier(nn.Module):
    def __init__(self, features, classes):
        super().__init__()
        self.first = GraphAttention(features, 8, edge_dropout=0.2)
        self.second = GraphAttention(8, classes, edge_dropout=0.0)

    def forward(self, x, adjacency):
        return self.second(F.elu(self.first(x, adjacency)), adjacency)


def main():
    torch.manual_seed(0)
    adjacency = (torch.rand(15, 15) < 0.3) | torch.eye(15, dtype=torch.bool)
    x, labels = torch.randn(15, 5), torch.randint(3, (15,))
    model = NodeClassifier(5, 3)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    for step in range(12):
        descend(optimizer, F.cross_entropy(model(x, adjacency), labels))
    report(model)


if __name__ == "__main__":
    main()
