"""How distances between a map's values are measured. Values are [..., m], and steps are in the Jacobian's rows."""

import math

import torch
from torch import Tensor

from stretchmap_core.outputs import gaussian
from stretchmap_core.outputs.fisher import compute
from stretchmap_core.spec.metric import Metric


class Ruler:
    """For values in Euclidean coordinates, which all metrics but the gaussian one have."""

    is_curved = False

    def squares(self, a: Tensor, b: Tensor) -> Tensor:
        """[...]: the squared chords. They fall short of the distances only at the third order."""
        return (b - a).square().sum(-1)

    def towards(self, here: Tensor, there: Tensor) -> Tensor:
        """[..., m]: the step from `here` that shortens the chord most: minus half the gradient of `squares`."""
        return there - here

    def carried(self, vectors: Tensor, here: Tensor, there: Tensor) -> Tensor:
        """Move [..., m, k] vectors in parallel, from one value to a nearby one."""
        return vectors

    def curvature(self, basis: Tensor) -> Tensor:
        """[...]: what the values' own space adds to the scalar curvature, along an orthonormal [..., m, d] basis."""
        return basis.new_zeros(basis.shape[:-2])


class GaussianRuler(Ruler):
    """For values (μ, ln σ) in turns. Each pair lies in a hyperbolic plane of curvature -1/2."""

    is_curved = True

    def squares(self, a: Tensor, b: Tensor) -> Tensor:
        across, growth = _shift(a, b), (b - a)[..., 1::2]
        return (across.square() + 8 * (growth / 2).sinh().square()).sum(-1)

    def towards(self, here: Tensor, there: Tensor) -> Tensor:
        ends = (gaussian.Normals(each[..., 0::2], each[..., 1::2]) for each in (here, there))
        return torch.stack(gaussian.towards(compute, *ends), -1).flatten(-2)

    def carried(self, vectors: Tensor, here: Tensor, there: Tensor) -> Tensor:
        angle = (_shift(here, there) / math.sqrt(2))[..., None].to(vectors.device)
        a, b, cos, sin = vectors[..., 0::2, :], vectors[..., 1::2, :], angle.cos(), angle.sin()
        return torch.stack([a * cos + b * sin, b * cos - a * sin], -2).flatten(-3, -2)

    def curvature(self, basis: Tensor) -> Tensor:
        a, b = basis[..., 0::2, :], basis[..., 1::2, :]
        return ((a * b).sum(-1).square() - a.square().sum(-1) * b.square().sum(-1)).sum(-1)


def _shift(a: Tensor, b: Tensor) -> Tensor:
    """The change of each mean, over the geometric mean of its two spreads."""
    return (b - a)[..., 0::2] * (-(a + b)[..., 1::2] / 2).exp()


def ruler_for(metric: Metric) -> Ruler:
    return GaussianRuler() if metric.type == "gaussian" else Ruler()
