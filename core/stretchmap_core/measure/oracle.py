"""A slow and plain second opinion on outputs and Jacobians, for the checks.

It runs in float64, one point at a time, without `torch.func`, so it shares few possible faults with the kernels.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from stretchmap_core.graph.branch import Branch
from stretchmap_core.graph.program import Instead, Program
from stretchmap_core.graph.saturation import FIRST_ORDER
from stretchmap_core.graph.sharing import SharedConstants
from stretchmap_core.kernels.kinks.finite import finite_slopes

_STEPS = (1e-6, 1e-8, 1e-4, 1e-10, 1e-3)


class Oracle:
    """Evaluates and differentiates one branch. Each method takes its function's arguments at one point, x first."""

    def __init__(
        self, branch: Branch, typical_size: float, generator: torch.Generator, shared: SharedConstants | None = None
    ) -> None:
        """`typical_size` is that of an entry of x. It sets how far entries near zero are moved."""
        self._function = branch.function.to(torch.device("cpu"), torch.float64, shared)
        self._typical_size, self._generator = typical_size, generator

    def output(self, arguments: Sequence[Tensor], instead: Instead | None = None) -> Tensor:
        return self._function(*_on_cpu_in_float64(arguments), instead=instead)[0].flatten()

    def _as_at(self, arguments: Sequence[Tensor]) -> Instead:
        """Keep what the graph detaches at its value for this point, so that differences see what autograd does."""
        if not (detached := self._function.graph.find_nodes(op="call_function", target=torch.ops.aten.detach.default)):
            return {}
        values = Program.between(self._function.inputs, detached)(*_on_cpu_in_float64(arguments))
        return {node: lambda _, value=value: value for node, value in zip(detached, values, strict=True)}

    def pull_back(self, arguments: Sequence[Tensor], cotangents: Tensor) -> Tensor:
        """Return the rows uᵀJ as [k, d] for the [k, m] cotangents u, by reverse-mode autograd."""
        rows = self._pulled_back(arguments, cotangents, FIRST_ORDER)
        if rows.isfinite().all():
            return rows
        return self._pulled_back(arguments, cotangents, finite_slopes(self._function))

    def _pulled_back(self, arguments: Sequence[Tensor], cotangents: Tensor, instead: Instead) -> Tensor:
        x, *held = _on_cpu_in_float64(arguments)
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            y = self._function(x, *held, instead=instead)[0].flatten()
            rows = [torch.autograd.grad(y, x, u, retain_graph=True, materialize_grads=True)[0] for u in cotangents]
        return torch.stack(rows).reshape(len(cotangents), -1)

    def neighbours(self, arguments: Sequence[Tensor], distance: float, pairs: int = 2) -> Iterator[list[Tensor]]:
        """Points on both sides of this one, each entry moved by about `distance` of its size."""
        x, *held = _on_cpu_in_float64(arguments)
        for _ in range(pairs):
            move = distance * self._direction(x)
            yield [x + move, *held]
            yield [x - move, *held]

    def slope_error(
        self, arguments: Sequence[Tensor], cotangent: Tensor, gradient: Tensor, enough: float, is_limit: bool = False
    ) -> float | None:
        """The relative gap between `gradient`, which claims to be uᵀJ, and central differences through the point.

        Steps are tried until one gives a gap under `enough`. None where rounding would drown it, or the map has no
        value on a side. For a limit, the inner half of each step is left out: two formulas meet there, and their
        float32 constants (π, say) make a small jump.
        """
        x, *held = _on_cpu_in_float64(arguments)
        # It is the zeros of a point that make it need a limit, so they get their full weight.
        direction = self._direction(x, 1.0 if is_limit else 0.1)
        slope, typical = gradient @ direction.flatten(), (gradient * direction.flatten()).norm()
        errors, fixed = list[float](), self._as_at(arguments)
        for step in _STEPS:
            above, below = (self.output([x + side * step * direction, *held], fixed) for side in (1, -1))
            rise = above - below
            if is_limit:
                inner = [self.output([x + side * step * direction, *held], fixed) for side in (0.5, -0.5)]
                rise = 2 * (rise - inner[0] + inner[1])
            difference = cotangent @ rise / (2 * step)
            size = torch.maximum(typical, difference.abs())
            rounding = 10 * torch.finfo(torch.float64).eps * (cotangent.abs() @ above.abs()) / step
            if size == 0:  # Between the steps of a staircase.
                return 0.0
            if rounding < enough * size < torch.inf:
                errors.append(float((difference - slope).abs() / size))
                if errors[-1] <= enough:
                    break
        return min(errors, default=None)

    def _direction(self, x: Tensor, least: float = 0.1) -> Tensor:
        noise = torch.randn(x.shape, generator=self._generator, dtype=torch.float64)
        return noise * (x.abs() + least * self._typical_size)


def _on_cpu_in_float64(arguments: Sequence[Tensor]) -> list[Tensor]:
    return [each.to("cpu", torch.float64 if each.is_floating_point() else each.dtype) for each in arguments]
