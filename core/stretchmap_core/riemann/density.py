"""Keeps paths where the data is, by making the way longer wherever the data is thin.

The paths are then shortest in G + α e(x)² I, where α is G's mean size and e is how far the log of the data's density
lies under its usual least value. Among the data e is 0, so a path there is an ordinary geodesic.
"""

import numpy as np
import torch
from torch import Tensor

from stretchmap_core.riemann.evaluator import Equations, MapEvaluator
from stretchmap_core.riemann.neighbours import reach_of

_MOST_CENTRES = 2000
_SCALE_POINTS = 128
_BLOCK_ELEMENTS = 1 << 18
# This share of the points themselves count as inside.
_INSIDE = 0.95


class Thinness:
    """e(x) for some [n, d] points, from a sum of Gaussian kernels whose width follows the gaps between them."""

    def __init__(self, points: Tensor, seed: int) -> None:
        distinct = points.unique(dim=0)
        chosen = distinct[np.random.default_rng(seed).permutation(len(distinct))[:_MOST_CENTRES]]
        self._middle, self._width = chosen.mean(0), reach_of(chosen) / 2
        self._centres = (chosen - self._middle) / self._width
        # Each point is judged by the others, as a new one would be.
        others = self._exponents(self._centres).fill_diagonal_(-torch.inf)
        self._least = float(others.logsumexp(1).quantile(1 - _INSIDE))

    def __call__(self, x: Tensor) -> Tensor:
        """[..., d] -> [...]"""
        logs = torch.cat([self._exponents(each).logsumexp(1) for each in self._blocks(x)])
        return (self._least - logs).clamp_min(0).reshape(x.shape[:-1])

    def gradient(self, x: Tensor) -> Tensor:
        """[..., d] -> [..., d], where e is above 0."""
        away = torch.cat([each - self._exponents(each).softmax(1) @ self._centres for each in self._blocks(x)])
        return away.reshape(x.shape) / self._width

    def _blocks(self, x: Tensor) -> tuple[Tensor, ...]:
        rows = (x.reshape(-1, x.shape[-1]) - self._middle) / self._width
        return torch.split(rows, max(1, _BLOCK_ELEMENTS // len(self._centres)))

    def _exponents(self, rows: Tensor) -> Tensor:
        halves = -(rows.square().sum(1, keepdim=True) + self._centres.square().sum(1)) / 2
        return torch.addmm(halves, rows, self._centres.T)


class OnData(MapEvaluator):
    """The same map, measured with the penalty. Its values have x and √α e(x) after the map's own."""

    def __init__(self, plain: MapEvaluator, points: Tensor, seed: int) -> None:
        """`points` [n, d] are finite, and not all the same."""
        vars(self).update(vars(plain))
        self._thinness = Thinness(points, seed)
        sizes = plain.jacobians(points[:: -(-len(points) // _SCALE_POINTS)]).square().sum((1, 2)) / self.input_dim
        self._scale = float(sizes[sizes.isfinite()].mean().sqrt())

    def values(self, x: Tensor) -> Tensor:
        return torch.cat([super().values(x), x, self._scale * self._thinness(x)[..., None]], -1)

    def squares(self, a: Tensor, b: Tensor) -> Tensor:
        m = self.output_dim
        weights = (a[..., -1].square() + b[..., -1].square()) / 2
        return super().squares(a[..., :m], b[..., :m]) + weights * (b - a)[..., m:-1].square().sum(-1)

    def equations(self, nodes: Tensor, values: Tensor) -> Equations:
        plain, costs, steps = (
            super().equations(nodes, values[..., : self.output_dim]),
            values[..., -1:],
            nodes.diff(dim=1),
        )
        weights, squares = (costs[:, 1:].square() + costs[:, :-1].square()) / 2, steps.square().sum(2, keepdim=True)
        inner, around = costs[:, 1:-1], (squares[:, 1:] + squares[:, :-1]) / 2
        slopes = self._scale * self._thinness.gradient(nodes[:, 1:-1]) * (inner > 0)
        identity = torch.eye(self.input_dim, dtype=torch.float64)
        stiffness = (weights[:, 1:] + weights[:, :-1])[..., None] * identity
        return plain._replace(
            diagonal=plain.diagonal + stiffness + (around * slopes)[..., None] * slopes[..., None, :],
            upper=plain.upper - weights[:, 1:-1, :, None] * identity,
            gradient=plain.gradient + (around * inner * slopes - (weights * steps).diff(dim=1))[..., None],
        )
