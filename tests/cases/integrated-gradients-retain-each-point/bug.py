import torch
from torch import nn


def report(*trained):
    groups = [item.parameters() if isinstance(item, nn.Module) else [item] for item in trained]
    print("RESULT", *(f"{p.detach().square().sum():.6f}" for group in groups for p in group))


class IntegratedGradients:
    def __init__(self, model, points):
        self.model, self.points = model.eval(), points

    def path(self, baseline, images):
        for alpha in torch.linspace(0, 1, self.points):
            yield torch.lerp(baseline, images, alpha).requires_grad_()

    def attribute(self, images, target):
        baseline, total = torch.zeros_like(images), torch.zeros_like(images)
        for point in self.path(baseline, images):
            score = self.model(point)[:, target].sum()
            total += torch.autograd.grad(score, point, retain_graph=True)[0]
        return (images - baseline) * total / self.points


def build_model():
    features = [nn.Conv2d(1, 8, 3), nn.GELU(), nn.Conv2d(8, 8, 3), nn.GELU()]
    return nn.Sequential(*features, nn.Flatten(), nn.Linear(8 * 8 * 8, 4))


def main():
    torch.manual_seed(0)
    explainer = IntegratedGradients(build_model(), points=24)
    images = torch.randn(6, 1, 12, 12)
    attribution = explainer.attribute(images, target=2)
    report(explainer.model, attribution)


if __name__ == "__main__":
    main()
