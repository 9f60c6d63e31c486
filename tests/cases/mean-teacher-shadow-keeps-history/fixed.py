import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call


def mlp(*sizes):
    layers = []
    for fan_in, fan_out in zip(sizes, sizes[1:]):
        layers += [nn.Linear(fan_in, fan_out), nn.Tanh()]
    return nn.Sequential(*layers[:-1])


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def report(*trained):
    groups = [item.parameters() if isinstance(item, nn.Module) else [item] for item in trained]
    print("RESULT", *(f"{p.detach().square().sum():.6f}" for group in groups for p in group))


class MeanTeacher:
    def __init__(self, student, decay):
        self.student, self.decay = student, decay
        self.shadow = {name: p.detach().clone() for name, p in student.named_parameters()}

    @torch.no_grad()
    def update(self):
        for name, p in self.student.named_parameters():
            self.shadow[name] = self.decay * self.shadow[name] + (1 - self.decay) * p

    def predict(self, x):
        return functional_call(self.student, self.shadow, (x,)).softmax(1)


class SemiSupervised:
    def __init__(self):
        self.student = mlp(4, 16, 3)
        self.teacher = MeanTeacher(self.student, decay=0.9)
        self.optimizer = torch.optim.SGD(self.student.parameters(), lr=0.2)

    def train_step(self, x, y, unlabelled):
        targets = self.teacher.predict(unlabelled)
        guesses = self.student(unlabelled + 0.1 * torch.randn_like(unlabelled)).softmax(1)
        descend(self.optimizer, F.cross_entropy(self.student(x), y) + 5 * F.mse_loss(guesses, targets))
        self.teacher.update()


def main():
    torch.manual_seed(0)
    trainer = SemiSupervised()
    for step in range(15):
        x = torch.randn(8, 4)
        trainer.train_step(x, x[:, :3].argmax(1), torch.randn(24, 4))
    report(trainer.student, *trainer.teacher.shadow.values())


if __name__ == "__main__":
    main()
