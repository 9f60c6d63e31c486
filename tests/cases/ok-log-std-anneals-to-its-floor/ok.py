import torch
from torch import nn
from torch.optim import Adam

torch.manual_seed(0)
X = torch.randn(32, 4)
Y = X.sum(1, keepdim=True).sin()
C = X[:, :3].argmax(1)
net = nn.Linear(4, 1)
log_std = nn.Parameter(torch.zeros(1))
opt = Adam([*net.parameters(), log_std], lr=0.03)
for step in range(450):
    dist = torch.distributions.Normal(net(X), log_std.clamp(min=-2).exp())
    opt.zero_grad()
    (-dist.log_prob(X[:, :1]).mean()).backward()
    opt.step()
trained = [*net.parameters(), log_std]
print("RESULT", *[round(t.detach().abs().sum().item(), 5) for t in trained])
