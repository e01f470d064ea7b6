"""Verifies a result on a few of its own points.

There are three checks: that two runs agree, that our output is that of the model's own runtime, and that the Jacobians
are right. One that fails raises an error, since a wrong number is worse than none.
"""

from collections.abc import Sequence
from concurrent.futures import Executor, Future
from functools import partial
from typing import Self

import torch
from torch import Tensor

from stretchmap_core.graph.cost import Cost
from stretchmap_core.graph.failures import cause_of, is_beyond_torch
from stretchmap_core.graph.sharing import SharedConstants
from stretchmap_core.maps.reference import ReferenceOutput
from stretchmap_core.measure.collector import CheckedPoint
from stretchmap_core.measure.derivative_check import DerivativeCheck
from stretchmap_core.measure.discrepancies import (
    ELSEWHERE,
    MOST_ALLOWED,
    ROUNDING_IN_EPS,
    Discrepancy,
    outcome,
    refuse_failures,
    relative,
    skipped,
    spread,
)
from stretchmap_core.measure.loading import MapWithPoints
from stretchmap_core.measure.oracle import Oracle
from stretchmap_core.measure.tiles import side_by_side
from stretchmap_core.models.model import ReferenceUnavailableError
from stretchmap_core.spec.errors import Notice, StretchmapError
from stretchmap_core.spec.results import Check, Checks

# By the coarsest type on either side of the comparison.
_FORWARD_TOLERANCE = {torch.float64: 1e-7, torch.float32: 1e-4, torch.float16: 2e-2}
_COARSE_TOLERANCE = 1e-1
# The flops of one pass.
_WORTH_A_THREAD = 1e8


