"""What it costs to find and repair the points on a switch, against the same kernel with that turned off.

    python -m benchmarks.kinks [WORKLOAD ...]

It runs on one thread and reports CPU time. Data without such points must cost at most 1.05 times as much.
"""

import argparse
import statistics
import time
from contextlib import ExitStack
from dataclasses import replace
from unittest import mock

import torch
from torch import nn

from benchmarks.workloads import WORKLOADS, Workload, dense, grid
from stretchmap_core.kernels.devices import MemoryBudget
from stretchmap_core.kernels.kinks import switches
from stretchmap_core.kernels.linear import elementwise
from stretchmap_core.kernels.methods import Method
from stretchmap_core.kernels.top_k.kernel import TopKOptions
from stretchmap_core.measure.tiles import Tiles
from stretchmap_worker.child.allocator import keep_freed_memory
from tests.core.kernels.networks import CPU, branch_of

MOST_COST = 1.05
TOP_1 = Method(TopKOptions(1, probes=0, tolerance=1e-4, seed=0))


def digits(count):
    """Noise in the middle of a black image, so that every point ties in the max-pools."""
    return nn.functional.pad(torch.rand(count, 1, 16, 16), (6, 6, 6, 6))


class SpeltSoftplus(nn.Module):
    def forward(self, x):
        return x.relu() + (-x.abs()).exp().log1p()


def field(title, activation):
    return Workload(f"256² field, 2 -> 64 x 8 {title}", lambda: dense([2, *[64] * 8], activation), lambda: grid(256), 0)


CONV = WORKLOADS["conv"]
ORDINARY = {
    **{name: (WORKLOADS[name], Method()) for name in ("narrow-field", "classifier", "decoder", "conv", "transformer")},
    "relu-field": (field("ReLU", nn.ReLU), Method()),
    "leaky-field": (field("leaky ReLU", nn.LeakyReLU), Method()),
    "conv-top-1": (
        replace(CONV, title="conv net, s_1 by top_k, 500 points", points=lambda: CONV.points()[:500]),
        TOP_1,
    ),
}
ON_SWITCHES = {
    "black-images": (replace(CONV, title="conv net, 1,500 images on black", points=lambda: digits(1500)), Method()),
    "spelt-softplus": (
        Workload(
            "spelt-out softplus, 64-256-10, 5,000 points with zeros",
            lambda: nn.Sequential(SpeltSoftplus(), dense([64, 256, 10], nn.Tanh)),
            lambda: torch.randn(5000, 64).relu(),
            0,
        ),
        Method(),
    ),
}


def unwatched_kernel(method, branch, budget):
    def relu(x):
        value = x.relu()
        return elementwise.Local(value, [elementwise.diagonal(value.sign())])

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(switches, "rule_for", return_value=None))
        stack.enter_context(mock.patch.object(elementwise, "_relu", relu))
        return method.autograd_kernel(branch, budget, CPU)


def timed(kernel, points):
    """The CPU time, and how many points were kinks or repaired."""
    start, marked = time.process_time(), 0
    with Tiles() as tiles:
        for _, found in tiles.solve(kernel, [points[:, None]], torch.arange(len(points))):
            marked += int((found.extras["kink"] | found.extras["repaired"]).sum()) if "kink" in found.extras else 0
    return time.process_time() - start, marked


def main():
    keep_freed_memory()
    everything = ORDINARY | ON_SWITCHES
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help=", ".join(everything))
    parser.add_argument("--repeats", type=int, default=7)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    budget = MemoryBudget.on(CPU, 8 << 30)
    print("| work | without | with | cost | allowed | points marked |\n" + "| --- " * 6 + "|")
    for name in arguments.names or everything:
        workload, method = everything[name]
        network, points = workload.build()
        branch = branch_of(network, points)
        kernels = unwatched_kernel(method, branch, budget), method.kernel(branch, budget, CPU)
        # In turns, so that a slow spell of the machine hits both alike.
        runs = [[timed(kernel, points) for kernel in kernels] for _ in range(arguments.repeats)]
        without, watched = (min(run[side][0] for run in runs) for side in (0, 1))
        cost = statistics.median(ours[0] / plain[0] for plain, ours in runs)
        allowed = f"{MOST_COST}x" if name in ORDINARY else ""
        row = f"{workload.title} | {without:.2f} s | {watched:.2f} s | {cost:.2f}x | {allowed} | {runs[0][1][1]:,}"
        print(f"| {row} |", flush=True)


if __name__ == "__main__":
    main()
