"""Replaces autograd's Jacobians by their limits where they differ, and marks the points that have none."""

import threading
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from stretchmap_core.graph.branch import Branch
from stretchmap_core.kernels.autodiff import Autodiff
from stretchmap_core.kernels.devices import MemoryBudget
from stretchmap_core.kernels.kernel import Factored, Kernel, Linearisation, Spectra
from stretchmap_core.kernels.kinks.sides import Findings, Sides, in_float64

# Tiles run on several threads, and torch keeps the level of forward mode in a global.
_FORWARD_MODE = threading.Lock()


class Repair:
    """Corrects one map's Jacobians, given as spectra or as matrices."""

    def __init__(
        self, branch: Branch, budget: MemoryBudget, kernel_of: Callable[[Branch], Kernel] | None = None
    ) -> None:
        """`kernel_of` makes a kernel with finite slopes, of the method to be corrected. The default is exact."""
        self._branch, self._budget, self._kernel_of = branch, budget, kernel_of
        self._sides: Sides | None = None

    def spectra(self, found: Spectra, arguments: list[Tensor], indices: Tensor) -> Spectra:
        """Return `found` with the limits put in. If a point was in doubt, the extras also get the findings' `marks`."""
        findings = self._examine(arguments, found.outputs, found.values[:, 0], found.touched)
        if findings is None:
            return found
        if findings.repaired.any():
            found = self._with_limits(found, arguments, indices, findings)
        return replace(found, extras={**found.extras, **findings.marks()})

    def matrices(
        self, arguments: list[Tensor], outputs: Tensor, matrices: Tensor, touched: Tensor | None
    ) -> tuple[Tensor, Findings | None]:
        """The Jacobians [points, m, d] with the limits put in, and the findings if a point was in doubt."""
        # One sum settles the usual case.
        if (touched is None or not touched.any()) and matrices.sum().isfinite():
            return matrices, None
        findings = self._examine(arguments, outputs, matrices.abs().amax((1, 2)), touched)
        if findings is not None and findings.repaired.any():
            matrices = matrices.clone()
            for rows, beside in _beside(arguments, findings, self._exact.tile):
                matrices[rows] = (self._exact.jacobians(beside)[1] * findings.factor[rows, None, None]).to(matrices)
        return matrices, findings

    def _examine(
        self, arguments: list[Tensor], outputs: Tensor, sizes: Tensor, touched: Tensor | None
    ) -> Findings | None:
        """`sizes` holds a norm of each of autograd's Jacobians."""
        x = arguments[0]
        sizes = sizes.to(x.device)
        doubtful = ~sizes.isfinite() if touched is None else touched | ~sizes.isfinite()
        if not doubtful.any():
            return None
        rows = doubtful.nonzero().flatten()
        if not len(rows := rows[_is_finite(outputs[rows]) & _is_finite(x[rows])]):
            return None
        self._sides = self._sides or Sides(self._branch, self._budget, x.device)
        findings = Findings.nothing(x)
        findings.put(rows, self._sides.examine([each[rows] for each in arguments], sizes[rows]))
        return findings

    @cached_property
    def _exact(self) -> Autodiff:
        assert self._sides is not None
        return Autodiff(self._sides.wide, self._budget, finite=True)

    @cached_property
    def _kernel(self) -> Kernel:
        assert self._sides is not None
        return self._kernel_of(self._sides.wide) if self._kernel_of else self._exact

    def _with_limits(self, found: Spectra, arguments: list[Tensor], indices: Tensor, findings: Findings) -> Spectra:
        values, extras = found.values.clone(), {name: each.clone() for name, each in found.extras.items()}
        replacements: dict[int, tuple[Spectra, int]] = {}
        for rows, beside in _beside(arguments, findings, self._kernel.tile):
            with nullcontext() if self._kernel.thread_safe else _FORWARD_MODE:
                limits = self._kernel(beside, indices[rows.to(indices.device)])
            values[rows.to(values.device)] = limits.values * findings.factor[rows, None].to(values.device)
            for name, each in extras.items():
                each[rows.to(each.device)] = limits.extras[name].to(each)
            replacements |= {row: (limits, position) for position, row in enumerate(rows.tolist())}

        def at(row: int) -> Linearisation:
            if row not in replacements:
                return found.at(row)
            limits, position = replacements[row]
            return limits.at(position) if findings.factor[row] else _zero(self._branch)

        return replace(found, values=values, extras=extras, at=at, offsets=findings.offset)


class Repairing:
    """A kernel whose results are corrected."""

    def __init__(self, kernel: Kernel, repair: Repair) -> None:
        self._kernel, self._repair = kernel, repair
        self.tile, self.thread_safe = kernel.tile, kernel.thread_safe

    def __call__(self, arguments: list[Tensor], indices: Tensor) -> Spectra:
        return self._repair.spectra(self._kernel(arguments, indices), arguments, indices)


def _is_finite(batch: Tensor) -> Tensor:
    return batch.isfinite().flatten(1).all(1) if batch.ndim > 1 else batch.isfinite()


def _zero(branch: Branch) -> Factored:
    left = torch.eye(branch.output_dim, 1, dtype=torch.float64)
    right = torch.eye(1, branch.input_dim, dtype=torch.float64)
    return Factored(left.new_zeros(1, 1), left, right)


def _beside(arguments: list[Tensor], findings: Findings, at_once: int) -> Iterator[tuple[Tensor, list[Tensor]]]:
    """The rows to repair, a few at a time, with the float64 arguments at which their Jacobians are taken."""
    for rows in findings.repaired.nonzero().flatten().split(at_once):
        x, *held = in_float64([each[rows] for each in arguments])
        yield rows, [x + findings.offset[rows], *held]
