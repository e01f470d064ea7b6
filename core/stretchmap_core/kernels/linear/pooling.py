"""Rules for pooling over images. A max-pool only picks entries, so its slope is the record of which."""

import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from stretchmap_core.graph.program import example, packet_of
from stretchmap_core.kernels.compiled import pools
from stretchmap_core.kernels.linear.convolutions import on_images
from stretchmap_core.kernels.linear.steps import Context, Local, Slope, Step, empty_in_order

aten = torch.ops.aten

_CHANNELS_LAST = (0, 1, 2, 4, 5, 3)
# The loop over a window is written out.
_LARGEST_WINDOW = 25


def max_pool(node: Node, context: Context) -> Step | None:
    """A max-pool, with the ReLU before or after it. The two commute, so the ReLU is taken on the smaller image."""
    is_after = node.target is aten.relu.default
    pool = node.all_input_nodes[0] if is_after else node
    if is_after and len(pool.users) > 1:
        return None
    if pool.target is operator.getitem and pool.args[1] == 0:
        pool = pool.all_input_nodes[0]
    if packet_of(pool) not in (aten.max_pool2d, aten.max_pool2d_with_indices) or pool.kwargs:
        return None
    args: Any = (*pool.args, *(None, None, (), (0,), (1,))[len(pool.args) :])
    x, size, stride, padding, dilation = args[:5]
    window = pools.Window(*((*each, *each)[:2] for each in (size, stride or size, padding)))
    is_before = x.target is aten.relu.default and len(x.users) == 1
    # The ties that another clamp causes are told apart only by the general rule.
    if context.switches.rests(x if is_before else pool) or set(dilation) != {1} or example(x).ndim != 4:
        return None
    if window.size[0] * window.size[1] > _LARGEST_WINDOW or not context.compiles_tangents(x):
        return None
    before, after = example(x).shape, example(node).shape

    def rule(value: Tensor) -> Local:
        points = value.shape[1]
        out, touched = _images((1, points, *after), value), torch.zeros(1, points, dtype=torch.bool)
        chosen = torch.empty(_channels_last(out).shape, dtype=torch.int32)
        pools.pool(
            _channels_last(value), _channels_last(out), chosen, touched, window=window, rectified=is_before or is_after
        )

        def through(loop: Any, shape: torch.Size, batch: Tensor) -> Tensor:
            result = _images((len(batch), points, *shape), batch)
            loop(_channels_last(batch), chosen, _channels_last(result), window=window)
            return result

        slope = Slope(lambda each: through(pools.pick, after, each), lambda each: through(pools.put_back, before, each))
        return Local(out, [slope], touched[0])

    return Step([x.all_input_nodes[0] if is_before else x], rule)


def _images(shape: tuple[int, ...], like: Tensor) -> Tensor:
    return empty_in_order(shape, _CHANNELS_LAST, like)


def _channels_last(batch: Tensor) -> Tensor:
    turned = batch.permute(_CHANNELS_LAST)
    return turned if turned.stride(-1) == 1 else turned.contiguous()


def average_pool(node: Node, context: Context) -> Step | None:
    x = node.all_input_nodes[0]
    if node.kwargs or example(x).ndim != 4:
        return None
    options, shape = [*node.args[1:], *((), (0, 0), False, True, None)[len(node.args) - 2 :]], example(x).shape[1:]

    def spread(y: Tensor) -> Tensor:
        # Only the shape and the layout of the input are read.
        like = empty_in_order((len(y), *shape), (0, 2, 3, 1), y)
        spread: Tensor = aten.avg_pool2d_backward.default(y, like, *options)
        return spread

    average = on_images(lambda images: aten.avg_pool2d.default(images, *options))
    slope = Slope(average, on_images(spread))
    return Step([x], lambda value: Local(average(value), [slope]))


MAKERS = {**dict.fromkeys([aten.max_pool2d, aten.relu, operator.getitem], max_pool), aten.avg_pool2d: average_pool}
