"""Parallel transport along a path, with first derivatives only, so that it also holds across a ReLU's crease.

A vector is turned by the smallest rotation between the tangent spaces of the image at successive points. On a smooth
map that is exact to the second order in the step.
"""

from functools import reduce

import torch
from torch import Tensor

from stretchmap_core.kernels import batched
from stretchmap_core.riemann.curves import uniform
from stretchmap_core.riemann.evaluator import MapEvaluator
from stretchmap_core.riemann.shooting import Shot, rotations

_STEPS = (128, 512, 2048)
_AIM = 1e-3


def transported(evaluator: MapEvaluator, shot: Shot, vector: Tensor) -> tuple[Tensor, float]:
    """The [d] vector at the geodesic's end, and its relative error: how far half as many steps miss it."""
    for steps in _STEPS:
        fine, coarse = (_carry(evaluator, shot.at(uniform(1, each + 1)[0]), vector) for each in (steps, steps // 2))
        sizes = (evaluator.jacobians(shot.states[-1, 0], wide=True).cpu() @ torch.stack([fine - coarse, fine], 1)).norm(
            dim=0
        )
        if (error := float(sizes[0] / sizes[1]) if sizes[0] != 0 else 0.0) <= _AIM:
            break
    return fine, error


def _carry(evaluator: MapEvaluator, points: Tensor, vector: Tensor) -> Tensor:
    at_once = max(1, evaluator.budget.tile(32 * evaluator.input_dim * evaluator.output_dim))
    for start in range(0, len(points) - 1, at_once):
        piece = points[start : start + at_once + 1]
        bases, factors = batched.qr(evaluator.jacobians(piece, wide=True))
        turns = rotations(evaluator, (piece[:-1], bases[:-1]), (piece[1:], bases[1:])).cpu()
        image = reduce(lambda carried, turn: turn @ carried, turns, factors[0].cpu() @ vector)
        vector = torch.linalg.solve_triangular(factors[-1].cpu(), image[:, None], upper=True)[:, 0]
    return vector
