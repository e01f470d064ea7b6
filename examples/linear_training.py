"""Trains a 3-5-3 linear network by gradient descent, and draws its run beside the shortest path.

    python examples/linear_training.py FOLDER

It prints how much further the run went, and writes the report and the pictures to FOLDER.
"""

import copy
import sys

import torch
from torch import nn

import stretchmap

STEPS, RATE, EVERY = 600, 0.01, 15


def balanced_network(scale):
    """Its end-to-end matrix is `scale` times the identity. Gradient descent keeps it nearly balanced."""
    network = nn.Sequential(nn.Linear(3, 5, bias=False), nn.Linear(5, 3, bias=False))
    first = scale**0.5 * torch.linalg.qr(torch.randn(5, 3)).Q
    network[0].weight.data, network[1].weight.data = first, first.T.clone()
    return network


def checkpoints_of_training():
    torch.manual_seed(0)
    target = torch.tensor([[4.0, 1.0, 0.0], [-0.5, 1.5, 0.3], [0.0, -0.2, 0.6]])
    network, inputs, kept = balanced_network(0.05), torch.eye(3), []
    optimiser = torch.optim.SGD(network.parameters(), lr=RATE)
    for step in range(STEPS + 1):
        if step % EVERY == 0:
            kept.append(copy.deepcopy(network).eval())
        optimiser.zero_grad()
        ((network(inputs) - target.T).square().sum() / 2).backward()
        optimiser.step()
    return kept


def main(folder):
    start, *via, end = checkpoints_of_training()
    analysis = stretchmap.analyze(start, kind="linear_network_geodesic", end=end, via=via)
    print(*analysis.result.findings[:2], sep="\n")
    analysis.save(folder)


if __name__ == "__main__":
    main(sys.argv[1])
