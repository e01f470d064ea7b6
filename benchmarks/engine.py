"""Engine against engine: us, a tuned script, and the bound that our matrix products set.

    python -m benchmarks.engine [--threads N] [WORKLOAD ...]

The ResNet-18 rows download timm/resnet18.a1_in1k.
"""

import argparse
import time
from functools import partial
from unittest import mock

import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import peers
from benchmarks.workloads import WORKLOADS, photographs
from stretchmap_core.kernels.devices import MemoryBudget
from stretchmap_core.kernels.linear import convolutions
from stretchmap_core.kernels.linear.products import Multiplier
from stretchmap_core.kernels.methods import Method
from stretchmap_core.kernels.top_k.kernel import TopKOptions
from stretchmap_core.measure.tiles import Tiles
from stretchmap_worker.child.allocator import keep_freed_memory
from tests.core.kernels.networks import CPU, branch_of

ROOM_BYTES = 8 << 30
# name -> title, how many values, their accuracy, and the target
LEADING = {
    "resnet-1": ("ResNet-18 at 224², s_1 to 1e-4, 4 images", 1, 1e-4, 6),
    "resnet-5": ("ResNet-18 at 224², top 5 to 1e-3, 4 images", 5, 1e-3, 3),
}


def ours(network, points, method):
    """From the module on, so that the capture and the reduction of the weights are timed too."""
    kernel = method.kernel(branch_of(network, points), MemoryBudget.on(CPU, ROOM_BYTES), CPU, len(points))
    with Tiles() as tiles:
        return torch.cat([each.values for _, each in tiles.solve(kernel, [points[:, None]], torch.arange(len(points)))])


def product_flops(network, points, method):
    """Of the matrix products and convolutions that we run, counted on the first few points."""
    kernel, few = method.kernel(branch_of(network, points), MemoryBudget.on(CPU, ROOM_BYTES), CPU), 2
    # The counter does not know oneDNN's own operators, and the zeros of a transpose in blocks are no needed work.
    plain = mock.patch("torch.backends.mkldnn.is_available", return_value=False)
    with FlopCounterMode(display=False) as counter, plain, mock.patch.object(convolutions, "_CHANNELS_AT_ONCE", 0):
        for index in range(few):
            kernel([points[index : index + 1, None]], torch.tensor([index]))
    return counter.get_total_flops() / few * len(points)


def timed(runs, repeats):
    """The best time and the result of each, taken in turns so that a slow spell of the machine hits them alike."""
    best, results = [float("inf")] * len(runs), [None] * len(runs)
    for _ in range(repeats):
        for position, run in enumerate(runs):
            start = time.perf_counter()
            results[position] = run()
            best[position] = min(best[position], time.perf_counter() - start)
    return best, results


def product_rate():
    matrix = torch.randn(1536, 1536)
    packed = Multiplier(matrix)
    return 2 * 1536**3 / min(timed([lambda: matrix @ matrix, lambda: packed(matrix)], 8)[0])


def report(title, network, points, method, peer, setting, accuracy, target, rate, repeats):
    (our_time, peer_time), (found, expected) = timed([partial(ours, network, points, method), peer], repeats)
    # A point within rounding of a ReLU switch may fall on either side of it.
    errors = ((found - expected).abs() / (expected if method.top_k else expected[:, :1])).amax(1)
    error = float(errors.quantile(0.99 if len(errors) > 100 else 1.0))
    # In a network as large as a ResNet some always do, and that alone moves s_1 by more than Lanczos errs.
    if not error <= (10 if method.top_k else 1) * accuracy:
        raise SystemExit(f"{title}: the two differ by {error:.1e}, over {accuracy:g}")
    bound = product_flops(network, points, method) / rate
    print(
        f"| {title} | {our_time:.2f} s | {peer_time:.2f} s | {setting} | {bound:.2f} s | {peer_time / our_time:.2f}x "
        f"| {target}x | {error:.0e} |",
        flush=True,
    )


def main():
    keep_freed_memory()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help=", ".join([*WORKLOADS, *LEADING]))
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--repeats", type=int, default=2)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    rate = product_rate()
    print(
        f"torch {torch.__version__}, {arguments.threads} threads, a large matrix product at {rate / 1e9:.0f} GFLOPS\n"
    )
    print("| work | us | peer | its setting | bound | speed-up | target | difference |\n" + "| --- " * 8 + "|")
    for name in arguments.names or [*WORKLOADS, *LEADING]:
        if name in WORKLOADS:
            (network, points), title, target = WORKLOADS[name].build(), WORKLOADS[name].title, WORKLOADS[name].target
            mode, chunk, _ = peers.best_setting(network, points)
            method, accuracy, setting = Method(), 1e-4, f"{mode}, {chunk}"
            peer = partial(peers.spectra, network, points, mode, chunk)
        else:
            from tests.core.maps.test_pretrained import resnet

            (title, count, accuracy, target), network, points = LEADING[name], resnet().eval(), photographs(4)
            method, setting = Method(TopKOptions(count, 0, accuracy, seed=0)), "svds"
            peer = partial(peers.leading_values, network.requires_grad_(False), points, count, accuracy)
        report(title, network, points, method, peer, setting, accuracy, target, rate, arguments.repeats)


if __name__ == "__main__":
    main()
