"""The Fisher metric of independent normal outputs: ds² = (dμ² + 2 dσ²) / σ² for each.

That is a hyperbolic plane, so no change of coordinates makes it Euclidean, as one does for the other Fisher metrics.
Instead each point has coordinates of its own, `towards`, which are exact there up to the second derivative.

Such a map gives a mean and its spread side by side along a last axis of size 2.
"""

import math
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from stretchmap_core.graph.program import Program, appended, example
from stretchmap_core.outputs.fisher import Apply
from stretchmap_core.spec.errors import StretchmapError

aten = torch.ops.aten


class Normals(NamedTuple):
    """Tensors, or nodes of a graph."""

    mean: Any
    log_std: Any


def beside_its_spread(mean: Node, spread: Node, name: str) -> Node:
    """Add a node to a captured model that holds both. The tensor `name` may have one spread for several means."""
    shape = example(mean).shape
    try:
        if spread is not mean:
            return _side_by_side(mean, appended(aten.expand.default, spread, list(shape)))
    except RuntimeError:
        pass
    raise StretchmapError(
        "shape_mismatch",
        f"The gaussian metric needs a spread for each mean, and {name!r} of shape {list(example(spread).shape)} holds "
        f"none for the map's output of shape {list(shape)}. Set `output` to the means, and name the other tensor in "
        "`metric`.",
    )


def towards(apply: Apply, here: Normals, there: Normals) -> tuple[Any, Any]:
    """The step from `here` to a nearby `there`, along the unit vectors of the mean and of the spread at `here`."""
    shift = apply(aten.sub.Tensor, there.mean, here.mean)
    near, far = (
        apply(aten.mul.Tensor, shift, apply(aten.exp.default, apply(aten.neg.default, each.log_std)))
        for each in (here, there)
    )
    growth = apply(aten.sinh.default, apply(aten.sub.Tensor, there.log_std, here.log_std))
    bend = apply(aten.mul.Tensor, apply(aten.mul.Tensor, near, far), 0.25)
    return far, apply(aten.mul.Tensor, apply(aten.add.Tensor, growth, bend), math.sqrt(2))


def in_own_coordinates(program: Program, is_log_variance: bool) -> Program:
    """The program with the values (μ, ln σ), and the derivatives of `towards` at each point: W^½ J, first of all."""
    copy = program.copy()
    with copy.graph.inserting_before(copy.graph.output_node()):
        mean, spread = (appended(aten.select.int, copy.outputs[0], -1, at) for at in range(2))
        there = Normals(
            mean, appended(aten.mul.Tensor, spread, 0.5) if is_log_variance else appended(aten.log.default, spread)
        )
        here = Normals(*(appended(aten.detach.default, each) for each in there))
        moved = (appended(aten.add.Tensor, *pair) for pair in zip(here, towards(appended, here, there), strict=True))
        return Program.between(copy.inputs, [_side_by_side(*moved)])


def _side_by_side(*nodes: Node) -> Node:
    return appended(aten.cat.default, [appended(aten.unsqueeze.default, each, -1) for each in nodes], -1)
