"""Rules for operators that treat each entry by itself. A whole run of them is one step, with a diagonal slope."""

import math
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from stretchmap_core.graph.folding import scale_and_shift
from stretchmap_core.graph.program import Program, ancestors, computed_inputs, example, is_pointwise, packet_of
from stretchmap_core.graph.saturation import sigmoid_slope, tanh_slope
from stretchmap_core.kernels.compiled import activations
from stretchmap_core.kernels.linear.general import evaluated
from stretchmap_core.kernels.linear.steps import (
    IDENTITY,
    Context,
    Local,
    Step,
    broadcast,
    diagonal,
    empty_in_order,
    fitted,
    memory_order,
)

aten = torch.ops.aten

_ALSO_ELEMENTWISE = {aten._to_copy.default, aten.masked_fill.Scalar, aten.detach.default}
_COMPILED = {
    getattr(aten, name).default: getattr(activations, name) for name in ["tanh", "sigmoid", "relu", "gelu", "silu"]
}
_SATURATING = {aten.tanh.default: (torch.tanh, tanh_slope), aten.sigmoid.default: (torch.sigmoid, sigmoid_slope)}


def is_elementwise(node: Node) -> bool:
    """Whether the operator can be run on a whole batch as it stands."""
    if not (is_pointwise(node) or node.target in _ALSO_ELEMENTWISE) or not isinstance(example(node), Tensor):
        return False
    # A single integer would be promoted differently once it has axes.
    is_plain = all(
        not each.is_complex() and (each.ndim or each.is_floating_point() or each.dtype == torch.bool)
        for each in map(example, [node, *computed_inputs(node)])
    )
    is_placed = node.kwargs.get("memory_format") in (torch.channels_last, torch.channels_last_3d)
    return is_plain and not is_placed and node.target is not aten.masked_fill.Tensor and bool(computed_inputs(node))


def ends_of_runs(program: Program) -> set[Node]:
    """The nodes whose values are needed outside a run: elementwise operators on one tensor, however it was spelt."""
    starts = {node: node for node in program.inputs}
    for node in program.steps:
        found = {starts[each] for each in computed_inputs(node)}
        # A scale or shift straight after a step is a step of its own, since its slope is constant.
        is_affine = (affine := scale_and_shift(node)) and affine[0] in found and len(affine[0].users) == 1
        starts[node] = found.pop() if len(found) == 1 and is_elementwise(node) and not is_affine else node
    return {
        node for node in starts if starts[node] is node or any(starts.get(user, user) is user for user in node.users)
    }


def elementwise(node: Node, ends: Collection[Node], context: Context) -> Step:
    reached = ancestors(node.all_input_nodes, stop=ends)
    operands = sorted(each for each in reached if each in ends)
    nodes = [*sorted(each for each in reached if each.op == "call_function" and each not in ends), node]
    if len(nodes) == 1 and example(node).is_floating_point() and (step := _single(node, operands, context)):
        return step
    shape = example(node).shape
    moves = [node in context.moving and each in context.moving for each in operands]

    def rule(*values: Tensor) -> Local:
        with torch.enable_grad():
            leaves = [
                broadcast(each, shape).detach().requires_grad_(own) for each, own in zip(values, moves, strict=True)
            ]
            value, masks = evaluated(nodes, operands, leaves, context, batched=True)
        # A mask that was taken from a constant, such as a power's base, has that constant's shape.
        by_point = [mask.expand_as(value).reshape(value.shape[1], -1).any(1) for mask in masks]
        touched = torch.stack(by_point).any(0) if masks else None
        if not value.requires_grad:  # A step function, say.
            return Local(value, [None] * len(operands), touched)
        # The Jacobian is diagonal, so one backward pass finds all of it.
        wanted = [each for each in leaves if each.requires_grad]
        found = iter(torch.autograd.grad(value, wanted, torch.ones_like(value), materialize_grads=True))
        slopes = [
            fitted(diagonal(next(found)), each, node) if own else None
            for each, own in zip(operands, moves, strict=True)
        ]
        return Local(value.detach(), slopes, touched)

    return Step(operands, rule)


def _single(node: Node, operands: list[Node], context: Context) -> Step | None:
    """The operators that need no autograd."""
    like = example(node)
    if affine := scale_and_shift(node):
        return _affine(node, *affine)
    if node.kwargs or list(node.args) not in (operands, operands[::-1]):
        return None
    if node.target is aten.add.Tensor and all(example(each).dtype == like.dtype for each in operands):
        slopes = [fitted(IDENTITY, each, node) for each in operands]
        return Step(operands, lambda a, b: Local(broadcast(a, like.shape) + broadcast(b, like.shape), slopes))
    if context.switches.rests(node) or example(operands[0]).dtype != like.dtype or node not in context.moving:
        return None
    if node.target in _COMPILED and context.compiles(like.numel()):
        return Step(operands, _activation(_COMPILED[node.target]))
    if node.target in _SATURATING:
        function, slope = _SATURATING[node.target]
        return Step(operands, lambda x: Local(function(x), [diagonal(slope(x))]))
    return Step(operands, _relu) if node.target is aten.relu.default else None


def _affine(node: Node, x: Node, scale: Tensor, shift: Tensor) -> Step | None:
    if not all(example(each).is_floating_point() for each in node.all_input_nodes):
        return None
    arguments: list[Any] = [example(each) if isinstance(each, Node) and each is not x else each for each in node.args]
    function: Any = node.target

    def apply(batch: Tensor) -> Tensor:
        result: Tensor = function(*(batch if each is x else each for each in arguments))
        return result

    if packet_of(node) in (aten.mul, aten.div):
        slope = IDENTITY._replace(push=apply, pull=apply)
    else:
        slope = IDENTITY if scale == 1 else IDENTITY._replace(push=torch.neg, pull=torch.neg)
    factor = scale if scale.ndim == 0 else scale.broadcast_to(example(node).shape).flatten()
    return Step([x], lambda value: Local(apply(value), [slope]), factor)


def _relu(x: Tensor) -> Local:
    value = x.relu()
    # The quotient is as quick as a sign, and is NaN on the switch, so that one sum settles the usual case.
    slope = value / x
    if x.is_cpu and not math.isnan(slope.sum()):
        return Local(value, [diagonal(slope)])
    return Local(value, [diagonal(value.sign())], (x == 0).reshape(x.shape[1], -1).any(1))


def _activation(function: activations.Activation) -> Callable[[Tensor], Local]:
    def rule(x: Tensor) -> Local:
        if not x.is_contiguous() and not x.permute(order := memory_order(x)).is_contiguous():
            x = empty_in_order(x.shape, order, x).copy_(x)
        value, slope = torch.empty_like(x), torch.empty_like(x)
        touched = torch.zeros(x.shape[:2], dtype=torch.bool) if function is activations.relu else None
        activations.activate(x, value, slope, x if touched is None else touched, function=function)
        return Local(value, [diagonal(slope)], None if touched is None else touched[0])

    return rule
