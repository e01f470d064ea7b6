"""Rules for the operators that only move, repeat, pick or add up entries. Each is its own slope."""

import operator
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from stretchmap_core.graph.program import REARRANGING, example, examples, is_constant, packet_of
from stretchmap_core.kernels.linear.steps import (
    IDENTITY,
    Context,
    Local,
    Part,
    Slope,
    Step,
    broadcast,
    fitted,
    reshaped,
)

aten = torch.ops.aten

_SPLITS = {aten.split, aten.split_with_sizes, aten.unsafe_split, aten.unbind}
_PERMUTING = {aten.permute, aten.transpose, aten.t}


def rearranging(node: Node, context: Context) -> Step | None:
    source, shape = node, example(node).shape
    # Exporters write long chains of these.
    while source.op == "call_function" and _keeps_order(source):
        source = source.all_input_nodes[0]
    if source is not node:
        before = example(source).shape
        slope = Slope(lambda each: reshaped(each, shape), lambda each: reshaped(each, before))
        return _linear(source, IDENTITY if before == shape else slope, torch.ones((), dtype=torch.float64))
    x = node.all_input_nodes[0]
    if packet_of(node) is aten.expand:
        return _linear(x, fitted(IDENTITY, x, node))
    if packet_of(node) not in _PERMUTING:
        return None
    order = [0, 1, *(axis + 2 for axis in _permutation(node))]
    back = sorted(range(len(order)), key=order.__getitem__)
    return _linear(x, Slope(lambda each: each.permute(order), lambda each: each.permute(back)))


def part(node: Node, context: Context) -> Step | None:
    """`slice`, `select`, or one result of `split` or `unbind`."""
    if packet_of(node) is aten.slice and _keeps_order(node):
        return rearranging(node, context)
    args: Any = node.args
    if node.target is operator.getitem:
        if packet_of(args[0]) not in _SPLITS or args[0].kwargs:
            return None
        split, position = args
        is_unbind = packet_of(split) is aten.unbind
        x, axis = split.args[0], (*split.args[1 if is_unbind else 2 :], 0)[0]
        edges = [] if is_unbind else [0, *accumulate(each.shape[axis] for each in examples(split))]
        chosen = position if is_unbind else slice(edges[:-1][position], edges[1:][position])
    else:
        x, axis, *rest = args if len(args) > 1 else (*args, 0)
        chosen = rest[0] if packet_of(node) is aten.select else slice(*[*rest, None, None, None][:3])
    if node.kwargs:
        return None
    index = (*[slice(None)] * (2 + axis % example(x).ndim), chosen)

    def rule(whole: Tensor) -> Local:
        return Local(whole[index], [Slope(lambda each: each[index], lambda each: Part(index, each, whole))])

    return Step([x], rule)


def joining(node: Node, context: Context) -> Step | None:
    pieces: Any = node.args[0]
    like = example(node)
    if node.kwargs or any((example(each).ndim, example(each).dtype) != (like.ndim, like.dtype) for each in pieces):
        return None
    axis: Any = (*node.args[1:], 0)[0]
    axis = 2 + axis % like.ndim
    edges = [0, *accumulate(example(each).shape[axis - 2] for each in pieces)]
    computed = [at for at, each in enumerate(pieces) if not is_constant(each)]
    indices = [(*[slice(None)] * axis, slice(edges[at], edges[at + 1])) for at in computed]

    def rule(*values: Tensor) -> Local:
        given, points = dict(zip(computed, values, strict=True)), values[0].shape[1]
        whole = torch.cat(
            [
                given[at] if at in given else (own := example(each)).expand(1, points, *own.shape)
                for at, each in enumerate(pieces)
            ],
            axis,
        )
        return Local(whole, [_placing(index, whole) for index in indices])

    return Step([pieces[at] for at in computed], rule)


def _placing(index: tuple[slice, ...], whole: Tensor) -> Slope:
    return Slope(lambda each: Part(index, each, whole), lambda each: each[index])


def summing(node: Node, context: Context) -> Step | None:
    """`sum` or `mean`."""
    x, args = node.all_input_nodes[0], node.args
    before, after = example(x).shape, example(node).shape
    if not before or not before.numel() or example(x).dtype != example(node).dtype:
        return None
    listed: Any = (*args[1:], None)[0] or range(len(before))
    axes = [2 + axis % len(before) for axis in listed]
    kept = [1 if 2 + axis in axes else size for axis, size in enumerate(before)]
    share = after.numel() / before.numel() if packet_of(node) is aten.mean else 1
    reduce: Callable[..., Tensor] = torch.mean if packet_of(node) is aten.mean else torch.sum
    return _linear(
        x,
        Slope(
            lambda each: reshaped(reduce(each, axes), after),
            lambda each: broadcast(reshaped(each * share, kept), before),
        ),
    )


def _linear(x: Node, slope: Slope, factor: Tensor | None = None) -> Step:
    push: Any = slope.push
    return Step([x], lambda value: Local(push(value), [slope]), factor)


def _keeps_order(node: Node) -> bool:
    """Whether the node is its input in another shape."""
    packet = packet_of(node)
    if packet not in REARRANGING and packet is not aten.slice:
        return False
    before = example(node.all_input_nodes[0]).shape
    if packet in _PERMUTING:
        long = [axis for axis in _permutation(node) if before[axis] > 1]
        return long == sorted(long)
    return before.numel() == example(node).numel()


def _permutation(node: Node) -> list[int]:
    args: Any = node.args
    axes = list(range(example(node).ndim))
    if packet_of(node) is aten.permute:
        return [axes[each] for each in args[1]]
    if len(axes) > 1:
        first, second = args[1:] or (0, 1)
        axes[first], axes[second] = axes[second], axes[first]
    return axes


MAKERS: dict[Any, Callable[[Node, Context], Step | None]] = {
    **dict.fromkeys(REARRANGING, rearranging),
    **dict.fromkeys([aten.slice, aten.select, operator.getitem], part),
    **dict.fromkeys([aten.sum, aten.mean], summing),
    aten.cat: joining,
}
