from collections import defaultdict

import torch


class Meter:
    def __init__(self):
        self.total, self.values = torch.zeros(()), []

    def update(self, value):
        value = value.detach()
        self.total += value
        self.values.append(value)


class Logger:
    def __init__(self):
        self.meters = defaultdict(Meter)

    def log(self, **values):
        for name, value in values.items():
            self.meters[name].update(value)
