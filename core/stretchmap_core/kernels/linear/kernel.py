"""Exact Jacobians, as J = last @ middle @ first, of which only the middle is differentiated at each point."""

from collections.abc import Sequence

import torch
from torch import Tensor

from stretchmap_core.graph.branch import Branch
from stretchmap_core.graph.cost import Cost, weight_count
from stretchmap_core.graph.failures import is_beyond_torch
from stretchmap_core.kernels.devices import MemoryBudget
from stretchmap_core.kernels.kernel import Spectra, exact_spectra
from stretchmap_core.kernels.linear.ends import ends_of, plain_ends
from stretchmap_core.kernels.linear.passes import Walk, pull, push
from stretchmap_core.kernels.linear.plan import Plan

# On a CPU, a tile is as small as it can be for the caches' sake. But each step must outlast the interpreter's work
# between operators, and each product have enough rows to pay for reading its weights.
_FLOPS_PER_STEP = 1e8
_FLOPS_PER_WEIGHT = 8e3


class Exact:
    """The kernel that forms whole Jacobians, from whichever end of the map needs fewer directions."""

    thread_safe = True

    def __init__(
        self, branch: Branch, budget: MemoryBudget, device: torch.device, points: int = 0, reduces: bool = True
    ) -> None:
        """`points` is how many the whole job has. Loops are compiled only for a job that is long enough to gain.

        Without `reduces`, the ends are not multiplied out, so `cores` gives the Jacobians themselves.
        """
        has_layers = len(branch.function.outputs) > 1
        self._plan = plan = Plan(branch.function, device, points, branch.input_dim if has_layers else branch.rank)
        self._compiles = plan.context.compiles(branch.input_dim * branch.output_dim)
        like = torch.empty(0, dtype=branch.dtype, device=device)
        self._first, self._last = ends_of(plan, like, self._compiles) if reduces else plain_ends(plan, like)
        self._inputs = branch.input_dim
        self.forward_mode = self._first.size <= self._last.size or has_layers
        cost, directions = Cost.of(branch), self._entry_size
        fixed = cost.point_bytes + cost.matrix_bytes * self._first.size * self._last.size // (
            branch.input_dim * branch.output_dim
        )
        self._at_once = max(1, min(directions, (budget.most_bytes - fixed) // cost.direction_bytes))
        self.tile = budget.tile(fixed + self._at_once * cost.direction_bytes)
        if device.type == "cpu":
            worth = max(_FLOPS_PER_STEP * len(plan.steps), _FLOPS_PER_WEIGHT * weight_count(branch))
            self.tile = max(1, min(self.tile, int(worth / ((1 + directions) * cost.flops))))

    def __call__(self, arguments: list[Tensor], indices: Tensor) -> Spectra:
        return self.each_output(arguments)[-1]

    def each_output(self, arguments: list[Tensor]) -> list[Spectra]:
        """The spectra at each of the program's outputs. Where it has several, one pass of tangents gives them all."""
        outputs, cores, touched = self.cores(arguments)
        left, right = None if self._last.basis is None else self._last.basis.T, self._first.basis
        return [
            exact_spectra(y, core, min(self._inputs, y.shape[1]), left, right, touched, self._compiles)
            for y, core in zip(outputs, cores, strict=True)
        ]

    def cores(self, arguments: list[Tensor]) -> tuple[list[Tensor], list[Tensor], Tensor | None]:
        """For each output its values [points, m] and the middle of its Jacobians, and the points on a switch."""
        walk = Walk(self._plan, arguments)
        if not self.forward_mode:
            cores = [self._first.leave(self._pulled(walk)).transpose(0, 1)]
        else:
            try:
                cores = [self._last.leave(each).permute(1, 2, 0) for each in self._pushed(walk)]
            except RuntimeError as error:
                # A few operators have a derivative in reverse mode only.
                if len(self._plan.outputs) > 1 or not is_beyond_torch(error):
                    raise
                self.forward_mode = False
                return self.cores(arguments)
        return walk.outputs, [each.expand(len(arguments[0]), -1, -1) for each in cores], walk.touched

    @property
    def _entry_size(self) -> int:
        return (self._first if self.forward_mode else self._last).size

    def _pushed(self, walk: Walk) -> list[Tensor]:
        plan, first, step = self._plan, self._first, self._at_once
        taken = walk if step >= first.size else list(walk)
        ends = [*plan.outputs[:-1], self._last.node]
        pieces = [push(plan, taken, first.node, first.seeds(at, at + step), ends) for at in range(0, first.size, step)]
        return [_joined(each) for each in zip(*pieces, strict=True)]

    def _pulled(self, walk: Walk) -> Tensor:
        plan, last, step, taken = self._plan, self._last, self._at_once, list(walk)
        starts = range(0, last.size, step)
        return _joined([pull(plan, taken, last.node, last.seeds(at, at + step), self._first.node) for at in starts])


def _joined(pieces: Sequence[Tensor]) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(list(pieces))
