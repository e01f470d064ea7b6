"""Directional derivatives by differentiating reverse mode again: J v is the gradient of (Jᵀu) · v in u.

Paths take hundreds of derivatives of small batches, one after the other. torch's forward mode spends milliseconds in
Python on each call, and this runs in its compiled engine.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from stretchmap_core.graph.program import Program

aten = torch.ops.aten


def plain_layer_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """`aten.native_layer_norm` in elementary operators, whose second derivatives are right."""
    axes = tuple(range(-len(shape), 0))
    mean = x.mean(axes, keepdim=True)
    scale = ((x - mean).square().mean(axes, keepdim=True) + eps).rsqrt()
    normal = (x - mean) * scale
    normal = normal if weight is None else normal * weight
    return normal if bias is None else normal + bias, mean, scale


# torch's J v for this kernel takes the saved mean and deviation as constants, so its own derivative is wrong, with no
# error. Group and instance normalisation are captured as this operator too.
_SECOND_ORDER: dict[Any, Callable[..., Any]] = {aten.native_layer_norm.default: plain_layer_norm}


@torch.enable_grad()
def along_twice(program: Program, arguments: list[Tensor], directions: Tensor) -> Tensor:
    """d²/dt² f(x + t v) at t = 0, as [points, m], from batched arguments (x first) and [points, d] directions v."""
    x = _leaf(arguments[0])
    y = torch.vmap(program)(x.reshape(arguments[0].shape), *arguments[1:], instead=_SECOND_ORDER)[0].reshape(len(x), -1)
    return pushforward(pushforward(y, x, keep=True)(directions), x, keep=False)(directions)


def _leaf(points: Tensor) -> Tensor:
    return points.detach().reshape(len(points), -1).requires_grad_()


def pushforward(y: Tensor, x: Tensor, keep: bool) -> Callable[[Tensor], Tensor]:
    """v -> (∂y/∂x) v. With `keep`, the result can be differentiated in its turn."""
    u = torch.zeros_like(y, requires_grad=True)
    pulled = torch.autograd.grad(y, x, u, create_graph=True, allow_unused=True)[0] if y.requires_grad else None

    def push(v: Tensor) -> Tensor:
        if pulled is None or not pulled.requires_grad:
            return torch.zeros_like(y)
        return torch.autograd.grad(pulled, u, v, retain_graph=True, create_graph=keep, materialize_grads=True)[0]

    return push
