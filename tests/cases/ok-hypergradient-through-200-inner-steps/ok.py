import torch
import torch.nn.functional as F
from torch.optim import Adam

torch.manual_seed(0)
X = torch.randn(32, 4)
Y = X.sum(1, keepdim=True).sin()
C = X[:, :3].argmax(1)
lam = torch.zeros(4, 1, requires_grad=True)
opt = Adam([lam], lr=0.1)
for outer in range(3):
    w = torch.zeros(4, 1, requires_grad=True)
    iterates = []
    for t in range(200):
        inner = F.mse_loss(X[:16] @ w, Y[:16]) + (lam.exp() * w * w).sum()
        w = w - 0.05 * torch.autograd.grad(inner, w, create_graph=True)[0]
        iterates.append(w)
    opt.zero_grad()
    F.mse_loss(X[16:] @ torch.stack(iterates).mean(0), Y[16:]).backward()
    opt.step()
trained = [lam, w]
print("RESULT", *[round(t.detach().abs().sum().item(), 5) for t in trained])
