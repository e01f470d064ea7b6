"""Damped Gauss-Newton on the discrete energy E = Σ ‖y_(k+1) - y_k‖², y_k = f(x_k), of paths with fixed ends.

Half the gradient at a node is g_k = J_kᵀ b_k, with the bend b_k = 2 y_k - y_(k-1) - y_(k+1). The Gauss-Newton matrix H
has 2 J_kᵀJ_k on its diagonal and -J_kᵀJ_(k+1) beside it. What it leaves out of the Hessian, b_k · f''(x_k), is all
that holds a path back along latents that the decoder nearly ignores. So that term is learnt from successive
Jacobians, by symmetric rank-one updates, and used whenever it predicted the last step better.

On a ReLU's crease the gradient jumps, and does not vanish on either side even for the shortest path. What vanishes is
a mixture of the two sides. So where a node has just crossed, the least mixture with its earlier Jacobians is used.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from stretchmap_core.riemann.evaluator import MapEvaluator
from stretchmap_core.riemann.tridiagonal import solve_tridiagonal

# Damping adds this multiple of a flat metric of the same mean size, so that a damped step is smooth along the path.
FIRST_DAMPING = 0.03
# Enough to solve with a singular metric, and above the square of float32's rounding.
_LEAST_DAMPING = 1e-11
_DAMPING_AFTER_FAILURE = 1e-4
_TRIES = 8
# Earlier Jacobians count as those of a crease's other side while a node is within this share of a segment of them.
_NEAR_A_CREASE = 0.25
# A step has met a kink if it gains less than this share of the energy, and far less than the residual promised.
_LEAST_GAIN, _SHARE_OF_PROMISE = 1e-6, 1e-2


@dataclass(frozen=True)
class Relaxed:
    """The paths after relaxation, with one row for each."""

    nodes: Tensor
    """[paths, N + 1, d]"""
    residuals: Tensor
    """√(gᵀH⁻¹g / E) at these nodes; NaN where the Jacobian is not finite."""
    iterations: Tensor
    damping: Tensor
    chord_lengths: Tensor


def relax(evaluator: MapEvaluator, nodes: Tensor, damping: Tensor, aim: float, most_steps: int) -> Relaxed:
    """Move the inner nodes until the residual is under `aim`, no step gains, or `most_steps` are taken."""
    per_path = bytes_per_path(evaluator.input_dim, evaluator.output_dim, nodes.shape[1] - 1)
    size = max(1, evaluator.budget.most_bytes // per_path)
    groups = zip(nodes.split(size), damping.split(size), strict=True)
    parts = [_Relaxation(evaluator, *group).run(aim, most_steps) for group in groups]
    return Relaxed(*(torch.cat(each) for each in zip(*parts, strict=True)))


def bytes_per_path(inputs: int, outputs: int, segments: int) -> int:
    """Three sets of Jacobians, some copies of the values, and the blocks of the system while it is solved."""
    return 8 * segments * (3 * outputs * inputs + 4 * outputs + 16 * inputs**2)


def energy(evaluator: MapEvaluator, values: Tensor) -> Tensor:
    """E of each path, from the [paths, N + 1, m] values at its nodes."""
    return evaluator.squares(values[:, :-1], values[:, 1:]).sum(1)


@dataclass(frozen=True)
class _System:
    """The block-tridiagonal Gauss-Newton equations of a batch of paths."""

    diagonal: Tensor
    upper: Tensor
    gradient: Tensor

    def step(self, rows: Tensor, damping: Tensor | float, second: Tensor | float = 0.0) -> Tensor:
        diagonal = self.diagonal[rows]
        size = diagonal.diagonal(dim1=2, dim2=3).mean((1, 2)).clamp_min(torch.finfo(torch.float64).tiny ** 0.5) / 2
        flat = (damping * size)[:, None, None, None] * torch.eye(diagonal.shape[-1], dtype=torch.float64)
        return solve_tridiagonal(diagonal + 2 * flat + second, self.upper[rows] - flat, -self.gradient[rows])

    def predicted_gain(self, rows: Tensor, step: Tensor) -> Tensor:
        quadratic = _dot(step, self.diagonal[rows] @ step) + 2 * _dot(step[:, :-1], self.upper[rows] @ step[:, 1:])
        return -2 * _dot(step, self.gradient[rows]) - quadratic


class _Relaxation:
    """The state of a batch of paths while they are relaxed. `_second` is the learnt part of the Hessian."""

    def __init__(self, evaluator: MapEvaluator, nodes: Tensor, damping: Tensor) -> None:
        count, inner, d = nodes[:, 1:-1].shape
        self._evaluator, self._nodes, self._damping = evaluator, nodes.clone(), damping.clone()
        self._values = evaluator.values(nodes)
        self._second, self._last_step = nodes.new_zeros(count, inner, d, d), nodes.new_zeros(count, inner, d, 1)
        self._drift = nodes.new_zeros(count, inner, 1, 1)
        self._uses_second, self._stalled = torch.zeros(2, count, dtype=torch.bool)

    def run(self, aim: float, most_steps: int) -> tuple[Tensor, ...]:
        active, previous = torch.arange(len(self._nodes)), None
        residuals, iterations = self._nodes.new_empty(len(active)), torch.zeros_like(active)
        for taken in range(most_steps + 1):
            values = self._values[active]
            *blocks, jacobians, bends = self._evaluator.equations(self._nodes[active], values)
            system, rows = _System(*blocks), torch.arange(len(active))
            if previous is not None:
                change = ((jacobians - previous).mT @ bends).cpu()
                self._learn(active, change)
                if self._evaluator.has_creases:
                    share = self._share_of_other_side(active, system, change)
                    system = replace(system, gradient=system.gradient - share * change)
                    jacobians = jacobians.lerp(previous, share.to(previous.device))
            decrement = _dot(system.step(rows, _LEAST_DAMPING), system.gradient).abs()
            residuals[active] = (decrement / energy(self._evaluator, values)).where(decrement != 0, 0).sqrt()
            rows = rows[(residuals[active] > aim) & ~self._stalled[active]]
            if taken == most_steps or not len(rows := self._advance(system, active, rows, decrement)):
                break
            active, previous = active[rows], jacobians[rows]
            iterations[active] += 1
        chords = self._evaluator.squares(self._values[:, :-1], self._values[:, 1:]).sqrt()
        return self._nodes, residuals, iterations, self._damping, chords.sum(1)

    def _learn(self, paths: Tensor, change: Tensor) -> None:
        step = self._last_step[paths]
        miss = change - self._second[paths] @ step
        along = miss.mT @ step
        is_stable = along.abs() > 1e-2 * miss.norm(dim=2, keepdim=True) * step.norm(dim=2, keepdim=True)
        self._second[paths] += (miss * miss.mT / along).where(is_stable, 0)

    def _share_of_other_side(self, paths: Tensor, system: _System, change: Tensor) -> Tensor:
        """For each node, the weight of its earlier Jacobians that makes its gradient least: [paths, N - 1, 1, 1]."""
        step, chords = self._last_step[paths], self._nodes[paths, :-1] - self._nodes[paths, 1:]
        moved, chord = ((each.mT @ system.diagonal @ each).sqrt() for each in (step, chords[:, 1:, :, None]))
        drift, scaled = self._drift[paths] + moved, torch.linalg.solve_ex(system.diagonal, change)[0]
        share: Tensor = (scaled.mT @ system.gradient / (scaled.mT @ change)).nan_to_num(0).clamp(0, 1)
        share = share.where(drift <= _NEAR_A_CREASE * chord, 0)
        self._drift[paths] = drift * share
        return share

    def _advance(self, system: _System, active: Tensor, rows: Tensor, promised: Tensor) -> Tensor:
        """Try steps, with more damping after each failure. Returns the rows that moved."""
        moved = torch.zeros(len(active), dtype=torch.bool)
        for _ in range(_TRIES):
            if not len(rows):
                break
            paths = active[rows]
            second, uses_second, damping = self._second[paths], self._uses_second[paths], self._damping[paths]
            step = system.step(rows, damping, second * uses_second[:, None, None, None]).nan_to_num(0, 0, 0)
            nodes, values = self._nodes[paths], self._values[paths]
            before = energy(self._evaluator, values)
            nodes[:, 1:-1] += step[..., 0]
            values[:, 1:-1] = self._evaluator.values(nodes[:, 1:-1])
            gain = before - energy(self._evaluator, values)
            plain = system.predicted_gain(rows, step)
            learnt = plain - _dot(step, second @ step)
            ratio, gained = gain / learnt.where(uses_second, plain), gain > 0
            self._uses_second[paths] = ((learnt - gain).abs() < 0.5 * (plain - gain).abs()) & (gained | ~uses_second)
            eased = damping * torch.where(ratio > 0.75, 0.2, torch.where(ratio < 0.25, 3.0, 1.0))
            raised = (8 * damping).clamp_min(_DAMPING_AFTER_FAILURE)
            self._damping[paths] = eased.where(gained, raised).clamp_min(_LEAST_DAMPING)
            kept = paths[gained]
            self._nodes[kept], self._values[kept], self._last_step[kept] = nodes[gained], values[gained], step[gained]
            self._stalled[kept] = (gain < (_LEAST_GAIN * before).minimum(_SHARE_OF_PROMISE * promised[rows]))[gained]
            moved[rows[gained]] = True
            rows = rows[~gained]
        return moved.nonzero()[:, 0]


def _dot(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum((1, 2, 3))
