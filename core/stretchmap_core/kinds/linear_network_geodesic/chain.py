"""Reads the layers of a linear network out of its graph."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch.fx import Node

from stretchmap_core.graph.branch import Branch
from stretchmap_core.graph.layers import PRODUCTS, layer_input
from stretchmap_core.graph.program import Program, example, is_constant
from stretchmap_core.kinds.linear_network_geodesic.spec import LARGEST_WIDTH
from stretchmap_core.measure.budget import too_large
from stretchmap_core.spec.arrays import Floats
from stretchmap_core.spec.errors import StretchmapError

# Operators that only move entries about or add a constant.
_BETWEEN_LAYERS = frozenset(
    {"view", "_unsafe_view", "reshape", "squeeze", "unsqueeze", "expand", "t", "transpose", "permute", "select"}
    | {"slice", "alias", "clone", "detach", "_to_copy", "add", "sub"}
)


@dataclass(frozen=True)
class Chain:
    """The map x -> W_N (··· (W_1 x + b_1) ···) + b_N."""

    weights: Sequence[Floats]
    """N matrices. The first has d columns and the last d rows, and the hidden layers are at least as wide."""
    biases: Sequence[Floats]

    @property
    def is_square(self) -> bool:
        return len({each.shape for each in self.weights}) == 1


def read_chain(branch: Branch) -> Chain:
    """Raises `not_linear_network` for anything but one chain of dense layers, none narrower than its ends."""
    function, size = branch.function, branch.input_dim
    if branch.expected:
        raise _refusal("it branches on its input's values")
    if len(function.inputs) > 1:
        raise _refusal("it has more than one input")
    layers = []
    for node in function.steps:
        name = str(node.target).split(".")[1]
        computed = [each for each in (*node.args, *node.kwargs.values()) if isinstance(each, Node)]
        if layer_input(node) is not None and name != "convolution":
            layers.append(node)
        elif name not in _BETWEEN_LAYERS:
            raise _refusal(f"it applies `{name}`")
        if sum(not is_constant(each) for each in computed) > 1:
            raise _refusal("it has a skip connection or parallel layers")
        width = example(node).numel()
        if width < size or (width != size and node is function.outputs[0]):
            raise _refusal(f"it turns {size:,} values into {width:,}")
        if width > LARGEST_WIDTH:
            raise too_large(
                f"A hidden layer has {width:,} units, and the limit is {LARGEST_WIDTH}. Give the end-to-end matrix."
            )
    for node in layers:
        factors = [each for position in PRODUCTS[node.target] if isinstance(each := node.args[position], Node)]
        sizes = [example(each).numel() for each in (node, *factors) if not is_constant(each)]
        if any(is_constant(each) and example(each).shape[-2:].numel() != math.prod(sizes) for each in factors):
            raise _refusal("a layer is not one matrix that acts on the whole sample")
    if not layers:
        raise _refusal("it has no dense layer")
    # Each piece runs from one layer's product to the next, so that it takes in what lies between them.
    cuts = [function.inputs[0], *layers[:-1], function.outputs[0]]
    pieces = [_affine(Program.between([before], [after])) for before, after in pairwise(cuts)]
    weights, biases = zip(*pieces, strict=True)
    if not all(np.isfinite(each).all() for each in (*weights, *biases)):
        raise StretchmapError("invalid_model", "The weights hold NaN or infinity. Upload an earlier checkpoint.")
    return Chain(weights, biases)


def _affine(piece: Program) -> tuple[Floats, Floats]:
    """The matrix and the offset of an affine program. Its derivative is exact, however large the offset is."""
    shape = example(piece.inputs[0]).shape
    zero = torch.zeros(shape.numel(), dtype=torch.float64)

    def flat(x: torch.Tensor) -> torch.Tensor:
        return piece(x.reshape(shape))[0].flatten()

    return torch.func.jacrev(flat)(zero).numpy(), flat(zero).numpy()


def _refusal(reason: str) -> StretchmapError:
    return StretchmapError(
        "not_linear_network",
        f"The model is not a chain of dense layers with a square product of full rank: {reason}. Export only dense "
        "layers, with no activations between them, or give the end-to-end matrix itself and a `depth`.",
    )
