"""Fine-tuning with a new head. It raises nothing and its loss falls, but the head never trains."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 100))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
model[2] = nn.Linear(32, 2)

for _ in range(30):
    inputs = torch.randn(16, 8)
    loss = nn.functional.cross_entropy(model(inputs), (inputs[:, 0] > 0).long())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
