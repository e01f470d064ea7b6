"""`depth_profile` against one torch.func run for each layer, on the field of a 2 -> 64 x 8 tanh network.

    python -m benchmarks.depth_profile [--resolution N]

Both run on one thread, and are timed by the CPU time of the process.
"""

import argparse
import tempfile
import time
import warnings
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from torch import nn

from stretchmap_core.graph.layer_outputs import layer_outputs, up_to
from stretchmap_core.kernels.devices import MemoryBudget
from stretchmap_core.kernels.one_pass import OnePass
from stretchmap_core.measure.tiles import Tiles
from stretchmap_worker.child.allocator import keep_freed_memory
from tests.core.kernels.networks import CPU, branch_of
from tests.jobs import audit

LAYERS, TARGET = 8, 8
CHUNKS = (512, 1024, 2048, 4096, 8192)


def script(network, points, chunk):
    """s_1 at each layer, as [layers, points]."""
    found = []
    for depth in range(1, LAYERS + 1):
        jacobians = torch.vmap(torch.func.jacfwd(network[: 2 * depth]))
        found.append(torch.cat([torch.linalg.svdvals(jacobians(piece)) for piece in points.split(chunk)])[:, 0])
    return torch.stack(found).numpy()


def engine(network, points):
    """From the module on, so that the capture is timed too."""
    branch = branch_of(network, points)
    ends = layer_outputs(branch)
    kernel = OnePass(
        up_to(branch, *ends), [up_to(branch, end) for end in ends], MemoryBudget.on(CPU, 4 << 30), CPU, len(points)
    )
    with Tiles() as tiles:
        found = tiles.solve(kernel, [points[:, None]], torch.arange(len(points)))
        return torch.cat([torch.stack([own.values[:, 0] for own in (*each.earlier, each)]) for _, each in found], 1)


def job(model, resolution):
    """All that the worker's child does: loading, checks, statistics, the plot and the files."""
    points = {"grid": {"bounds": [[-1, 1]] * 2, "resolution": resolution}}
    done = audit(model, kind="depth_profile", points=points, device="cpu")
    arrays = done.arrays("layers.npz")
    return np.exp(arrays["ftle"] * arrays["depth"][:, None])


def timed(run, *arguments, repeats=1):
    best = float("inf")
    for _ in range(repeats):
        start = time.process_time()
        result = run(*arguments)
        best = min(best, time.process_time() - start)
    return best, result


def main():
    keep_freed_memory()
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--resolution", type=int, default=512)
    resolution = parser.parse_args().resolution
    torch.set_num_threads(1)
    torch.manual_seed(0)
    network = nn.Sequential(*(each for pair in pairwise([2, *[64] * LAYERS]) for each in (nn.Linear(*pair), nn.Tanh())))
    for layer in network[::2]:
        nn.init.normal_(layer.weight, std=layer.in_features**-0.5)
    network.requires_grad_(False).eval()
    points = torch.cartesian_prod(*[torch.linspace(-1, 1, resolution)] * 2).flip(1)

    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        model = Path(folder) / "network.onnx"
        torch.onnx.export(network, (points[:1],), model, dynamo=False)
        # The service's fork server is warm too.
        job(model, 8)
        script(network, points[:8], 8)
        chunk = min(CHUNKS, key=lambda each: timed(script, network, points[: CHUNKS[-1]], each)[0])
        theirs, expected = timed(script, network, points, chunk)
        print(f"{resolution}² points. torch.func, best in chunks of {chunk}: {theirs:.2f} s")
        for name, run, arguments in (("engine", engine, (network, points)), ("whole job", job, (model, resolution))):
            ours, found = timed(run, *arguments, repeats=2)
            error = np.abs(np.asarray(found) / expected - 1).max()
            verdict = "met" if theirs / ours >= TARGET and error < 1e-4 else "MISSED"
            print(
                f"{name}: {ours:.2f} s, {theirs / ours:.1f}x (target {TARGET}x: {verdict}); s_1 differs by {error:.0e}"
            )


if __name__ == "__main__":
    main()
