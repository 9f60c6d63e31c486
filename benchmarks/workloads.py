"""Training steps to time. Each builder returns a function that runs so many iterations."""

import logging
import warnings

import torch
import torch.nn.functional as F
from torch import nn


def _loop(parameters, loss_of, optimizer=torch.optim.Adam):
    optimizer = optimizer(parameters, lr=1e-3)

    def train(count):
        for _ in range(count):
            optimizer.zero_grad()
            loss_of().backward()
            optimizer.step()

    return train


def _mlp():
    return nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))


def mlp():
    model, x, y = _mlp(), torch.randn(32, 32), torch.randint(10, (32,))
    return _loop(model.parameters(), lambda: F.cross_entropy(model(x), y))


def one_layer():
    model, x = nn.Linear(8, 8), torch.randn(4, 8)
    return _loop(model.parameters(), lambda: model(x).square().mean(), torch.optim.SGD)


def _recurrent(lengths):
    cell, x = nn.LSTMCell(16, 32), torch.randn(50, 8, 16)

    def loss_of():
        state = None
        for frame in x[: next(lengths)]:
            state = cell(frame, state)
        return state[0].square().mean()

    return _loop(cell.parameters(), loss_of)


def lstm_cell():
    return _recurrent(iter(lambda: 50, None))


def varying_lengths():
    generator = torch.Generator().manual_seed(0)
    return _recurrent(iter(lambda: int(torch.randint(5, 30, (), generator=generator)), None))


def scalar_chain():
    weight = torch.tensor(0.9, requires_grad=True)

    def loss_of():
        value = weight
        for _ in range(100):
            value = torch.sin(value * weight + 0.1)
        return value

    return _loop([weight], loss_of, torch.optim.SGD)


def transformer():
    layer = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
    model = nn.Sequential(nn.Embedding(100, 64), nn.TransformerEncoder(layer, 2), nn.Linear(64, 100))
    tokens = torch.randint(100, (4, 32))
    return _loop(model.parameters(), lambda: F.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten()))


def lightning_fit():
    import lightning

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = _mlp()

        def training_step(self, batch, index):
            self.between_steps()
            return F.cross_entropy(self.net(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")
    batch = torch.randn(32, 32), torch.randint(10, (32,))
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)

    quiet["detect_anomaly"] = torch.is_anomaly_enabled()  # the trainer would turn it off

    def fit(between_steps):
        """A trainer owns its loop, so it calls back instead."""
        model = Classifier()
        model.between_steps = between_steps
        lightning.Trainer(max_steps=10**9, accelerator="cpu", **quiet).fit(model, iter(lambda: list(batch), None))

    fit.owns_loop = True
    return fit


WORKLOADS = {
    "small MLP": mlp,
    "LSTMCell, 50 steps": lstm_cell,
    "300 scalar operations": scalar_chain,
    "small transformer": transformer,
    "varying lengths": varying_lengths,
    "Lightning fit": lightning_fit,
}
