"""A recurrent forecaster with a fault. Try `gradsan run` and `gradsan fix` on it."""

import torch
from torch import nn


class Forecaster(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(1, 16)
        self.head = nn.Linear(16, 1)
        self.state = None

    def forward(self, window):
        outputs, self.state = self.lstm(window, self.state)
        return self.head(outputs)


torch.manual_seed(0)
series = torch.linspace(0, 200, 2001).sin().reshape(-1, 1, 1)
model = Forecaster()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
for window, target in zip(series[:-1].split(20), series[1:].split(20), strict=True):
    loss = nn.functional.mse_loss(model(window), target)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"final loss: {loss.item():.5f}")
