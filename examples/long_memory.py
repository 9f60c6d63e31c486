"""A task that plain truncation does not learn, and gradsan.tbptt does.

A GRU reads a stream of random symbols and must name the one that came 8 steps earlier. It is updated
every 2 steps. With plain truncation (k2 = k1) no gradient reaches the step that read the symbol.
"""

import torch
from torch import nn

import gradsan

SYMBOLS, DELAY, K1, BATCH, UPDATES = 4, 8, 2, 64, 700


def train(k2):
    """The accuracy over the last 50 updates. The stream never repeats, so each symbol is unseen."""
    torch.manual_seed(0)
    gru, head = nn.GRU(SYMBOLS, 64), nn.Linear(64, SYMBOLS)
    optimizer = torch.optim.Adam([*gru.parameters(), *head.parameters()], lr=0.005)
    stream = torch.randint(SYMBOLS, (DELAY + UPDATES * K1, BATCH))
    inputs, targets = nn.functional.one_hot(stream[DELAY:]).float(), stream[:-DELAY]

    run = gradsan.tbptt(gru, k2)
    scores = []
    for chunk, target in zip(inputs.split(K1), targets.split(K1), strict=True):
        logits = head(run(chunk))
        optimizer.zero_grad()
        nn.functional.cross_entropy(logits.flatten(0, 1), target.flatten()).backward()
        optimizer.step()
        scores.append((logits.argmax(2) == target).float().mean().item())
    return sum(scores[-50:]) / 50


print(f"guessing:                 accuracy {1 / SYMBOLS:.0%}")
print(f"plain truncation, k2 = {K1}: accuracy {train(k2=K1):.0%}")
print(f"gradsan.tbptt, k2 = 12:   accuracy {train(k2=12):.0%}")
