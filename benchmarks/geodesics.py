"""Geodesics on trained decoders, beside stochman 0.3's default `connecting_geodesic` on the same 32 pairs.

    pip install '.[benchmarks]'
    python -m benchmarks.geodesics

Times are CPU seconds of one thread; those that are compared are the best of three. Every path, ours and the peer's,
is measured the same way and outside the clock: 1,024 chords through the original module in float64.
"""

import copy
import platform
import time
import warnings
from collections.abc import Callable
from typing import TypeVar

import torch
from stochman.manifold import EmbeddedManifold
from torch import Tensor, nn

from benchmarks.decoders import DECODERS, train
from stretchmap_core.graph.branch import Branch
from stretchmap_core.graph.capture import capture
from stretchmap_core.graph.program import Program
from stretchmap_core.kernels.devices import MemoryBudget
from stretchmap_core.riemann import geodesics
from stretchmap_core.riemann.curves import at_constant_speed, measure, polylines, splines, uniform
from stretchmap_core.riemann.evaluator import MapEvaluator, holding
from stretchmap_core.riemann.relaxation import FIRST_DAMPING, relax

Value = TypeVar("Value")

PAIRS, CHORDS = 32, 1024
EVERY_PAIR = torch.arange(PAIRS)


class Peer(EmbeddedManifold):
    def __init__(self, decoder: nn.Module) -> None:
        self.decoder = decoder

    def embed(self, points: Tensor, jacobian: bool = False) -> Tensor:
        return self.decoder(points)


def captured(decoder: nn.Module, sample: Tensor) -> MapEvaluator:
    trace = capture(lambda feeds: decoder(feeds["z"]), {"z": sample}, torch.float32)
    z, output, cpu = trace.inputs["z"], list(trace.graph.nodes)[-1], torch.device("cpu")
    branch = Branch(("z",), Program.between([z], [z]), (), Program.between([z], [output]), 3)
    return MapEvaluator(holding(branch, []), branch, cpu, MemoryBudget.on(cpu, 4 << 30))


def timed(work: Callable[[], Value], repeats: int = 3) -> tuple[Value, float]:
    seconds = []
    for _ in range(repeats):
        start = time.process_time()
        value = work()
        seconds.append(time.process_time() - start)
    return value, min(seconds)


def first_steps(evaluator: MapEvaluator, ends: Tensor, steps: int) -> Tensor:
    """The default solver, stopped after so many steps on its first grid or, past those, on its second."""
    lines, first = polylines(ends), min(steps, geodesics.COARSE_STEPS)
    nodes = at_constant_speed(lines, EVERY_PAIR, measure(evaluator, lines, EVERY_PAIR), geodesics.FIRST_SEGMENTS + 1)
    relaxed = relax(evaluator, nodes, nodes.new_full((PAIRS,), FIRST_DAMPING), geodesics.TOLERANCE, first)
    smooth, nodes = geodesics.halved(evaluator, relaxed.nodes)
    if steps > first:
        relaxed = relax(evaluator, nodes, relaxed.damping.clamp_max(FIRST_DAMPING), geodesics.TOLERANCE, steps - first)
        smooth = geodesics.halved(evaluator, relaxed.nodes)[0]
    return splines(relaxed.nodes, smooth)(EVERY_PAIR, uniform(PAIRS, CHORDS + 1))


def compare(latents: int, activation: type[nn.Module]) -> str:
    decoder, codes = train(latents, activation)
    ends = codes[: 2 * PAIRS].reshape(PAIRS, 2, latents).double()
    exact, evaluator, times = copy.deepcopy(decoder).double(), captured(decoder, ends[0, :1]), uniform(1, CHORDS + 1)

    def lengths(points: Tensor) -> Tensor:
        return exact(points.double()).diff(dim=1).norm(dim=2).sum(1)

    (curves, success), peer_seconds = timed(lambda: Peer(decoder).connecting_geodesic(*ends.float().unbind(1)))
    peer = lengths(curves(times[0].float()).detach())

    reached = "not on the first two grids"
    for steps in range(1, 2 * geodesics.COARSE_STEPS + 1):
        if lengths(first_steps(evaluator, ends, steps)).mean() <= peer.mean():
            seconds = timed(lambda steps=steps: first_steps(evaluator, ends, steps))[1]
            # Ours also gives the straight line's length, which the peer does not, and starts from that.
            share = timed(lambda: measure(evaluator, polylines(ends), EVERY_PAIR))[1] / seconds
            reached = f"{seconds:.2f} s, {steps} steps: {peer_seconds / seconds:.1f}x ({share:.0%} on the line)"
            break

    lines = polylines(ends)
    paths, seconds = timed(lambda: geodesics.shortest_paths(evaluator, ends, measure(evaluator, lines, EVERY_PAIR)), 1)
    ours = lengths(torch.cat([path.curve(EVERY_PAIR[:1], times) for path in paths]))
    cells = [
        f"{latents} latents, {activation.__name__}",
        f"{lengths(lines(EVERY_PAIR, times.expand(PAIRS, -1))).mean():.4f}",
        f"{peer.mean():.4f} in {peer_seconds:.2f} s, {'converged' if success else 'not converged'}",
        reached,
        f"{ours.mean():.4f} in {seconds:.1f} s",
        f"{int((ours < peer).sum())}",
        f"{sum(path.converged for path in paths)}",
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    torch.set_num_threads(1)
    # The peer calls parts of torch that are deprecated.
    warnings.simplefilter("ignore", UserWarning)
    print(f"Mean lengths over {PAIRS} pairs. torch {torch.__version__}, {platform.machine()}, one thread.\n")
    print("| decoder | straight | stochman | ours, to reach that | ours, at defaults | shorter | converged |")
    print("| --- " * 7 + "|")
    for latents, activation in DECODERS:
        print(compare(latents, activation), flush=True)


if __name__ == "__main__":
    main()
