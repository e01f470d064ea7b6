"""The slopes of layer normalisation and of softmax, which mix the entries of each row.

Tangents are [directions, points, ..., n], and what they are multiplied with is [1, points, ..., n]. No row has gaps.
"""

from collections.abc import Iterator

from stretchmap_core.kernels.compiled.compiler import compiled
from stretchmap_core.kernels.compiled.language import Array, Index, Total, indices, lanes


def _rows(out: Array) -> Iterator[tuple[Index, ...]]:
    # A point's own values are used for all its directions while they are in the cache.
    return ((k, p, *rest) for p, k, *rest in indices([out.shape[1], out.shape[0], *out.shape[2:-1]]))


@compiled
def normalise(tangents: Array, normal: Array, scale: Array, before: Array, after: Array, out: Array) -> None:
    """With t = before · tangents: after · scale · (t - mean t - normal · mean(t · normal)).

    `scale` has one entry for each row, and `before` and `after` are [1, 1, n].
    """
    size = out.shape[-1]
    for row in _rows(out):
        total, along = Total(size), Total(size)
        for j in lanes(size):
            total.add(t := tangents[*row, j] * before[0, 0, j])
            along.add(t * normal[*row, j])
        mean, share, factor = total.value * (1 / size), along.value * (1 / size), scale[*row, 0]
        for j in lanes(size):
            t = tangents[*row, j] * before[0, 0, j]
            out[*row, j] = (t - mean - share * normal[*row, j]) * factor * after[0, 0, j]


@compiled
def soften(tangents: Array, shares: Array, top: Array, out: Array) -> None:
    """With t = tangents - tangents[top]: shares · (t - Σ shares · t). `top` has one position for each row."""
    size = out.shape[-1]
    for row in _rows(out):
        total, highest = Total(size), tangents[*row, top[*row, 0]]
        for j in lanes(size):
            total.add(shares[*row, j] * (tangents[*row, j] - highest))
        mean = total.value
        for j in lanes(size):
            out[*row, j] = shares[*row, j] * (tangents[*row, j] - highest - mean)
