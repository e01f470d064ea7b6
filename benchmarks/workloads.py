"""The networks and points that the speed benchmarks share."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import nn


def dense(sizes, activation, last=None):
    """Weights of variance 1/fan-in, so that a deep network neither dies nor saturates."""
    layers = []
    for inputs, outputs in pairwise(sizes):
        layers += [nn.Linear(inputs, outputs), activation()]
        nn.init.normal_(layers[-2].weight, std=inputs**-0.5)
    return nn.Sequential(*layers[:-1], *([last()] if last else []))


def convolutional():
    def stage(inputs, outputs):
        return [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)]

    return nn.Sequential(*stage(1, 16), *stage(16, 32), nn.Flatten(), nn.Linear(32 * 7 * 7, 10))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(64, 4, 128, dropout=0, activation="gelu", batch_first=True)
        self.embed, self.head = nn.Linear(32, 64), nn.Linear(64, 10)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)

    def forward(self, x):
        return self.head(self.encoder(self.embed(x)).mean(1))


def grid(resolution):
    axis = torch.linspace(-1.2, 1.2, resolution)
    return torch.cartesian_prod(axis, axis).flip(1)


@dataclass(frozen=True)
class Workload:
    title: str
    network: Callable[[], nn.Module]
    points: Callable[[], torch.Tensor]
    target: float

    def build(self):
        torch.manual_seed(0)
        return self.network().eval().requires_grad_(False), self.points()


WORKLOADS = {
    "narrow-field": Workload(
        "512² field, 2 -> 64 x 8 tanh", lambda: dense([2, *[64] * 8], nn.Tanh, nn.Tanh), lambda: grid(512), 4.5
    ),
    "wide-field": Workload(
        "256² field, 2 -> 256 x 8 tanh", lambda: dense([2, *[256] * 8], nn.Tanh, nn.Tanh), lambda: grid(256), 2.1
    ),
    "classifier": Workload(
        "784-256-256-10 ReLU, 60,000 points",
        lambda: dense([784, 256, 256, 10], nn.ReLU),
        lambda: torch.randn(60_000, 784),
        5,
    ),
    "decoder": Workload(
        "16-256-512-784 decoder, 4,000 points",
        lambda: dense([16, 256, 512, 784], nn.ReLU, nn.Sigmoid),
        lambda: torch.randn(4000, 16),
        2.2,
    ),
    "conv": Workload("conv net on 28 x 28, 1,500 points", convolutional, lambda: torch.randn(1500, 1, 28, 28), 3.5),
    "transformer": Workload(
        "transformer, 16 tokens, 1,000 points", Transformer, lambda: torch.randn(1000, 16, 32), 2.5
    ),
}


def photographs(count):
    """224² crops of scikit-learn's two sample photographs, normalised as for ImageNet."""
    from sklearn.datasets import load_sample_images

    images = load_sample_images().images
    crops = [images[each % 2][100:324, 60 * each : 60 * each + 224] for each in range(count)]
    normal = (np.stack(crops) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return torch.tensor(normal, dtype=torch.float32).permute(0, 3, 1, 2).contiguous()
