import torch
from torch import nn

torch.manual_seed(0)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(20, 8)
        self.out = nn.Linear(8, 5)

    def forward(self, words):
        scores = self.out(self.embedding(words)).softmax(-1)
        return scores


words = torch.randint(20, (10, 4, 6))
model, criterion = Tagger(), nn.CrossEntropyLoss()
optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
for batch in words:
    optimizer.zero_grad()
    loss = criterion(model(batch).transpose(1, 2), batch % 5)
    loss.backward()
    optimizer.step()

print("RESULT", *(f"{p.detach().square().sum():.6f}" for p in model.parameters()))
