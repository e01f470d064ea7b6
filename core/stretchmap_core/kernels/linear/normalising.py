"""Rules for layer normalisation and softmax, which mix the entries of each row. Both have a symmetric slope."""

import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from stretchmap_core.graph.program import computed_inputs, example, packet_of
from stretchmap_core.kernels.compiled import rows
from stretchmap_core.kernels.linear.steps import Context, Local, Slope, Step, reshaped, with_rows

aten = torch.ops.aten


def layer_norm(node: Node, context: Context) -> Step | None:
    """Group and instance normalisation are captured as this operator too."""
    norm = node.all_input_nodes[0]
    if packet_of(norm) is not aten.native_layer_norm or node.args[1] != 0:
        return None
    args: Any = norm.args
    x, row, weight, bias, eps = args
    if computed_inputs(norm) != [x] or x in (weight, bias) or not example(x).numel():
        return None
    shape, size = example(x).shape, torch.Size(row).numel()
    flat = (shape.numel() // size, size)
    gain, shift = (None if each is None else example(each).flatten().contiguous() for each in (weight, bias))
    normalise = _compiled_normalising if context.compiles_tangents(x) else _normalising

    def rule(value: Tensor) -> Local:
        normal, _, scale = torch.native_layer_norm(reshaped(value, flat), [size], None, None, eps)
        result = normal if gain is None else normal * gain
        slope = Slope(
            lambda each: reshaped(normalise(reshaped(each, flat), normal, scale, None, gain), shape),
            lambda each: reshaped(normalise(reshaped(each, flat), normal, scale, gain, None), shape),
        )
        return Local(reshaped(result if shift is None else result + shift, shape), [slope])

    return Step([x], rule)


def _normalising(t: Tensor, normal: Tensor, scale: Tensor, before: Tensor | None, after: Tensor | None) -> Tensor:
    """(I - 11ᵀ/n - yyᵀ/n) t / σ, with the layer's gain before or after it."""
    t = t if before is None else t * before
    along = (t * normal).mean(-1, keepdim=True)
    out = torch.addcmul(t - t.mean(-1, keepdim=True), along, normal, value=-1).mul_(scale)
    return out if after is None else out.mul_(after)


def _compiled_normalising(t: Tensor, normal: Tensor, scale: Tensor, *gains: Tensor | None) -> Tensor:
    out, size = t.new_empty(len(t), *normal.shape[1:]), t.shape[-1]
    before, after = (t.new_ones(1, 1, size) if each is None else each.view(1, 1, size) for each in gains)
    rows.normalise(with_rows(t), normal, scale, before, after, out)
    return out


def softmax(node: Node, context: Context) -> Step | None:
    args: Any = node.args
    x, axis = args[:2]
    if not example(x).ndim or not example(x).numel():
        return None
    axis = 2 + axis % example(x).ndim
    soften = _compiled_softening if context.compiles_tangents(x) else _softening

    def rule(value: Tensor) -> Local:
        shares = value.movedim(axis, -1).softmax(-1)
        top = shares.max(-1, keepdim=True).indices

        def slope(each: Tensor) -> Tensor:
            return soften(each.movedim(axis, -1), shares, top).movedim(-1, axis)

        return Local(shares.movedim(-1, axis), [Slope(slope, slope)])

    return Step([x], rule)


def _softening(t: Tensor, shares: Tensor, top: Tensor) -> Tensor:
    # With the largest share's tangent taken off first, its row is a sum of small terms, not a difference of large ones.
    t = t.expand(-1, *shares.shape[1:])
    weighted = (t - t.gather(-1, top.expand(len(t), *top.shape[1:]))).mul_(shares)
    return weighted.addcmul_(weighted.sum(-1, keepdim=True), shares, value=-1)


def _compiled_softening(t: Tensor, shares: Tensor, top: Tensor) -> Tensor:
    out = t.new_empty(len(t), *shares.shape[1:])
    rows.soften(with_rows(t), with_rows(shares), top, out)
    return out


MAKERS = {operator.getitem: layer_norm, aten._softmax: softmax}
