import torch
import torch.nn.functional as F

torch.manual_seed(0)
X = torch.randn(32, 4)
Y = X.sum(1, keepdim=True).sin()
C = X[:, :3].argmax(1)
w, b = torch.zeros(4, 1, requires_grad=True), torch.zeros(1, requires_grad=True)
for step in range(60):
    F.mse_loss(X @ w + b, Y).backward()
    w.data = w.data - 0.05 * w.grad.data
    b.data = b.data - 0.05 * b.grad.data
    w.grad.data.zero_()
    b.grad.data.zero_()
trained = [w, b]
print("RESULT", *[round(t.detach().abs().sum().item(), 5) for t in trained])
