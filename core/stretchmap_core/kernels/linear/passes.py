"""Takes a plan's steps at a batch of points, and chains their slopes forwards or backwards."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor
from torch.fx import Node

from stretchmap_core.graph.program import example
from stretchmap_core.kernels.linear.plan import Plan
from stretchmap_core.kernels.linear.steps import Part, Slope, empty_in_order, memory_order

Slopes = Sequence[Slope | None]


class Walk:
    """The map at a batch of points. Iterating takes the steps, once, and gives each one's slopes.

    Tangents that are pushed on the way meet slopes that are still in the cache, and nothing is kept.
    """

    def __init__(self, plan: Plan, arguments: Sequence[Tensor]) -> None:
        self._plan, self._touches, self._points = plan, list[Tensor](), len(arguments[0])
        self._values = {node: each[None] for node, each in zip(plan.inputs, arguments, strict=True)}
        self._values |= {node: each.expand(1, self._points, *each.shape) for node, each in plan.constants.items()}

    def __iter__(self) -> Iterator[tuple[Node, Slopes]]:
        values, left = self._values, self._plan.uses.copy()
        for node, step in self._plan.steps.items():
            values[node], slopes, touched = step.rule(*(values[each] for each in step.operands))
            if touched is not None:
                self._touches.append(touched)
            for each in step.operands:
                left[each] -= 1
                if not left[each]:
                    del values[each]
            yield node, slopes

    @property
    def outputs(self) -> list[Tensor]:
        """Each as [points, m], once all steps are taken."""
        return [self._values[node].reshape(self._points, -1) for node in self._plan.outputs]

    @property
    def touched(self) -> Tensor | None:
        """[points]: where an operator lies exactly on a switch. None stands for nowhere."""
        return torch.stack(self._touches).any(0) if self._touches else None


def push(
    plan: Plan, taken: Iterable[tuple[Node, Slopes]], start: Node, seeds: Tensor, ends: Sequence[Node]
) -> list[Tensor]:
    """From flat tangents [k, points or 1, n] at `start`, those at each of the `ends`."""
    tangents, left = {start: _shaped(seeds, start)}, plan.uses.copy()
    for node, slopes in taken:
        operands = plan.steps[node].operands
        if not all(end in tangents for end in ends):
            pairs = zip(operands, slopes, strict=True)
            if parts := [slope.push(tangents[each]) for each, slope in pairs if slope and each in tangents]:
                tangents[node] = _total(parts)
        for each in operands:
            left[each] -= 1
            if not left[each] and each not in ends:
                tangents.pop(each, None)
    return [_flat(tangents.get(end), end, seeds) for end in ends]


def pull(plan: Plan, taken: Sequence[tuple[Node, Slopes]], end: Node, seeds: Tensor, start: Node) -> Tensor:
    """From flat cotangents [k, points or 1, n] at `end`, those at `start`."""
    parts: defaultdict[Node, list[Tensor | Part]] = defaultdict(list, {end: [_shaped(seeds, end)]})
    for node, slopes in reversed(taken):
        if node is start:
            break
        if node in parts:
            cotangents = _total(parts.pop(node))
            for each, slope in zip(plan.steps[node].operands, slopes, strict=True):
                if slope and each in plan.context.moving:
                    parts[each].append(slope.pull(cotangents))
    return _flat(_total(parts[start]) if parts[start] else None, start, seeds)


def _total(parts: Sequence[Tensor | Part]) -> Tensor:
    """Add up whole tensors and parts of one."""
    wholes = [each for each in parts if isinstance(each, Tensor)]
    if pieces := [each for each in parts if isinstance(each, Part)]:
        like, first = pieces[0].whole, pieces[0].entries
        shape = (len(first), max(each.entries.shape[1] for each in pieces), *like.shape[2:])
        joined = empty_in_order(shape, memory_order(like), first).zero_()
        for each in pieces:
            joined[each.where].add_(each.entries)
        wholes.append(joined)
    return sum(wholes[1:], wholes[0])


def _shaped(flat: Tensor, node: Node) -> Tensor:
    return flat.reshape(*flat.shape[:2], *example(node).shape)


def _flat(found: Tensor | None, node: Node, seeds: Tensor) -> Tensor:
    size = example(node).numel()
    return seeds.new_zeros(*seeds.shape[:2], size) if found is None else found.reshape(*found.shape[:2], size)
