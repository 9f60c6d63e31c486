import torch
import torch.nn.functional as F

torch.manual_seed(0)
X = torch.randn(32, 4)
Y = X.sum(1, keepdim=True).sin()
C = X[:, :3].argmax(1)
u = torch.randn(4, 1, requires_grad=True)
for step in range(20):
    F.mse_loss(X @ u, Y).backward()
    with torch.no_grad():
        u = u - 0.1 * u.grad
    u.grad = None
trained = [u]
print("RESULT", *[round(t.detach().abs().sum().item(), 5) for t in trained])
