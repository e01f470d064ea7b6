"""Chooses how spectra are found, and says what that will take."""

from dataclasses import dataclass
from functools import partial

import torch

from stretchmap_core.graph.branch import Branch
from stretchmap_core.graph.cost import Cost
from stretchmap_core.kernels.devices import MemoryBudget
from stretchmap_core.kernels.kernel import Kernel
from stretchmap_core.kernels.kinks.repair import Repair, Repairing
from stretchmap_core.kernels.linear.kernel import Exact
from stretchmap_core.kernels.top_k.kernel import TopK, TopKOptions

# Exact spectra say more, so they are given up only for a large saving on a long job: here about a minute of one core.
_LONG_JOB_FLOPS = 3e12
_LARGE_SAVING = 4
# Nor is a Jacobian of this size formed unless asked for.
_LARGE_MATRIX_BYTES = 1 << 30


@dataclass(frozen=True)
class Method:
    """How spectra are found: all singular values exactly, or the largest few from products with the Jacobian."""

    top_k: TopKOptions | None = None
    """None for exact spectra."""

    @classmethod
    def cheapest(cls, branch: Branch, points: int, options: TopKOptions) -> "Method":
        """Choose the exact method, unless top_k saves much time or memory on this many points.

        The choice follows from the graph and the request alone, so that a result does not depend on the machine.
        """
        exact, matrix_free = cls(), cls(options)
        is_long = points * exact.flops(branch) > _LONG_JOB_FLOPS
        saves = exact.flops(branch) > _LARGE_SAVING * matrix_free.flops(branch)
        return matrix_free if (is_long and saves) or Cost.of(branch).matrix_bytes > _LARGE_MATRIX_BYTES else exact

    @property
    def name(self) -> str:
        return "exact" if self.top_k is None else "top_k"

    def flops(self, branch: Branch) -> int:
        """Estimate the floating-point operations that one point takes."""
        one_pass, r = Cost.of(branch).flops, branch.rank
        if self.top_k:
            return one_pass * self.top_k.usual_passes
        # The Gram matrix and its eigenvalues, in float64 at half the speed.
        return one_pass * (1 + r) + 4 * r * branch.input_dim * branch.output_dim + 10 * r**3

    def least_bytes(self, branch: Branch) -> int:
        """Estimate the memory that one point takes at the least."""
        cost = Cost.of(branch)
        if self.top_k:
            return self.top_k.bytes_per_point(branch, cost)
        return cost.point_bytes + cost.direction_bytes + cost.matrix_bytes

    def kernel(self, branch: Branch, budget: MemoryBudget, device: torch.device, points: int = 0) -> Kernel:
        """Return the kernel for a branch, with its results corrected where autograd is wrong about the function.

        That happens at points where only the way that the function is written has a kink or a singularity. `points` is
        how many the whole job has on this branch, which decides whether compiling pays.
        """
        top_k = partial(TopK, budget=budget, options=self.top_k, device=device, finite=True) if self.top_k else None
        return Repairing(self.autograd_kernel(branch, budget, device, points), Repair(branch, budget, top_k))

    def autograd_kernel(self, branch: Branch, budget: MemoryBudget, device: torch.device, points: int = 0) -> Kernel:
        """Return the same kernel without those corrections."""
        return TopK(branch, budget, self.top_k, device, points) if self.top_k else Exact(branch, budget, device, points)
