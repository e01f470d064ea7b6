"""Exact spectra at several tensors of a map, from one forward pass of tangents."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from stretchmap_core.graph.branch import Branch
from stretchmap_core.graph.cost import Cost
from stretchmap_core.graph.failures import is_beyond_torch
from stretchmap_core.graph.program import example
from stretchmap_core.kernels.devices import MemoryBudget
from stretchmap_core.kernels.kernel import Spectra
from stretchmap_core.kernels.kinks.repair import Repair
from stretchmap_core.kernels.linear.kernel import Exact


@dataclass(frozen=True, kw_only=True)
class SpectraAtLayers(Spectra):
    """The spectra at the last output, with those at the others."""

    earlier: Sequence[Spectra]


class OnePass:
    """The kernel of a depth profile, which pushes d tangents through the map once and reads them at each layer."""

    thread_safe = True

    def __init__(
        self, joint: Branch, each: Sequence[Branch], budget: MemoryBudget, device: torch.device, points: int = 0
    ) -> None:
        """`joint` has several outputs, and `each` holds the map to each one. `points` is as for `Exact`."""
        self._together, self._apart = Exact(joint, budget, device, points), list[Exact]()
        self._each, self._budget, self._device = each, budget, device
        self._repairs = [Repair(branch, budget) for branch in each]
        self.tile = min(self._together.tile, budget.tile(self.bytes_per_point(joint)))

    @staticmethod
    def bytes_per_point(joint: Branch) -> int:
        cost, sizes = Cost.of(joint), [example(node).numel() for node in joint.function.outputs]
        tangents = cost.direction_bytes + sum(sizes) * joint.dtype.itemsize + 8 * max(sizes)
        return cost.point_bytes + joint.input_dim * tangents

    def __call__(self, arguments: list[Tensor], indices: Tensor) -> SpectraAtLayers:
        found = self._spectra(arguments, indices)
        *earlier, last = (
            repair.spectra(each, arguments, indices) for repair, each in zip(self._repairs, found, strict=True)
        )
        return SpectraAtLayers(last.outputs, last.values, last.at, last.extras, offsets=last.offsets, earlier=earlier)

    def _spectra(self, arguments: list[Tensor], indices: Tensor) -> list[Spectra]:
        if not self._apart:
            try:
                return self._together.each_output(arguments)
            except RuntimeError as error:
                # A few operators have a derivative in reverse mode only.
                if not is_beyond_torch(error):
                    raise
            self._apart = [Exact(branch, self._budget, self._device) for branch in self._each]
        return [kernel(arguments, indices) for kernel in self._apart]
