"""Compares the batched Jacobians with float64 autograd, and float64 autograd with central differences.

The first comparison finds faults in our kernels, and the second an operator whose derivative is wrong.
"""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress

import torch
from torch import Tensor

from stretchmap_core.graph.branch import Branch
from stretchmap_core.measure.collector import CheckedPoint
from stretchmap_core.measure.discrepancies import (
    MOST_ALLOWED,
    ROUNDING_IN_EPS,
    Discrepancy,
    outcome,
    refuse_failures,
    relative,
    skipped,
    spread,
)
from stretchmap_core.measure.oracle import Oracle
from stretchmap_core.spec.errors import Notice
from stretchmap_core.spec.results import Check

_TOLERANCE = {torch.float64: 1e-9, torch.float32: 1e-3}
_DIFFERENCE_TOLERANCE = 1e-4
# A limit is taken a little beside its point, and differences through such a point lose digits.
_LIMIT_TOLERANCE = 1e-2
# So does autograd beside a point such as 0 in (exp x - 1) / x, and differently in each mode.
_BESIDE_TOLERANCE = 1e-4


class DerivativeCheck:
    """The check of the Jacobians, with one float64 `Oracle` for each branch. Its warnings are left in `notices`."""

    def __init__(self, oracles: Mapping[Branch, Oracle], dtype: torch.dtype) -> None:
        self._oracles, self._dtype, self._tolerance = oracles, dtype, _TOLERANCE[dtype]
        self._differences: list[Discrepancy] = []
        self._unstable: dict[int, float] = {}
        self._prepared: dict[int, Tensor] = {}
        self.notices: list[Notice] = []

    def __call__(self, checked_points: Sequence[CheckedPoint]) -> Check:
        """Return the check's outcome on these points, or raise `check_failed` if a Jacobian is wrong.

        A spare point stands in for each one at which rounding could explain any error.
        """
        wanted = [point for point in checked_points if not point.is_spare]
        last_of_branch = {point.branch: point.index for point in wanted}
        discrepancies: list[Discrepancy] = []
        for point in sorted(checked_points, key=lambda each: each.is_spare):
            if point.is_spare and sum(each.passes for each in discrepancies) >= len(wanted):
                break
            discrepancies.append(
                self._discrepancy(point, with_differences=point.index == last_of_branch.get(point.branch))
            )
        refuse_failures(
            self._differences,
            "autograd differs from central differences",
            "An operator of the model has a wrong derivative, or the map is too rough to have a useful one.",
        )
        refuse_failures(
            discrepancies,
            "the batched Jacobian differs from float64 autograd's",
            'float32 may be too coarse for this model: try "precision": "float64".'
            if self._dtype == torch.float32
            else "Export the model in another format, and please report this.",
        )
        second = (
            f"and that with central differences (error {max(each.error for each in self._differences):.1g})"
            if self._differences
            else "but the map is too flat there for central differences"
        )
        compared = f"The batched Jacobians were compared with float64 autograd on one point at a time, {second}."
        return outcome(discrepancies, compared) or self._undecided(len(discrepancies))

    def prepare(self, point: CheckedPoint) -> None:
        """Do the slow part of a point's check ahead. It draws no random numbers, so points may take it in any order."""
        # The check itself meets the same error again, and knows what to make of it.
        with suppress(RuntimeError):
            self._prepared[point.index] = self._exact(point)

    def _exact(self, point: CheckedPoint) -> Tensor:
        return self._oracles[point.branch].pull_back(_where_taken(point), point.cotangents)

    def _discrepancy(self, point: CheckedPoint, with_differences: bool) -> Discrepancy:
        """Measure how far the kernel's Jacobian is from the oracle's at one point, and what rounding explains."""
        oracle, arguments = self._oracles[point.branch], _where_taken(point)
        exact = self._prepared[point.index] if point.index in self._prepared else self._exact(point)
        # A limit of zero has no size to measure an error by, and a Jacobian that is not finite gives no reference.
        if not exact.isfinite().all() or (point.offset is not None and not point.pulled_back.any()):
            return Discrepancy(point.index, math.inf, math.inf)
        if point.offset is not None and not point.is_kink:
            self._through(point, point.arguments, point.pulled_back[0], is_limit=True)
        elif with_differences:
            self._at_or_beside(point, exact[0])
        limits = torch.finfo(self._dtype)
        # Under this size the Jacobian has lost digits to underflow, which has a warning of its own.
        error = relative(point.pulled_back, exact, limits.tiny / limits.eps)
        tolerance = self._tolerance if point.offset is None else max(self._tolerance, _BESIDE_TOLERANCE)
        if error <= tolerance:
            return Discrepancy(point.index, error, tolerance)
        neighbours = oracle.neighbours(arguments, ROUNDING_IN_EPS * limits.eps)
        nearby = [oracle.pull_back(each, point.cotangents) for each in neighbours]
        explained = tolerance + spread(exact, nearby)
        if error <= explained and (point.offset is None and not point.is_kink):
            self._note_unstable(point.index, error)
        if MOST_ALLOWED < error <= explained:
            # Rounding has thrown a switch. A neighbour may be on the same side of it, or a direction unaffected.
            others = [(point.pulled_back, each) for each in nearby] + list(zip(point.pulled_back, exact, strict=True))
            error = min(relative(ours, theirs) for ours, theirs in others)
        return Discrepancy(point.index, error, explained)

    def _at_or_beside(self, point: CheckedPoint, gradient: Tensor) -> None:
        """Compare `gradient` with central differences through the point or, if it is on or near a kink, beside it."""
        oracle, cotangent = self._oracles[point.branch], point.cotangents[0]
        error = (
            None if point.is_kink else oracle.slope_error(point.arguments, cotangent, gradient, _DIFFERENCE_TOLERANCE)
        )
        if error is not None and error <= _DIFFERENCE_TOLERANCE:
            self._differences.append(Discrepancy(point.index, error, _DIFFERENCE_TOLERANCE))
            return
        if error is not None:
            self._note_unstable(point.index, error)
        beside = next(oracle.neighbours(point.arguments, 1e-4))
        self._through(point, beside, oracle.pull_back(beside, cotangent[None])[0], is_limit=False)

    def _through(self, point: CheckedPoint, arguments: Sequence[Tensor], gradient: Tensor, is_limit: bool) -> None:
        error = self._oracles[point.branch].slope_error(
            arguments, point.cotangents[0], gradient, _DIFFERENCE_TOLERANCE, is_limit
        )
        if error is not None:
            tolerance = _LIMIT_TOLERANCE if is_limit else _DIFFERENCE_TOLERANCE
            self._differences.append(Discrepancy(point.index, error, tolerance))

    def _note_unstable(self, index: int, error: float) -> None:
        self._unstable[index] = max(error, self._unstable.get(index, 0))
        (first, change), *others = self._unstable.items()
        message = (
            f"At point {first} the Jacobian changes by {change:.1%} within rounding error of the input, as it does "
            "at a ReLU or max-pool switch, where terms cancel, or in a very sensitive network. "
            + "".join(f"At point {other} it changes by {amount:.1%}. " for other, amount in others)
            + "Only a few points are checked. Values at single points can differ by that much between formats and "
            'machines. "precision": "float64" narrows this.'
        )
        self.notices = [Notice("unstable_derivative", message)]

    def _undecided(self, count: int) -> Check:
        wider = ' Try "precision": "float64".' if self._dtype == torch.float32 else ""
        message = (
            f"The Jacobians could not be verified. At each point tried ({count}), float64 autograd has no value to "
            f"compare with, or rounding alone could explain an error over {MOST_ALLOWED}.{wider}"
        )
        self.notices.append(Notice("check_skipped", message))
        return skipped(message)


def _where_taken(point: CheckedPoint) -> list[Tensor]:
    x, *held = point.arguments
    return point.arguments if point.offset is None else [x.double() + point.offset, *held]
