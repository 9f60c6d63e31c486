import torch
from torch import nn


def drop_edges(weights, rate):
    weights = weights.masked_fill(torch.rand_like(weights) < rate, 0.0)
    return weights / (1 - rate)


class GraphAttention(nn.Module):
    def __init__(self, fan_in, fan_out, edge_dropout):
        super().__init__()
        self.project = nn.Linear(fan_in, fan_out)
        self.edge_dropout = edge_dropout

    def forward(self, x, adjacency):
        h = self.project(x)
        attention = (h @ h.T).masked_fill(~adjacency, -1e9).softmax(1)
        if self.training and self.edge_dropout:
            attention = drop_edges(attention, self.edge_dropout)
        return attention @ h
