"""Corrects the routes of a neighbour graph towards the lengths of exact paths.

In more than two or three dimensions the points are far apart, so a route through them zigzags, and is a third too long.
The chord between two outputs is too short. Where the truth lies between those is learnt from some exact paths, by
least squares, from these two and from the straight line's length by the metric at its ends and by the mean metric.
"""

from itertools import combinations_with_replacement

import torch
from torch import Tensor

from stretchmap_core.riemann.evaluator import MapEvaluator
from stretchmap_core.riemann.flattening import metric_factors

# Fewer exact paths than this for each term would fit their noise.
_PATHS_PER_TERM = 4
_RIDGE = 1e-4


class Estimator:
    """Estimates distances between the [n, d] `points`, whose `outputs` are sketched. At first it corrects nothing."""

    def __init__(self, evaluator: MapEvaluator, points: Tensor, outputs: Tensor) -> None:
        self._points, self._outputs = points - points.mean(0), outputs
        factors = metric_factors(evaluator, points).nan_to_num(0, 0, 0)
        self._metrics = factors.mT @ factors
        self._typical_chord = float(outputs.var(0).sum().sqrt()) or 1.0
        self._weights: Tensor | None = None

    def learn(self, pairs: Tensor, routes: Tensor, exact: Tensor) -> None:
        """From the [k] lengths of the routes and of the exact paths between [k, 2] positions."""
        terms, _ = self._terms(pairs[:, 0], pairs[:, 1], routes)
        wanted = (exact / routes).log()
        known = wanted.isfinite() & terms.isfinite().all(1)
        if known.sum() >= _PATHS_PER_TERM * terms.shape[1]:
            terms, wanted = terms[known], wanted[known]
            ridge = _RIDGE * len(terms) * torch.eye(terms.shape[1], dtype=terms.dtype)
            self._weights = torch.linalg.solve(terms.T @ terms + ridge, terms.T @ wanted)

    def __call__(self, first: Tensor, second: Tensor, routes: Tensor) -> Tensor:
        """The distances between the points at two lists of positions, which broadcast to the shape of `routes`."""
        if self._weights is None:
            return routes
        terms, chords = self._terms(first, second, routes)
        estimates = routes * (terms @ self._weights).nan_to_num(0, 0, 0).exp()
        # A route is a real path, and no path is shorter than its chord.
        return estimates.maximum(chords).minimum(routes)

    def _terms(self, first: Tensor, second: Tensor, routes: Tensor) -> tuple[Tensor, Tensor]:
        steps = self._points[second] - self._points[first]
        if routes.ndim == 1:
            chords = (self._outputs[second] - self._outputs[first]).norm(dim=-1)
        else:
            chords = torch.cdist(self._outputs[first[:, 0]], self._outputs[second[0]])
        here, there, mean = (
            (torch.einsum("...i,...ij->...j", steps, metric) * steps).sum(-1)
            for metric in (self._metrics[first], self._metrics[second], self._metrics.mean(0))
        )
        lengths = chords, (here * there) ** 0.25, mean.sqrt()
        logs = [(each / routes).log() for each in lengths]
        logs += [a * b for a, b in combinations_with_replacement(logs, 2)]
        return torch.stack([*logs, chords / self._typical_chord, torch.ones_like(chords)], -1), chords
