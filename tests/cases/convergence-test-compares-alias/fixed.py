import torch
import torch.nn.functional as F
from torch.optim import SGD

torch.manual_seed(0)
X = torch.randn(32, 4)
Y = X.sum(1, keepdim=True).sin()
C = X[:, :3].argmax(1)
w = torch.zeros(4, 1, requires_grad=True)
opt = SGD([w], lr=0.05)
for step in range(100):
    previous = w.detach().clone()
    opt.zero_grad()
    F.mse_loss(X @ w, Y).backward()
    opt.step()
    if (w - previous).norm() < 1e-6:
        break
trained = [w]
print("RESULT", *[round(t.detach().abs().sum().item(), 5) for t in trained])
