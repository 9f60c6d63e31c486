import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

first, second = nn.Linear(4, 3), nn.Linear(4, 3)
optimizer = torch.optim.SGD([*first.parameters(), *second.parameters()], lr=0.1)

for x in torch.randn(10, 6, 4):
    labels = x[:, :3].argmax(1)
    a, b = first(x), second(x)
    loss = F.cross_entropy(F.log_softmax(a, dim=1), labels)
    loss = loss + F.cross_entropy(b, a.softmax(1))
    loss = loss + F.binary_cross_entropy_with_logits(b, a.sigmoid())
    loss = loss + F.binary_cross_entropy_with_logits(a.detach(), b.sigmoid())
    loss = loss + F.cross_entropy(b.softmax(0), labels)
    loss = loss + a.softmax(1).logsumexp(1).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

print("RESULT", *(f"{p.detach().square().sum():.6f}" for p in [*first.parameters(), *second.parameters()]))
