"""The scalar curvature of a pullback metric, by Gauss's equation, which needs only the map's second derivatives.

With II(u, v) the part of f''(u, v) that is normal to the image, and e_i orthonormal in G, it is
‖Σ II(e_i, e_i)‖² - Σ ‖II(e_i, e_j)‖², plus what the space of the outputs has itself.
"""

import torch
from torch import Tensor

from stretchmap_core.graph.branch import Branch
from stretchmap_core.graph.cost import Cost
from stretchmap_core.kernels import batched
from stretchmap_core.kernels.devices import MemoryBudget
from stretchmap_core.kernels.linear.kernel import Exact
from stretchmap_core.kernels.tangents import along_twice
from stretchmap_core.riemann.rulers import Ruler

# Each direction takes a forward pass and four backward ones, in float64.
_PASSES_PER_DIRECTION = 10


def flops_per_point(branch: Branch) -> int:
    d = branch.input_dim
    return _PASSES_PER_DIRECTION * Cost.of(branch).flops * d * (d + 1) // 2


class Curvatures:
    """Finds the scalar curvature on one branch, in float64. `bends` tells whether any second derivative was not 0."""

    def __init__(self, branch: Branch, ruler: Ruler, budget: MemoryBudget, device: torch.device) -> None:
        self._branch, self._ruler, self._device = branch.to(device, torch.float64), ruler, device
        self._kernel = Exact(self._branch, budget, device, reduces=False)
        self._floor = branch.output_dim * torch.finfo(branch.dtype).eps
        d = branch.input_dim
        self._first, self._second = torch.triu_indices(d, d)
        self._at_once = budget.tile(4 * Cost.of(self._branch).point_bytes)
        self.bends = False

    def __call__(self, arguments: list[Tensor]) -> Tensor:
        """[points] on the CPU, from the branch's batched arguments. It is NaN where G is singular or not finite."""
        wide = [each.to(self._device, torch.float64 if each.is_floating_point() else each.dtype) for each in arguments]
        size = max(1, self._at_once // len(self._first))
        return torch.cat([self._at(list(part)) for part in zip(*(each.split(size) for each in wide), strict=True)])

    def _at(self, arguments: list[Tensor]) -> Tensor:
        first, second, count = self._first, self._second, len(arguments[0])
        basis, factor = batched.qr(self._kernel.cores(arguments)[1][0].nan_to_num(0, 0, 0))
        sizes = batched.svdvals(factor)
        regular = sizes[:, -1] > self._floor * sizes[:, 0]
        identity = torch.eye(factor.shape[1]).to(factor).expand_as(factor)
        units = torch.linalg.solve_triangular(factor.where(regular[:, None, None], identity), identity, upper=True).mT
        # f''(u, v) follows from f''(u + v, u + v), f''(u, u) and f''(v, v).
        directions = (units[:, first] + units[:, second]).flatten(0, 1)
        owners = torch.arange(count).repeat_interleave(len(first)).split(self._at_once)
        pieces = zip(owners, directions.split(self._at_once), strict=True)
        seconds = torch.cat(
            [along_twice(self._branch.function, [each[rows] for each in arguments], own) for rows, own in pieces]
        )
        self.bends |= bool(seconds.any())
        seconds = seconds.reshape(count, len(first), -1)
        normal = seconds - seconds @ basis @ basis.mT
        pure = normal[:, first == second] / 4
        mixed = (normal - pure[:, first] - pure[:, second])[:, first != second] / 2
        scalar = pure.sum(1).square().sum(1) - pure.square().sum((1, 2)) - 2 * mixed.square().sum((1, 2))
        return (scalar + self._ruler.curvature(basis)).where(regular, torch.nan).cpu()
