"""The matrix-free kernel: each point is linearised once, and only products with its Jacobian are formed."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass

import numpy as np
import torch
from torch import Tensor

from stretchmap_core.graph.branch import Branch
from stretchmap_core.graph.cost import Cost
from stretchmap_core.kernels.devices import MemoryBudget
from stretchmap_core.kernels.kernel import Linearisation, Spectra
from stretchmap_core.kernels.linear.passes import Walk, pull, push
from stretchmap_core.kernels.linear.plan import Plan
from stretchmap_core.kernels.top_k.lanczos import GolubKahan, Operator


@dataclass(frozen=True)
class TopKOptions:
    """How many singular values to find and how closely, and how many random probes estimate the rest."""

    count: int
    probes: int
    tolerance: float
    seed: int
    cotangents: Callable[[Tensor], Sequence[Tensor]] | None = None
    """Takes the points' indices and gives some u, each [points, m]. The extra `pulled_back` then holds each Jᵀu."""

    @property
    def most_steps(self) -> int:
        return 100 + 6 * self.count

    @property
    def usual_passes(self) -> int:
        """Through the network, for one point."""
        return 2 + 2 * (8 + 2 * self.count + self.probes)

    def bytes_per_point(self, branch: Branch, cost: Cost) -> int:
        basis = min(self.most_steps, branch.rank) * (branch.input_dim + branch.output_dim) * branch.dtype.itemsize
        return cost.point_bytes + cost.direction_bytes + basis


class _Linearised:
    """The map at a batch of points. The forward pass runs once, and every product reuses its slopes."""

    def __init__(self, plan: Plan, arguments: list[Tensor]) -> None:
        walk = Walk(plan, arguments)
        self._plan, self._taken = plan, list(walk)
        (self.outputs,), self.touched = walk.outputs, walk.touched

    def pull_back(self, cotangents: Tensor) -> Tensor:
        plan = self._plan
        return pull(plan, self._taken, plan.outputs[0], cotangents[None], plan.inputs[0])[0]

    def push(self, tangents: Tensor) -> Tensor:
        plan = self._plan
        return push(plan, self._taken, plan.inputs[0], tangents[None], plan.outputs)[0][0]


@dataclass(frozen=True)
class _Found:
    """One point's leading singular vectors, as a `Linearisation`."""

    cotangents: Tensor
    pulled_back: Tensor
    input_directions: Tensor

    def evidence(self, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        return self.cotangents[:2], self.pulled_back[:2]

    def directions(self, count: int) -> Tensor:
        return self.input_directions[:count]

    def singular_vectors(self) -> tuple[Tensor, Tensor]:
        return self.cotangents, self.input_directions


class TopK:
    """The kernel that finds the largest singular values by Lanczos iteration, for Jacobians too large to form."""

    thread_safe = True

    def __init__(
        self,
        branch: Branch,
        budget: MemoryBudget,
        options: TopKOptions,
        device: torch.device,
        points: int = 0,
        finite: bool = False,
    ) -> None:
        """`points` and `finite` are as for a `Plan`."""
        self._branch, self._options = branch, options
        self._plan = Plan(branch.function, device, points, options.usual_passes, finite)
        self.tile = budget.tile(options.bytes_per_point(branch, Cost.of(branch)))

    def __call__(self, arguments: list[Tensor], indices: Tensor) -> Spectra:
        branch, options = self._branch, self._options
        linear = _Linearised(self._plan, arguments)
        is_wide = branch.output_dim <= branch.input_dim
        times, transposed = (linear.push, linear.pull_back) if is_wide else (linear.pull_back, linear.push)
        shape = branch.rank, max(branch.input_dim, branch.output_dim)
        operator = Operator(times, transposed, shape, linear.outputs)
        count = min(options.count, branch.rank)
        lanczos = GolubKahan(operator, count, options.tolerance, options.most_steps, self._generators(indices, 0))
        extras = {"residual": lanczos.residual, "converged": lanczos.converged, "iterations": lanczos.steps}
        if options.probes and count < branch.rank:
            extras |= asdict(lanczos.remainder(operator, options.probes, self._generators(indices, 1)))
        if options.cotangents:
            pulled = [linear.pull_back(each.to(linear.outputs)) for each in options.cotangents(indices)]
            extras["pulled_back"] = torch.stack(pulled, 1)

        def at(row: int) -> Linearisation:
            found = lanczos.triplets(row)
            if is_wide:
                return _Found(found.short, found.short_image, found.long)
            return _Found(found.long, found.long_image, found.short)

        return Spectra(linear.outputs, lanczos.values, at, extras, touched=linear.touched)

    def _generators(self, indices: Tensor, purpose: int) -> list[torch.Generator]:
        seeds = (np.random.SeedSequence([self._options.seed, purpose, index]) for index in indices.tolist())
        return [torch.Generator().manual_seed(int(each.generate_state(1)[0])) for each in seeds]
