import torch
from torch import nn


class SuperNet(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.candidates = nn.ModuleList(nn.Sequential(nn.Linear(width, width), f()) for f in (nn.ELU, nn.Tanh))
        self.alpha = nn.Parameter(torch.full((2,), 0.5))
        self.out = nn.Linear(width, 1)

    def weights(self):
        return [p for p in self.parameters() if p is not self.alpha]

    def forward(self, x):
        return self.out(torch.stack([op(x) for op in self.candidates], dim=2) @ self.alpha)
