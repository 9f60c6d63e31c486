from collections import namedtuple

import torch
import torch.nn.functional as F
from torch import nn


Belief = namedtuple("Belief", "deter stoch")


class RSSM(nn.Module):
    def __init__(self, obs, deter, stoch):
        super().__init__()
        self.cell = nn.GRUCell(stoch, deter)
        self.posterior = nn.Linear(deter + obs, 2 * stoch)
        self.decoder = nn.Linear(deter + stoch, obs)

    def forward(self, belief, obs):
        deter = self.cell(belief.stoch, belief.deter)
        mean, spread = self.posterior(torch.cat([deter, obs], 1)).chunk(2, 1)
        stoch = mean + F.softplus(spread) * torch.randn_like(mean)
        return Belief(deter, stoch), self.decoder(torch.cat([deter, stoch], 1))
