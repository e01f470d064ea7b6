"""The pullback metric on a grid over a plane of the input space, for pictures."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch

from stretchmap_core.kernels.methods import Method
from stretchmap_core.riemann.evaluator import MapEvaluator
from stretchmap_core.riemann.input_space import InputSpace
from stretchmap_core.riemann.neighbours import distances_to_nearest
from stretchmap_core.spec.arrays import Floats
from stretchmap_core.spec.errors import StretchmapError

_MARGIN, _NEAR = 0.08, 0.05
# A box is widened until its sides are no more unequal than this.
_MOST_ELONGATION = 4
# About a third of a second of one core, and the most that a picture is worth.
_USUAL_FLOPS, _MOST_FLOPS = 1e10, 2e11
_COARSEST, _FINEST = 15, 45


@dataclass(frozen=True)
class View:
    """A plane to draw: the points origin + (a, b) @ axes, for orthonormal [2, d] axes."""

    origin: Floats
    axes: Floats
    labels: tuple[str, str]

    @classmethod
    def whole(cls, name: str) -> "View":
        """Of a tensor `name` with two values."""
        return cls(np.zeros(2), np.eye(2), (f"{name}[0]", f"{name}[1]"))

    @classmethod
    def widest(cls, points: Floats, name: str) -> "View":
        """Along the two directions in which the [n, d] points spread most, unless there are only two."""
        if (d := points.shape[1]) <= 2:
            return cls.whole(name) if d == 2 else cls(np.zeros(1), np.eye(2, 1), (name, ""))
        centred = np.concatenate([points - points.mean(0), np.zeros((2, d))])
        labels = f"{name}, first principal axis", "second principal axis"
        return cls(points.mean(0), np.linalg.svd(centred, full_matrices=False).Vh[:2], labels)

    def project(self, points: Floats) -> Floats:
        """[..., d] -> [..., 2]"""
        return (points - self.origin) @ self.axes.T


@dataclass(frozen=True)
class MetricField:
    """The metric G, restricted to a plane, at each cell of a grid."""

    across: Floats
    up: Floats
    """The grid's coordinates along the plane's two axes."""
    metrics: Floats
    """[up, across, 2, 2], NaN where the Jacobian is not finite."""
    floor: float
    """The noise floor as a share of s_1."""

    def near(self, points: Floats) -> "MetricField":
        """The field with NaN in the cells that are far from all the [n, 2] points."""
        cells = torch.from_numpy(np.stack(np.meshgrid(self.across, self.up), -1))
        reach = _NEAR * max(np.ptp(self.across), np.ptp(self.up))
        is_near = (distances_to_nearest(cells, torch.from_numpy(points)) <= reach).numpy()
        return replace(self, metrics=np.where(is_near[..., None, None], self.metrics, np.nan))

    @np.errstate(all="ignore")
    def eigen(self) -> tuple[Floats, Floats]:
        """The eigenvalues, ascending and NaN where G is not finite, and the eigenvectors as columns."""
        finite = np.asarray(np.isfinite(self.metrics).all((2, 3)))
        values, vectors = np.linalg.eigh(np.where(finite[..., None, None], self.metrics, 0))
        return np.where(finite[..., None], values, np.nan), vectors

    @np.errstate(all="ignore")
    def log_volume(self) -> Floats:
        """½ ln det G, NaN where G is singular."""
        values = self.eigen()[0]
        return np.where(values[..., 0] > max(self.floor**2, 1e-15) * values[..., 1], np.log(values).sum(-1) / 2, np.nan)

    @np.errstate(all="ignore")
    def flattening_loss(self, alpha: float) -> Floats:
        """Return ‖G - α I‖²_F at each cell."""
        losses: Floats = ((self.metrics - alpha * np.eye(2)) ** 2).sum((2, 3))
        return losses


def box_around(points: Floats, margin: float = _MARGIN) -> Floats:
    """Return the low and the high corner, as [2, 2], of a box around [..., 2] points. NaN is ignored."""
    low, high = (each(points.reshape(-1, 2), axis=0) for each in (np.nanmin, np.nanmax))
    sides = np.maximum(high - low, (high - low).max() / _MOST_ELONGATION or 1.0) * (1 + 2 * margin)
    return np.stack([(low + high - sides) / 2, (low + high + sides) / 2])


def metric_field(evaluator: MapEvaluator, view: View, box: Floats, resolution: int) -> MetricField:
    """Compute the metric on a grid over the part `box` of the view."""
    origin, axes = view.origin, view.axes
    across, up = np.linspace(box[0], box[1], resolution).T
    points = torch.from_numpy(origin + np.stack(np.meshgrid(across, up), -1).reshape(-1, 2) @ axes)
    d, m, metrics = evaluator.input_dim, evaluator.output_dim, []
    for chunk in points.split(evaluator.budget.tile(8 * d * m)):
        jacobians = evaluator.jacobians(chunk)
        within = jacobians @ torch.from_numpy(axes.T).to(jacobians.device)
        metrics.append((within.mT @ within).cpu())
    floor = max(d, m) * torch.finfo(evaluator.dtype).eps
    return MetricField(across, up, torch.cat(metrics).reshape(resolution, resolution, 2, 2).numpy(), floor)


def field_on(space: InputSpace, view: View, box: Floats) -> MetricField | None:
    """Compute the `metric_field` for a picture, on as fine a grid as is quick.

    It is None if even a coarse grid would take long, or if the model fails somewhere on it.
    """
    flops = Method().flops(space.loaded.map.first.branch)
    if flops * _COARSEST**2 > _MOST_FLOPS:
        return None
    resolution = int(np.clip(math.sqrt(_USUAL_FLOPS / flops), _COARSEST, _FINEST))
    try:
        return metric_field(space.evaluator, view, box, resolution)
    except StretchmapError:
        return None
