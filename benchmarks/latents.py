"""`distances`, `frechet_mean` and `flatten` on trained decoders, as whole calls of `analyze` at the default options.

    python -m benchmarks.latents

The 5,000 points are the codes of the digits, repeated with a little noise. The peer of `distances` is our own exact
search, timed on 32 points and scaled to all pairs. Its error is measured here again, on those 496 pairs.
"""

import time

import numpy as np
import torch

import stretchmap
from benchmarks.decoders import DECODERS, train

POINTS, EXACT = 5000, 32


def timed(*arguments, **options):
    start = time.perf_counter()
    analysis = stretchmap.analyze(*arguments, **options)
    return analysis, time.perf_counter() - start


def row(latents, activation):
    decoder, codes = train(latents, activation)
    points = codes.repeat(3, 1)[:POINTS] + 0.15 * codes.std(0) * torch.randn(POINTS, latents)
    exact, exact_seconds = timed(decoder, points[:EXACT], "distances")
    graph, graph_seconds = timed(decoder, points, "distances")
    pairs = np.triu_indices(EXACT, 1)
    errors = np.abs(graph.arrays["distances"]["matrix"][pairs] / exact.arrays["distances"]["matrix"][pairs] - 1)
    gain = exact_seconds * POINTS * (POINTS - 1) / (EXACT * (EXACT - 1)) / graph_seconds
    mean, mean_seconds = timed(decoder, codes, "frechet_mean")
    flat, flat_seconds = timed(decoder, codes, "flatten")
    return [
        f"{latents} latents, {activation.__name__}",
        f"{graph_seconds:.0f} s: {gain:,.0f}x",
        f"{graph.result.graph_error.median:.1%}, {np.median(errors):.1%}",
        f"{mean_seconds:.0f} s, {'converged' if mean.result.converged else 'not converged'}",
        f"{flat.result.before.relative_loss:.3g} to {flat.result.after.relative_loss:.3g} in {flat_seconds:.0f} s",
    ]


def main():
    print("| decoder | distances | median error: reported, measured | mean | relative loss by flatten |")
    print("| --- " * 5 + "|")
    for each in DECODERS:
        print(f"| {' | '.join(row(*each))} |", flush=True)


if __name__ == "__main__":
    main()
