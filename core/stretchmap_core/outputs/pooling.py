"""Appends `pool` and `normalize` to a map, so that it ends at the vector that is served."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from stretchmap_core.graph.layers import PRODUCTS
from stretchmap_core.graph.program import Program, appended, example, examples, is_constant, is_pointwise
from stretchmap_core.spec.errors import StretchmapError
from stretchmap_core.spec.requests import Pool

aten = torch.ops.aten

_ALONG_AN_AXIS = {aten._softmax.default, aten._log_softmax.default}


class NoTokenAxisError(StretchmapError):
    """`pool` was asked of an output that has nothing to pool."""

    def __init__(self, name: str, shape: Sequence[int]) -> None:
        super().__init__(
            "shape_mismatch",
            f"`pool` reduces the token axis of an output such as [1, tokens, features], and {name!r} of shape "
            f'{list(shape)} has none. If the model itself pools, set "pool": "none", or choose an earlier `output`.',
        )


def pooled(program: Program, pool: Pool | None, axis: int | None, normalize: bool) -> Program:
    """The program followed by `pool` along this axis of its output and then, with `normalize`, by y / ‖y‖."""
    if pool is None and not normalize:
        return program
    copy = program.copy()
    y = copy.outputs[0]
    with copy.graph.inserting_before(copy.graph.output_node()):
        if pool == "mean":
            y = appended(aten.mean.dim, y, [axis])
        elif pool is not None:
            assert axis is not None
            y = _at_one_position(y, axis, 0 if pool == "first" else example(y).shape[axis] - 1)
        if normalize:
            squares = appended(aten.sum.default, appended(aten.mul.Tensor, y, y))
            y = appended(aten.mul.Tensor, y, appended(aten.rsqrt.default, squares))
    return Program.between(copy.inputs, [y])


def pooled_values(values: Tensor, pool: Pool | None, axis: int | None, normalize: bool) -> Tensor:
    """The same for a runtime's output, by other means than `pooled`, which it checks."""
    wide = values.double()
    if pool is not None:
        assert axis is not None
        wide = wide.mean(axis) if pool == "mean" else wide.select(axis, 0 if pool == "first" else -1)
    return (wide / wide.norm() if normalize else wide).to(values.dtype)


def _at_one_position(y: Node, axis: int, position: int) -> Node:
    """Select one position of `y`, before the last weight layer if that treats each position apart.

    A language model's head is often most of its work, and would otherwise be computed for every token.
    """
    count = example(y).shape[axis]

    def has_rows(node: Node) -> bool:
        return count > 1 and math.prod(example(node).shape[:-1]) == count and count in example(node).shape[:-1]

    def row_of(node: Node) -> Node:
        if not has_rows(node):
            # It is the same for every position, as a bias is.
            return node
        own = example(node).shape.index(count)
        if len(node.users) > 1 or node.op != "call_function":
            return appended(aten.slice.Tensor, node, own, position, position + 1)
        operands = node.all_input_nodes
        if node.target is aten.reshape.default and has_rows(operands[0]):
            shape = [*[1] * (example(node).ndim - 1), example(node).shape[-1]]
            return _like(node, [row_of(operands[0]), shape])
        if node.target in (aten.mm.default, aten.addmm.default) and is_constant(node.args[PRODUCTS[node.target][1]]):
            *bias, rows, weight = node.args
            rows = appended(aten.slice.Tensor, rows, 0, position, position + 1)
            return _like(node, [*map_arg(bias, row_of), rows, weight])
        is_softmax = node.target in _ALONG_AN_AXIS and node.args[1] in (-1, example(node).ndim - 1)
        if (is_pointwise(node) or is_softmax) and all(len(examples(each)) == 1 for each in operands):
            return _like(node, map_arg(node.args, row_of))
        return appended(aten.slice.Tensor, node, own, position, position + 1)

    if has_rows(y) and axis < example(y).ndim - 1:
        return appended(aten.squeeze.dim, row_of(y), axis)
    return appended(aten.select.int, y, axis, position)


def _like(node: Node, arguments: Any) -> Node:
    """The node's operator on other arguments, with its names and scopes."""
    made = appended(node.target, *arguments, **node.kwargs)
    made.meta = {**node.meta, "example": example(made)}
    return made
