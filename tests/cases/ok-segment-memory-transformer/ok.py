import torch
import torch.nn.functional as F
from torch import nn


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def report(*trained):
    groups = [item.parameters() if isinstance(item, nn.Module) else [item] for item in trained]
    print("RESULT", *(f"{p.detach().square().sum():.6f}" for group in groups for p in group))


class Layer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.attention = nn.MultiheadAttention(width, 2, bias=False)
        self.norm = nn.LayerNorm(width)

    def forward(self, h, memory):
        context = torch.cat([memory, h])
        mask = torch.full((len(h), len(context)), float("-inf")).triu(len(memory) + 1)
        return self.norm(h + self.attention(h, context, context, attn_mask=mask)[0])


class SegmentModel(nn.Module):
    def __init__(self, vocabulary, width, batch):
        super().__init__()
        self.embed = nn.Embedding(vocabulary, width)
        self.layers = nn.ModuleList(Layer(width) for _ in range(2))
        self.memories = [torch.zeros(0, batch, width) for _ in self.layers]

    def forward(self, tokens):
        h, inputs = self.embed(tokens), []
        for layer, memory in zip(self.layers, self.memories):
            inputs.append(h)
            h = layer(h, memory)
        with torch.no_grad():
            self.memories = [torch.cat([old, new])[-6:] for old, new in zip(self.memories, inputs)]
        return F.linear(h, self.embed.weight)


def main():
    torch.manual_seed(0)
    model, text = SegmentModel(15, 8, batch=3), torch.randint(15, (49, 3))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for tokens, targets in zip(text[:-1].split(4), text[1:].split(4)):
        descend(optimizer, F.cross_entropy(model(tokens).flatten(0, 1), targets.flatten()))
    report(model)


if __name__ == "__main__":
    main()
