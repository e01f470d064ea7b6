"""Rules for matrix products: with a constant weight, as in a dense layer, or of two tensors, as in attention."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from stretchmap_core.graph.program import computed_inputs, example, is_constant
from stretchmap_core.kernels.compiled import products
from stretchmap_core.kernels.linear.steps import (
    Context,
    Local,
    Slope,
    Step,
    empty_in_order,
    memory_order,
    with_rows,
)

aten = torch.ops.aten

# Setting up a oneDNN kernel for a new shape costs more than a small product does.
_FEWEST_ROWS = 256
# Our own loop reads its right factor again for every few rows, so that must stay in a core's cache.
_CACHED_ENTRIES = 1 << 17
# A larger weight is not kept a second time in oneDNN's own order, since a model has many.
_MOST_REORDERED_ENTRIES = 1 << 19
# The share of a pass over its result that our own loop saves on a dense layer.
_SAVING = 0.25


def has_onednn(weight: Tensor) -> bool:
    return weight.is_cpu and weight.dtype == torch.float32 and torch.backends.mkldnn.is_available()


class Multiplier:
    """Multiplies the last axis of a batch by one constant matrix, in the quickest way for its size."""

    def __init__(self, matrix: Tensor, compiles: bool = False) -> None:
        self._matrix, self._compiles = matrix, compiles and matrix.numel() <= _CACHED_ENTRIES

    def __call__(self, rows: Tensor, bias: Tensor | None = None) -> Tensor:
        size, width = self._matrix.shape
        if self._compiles:
            out = rows.new_empty(*rows.shape[:-1], width)
            matrix, zeros = self._compact
            shift = zeros if bias is None else bias.view(1, 1, width)
            products.multiply_rows(rows.reshape(1, -1, size), matrix, shift, out.view(1, -1, width))
            return out
        if has_onednn(self._matrix) and rows.numel() >= _FEWEST_ROWS * size:
            fused: Tensor = torch.ops.mkldnn._linear_pointwise.default(rows, self._reordered, bias, "none", [], "")
            return fused
        product = (rows.reshape(-1, size) @ self._matrix).view(*rows.shape[:-1], width)
        return product if bias is None else product.add_(bias)

    @cached_property
    def _compact(self) -> tuple[Tensor, Tensor]:
        return self._matrix.contiguous()[None, None], self._matrix.new_zeros(1, 1, self._matrix.shape[1])

    @cached_property
    def _reordered(self) -> Tensor:
        weight = self._matrix.T
        is_dense = weight.is_contiguous() or self._matrix.is_contiguous()
        if weight.numel() > _MOST_REORDERED_ENTRIES and is_dense:
            return weight
        reordered: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous())
        return reordered


def product(node: Node, context: Context) -> Step | None:
    """`mm`, `addmm`, `mv` or `bmm`."""
    args: Any = node.args
    *added, left, right = args
    if node.kwargs or not all(map(is_constant, added)) or not all(example(each).numel() for each in (left, right)):
        return None
    weight = right if is_constant(right) else left
    if is_constant(weight) and example(weight).ndim == 2:
        return _dense(node, left, right, example(added[0]) if added else None, context)
    return None if added or example(right).ndim < 2 else _bilinear(node, left, right, context)


def _dense(node: Node, left: Node, right: Node, added: Tensor | None, context: Context) -> Step | None:
    x, weight = (left, example(right)) if is_constant(right) else (right, example(left).T)
    shape = example(node).shape
    # A matrix times columns is the transpose of rows times a matrix.
    is_turned = x is right and len(shape) == 2
    bias = None
    if added is not None:
        spread = added.broadcast_to(shape).T if is_turned else added.broadcast_to(shape)
        if len(spread) > 1 and spread.stride(0):
            return None
        bias = spread[0].contiguous()
    compiles = context.compiles(_SAVING * (1 + context.directions) * shape.numel())
    forwards, backwards = Multiplier(weight, compiles), Multiplier(weight.T, compiles)
    factor = weight if example(x).numel() == len(weight) else None
    if is_turned:
        turned = Slope(lambda each: forwards(each.mT).mT, lambda each: backwards(each.mT).mT)
        return Step([x], lambda value: Local(forwards(value.mT, bias).mT, [turned]), factor)
    slope = Slope(forwards, backwards)
    return Step([x], lambda value: Local(forwards(value, bias), [slope]), factor)


def _bilinear(node: Node, left: Node, right: Node, context: Context) -> Step:
    sizes = [example(each).shape[-2:].numel() for each in (node, left, right)]
    times = _compiled_product if context.compiles_tangents(node) and max(sizes) <= _CACHED_ENTRIES else _product
    operands = [each for each in (left, right) if each in computed_inputs(node)]

    def rule(*values: Tensor) -> Local:
        a = example(left)[None, None] if is_constant(left) else values[0]
        b = example(right)[None, None] if is_constant(right) else values[-1]
        value = _product(a, b, a)
        slopes = [
            Slope(lambda each: times(each, b, value), lambda each: times(each, b.mT, a)),
            Slope(lambda each: times(a, each, value), lambda each: times(a.mT, each, b)),
        ]
        return Local(value, [slope for slope, each in zip(slopes, (left, right), strict=True) if not is_constant(each)])

    return Step(operands, rule)


def _product(left: Tensor, right: Tensor, like: Tensor) -> Tensor:
    # Unlike `matmul`, this takes the directions as more rows, and so does not repeat the other factor for each.
    return torch.einsum("...ij,...jk->...ik", left, right)


def _compiled_product(left: Tensor, right: Tensor, like: Tensor) -> Tensor:
    """The result is laid out as `like` is. Undoing the views that led to `like` then takes no copy."""
    if like.stride(-2) == 1 and like.stride(-1) != 1:
        return _compiled_product(right.mT, left.mT, like.mT).mT
    shape = (*map(max, left.shape[:2], right.shape[:2]), *like.shape[2:])
    last = like.ndim - 1
    out = empty_in_order(shape, [*(axis for axis in memory_order(like) if axis != last), last], like)
    products.multiply(left, with_rows(right), out)
    return out


MAKERS = dict.fromkeys([aten.mm, aten.addmm, aten.mv, aten.bmm], product)
