"""Paths from one centre to many points, in which the centre and the paths are improved in turns.

A path's energy is its squared length over its number of segments. So the centre with the least total energy is the
mean, and the paths need only be nudged after each of its steps, not found again.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from stretchmap_core.riemann.curves import uniform
from stretchmap_core.riemann.evaluator import MapEvaluator
from stretchmap_core.riemann.geodesics import TOLERANCE, halved
from stretchmap_core.riemann.relaxation import FIRST_DAMPING, relax

GRIDS = (8, 16, 32)
ROUNDS = 12
_AIM, _STEPS_PER_ROUND = 1e-3, 3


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
        times, share = uniform(1, self.nodes.shape[1])[0, :, None], 1.0
        least = self._relax(2 * _STEPS_PER_ROUND)
        for _ in range(ROUNDS):
            step, self.residual = self._step(least)
            if not self.residual > _AIM:
                return
            before = self.nodes
            self.nodes = before + share * (1 - times) * step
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
        """The mean of the paths' first velocities, and its length over theirs."""
        # On the way out to the first node and back, the centre is an inner node, and has its equation.
        there_and_back = self.nodes[:, [1, 0, 1]]
        equations = self._evaluator.equations(there_and_back, self._evaluator.values(there_and_back))
        metric, gradient = equations.diagonal.mean((0, 1)) / 2, equations.gradient.mean((0, 1))[:, 0] / 2
        step = (
            -(self.nodes.shape[1] - 1) * torch.linalg.pinv(metric.nan_to_num(0, 0, 0), 1e-12, hermitian=True) @ gradient
        )
        return step, float(step @ metric @ step / variance) ** 0.5 if variance else 0.0
