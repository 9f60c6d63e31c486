import math

import torch
from torch import nn


class Rates(nn.Module):
    def __init__(self):
        super().__init__()
        self.log_contact = nn.Parameter(torch.tensor(-1.0))
        self.log_recovery = nn.Parameter(torch.tensor(-1.2))

    def forward(self):
        contact = self.log_contact.exp()
        recovery = math.exp(self.log_recovery.item())
        return contact, recovery


class SIR(nn.Module):
    def __init__(self):
        super().__init__()
        self.rates = Rates()

    def forward(self, days):
        contact, recovery = self.rates()
        infected, susceptible, curve = 0.05, 0.95, []
        for _ in range(days):
            new = contact * susceptible * infected
            susceptible, infected = susceptible - new, infected + new - recovery * infected
            curve.append(infected)
        return torch.stack(curve)
