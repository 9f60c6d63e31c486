import torch
import torch.nn.functional as F

torch.manual_seed(0)
X = torch.randn(32, 4)
Y = X.sum(1, keepdim=True).sin()
C = X[:, :3].argmax(1)
class Logistic:
    def __init__(self):
        self.w = torch.zeros(4, 1, requires_grad=True)
    def step(self, lr):
        F.mse_loss((X @ self.w).sigmoid(), Y).backward()
        with torch.no_grad():
            self.w = self.w - lr * self.w.grad
model = Logistic()
for step in range(20):
    model.step(0.1)
trained = [model.w]
print("RESULT", *[round(t.detach().abs().sum().item(), 5) for t in trained])
