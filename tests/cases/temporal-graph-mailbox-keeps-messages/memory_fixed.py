import torch
from torch import nn


class NodeMemory(nn.Module):
    def __init__(self, nodes, width):
        super().__init__()
        self.identity = nn.Embedding(nodes, width)
        self.updater = nn.GRUCell(width, width)
        self.mailbox = {node: torch.zeros(width) for node in range(nodes)}

    def read(self, ids):
        messages = torch.stack([self.mailbox[node] for node in ids.tolist()])
        return self.updater(messages, self.identity(ids))

    def post(self, ids, messages):
        for node, message in zip(ids.tolist(), messages.detach()):
            self.mailbox[node] = message
