import torch
from torch import nn
from torch.optim import Adam

torch.manual_seed(0)
X = torch.randn(32, 4)
Y = X.sum(1, keepdim=True).sin()
C = X[:, :3].argmax(1)
net = nn.Linear(4, 3).requires_grad_(False)
delta = torch.zeros(4, requires_grad=True)
opt = Adam([delta], lr=0.1)
for step in range(250):
    z = net(X[0] + delta.tanh() * 5)
    opt.zero_grad()
    torch.clamp(z[1:].max() - z[0], min=-0.5).backward()
    opt.step()
trained = [delta]
print("RESULT", *[round(t.detach().abs().sum().item(), 5) for t in trained])
