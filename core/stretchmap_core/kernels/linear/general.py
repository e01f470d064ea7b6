"""The rule for any operator: torch batches it over the points, and autograd gives its slopes."""

import operator
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from stretchmap_core.graph.program import computed_inputs, example, is_constant, run_operator
from stretchmap_core.kernels.linear.steps import Context, Local, Slope, Step
from stretchmap_core.kernels.tangents import pushforward


def general(node: Node, context: Context) -> Step:
    nodes = [node]
    while nodes[0].target is operator.getitem:
        # Only tensors pass between steps, so the operator with several results is run here too.
        nodes.insert(0, nodes[0].all_input_nodes[0])
    operands = computed_inputs(nodes[0])
    moves = [node in context.moving and each in context.moving for each in operands]
    if not operands:
        # It depends on no input, but takes its number of points from one.
        operands, moves = [next(iter(node.graph.nodes))], [False]

    def at_one_point(*values: Tensor) -> tuple[Tensor, list[Tensor]]:
        value, masks = evaluated(nodes, operands, values, context)
        return value, [mask.any() for mask in masks]

    def rule(*values: Tensor) -> Local:
        with torch.enable_grad():
            # Some of torch's batching rules fail on images whose channels come last in memory.
            leaves = [
                each[0].contiguous().detach().requires_grad_(own) for each, own in zip(values, moves, strict=True)
            ]
            value, touched = torch.vmap(at_one_point)(*leaves)
        slopes = [_slope(value, each) if each.requires_grad and value.requires_grad else None for each in leaves]
        return Local(value.detach()[None], slopes, touched[0] if touched else None)

    return Step(operands, rule)


def evaluated(
    nodes: Sequence[Node], operands: Sequence[Node], values: Sequence[Tensor], context: Context, batched: bool = False
) -> tuple[Tensor, list[Tensor]]:
    """Run `nodes` on the values of `operands`. Return the last one's result, and the masks of their switches."""
    known: dict[Node, Any] = dict(zip(operands, values, strict=True))
    masks = []
    for node in nodes:
        args, kwargs = map_arg(
            (node.args, node.kwargs), lambda each: example(each) if is_constant(each) else known[each]
        )
        known[node] = run_operator(node, args, kwargs, context.instead)
        if (mask := context.switches.mask(node, args, kwargs, known[node], batched)) is not None:
            masks.append(mask)
    return known[nodes[-1]], masks


def _slope(y: Tensor, x: Tensor) -> Slope:
    # Forward mode keeps its state in a global, so J v is found by differentiating the backward pass, on first use.
    pushing = cache(torch.enable_grad()(lambda: pushforward(y, x, keep=False)))

    def pull(cotangent: Tensor) -> Tensor:
        return torch.autograd.grad(y, x, cotangent, retain_graph=True, materialize_grads=True)[0]

    return Slope(
        lambda tangents: _each(pushing(), tangents, len(x)), lambda cotangents: _each(pull, cotangents, len(x))
    )


def _each(function: Callable[[Tensor], Tensor], directions: Tensor, points: int) -> Tensor:
    directions = directions.expand(-1, points, *directions.shape[2:])
    found: Tensor = function(directions[0])[None] if len(directions) == 1 else torch.vmap(function)(directions)
    return found.detach()
