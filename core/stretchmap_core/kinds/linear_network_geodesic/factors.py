"""The layers behind end-to-end matrices. Factors are [..., N, d, d], first layer first: X = W_N ··· W_1."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate, pairwise

import numpy as np

from stretchmap_core.kinds.linear_network_geodesic.curves import quadrature
from stretchmap_core.kinds.linear_network_geodesic.geodesic import Geodesic
from stretchmap_core.kinds.linear_network_geodesic.roots import Frames, halves, log_ratios, stiffness
from stretchmap_core.kinds.linear_network_geodesic.starts import cayley
from stretchmap_core.spec.arrays import Floats

_STEPS = 160


def product(factors: Floats | Sequence[Floats]) -> Floats:
    """Of an array of factors, or of a list of layers of any widths."""
    layers = np.moveaxis(factors, -3, 0) if isinstance(factors, np.ndarray) else factors
    return reduce(lambda below, layer: layer @ below, layers)


def imbalance(layers: Floats | Sequence[Floats]) -> float:
    """max over p of ‖W_(p+1)ᵀ W_(p+1) - W_p W_pᵀ‖ over the larger norm of the two terms, for one network's layers."""
    scale = max(np.abs(each).max() for each in layers) or 1.0
    terms = ((upper.T @ upper, lower @ lower.T) for lower, upper in pairwise(each / scale for each in layers))
    norm = np.linalg.norm
    return max((float(norm(a - b)) / max(float(norm(a)), float(norm(b)), 1e-300) for a, b in terms), default=0.0)


def weight_distance(first: Sequence[Floats], last: Sequence[Floats]) -> float | None:
    """The Euclidean distance between all the weights of two networks, or None if their shapes differ."""
    if [each.shape for each in first] != [each.shape for each in last]:
        return None
    return float(np.linalg.norm([np.linalg.norm(b - a) for a, b in zip(first, last, strict=True)]))


@dataclass(frozen=True)
class Lift:
    """A path of end-to-end matrices as a path of the layers that multiply to them."""

    factors: Floats
    """[times, N, d, d]"""
    durations: Floats
    """How long each of the small steps lasts that the lift was made in."""
    distances: Floats
    """How far all weights together move in each of those steps."""


def lift(path: Geodesic, times: Floats, like: Floats | None = None) -> Lift:
    """The balanced factors along a path that move least. They travel exactly the path's length.

    With the root W = O P, balanced factors are W_p = R_p P R_(p-1)ᵀ for R_0 = I, R_N = O and any orthogonal R_p
    between. Those are carried along the path by the midpoint rule. If the factors `like` are balanced and multiply to
    the start, the lift starts at them.
    """
    if path.depth == 1:
        distances = np.linalg.norm(np.diff(path.matrices(times), axis=0), axis=(1, 2))
        return Lift(path.matrices(times)[:, None], np.diff(times), distances)
    # The solver's own nodes crowd wherever the path turns sharply.
    grid = reduce(_filled, [np.linspace(0, 1, _STEPS + 1), quadrature(path.curve.knots)[0]], times)
    identity, durations = np.eye(len(path.curve.start)), np.diff(grid)
    frames, halfway = path.curve.frames(grid), path.curve.frames(grid[:-1] + durations / 2)
    velocities = halfway.inside(path.curve.at(grid[:-1] + durations / 2)[1])
    polars, stretches = frames.polar, Frames(frames.right, frames.values, frames.right).power(1)

    inner = np.broadcast_to(identity, (path.depth - 1, *identity.shape))
    if like is not None:
        inner = np.array(list(accumulate(Frames.of(like[:-1]).polar, lambda below, polar: polar @ below)))

    def factors_at(index: int) -> Floats:
        rotations = np.concatenate([identity[None], inner, polars[index][None]])
        factors: Floats = rotations[1:] @ stretches[index] @ rotations[:-1].mT
        return factors

    current = factors_at(0)
    kept, moved = [current], []
    for index, duration in enumerate(durations):
        spins, right = _spins(halfway.values[index], velocities[index], path.depth), halfway.right[index]
        inner = inner @ cayley(duration * right @ spins @ right.T)
        previous, current = current, factors_at(index + 1)
        moved.append(np.linalg.norm(current - previous))
        if grid[index + 1] in times:
            kept.append(current)
    return Lift(np.array(kept), durations, np.array(moved))


def _filled(times: Floats, more: Floats) -> Floats:
    """The union, without steps so short that they would measure only rounding."""
    return np.union1d(times, more[np.abs(more[:, None] - times).min(1) > 1e-7])


def _spins(values: Floats, velocity: Floats, depth: int) -> Floats:
    """R_pᵀ Ṙ_p for p = 1..N-1 in the basis V, from the root's singular values and Uᵀ Ẇ V.

    The least motion gives layer p a share of entry ij in proportion to λ_i^(N-p) λ_j^(p-1), and the skew part of a
    layer's motion is (λ_i + λ_j) / 2 times the difference between the spins above and below it.
    """
    ratios = log_ratios(values)
    exponents = np.arange(depth - 1, -1, -1)[:, None, None] * ratios
    shares = np.exp(exponents - exponents.max(0))
    stretch, turn = halves(velocity)
    root = np.sqrt(stiffness(ratios, depth))
    motions = shares / np.linalg.norm(shares, axis=0) * (root * stretch + turn / root)
    return np.cumsum(2 * halves(motions[:-1])[1] / (values[:, None] + values), axis=0)
