"""An invertible change of coordinates, whose inverse and Jacobian both have closed forms.

Each block is a linear map, a smooth hinge on each axis, and a coupling that scales and shifts half of the axes by
functions of the others. Every slope is bounded, so the map is one to one on the whole space, far from the data too.

The formulas use only operators that both tensors and the values of an ONNX graph have, so they serve for both.
"""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Any, Self

import torch
from torch import Tensor, nn

_BLOCKS, _HIDDEN_PER_AXIS, _MOST_HIDDEN = 10, 20, 160
# A hinge's slopes lie within this of 1.
_MOST_BEND = 0.8


@dataclass(frozen=True)
class Block:
    """Points are rows. The coupling's weights are zero for the axes that it does not read, or does not change."""

    matrix: Tensor
    inverse: Tensor
    centre: Tensor
    bend: Tensor
    softness: Tensor
    reading: Tensor
    bias: Tensor
    scaling: Tensor
    shifting: Tensor

    def forwards(self, x: Any) -> Any:
        x = x @ self.matrix - self.centre
        x = x + (x * x + self.softness).sqrt() * self.bend
        hidden = (x @ self.reading + self.bias).tanh()
        return x * (hidden @ self.scaling).tanh().exp() + hidden @ self.shifting

    def backwards(self, x: Any) -> Any:
        hidden = (x @ self.reading + self.bias).tanh()
        x = (x - hidden @ self.shifting) / (hidden @ self.scaling).tanh().exp()
        rest = 1 - self.bend.square()
        x = (x - (x * x + self.softness * rest).sqrt() * self.bend) / rest
        return (x + self.centre) @ self.inverse

    def with_factors(self, x: Tensor, factors: Tensor) -> tuple[Tensor, Tensor]:
        """`forwards` of [n, d] points, and their [n, k, d] factors R of G = RᵀR in the new coordinates."""
        x = x @ self.matrix - self.centre
        root = (x * x + self.softness).sqrt()
        x, slopes = x + root * self.bend, 1 + self.bend * x / root
        hidden = (x @ self.reading + self.bias).tanh()
        logs = (hidden @ self.scaling).tanh()
        scales = logs.exp()
        factors = factors @ self.inverse.T / (slopes * scales)[:, None]
        # The coupling's Jacobian is triangular, so its inverse only adds this term.
        weights = torch.cat([self.scaling, self.shifting], 1)
        through = ((1 - hidden.square()) @ (weights[:, :, None] * self.reading.T[:, None]).flatten(1)).unflatten(
            1, (2, x.shape[1], -1)
        )
        coupling = (x * scales * (1 - logs.square()))[..., None] * through[:, 0] + through[:, 1]
        return x * scales + hidden @ self.shifting, factors - factors @ coupling


@dataclass(frozen=True)
class Coordinates:
    """u = blocks((z - middle) @ first) · scale."""

    middle: Tensor
    first: Tensor
    blocks: list[Block]
    scale: Tensor

    def to_flat(self, z: Any) -> Any:
        x = (z - self.middle) @ self.first
        for block in self.blocks:
            x = block.forwards(x)
        return x * self.scale

    def from_flat(self, u: Any) -> Any:
        x = u / self.scale
        for block in reversed(self.blocks):
            x = block.backwards(x)
        return x @ self.first.inverse() + self.middle

    def factors(self, z: Tensor, factors: Tensor) -> Tensor:
        """The [n, k, d] factors R of the metric G = RᵀR at the points z, as they are in the new coordinates."""
        x, factors = (z - self.middle) @ self.first, factors @ self.first.inverse().T
        for block in self.blocks:
            x, factors = block.with_factors(x, factors)
        return factors / self.scale

    def double(self) -> Self:
        def widened(block: Block) -> Block:
            values = {each.name: getattr(block, each.name).detach().double() for each in fields(block)}
            return Block(**values | {"inverse": values["matrix"].inverse()})

        middle, first, scale = (each.detach().double() for each in (self.middle, self.first, self.scale))
        return type(self)(middle, first, [widened(each) for each in self.blocks], scale)


class Learnable(nn.Module):
    """The free numbers behind the blocks, all starting near the identity."""

    def __init__(self, d: int, generator: torch.Generator) -> None:
        super().__init__()
        hidden = min(_HIDDEN_PER_AXIS * d, _MOST_HIDDEN)

        def numbers(*shape: int, size: float = 0.0) -> nn.Parameter:
            return nn.Parameter(size * torch.randn(_BLOCKS, *shape, generator=generator, dtype=torch.float32))

        self.turn, self.centre, self.bend, self.softness = numbers(d, d), numbers(d, size=0.3), numbers(d), numbers(d)
        self.reading, self.bias = numbers(d, hidden, size=1.5 / d**0.5), numbers(hidden, size=1.0)
        self.scaling, self.shifting = numbers(hidden, d), numbers(hidden, d)
        # Every two blocks read opposite halves of the axes.
        halves = torch.stack([torch.randperm(d, generator=generator) < d // 2 for _ in range(_BLOCKS // 2)])
        self._read = torch.stack([halves, ~halves], 1).flatten(0, 1).float()

    def blocks(self) -> Iterator[Block]:
        changed = (1 - self._read)[:, None] / self.bias.shape[1] ** 0.5
        # An exponential is never singular.
        matrices = torch.linalg.matrix_exp(self.turn / 2)
        stacked = (
            matrices,
            matrices.inverse(),
            self.centre,
            _MOST_BEND * (self.bend / 2).tanh(),
            self.softness.exp(),
            self.reading * self._read[..., None],
            self.bias,
            self.scaling * changed,
            self.shifting * changed,
        )
        return (Block(*each) for each in zip(*(each.unbind() for each in stacked), strict=True))
