"""The constant linear steps at either end of a map, which are multiplied out once for all points."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx import Node

from stretchmap_core.graph.program import example
from stretchmap_core.kernels.linear.plan import Plan
from stretchmap_core.kernels.linear.products import Multiplier

_TRIANGLE_BLOCK = 64


class End:
    """One end's factor A [n, its size] = triangle @ basis, where the orthonormal basis changes no singular value.

    A takes cotangents at `node` to the map's input, or tangents there to its output.
    """

    def __init__(self, node: Node, matrix: Tensor | None, like: Tensor, compiles: bool) -> None:
        """None stands for the identity. `like` gives the device and the dtype."""
        self.node, self._like = node, like
        self.basis: Tensor | None = None
        if matrix is not None and matrix.shape[1] > matrix.shape[0]:
            orthonormal, upper = torch.linalg.qr(matrix.T)
            matrix, self.basis = upper.T, orthonormal.T
        self._matrix = None if matrix is None else matrix.to(like).contiguous()
        self.size = example(node).numel() if matrix is None else matrix.shape[1]
        self._blocks: list[tuple[int, Multiplier]] = []
        if self._matrix is not None:
            # Nearly half of the products with a lower triangle are with zeros.
            step = _TRIANGLE_BLOCK if self.basis is not None and like.is_cpu else self.size
            for at in range(0, self.size, step):
                self._blocks.append((at, Multiplier(self._matrix[at:, at : at + step], compiles)))

    def seeds(self, start: int, stop: int) -> Tensor:
        """[directions, 1, n]: some of those with which to enter the middle from this end."""
        if self._matrix is not None:
            return self._matrix.T[start:stop, None].contiguous()
        everything = torch.arange(self.size, device=self._like.device)
        return (everything[start:stop, None, None] == everything).to(self._like)

    def leave(self, tangents: Tensor) -> Tensor:
        """[k, points, n] -> [k, points, size]."""
        parts = [multiply(tangents[..., at:]) for at, multiply in self._blocks] or [tangents]
        return parts[0] if len(parts) == 1 else torch.cat(parts, -1)


def plain_ends(plan: Plan, like: Tensor) -> tuple[End, End]:
    """The map's own input and output."""
    return End(plan.inputs[0], None, like, False), End(plan.outputs[-1], None, like, False)


def ends_of(plan: Plan, like: Tensor, compiles: bool) -> tuple[End, End]:
    """The first and the last. A plan with several outputs has nothing constant at its last end."""
    users = {each: node for node, step in plan.steps.items() for each in step.operands}
    head = [plan.inputs[0]]
    while plan.uses[head[-1]] == 1 and head[-1] in users and plan.steps[users[head[-1]]].factor is not None:
        head.append(users[head[-1]])
    while len(head) > 1 and not _is_matrix(plan, head[-1]):
        head.pop()
    tail = [plan.outputs[-1]]
    while len(plan.outputs) == 1 and tail[0] is not head[-1] and tail[0] in plan.steps:
        if plan.steps[tail[0]].factor is None:
            break
        tail.insert(0, plan.steps[tail[0]].operands[0])
    while len(tail) > 1 and not _is_matrix(plan, tail[1]):
        tail.pop(0)
    first, last = (_product([plan.steps[node].factor for node in chain[1:]]) for chain in (head, tail))
    return End(head[-1], None if first is None else first.T, like, compiles), End(tail[0], last, like, compiles)


def _is_matrix(plan: Plan, node: Node) -> bool:
    return (factor := plan.steps[node].factor) is not None and factor.ndim == 2


def _product(factors: Sequence[Tensor | None]) -> Tensor | None:
    """Matrices and diagonals as one float64 matrix [inputs, outputs] on the CPU; None for no matrix."""
    product: Tensor | None = None
    scale = torch.ones(1, 1, dtype=torch.float64)
    for factor in (each.to("cpu", torch.float64) for each in factors if each is not None):
        if factor.ndim == 2:
            weight = scale.T * factor
            product, scale = weight if product is None else product @ weight, scale.new_ones(1, 1)
        else:
            scale = scale * factor
    return None if product is None else product * scale
