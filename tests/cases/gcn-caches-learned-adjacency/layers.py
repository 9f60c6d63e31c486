import torch
from torch import nn


def normalise(adjacency):
    looped = adjacency + torch.eye(len(adjacency))
    scale = looped.sum(1).rsqrt()
    return scale[:, None] * looped * scale[None]


class GraphConv(nn.Module):
    def __init__(self, fan_in, fan_out, cached=False):
        super().__init__()
        self.linear = nn.Linear(fan_in, fan_out)
        self.cached = cached
        self._propagator = None

    def forward(self, x, adjacency):
        if self._propagator is None or not self.cached:
            self._propagator = normalise(adjacency)
        return self._propagator @ self.linear(x)
