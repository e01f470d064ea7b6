"""Paths from one centre to many points, in which the centre and the paths are improved in turns.

A path's energy is its squared length over its number of segments. So the centre with the least total energy is the
mean, and the paths need only be nudged after each of its steps, not found again.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from stretchmap_core.riemann.evaluator import MapEvaluator
from stretchmap_core.riemann.geodesics import TOLERANCE, halved
from stretchmap_core.riemann.relaxation import FIRST_DAMPING, bytes_per_path, relax
from stretchmap_core.riemann.tridiagonal import solve_tridiagonal

GRIDS = (8, 16, 32)
ROUNDS = 12
_AIM, _STEPS_PER_ROUND, _DAMPING, _LEAST_SHARE = 2e-3, 3, 1e-4, 0.02


class Star:
    """`nodes` [n, N + 1, d] all start at the centre. `residual` is the length of its next step, over the paths' own."""

    def __init__(self, evaluator: MapEvaluator, nodes: Tensor) -> None:
        self._evaluator, self.nodes, self.residual = evaluator, nodes, torch.inf
        self._damping = nodes.new_full((len(nodes),), FIRST_DAMPING)

    def settle(self, most_segments: int, on_round: Callable[[], None]) -> None:
        """Find the centre on the grid that the nodes have, and then on finer ones."""
        while True:
            self._settle_on_this_grid(on_round)
            if self.nodes.shape[1] > most_segments:
                return
            self.nodes = halved(self._evaluator, self.nodes)[1]

    def _settle_on_this_grid(self, on_round: Callable[[], None]) -> None:
        least, share = self._relax(2 * _STEPS_PER_ROUND), 1.0
        for _ in range(ROUNDS):
            step, self.residual = self._step(least)
            if not self.residual > _AIM or share < _LEAST_SHARE:
                return
            before = self.nodes
            self.nodes = before + share * step
            if (found := self._relax(_STEPS_PER_ROUND)) < least:
                least, share = found, min(1.0, 2 * share)
            else:
                # Where the curvature is negative, a whole step overshoots.
                self.nodes, share = before, share / 3
            on_round()
        self.residual = self._step(least)[1]

    def _relax(self, steps: int) -> float:
        """Improve the paths, and return their mean squared length."""
        relaxed = relax(self._evaluator, self.nodes, self._damping.clamp_max(FIRST_DAMPING), TOLERANCE / 3, steps)
        self.nodes, self._damping = relaxed.nodes, relaxed.damping
        return float(relaxed.chord_lengths.square().mean())

    def _step(self, variance: float) -> tuple[Tensor, float]:
        """How far each node should move. The centre goes by the mean of the paths' first velocities.

        The second value is the length of that over the paths' own.
        """
        evaluator, segments = self._evaluator, self.nodes.shape[1] - 1
        size = max(
            1, evaluator.budget.most_bytes // bytes_per_path(evaluator.input_dim, evaluator.output_dim, segments)
        )
        metrics, gradients, responses = map(torch.cat, zip(*map(self._at_centre, self.nodes.split(size)), strict=True))
        metric = metrics.mean(0)
        step = -segments * torch.linalg.pinv(metric, 1e-12, hermitian=True) @ gradients.mean(0)
        return responses @ step, float(step @ metric @ step / variance) ** 0.5 if variance else 0.0

    def _at_centre(self, nodes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For each path: the [d, d] metric and the [d] gradient of its energy at the centre, and as [N + 1, d, d] how
        its nodes must follow the centre to stay in their valley.
        """
        # On the way in from the first node and out again, the centre is an inner node, and has its equation.
        mirrored = torch.cat([nodes[:, 1:2], nodes], 1)
        diagonal, upper, gradient, *_ = self._evaluator.equations(mirrored, self._evaluator.values(mirrored))
        identity = torch.eye(nodes.shape[2], dtype=nodes.dtype).expand_as(diagonal[:, :1])
        flat = _DAMPING * diagonal.diagonal(dim1=2, dim2=3).mean((1, 2))[:, None, None, None] * identity
        pull = torch.cat([-upper[:, :1].mT, torch.zeros_like(upper[:, 1:])], 1)
        inner = solve_tridiagonal(diagonal[:, 1:] + 2 * flat, upper[:, 1:] - flat, pull).nan_to_num(0, 0, 0)
        # What the inner nodes have still to gain counts too, or the centre would wait for every path to settle.
        total = gradient[:, 0] / 2 + (inner.mT @ gradient[:, 1:]).sum(1)
        responses = torch.cat([identity, inner, 0 * identity], 1)
        return diagonal[:, 0].nan_to_num(0, 0, 0) / 2, total[..., 0].nan_to_num(0, 0, 0), responses
