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


class Adapter(nn.Module):
    def __init__(self, base, rank):
        super().__init__()
        self.base = base.requires_grad_(False)
        self.down = nn.Parameter(torch.empty(rank, base.in_features))
        self.up = nn.Parameter(torch.empty(base.out_features, rank))
        self.reset_parameters()

    def reset_parameters(self):
        nn.init.normal_(self.down, std=0.3)
        nn.init.zeros_(self.up)

    def forward(self, x):
        return self.base(x) + F.linear(F.linear(x, self.down), self.up)


class FineTuned(nn.Module):
    def __init__(self):
        super().__init__()
        self.adapter, self.head = Adapter(nn.Linear(8, 8), rank=2), nn.Linear(8, 3)

    def forward(self, x):
        return self.head(F.gelu(self.adapter(x)))


def main():
    torch.manual_seed(0)
    model = FineTuned()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.02)
    for x in torch.randn(40, 16, 8):
        descend(optimizer, F.cross_entropy(model(x), x[:, :3].argmax(1)))
    report(model)


if __name__ == "__main__":
    main()
