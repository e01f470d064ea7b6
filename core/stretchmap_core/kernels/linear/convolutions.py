"""The rule for a convolution with constant weights. It is linear, and its transpose is a convolution too."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from stretchmap_core.graph.program import computed_inputs, example
from stretchmap_core.kernels.linear.products import has_onednn
from stretchmap_core.kernels.linear.steps import Context, Local, Slope, Step

aten = torch.ops.aten

# The libraries compute this many channels of the result at once, whether or not there are as many.
_CHANNELS_AT_ONCE = 16


@dataclass(frozen=True)
class _Convolution:
    weight: Tensor
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    groups: int
    shape: Sequence[int]
    """Of its input."""

    def __call__(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if self.weight.ndim == 4 and has_onednn(self.weight):
            options = self.padding, self.stride, self.dilation, self.groups
            y: Tensor = torch.ops.mkldnn._convolution_pointwise.default(
                x, self._reordered, bias, *options, "none", [], ""
            )
            return y
        zeros = [0] * len(self.stride)
        return torch.convolution(
            x, self.weight, bias, self.stride, self.padding, self.dilation, False, zeros, self.groups
        )

    @cached_property
    def _reordered(self) -> Tensor:
        # oneDNN would otherwise do this in every call. The images then stay in its layout, with the channels last.
        options = self.padding, self.stride, self.dilation, self.groups, list(self.shape)
        weight: Tensor = torch.ops.mkldnn._reorder_convolution_weight(self.weight.contiguous(), *options)
        return weight

    @property
    def _reach(self) -> list[int]:
        return [gap * (size - 1) for gap, size in zip(self.dilation, self.weight.shape[2:], strict=True)]

    def transpose(self, result_shape: Sequence[int]) -> Callable[[Tensor], Tensor]:
        weight, groups = self.weight, self.groups
        rest = [reach - pad for reach, pad in zip(self._reach, self.padding, strict=True)]
        if weight.ndim == 4 and groups == 1 and 4 * weight.shape[1] <= _CHANNELS_AT_ONCE and weight.is_cpu:
            return self._transpose_in_blocks(result_shape)
        if set(self.stride) == {1} and min(rest) >= 0:
            # Without a stride, the transpose is a convolution with the mirrored kernel, and that runs faster.
            mirrored = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1).flip(list(range(2, weight.ndim)))
            return _Convolution(mirrored, self.stride, rest, self.dilation, groups, result_shape)
        sizes = zip(self.shape[2:], self.padding, self._reach, self.stride, strict=True)
        unused = [(size + 2 * pad - reach - 1) % stride for size, pad, reach, stride in sizes]
        weight = weight.contiguous(memory_format=torch.channels_last) if weight.ndim == 4 else weight
        return lambda y: torch.convolution(
            y, weight, None, self.stride, self.padding, self.dilation, True, unused, groups
        )

    def _transpose_in_blocks(self, result_shape: Sequence[int]) -> Callable[[Tensor], Tensor]:
        """An image has too few channels to keep the processor busy, so a block of its pixels is taken as channels.

        Pixel `block · q + r` gets `weight[k] · y[step · q + t]` wherever `k · dilation = r + padding - t · stride`.
        """
        channels, weight = self.weight.shape[1], self.weight
        steps = [max(1, int((_CHANNELS_AT_ONCE / channels) ** 0.5 / stride)) for stride in self.stride]
        blocks = [step * stride for step, stride in zip(steps, self.stride, strict=True)]
        counts = [-(-size // block) for size, block in zip(self.shape[2:], blocks, strict=True)]
        margins, skipped = [], []
        for axis, (stride, pad, gap) in enumerate(zip(self.stride, self.padding, self.dilation, strict=True)):
            first, last = -((self._reach[axis] - pad) // stride), (blocks[axis] - 1 + pad) // stride
            last = max(first, last)
            places = torch.arange(blocks[axis])[:, None] + pad - stride * torch.arange(first, last + 1)
            picks = places[..., None] == gap * torch.arange(self.weight.shape[2 + axis])
            weight = torch.tensordot(weight, picks.to(weight), ([2], [2]))
            # A convolution pads both ends alike, so whole blocks are added at the start, and cut off afterwards.
            beyond = steps[axis] * (counts[axis] - 1) + last + 1 - result_shape[2 + axis]
            skipped.append(max(0, -(-(max(beyond, 0) + first) // steps[axis])))
            margins.append(steps[axis] * skipped[-1] - first)
        # From [outputs, channels, row, tap, column, tap].
        blocked = _Convolution(weight.permute(2, 4, 1, 0, 3, 5).flatten(0, 2), steps, margins, [1, 1], 1, result_shape)

        def transposed(y: Tensor) -> Tensor:
            x = blocked(y).narrow(2, skipped[0], counts[0]).narrow(3, skipped[1], counts[1])
            x = x.unflatten(1, (*blocks, channels)).permute(0, 3, 4, 1, 5, 2)
            return torch.reshape(x, (len(y), channels, counts[0] * blocks[0], -1))[
                ..., : self.shape[2], : self.shape[3]
            ]

        return transposed


def convolution(node: Node, context: Context) -> Step | None:
    args: Any = node.args
    x, weight, bias, *options, is_transposed, extra, groups = args
    if computed_inputs(node) != [x] or x in (weight, bias) or not example(x).numel():
        return None
    axes, shapes = example(weight).ndim - 2, (example(x).shape, example(node).shape)
    # An operator may give one number for all axes.
    stride, padding, dilation, extra = ([*each] * (axes // len(each)) for each in (*options, extra))
    if is_transposed and any(more >= step for more, step in zip(extra, stride, strict=True)):
        return None
    plain = _Convolution(example(weight), stride, padding, dilation, groups, shapes[is_transposed])
    transpose = cache(lambda: plain.transpose(shapes[not is_transposed]))
    forwards, backwards = on_images(plain), on_images(lambda y: transpose()(y))
    shift = None if bias is None else example(bias).contiguous()
    if not is_transposed:
        slope, apply = Slope(forwards, backwards), on_images(lambda images: plain(images, shift))
        return Step([x], lambda value: Local(apply(value), [slope]))
    slope, offset = Slope(backwards, forwards), 0 if shift is None else shift.reshape(-1, *[1] * axes)
    return Step([x], lambda value: Local(backwards(value) + offset, [slope]))


def on_images(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """Make the directions and the points part of an operator's own batch."""
    return lambda batch: function(batch.flatten(0, 2)).unflatten(0, batch.shape[:3])


MAKERS = {aten.convolution: convolution}
