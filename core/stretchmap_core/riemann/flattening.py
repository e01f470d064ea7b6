"""Fits coordinates in which a metric is nearly flat. The metric is computed once, and the map is not run in the fit."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from stretchmap_core.kernels import batched
from stretchmap_core.riemann.coordinates import Coordinates, Learnable
from stretchmap_core.riemann.evaluator import MapEvaluator
from stretchmap_core.riemann.neighbours import nearest

MOST_INPUTS, FEWEST_POINTS = 64, 20
_MOST_POINTS = 16_000
_HELD_OUT = 0.25
_NEIGHBOURS = 10
_BATCH, _LEARNING_RATE = 256, 3e-2
# About ten seconds of one core.
_MOST_FLOPS = 5e11
# An axis along which the metric is smaller than this, beside the largest, is not squeezed any further.
_LEAST_SHARE = 1e-6


@dataclass(frozen=True)
class Flattening:
    """The new coordinates, and the metric's [points, d, d] factors in the old and the new ones at unseen points."""

    coordinates: Coordinates
    fitted: int
    held_out: Tensor
    """The positions of those points."""
    before: Tensor
    after: Tensor


def flatten(
    evaluator: MapEvaluator, points: Tensor, steps: int, seed: int, progress: Callable[[int], None] = lambda _: None
) -> Flattening | None:
    """Fit to most of the finite [n, d] points, and judge on the rest. None if too few have a finite, non-zero metric.

    Lengths in the new coordinates are those of the output, on average.
    """
    generator, d = torch.Generator().manual_seed(seed), evaluator.input_dim
    most = int(np.clip(_MOST_FLOPS / evaluator.jacobian_flops, 256, _MOST_POINTS))
    rows = torch.randperm(len(points), generator=generator)[:most]
    rows, factors = _usable(rows, metric_factors(evaluator, points[rows]))
    if len(rows) < FEWEST_POINTS:
        return None
    unseen = int(_HELD_OUT * len(rows))
    seen = points[rows[unseen:]]
    # Straight lines run between the points, and a fit to the points alone would learn them by heart.
    between = _between(seen, most - len(rows), generator)
    between, more = _usable(between, metric_factors(evaluator, between))
    places, known = torch.cat([seen, between]), torch.cat([factors[unseen:], more])
    coordinates = _fit(places, known, steps, generator, progress)
    scale = (coordinates.factors(seen, factors[unseen:]).square().sum((1, 2)).mean() / d).sqrt()
    coordinates = replace(coordinates, scale=scale)
    held_out, order = rows[:unseen].sort()
    before = factors[:unseen][order]
    return Flattening(coordinates, len(seen), held_out, before, coordinates.factors(points[held_out], before))


def relative_loss(factors: Tensor) -> Tensor:
    """E ‖G - α* I‖² / (d α*²) for G = RᵀR, from [points, d, d] factors R."""
    metrics = factors.mT @ factors
    loss: Tensor = (metrics / metrics.diagonal(0, 1, 2).mean()).square().sum(2).mean() - 1
    return loss


def metric_factors(evaluator: MapEvaluator, points: Tensor) -> Tensor:
    """The [n, min(m, d), d] factors R of G = RᵀR at the [n, d] points."""
    d, pieces = (
        evaluator.input_dim,
        points.split(evaluator.budget.tile(24 * evaluator.input_dim * evaluator.output_dim)),
    )
    found = [batched.qr(evaluator.jacobians(each))[1].cpu() for each in pieces if len(each)]
    return torch.cat(found) if found else points.new_empty(0, d, d)


def _usable(rows: Tensor, factors: Tensor) -> tuple[Tensor, Tensor]:
    sizes = factors.square().sum((1, 2))
    kept = sizes.isfinite() & (sizes > 0)
    return rows[kept], factors[kept]


def _between(points: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """Places around the points, each moved part of the way towards, or away from, two of its neighbours."""
    near = nearest(points, min(_NEIGHBOURS, len(points) - 1))
    rows = torch.randint(len(points), (count,), generator=generator)
    others = points[near[rows[:, None], torch.randint(near.shape[1], (count, 2), generator=generator)]]
    shares = 2 * torch.rand(count, 2, 1, generator=generator, dtype=torch.float64) - 1
    return points[rows] + (shares * (others - points[rows, None])).sum(1)


def _fit(
    points: Tensor, factors: Tensor, steps: int, generator: torch.Generator, progress: Callable[[int], None]
) -> Coordinates:
    # The blocks start from the best linear map, scaled so that the points spread by about 1 along their widest axes.
    middle, d = points.mean(0), points.shape[1]
    first = _root((factors.mT @ factors).mean(0))
    first = first / (((points - middle) @ first).std(0).max().item() or 1)
    x, factors = ((points - middle) @ first).float(), factors @ first.inverse().T
    factors = (factors / factors.square().mean().sqrt()).float()
    learnable, identity = Learnable(d, generator), torch.eye(d, dtype=torch.float32)
    adam = _Adam(list(learnable.parameters()))
    with torch.enable_grad():
        for step in range(steps):
            batch = torch.randint(len(x), (_BATCH,), generator=generator)
            inner = Coordinates(identity[0] * 0, identity, list(learnable.blocks()), identity[0, 0])
            loss = relative_loss(inner.factors(x[batch], factors[batch]))
            # A short rise, and then a steady fall to 0.
            adam.step(loss, _LEARNING_RATE * min(20 * (step + 1) / steps, 1 - step / steps))
            progress(step + 1)
    return Coordinates(middle, first, list(learnable.blocks()), identity[0, 0]).double()


def _root(symmetric: Tensor) -> Tensor:
    values, vectors = torch.linalg.eigh(symmetric)
    values = values.clamp_min(_LEAST_SHARE * values[-1]) if values[-1] > 0 else torch.ones_like(values)
    root: Tensor = vectors * values.sqrt() @ vectors.T
    return root


class _Adam:
    """Adam on gradients of unit length, so that one extreme point cannot throw the fit.

    torch's own optimisers import its compiler, which takes longer than a small fit does.
    """

    def __init__(self, parameters: list[Tensor]) -> None:
        self._parameters, self._count = parameters, 0
        self._mean, self._square = torch.zeros(2, sum(each.numel() for each in parameters), dtype=torch.float32)

    def step(self, loss: Tensor, rate: float) -> None:
        gradient = torch.cat([each.flatten() for each in torch.autograd.grad(loss, self._parameters)])
        if not (gradient := gradient / gradient.norm()).isfinite().all():
            return
        self._count += 1
        self._mean.lerp_(gradient, 0.1)
        self._square.lerp_(gradient.square(), 0.01)
        move = self._mean / (1 - 0.9**self._count) / ((self._square / (1 - 0.99**self._count)).sqrt() + 1e-8)
        for each, own in zip(self._parameters, move.split([each.numel() for each in self._parameters]), strict=True):
            each.detach().sub_(own.view_as(each), alpha=rate)
