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


def stream(steps, drift_at):
    for step in range(steps):
        labels = torch.arange(12) % (3 if step < drift_at else 2)
        yield torch.randn(12, 4) + F.one_hot(labels, 4), labels


class ProtoNet(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.classes, self.embed = classes, nn.Linear(4, 3, bias=False)

    def prototypes(self, z, labels):
        rows = []
        for label in labels.unique():
            members = z[labels == label]
            rows.append(members.mean(0))
        return torch.stack(rows)

    def forward(self, x, labels):
        z = self.embed(x)
        prototypes = self.prototypes(z[:6], labels[:6])
        return F.cross_entropy(-(z[6:, None] - prototypes).square().sum(2), labels[6:])


def main():
    torch.manual_seed(0)
    model = ProtoNet(classes=3)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
    for x, labels in stream(320, drift_at=300):
        descend(optimizer, model(x, labels))
    report(model)


if __name__ == "__main__":
    main()
