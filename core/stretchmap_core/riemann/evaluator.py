"""Evaluates and differentiates a map at any input, in batches that fit the memory. Paths are measured with it."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from stretchmap_core.graph.branch import Branch
from stretchmap_core.graph.cost import Cost
from stretchmap_core.graph.program import example
from stretchmap_core.kernels.devices import MemoryBudget
from stretchmap_core.kernels.kinks.repair import Repair
from stretchmap_core.kernels.kinks.switches import Switches
from stretchmap_core.kernels.linear.kernel import Exact
from stretchmap_core.kernels.methods import Method
from stretchmap_core.kernels.tangents import along_twice
from stretchmap_core.riemann.rulers import Ruler

# [points, d] -> each branch that some of them take, their positions, and the tensors held fixed for them.
Split = Callable[[Tensor], Iterable[tuple[Branch, Tensor, list[Tensor]]]]
# A branch's batched arguments -> Jᵀ as [points, d, m].
_Columns = Callable[[list[Tensor]], Tensor]
# On a CPU, values are found for as many points as stay in the caches, but enough to pay for reading the weights.
_CACHED_BYTES, _FEWEST_ROWS = 8 << 20, 256


def holding(branch: Branch, held: list[Tensor]) -> Split:
    """Return the `Split` of a map with one branch. `held` has one unbatched value of each tensor that is held fixed."""
    return lambda x: [(branch, torch.arange(len(x)), [each.expand(len(x), *each.shape) for each in held])]


class Equations(NamedTuple):
    """The block-tridiagonal Gauss-Newton equations for the inner nodes of paths. `relaxation` derives them."""

    diagonal: Tensor
    upper: Tensor
    gradient: Tensor
    jacobians: Tensor
    bends: Tensor


class MapEvaluator:
    """The map as a function from R^d to R^m, with the `ruler` that measures distances between its values.

    Points and values are float64 tensors on the CPU. Distances are differences of nearby values, which float32 would
    round away, so the map itself always runs in float64. Only `jacobians` runs in the branch's own precision.
    """

    def __init__(
        self, split: Split, first: Branch, device: torch.device, budget: MemoryBudget, ruler: Ruler | None = None
    ) -> None:
        self.input_dim, self.output_dim, self.dtype = first.input_dim, first.output_dim, first.dtype
        self.budget, self.ruler, self.jacobian_flops = budget, ruler or Ruler(), Method().flops(first)
        self._split, self._device = split, device
        self._widened: dict[Branch, Branch] = {}
        self._kernels: dict[Branch, _Columns] = {}
        self.has_creases, width = Switches(first.function).has_creases, 4 * Cost.of(first).direction_bytes
        cached = max(_FEWEST_ROWS, _CACHED_BYTES // width) if device.type == "cpu" else budget.tile(width)
        self._values_at_once = max(4, min(cached, budget.tile(width)))
        self._jacobians_at_once = Exact(first, budget, device, reduces=False).tile

    def values(self, x: Tensor) -> Tensor:
        """Return the [..., m] outputs at [..., d] points."""
        rows = x.reshape(-1, self.input_dim)
        found = rows.new_empty(len(rows), self.output_dim)
        for branch, positions, arguments in self._chunks(rows, self._values_at_once, wide=True):
            found[positions] = torch.vmap(branch.function)(*arguments)[0].reshape(len(positions), -1).cpu()
        return found.reshape(*x.shape[:-1], -1)

    def squares(self, a: Tensor, b: Tensor) -> Tensor:
        """The squared distances between nearby `values`."""
        return self.ruler.squares(a, b)

    def equations(self, nodes: Tensor, values: Tensor) -> Equations:
        """For paths with [paths, N + 1, d] nodes, and their `values`. The three blocks are on the CPU."""
        jacobians, inner, towards = self.jacobians(nodes[:, 1:-1]), values[:, 1:-1], self.ruler.towards
        bends = -(towards(inner, values[:, :-2]) + towards(inner, values[:, 2:]))[..., None].to(jacobians.device)
        before = self.ruler.carried(jacobians[:, :-1], inner[:, :-1], inner[:, 1:])
        blocks = 2 * (jacobians.mT @ jacobians), -(before.mT @ jacobians[:, 1:]), jacobians.mT @ bends
        return Equations(blocks[0].cpu(), blocks[1].cpu(), blocks[2].cpu(), jacobians, bends)

    def chords(self, x: Tensor) -> Tensor:
        """[paths, n + 1, d] -> [paths, n]: the distances between the values at successive points."""
        return self.chords_twice(x)[0]

    def chords_twice(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The chords, and also the [paths, n // 2] that skip every other point. Few values are held at a time."""
        rows, step = x.reshape(-1, self.input_dim), self._values_at_once - 2
        near, far = rows.new_zeros(2, len(rows))
        for at in range(0, len(rows) - 1, step):
            values = self.values(rows[at : at + step + 2])
            near[at : at + len(values) - 1] = self.squares(values[:-1], values[1:]).sqrt()
            far[at : at + len(values) - 2] = self.squares(values[:-2], values[2:]).sqrt()
        return near.reshape(x.shape[:2])[:, :-1], far.reshape(x.shape[:2])[:, :-2:2]

    def jacobians(self, x: Tensor, wide: bool = False) -> Tensor:
        """[..., d] -> [..., m, d] in float64, on the device. With `wide`, they are also computed in float64."""
        rows = x.reshape(-1, self.input_dim)
        found = rows.new_empty(len(rows), self.input_dim, self.output_dim, device=self._device)
        for branch, positions, arguments in self._chunks(rows, self._jacobians_at_once, wide):
            if branch not in self._kernels:
                self._kernels[branch] = _kernel(branch, self.budget, self._device)
            found[positions] = self._kernels[branch](arguments).double()
        return found.reshape(*x.shape[:-1], *found.shape[1:]).mT

    def second_derivatives(self, x: Tensor, v: Tensor) -> Tensor:
        """[points, d] twice -> [points, m] on the device: d²/dt² f(x + t v) at t = 0."""
        found = x.new_empty(len(x), self.output_dim, device=self._device)
        for branch, positions, arguments in self._chunks(x, max(1, self._values_at_once // 4), wide=True):
            found[positions] = along_twice(branch.function, arguments, v[positions].to(self._device))
        return found

    def _chunks(self, rows: Tensor, size: int, wide: bool) -> Iterator[tuple[Branch, Tensor, list[Tensor]]]:
        dtype = torch.float64 if wide else self.dtype
        for start in range(0, len(rows), size):
            chunk = rows[start : start + size]
            for branch, positions, held in self._split(chunk):
                x = chunk[positions.cpu()].reshape(len(positions), *example(branch.function.inputs[0]).shape)
                kept = [each.to(dtype) if each.is_floating_point() else each for each in held]
                chosen = self._wide(branch) if wide else branch
                yield chosen, positions.cpu() + start, [x.to(self._device, dtype), *kept]

    def _wide(self, branch: Branch) -> Branch:
        if branch not in self._widened:
            self._widened[branch] = branch if branch.dtype == torch.float64 else branch.to(self._device, torch.float64)
        return self._widened[branch]


def _kernel(branch: Branch, budget: MemoryBudget, device: torch.device) -> _Columns:
    """Return a function that gives a branch's transposed Jacobians, with those at singular points repaired.

    Paths often start at the origin, where a guarded norm or a spelt-out activation needs its limit.
    """
    kernel, repair = Exact(branch, budget, device, reduces=False), Repair(branch, budget)
    # A path crosses the kinks of ReLUs all the time, and either side's Jacobian serves it there.
    is_plain = Switches(branch.function).all_plain

    def columns(arguments: list[Tensor]) -> Tensor:
        (outputs,), (matrices,), touched = kernel.cores(arguments)
        return repair.matrices(arguments, outputs, matrices, None if is_plain else touched)[0].mT

    return columns
