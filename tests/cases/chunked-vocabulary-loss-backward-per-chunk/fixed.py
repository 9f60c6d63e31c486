from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn


def report(*trained):
    groups = [item.parameters() if isinstance(item, nn.Module) else [item] for item in trained]
    print("RESULT", *(f"{p.detach().square().sum():.6f}" for group in groups for p in group))


@dataclass
class Config:
    vocabulary: int = 30
    width: int = 12
    chunk: int = 4


class LanguageModel(nn.Module):
    def __init__(self, cfg):
        super().__init__()
        self.embed = nn.Embedding(cfg.vocabulary, cfg.width)
        self.rnn = nn.GRU(cfg.width, cfg.width, batch_first=True)
        self.lm_head = nn.Linear(cfg.width, cfg.vocabulary)

    def backbone(self, tokens):
        return self.rnn(self.embed(tokens))[0]


def chunk_losses(head, states, labels, size):
    for piece, wanted in zip(states.split(size, dim=1), labels.split(size, dim=1)):
        yield F.cross_entropy(head(piece).flatten(0, 1), wanted.flatten(), reduction="sum") / labels.numel()


def forward_backward(model, tokens, cfg):
    hidden = model.backbone(tokens[:, :-1])
    sum(chunk_losses(model.lm_head, hidden, tokens[:, 1:], cfg.chunk)).backward()


def main():
    torch.manual_seed(0)
    cfg = Config()
    model = LanguageModel(cfg)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for step, tokens in enumerate(torch.randint(cfg.vocabulary, (8, 4, 13))):
        forward_backward(model, tokens, cfg)
        optimizer.step()
        optimizer.zero_grad()
    report(model)


if __name__ == "__main__":
    main()
