"""What a rule gives, and what its maker is told."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from stretchmap_core.graph.program import Instead, example
from stretchmap_core.kernels.kinks.switches import Switches

# Compiling a loop takes about as long as it saves on this many numbers.
_WORTH_COMPILING = 5e6


class Part(NamedTuple):
    """Tangents or cotangents that are zero outside `where`, of a tensor that is laid out like `whole`."""

    where: tuple[Any, ...]
    entries: Tensor
    whole: Tensor


class Slope(NamedTuple):
    """A step's derivative in one operand. Neither function changes its argument."""

    push: Callable[[Tensor], Tensor | Part]
    pull: Callable[[Tensor], Tensor | Part]


class Local(NamedTuple):
    """A step at a batch of points."""

    value: Tensor
    slopes: Sequence[Slope | None]
    """One for each operand. None stands for zero."""
    touched: Tensor | None = None
    """[points]: where the step lies exactly on a switch. None stands for nowhere."""


@dataclass(frozen=True)
class Step:
    """One or several operators, which make one tensor from the `operands`."""

    operands: Sequence[Node]
    rule: Callable[..., Local]
    """Takes the operands' values."""
    factor: Tensor | None = None
    """If the slope is constant: the [inputs, outputs] matrix that a flat tangent is multiplied by, or its diagonal."""


@dataclass(frozen=True)
class Context:
    """What the makers of steps know of the whole graph and the whole job."""

    switches: Switches
    moving: Collection[Node]
    """The nodes that have a derivative in the map's input."""
    instead: Instead
    """What autograd differentiates in place of some operators."""
    points: int
    """How many the job has, or 0 if nothing may be compiled."""
    directions: int
    """How many pass each point."""

    def compiles(self, numbers: float) -> bool:
        """Whether a compiled loop pays, if it handles this many numbers for each point."""
        return self.points * numbers >= _WORTH_COMPILING

    def compiles_tangents(self, node: Node) -> bool:
        return self.compiles(self.directions * example(node).numel())


def diagonal(entries: Tensor) -> Slope:
    return Slope(entries.mul, entries.mul)


def fitted(slope: Slope, operand: Node, result: Node) -> Slope:
    """The slope of an elementwise step, for an operand that is broadcast to the result's shape."""
    own, shape = example(operand).shape, example(result).shape
    if own == shape:
        return slope
    padded = (*[1] * (len(shape) - len(own)), *own)

    def pull(cotangents: Tensor) -> Tensor:
        pulled: Any = slope.pull(cotangents)
        return reshaped(pulled.sum_to_size(*pulled.shape[:2], *padded), own)

    return Slope(lambda tangents: slope.push(broadcast(tangents, shape)), pull)


def reshaped(batch: Tensor, shape: Sequence[int]) -> Tensor:
    return batch.reshape(*batch.shape[:2], *shape)


def broadcast(batch: Tensor, shape: Sequence[int]) -> Tensor:
    if (own := batch.shape[2:]) == shape:
        return batch
    return reshaped(batch, (*[1] * (len(shape) - len(own)), *own)).expand(-1, -1, *shape)


def memory_order(batch: Tensor) -> list[int]:
    """The axes from the outermost in memory to the innermost, with directions and points first."""
    strides = batch.stride()
    return [0, 1, *sorted(range(2, batch.ndim), key=lambda axis: -strides[axis])]


def empty_in_order(shape: Sequence[int], order: Sequence[int], like: Tensor) -> Tensor:
    return torch.empty_permuted(shape, list(order), dtype=like.dtype, device=like.device)


def with_rows(batch: Tensor) -> Tensor:
    """The same numbers, with no gaps along the last axis."""
    return batch if batch.stride(-1) == 1 or batch.shape[-1] == 1 else batch.contiguous()


IDENTITY = Slope(lambda tangents: tangents, lambda cotangents: cotangents)