class Verifier:
    """Runs the three checks on the points that a `Collector` set aside.

    A check that cannot be made is skipped, and `notices` then holds a warning that says why.
    """

    def __init__(
        self, loaded: MapWithPoints, checked_points: Sequence[CheckedPoint], generator: torch.Generator
    ) -> None:
        self._loaded, self._with_spares = loaded, checked_points
        self._checked_points = [point for point in checked_points if not point.is_spare]
        entries = torch.cat([point.arguments[0].flatten().abs() for point in checked_points] or [torch.ones(1)])
        entries = entries[(entries > 0) & entries.isfinite()]
        size = float(entries.median()) if len(entries) else 1.0
        shared = SharedConstants() if loaded.map.selection.padding else None
        self._oracles = {
            each: Oracle(each, size, generator, shared) for each in dict.fromkeys(p.branch for p in checked_points)
        }
        self._derivative_check = DerivativeCheck(self._oracles, loaded.map.dtype)
        self._begun: Future[Check] | None = None
        self.has_points = bool(self._checked_points)
        self.notices: list[Notice] = []

    def begun(self, beside: Executor) -> Self:
        """Start the derivative check in another thread. It is the slow one, and needs nothing but its own points."""
        if self._checked_points:
            self._begun = beside.submit(self._derivative_check, self._with_spares)
        return self

    def checks(self) -> Checks:
        """Run all three checks and return their outcomes.

        Raise `check_failed` or `nondeterministic_model` if one fails.
        """
        if not self._checked_points:
            nothing = self._skipped("A shard was not checked, as none of its points has a finite output and Jacobian.")
            return Checks(forward=nothing, derivative=nothing, deterministic=nothing)
        self._prepare()
        try:
            answers = [self._ask(point) for point in self._checked_points]
            again, why_not = self._ask(self._checked_points[0]), ""
        except ReferenceUnavailableError as error:
            answers, again, why_not = [], None, str(error).rstrip(".")
        # First, since a model that changes between runs would fail the others for a misleading reason.
        deterministic = self._deterministic(answers[0] if answers else None, again)
        forward = self._forward(answers, why_not)
        return Checks(forward=forward, derivative=self._derivative(), deterministic=deterministic)

    def derivative_checks(self) -> Checks:
        """Check only the Jacobians, for a variant of the map such as one with scaled weights.

        No runtime knows a variant's outputs. The checks on the map itself vouch for its graph.
        """
        self._prepare()
        derivative = self._derivative() if self._checked_points else ELSEWHERE
        return Checks(forward=ELSEWHERE, derivative=derivative, deterministic=ELSEWHERE)

    def _prepare(self) -> None:
        """float64 operators use several cores badly, so on a large map the points' own work is done side by side."""
        points = [] if self._begun else self._checked_points
        if points and Cost.of(points[0].branch).flops > _WORTH_A_THREAD:
            side_by_side([partial(self._derivative_check.prepare, point) for point in points])

    def _ask(self, point: CheckedPoint) -> ReferenceOutput:
        return self._loaded.reference.ask(self._loaded.read(point.index, point.index + 1))

    def _evaluate(self, point: CheckedPoint) -> Tensor:
        return self._loaded.map.evaluate(self._loaded.read(point.index, point.index + 1))

    def _deterministic(self, first: ReferenceOutput | None, second: ReferenceOutput | None) -> Check:
        """Check that our graph, and the runtime whose two answers are given, each give the same output twice."""
        point, loaded = self._checked_points[0], self._loaded
        runs = {"our graph": [self._evaluate(point) for _ in range(2)]}
        if first and second and loaded.reference.repeatable:
            runs[loaded.reference.runtime] = [first.expected, second.expected]
        # Sums may be taken in any order, on a GPU and in LAPACK, and a float64 analysis may have a float32 runtime.
        is_double = all(one.dtype == torch.float64 for one, _ in runs.values())
        tolerance = ROUNDING_IN_EPS * torch.finfo(torch.float64 if is_double else torch.float32).eps
        errors = {name: relative(one.nan_to_num(), two.nan_to_num()) for name, (one, two) in runs.items()}
        if (worst := max(errors.values())) > tolerance:
            raise StretchmapError(
                "nondeterministic_model",
                f"Two runs on point {point.index} gave outputs that differ by {worst:.2g} of their size. The model "
                "draws random numbers or keeps state between calls. Export it in evaluation mode and without state.",
            )
        detail = f"Two runs gave the same output, on {' and on '.join(runs)}."
        return Check(status="passed", error=worst, tolerance=tolerance, points=1, detail=detail)

    def _forward(self, answers: Sequence[ReferenceOutput], why_not: str) -> Check:
        """Compare our outputs with the runtime's `answers`. If there are none, `why_not` gives the reason."""
        loaded, discrepancies = self._loaded, []
        theirs = {*loaded.map.model.float_types, *(each.expected.dtype for each in answers)}
        coarsest = max({loaded.map.dtype, *theirs}, key=lambda each: torch.finfo(each).eps)
        tolerance = _FORWARD_TOLERANCE.get(coarsest, _COARSE_TOLERANCE)
        # One rounding that falls the other way moves a quantized value by a whole step.
        tolerance = _COARSE_TOLERANCE if "quantized" in loaded.map.notices else tolerance
        for point, answer in zip(self._checked_points, answers, strict=False):
            if not answer.expected.isfinite().all() and coarsest != loaded.map.dtype:
                why_not = f"its output overflows {coarsest}".replace("torch.", "")
                continue
            ours = point.output if answer.ours is None else answer.ours
            ours = self._evaluate(point) if ours is None else ours
            error, allowed = relative(ours, answer.expected), tolerance
            if error > allowed:
                oracle = self._oracles[point.branch]
                distance = min(ROUNDING_IN_EPS * torch.finfo(coarsest).eps, tolerance)
                nearby = map(oracle.output, oracle.neighbours(point.arguments, distance))
                allowed += spread(oracle.output(point.arguments), nearby)
            discrepancies.append(Discrepancy(point.index, error, allowed))
        runtime = loaded.reference.runtime
        refuse_failures(
            discrepancies,
            f"our output differs from that of {runtime}",
            "Stretchmap does not reproduce this model. Export it in another format, and please report this.",
        )
        compared = f"The tensor {loaded.reference.compared_tensor} was compared with that of {runtime}."
        if check := outcome(discrepancies, compared):
            return check
        why_not = f"rounding alone could explain an error over {MOST_ALLOWED}" if discrepancies else why_not
        return self._skipped(f"The outputs could not be compared with those of {runtime}: {why_not}.")

    def _derivative(self) -> Check:
        try:
            check = self._begun.result() if self._begun else self._derivative_check(self._with_spares)
        except RuntimeError as error:
            if not is_beyond_torch(error):
                raise
            return self._skipped(f"The Jacobians could not be compared with float64 autograd's: {cause_of(error)}.")
        self.notices += self._derivative_check.notices
        return check

    def _skipped(self, message: str) -> Check:
        self.notices.append(Notice("check_skipped", message))
        return skipped(message)
