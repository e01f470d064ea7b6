"""Max-pooling of [directions, points, images, height, width, channels], with the channels side by side in memory."""

import math
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from stretchmap_core.kernels.compiled.compiler import compiled
from stretchmap_core.kernels.compiled.language import (
    FLOAT,
    WORD,
    Array,
    Value,
    indices,
    lanes,
    loop,
    number,
    only_if,
    where,
)


class Window(NamedTuple):
    """Each has one entry for the height, and one for the width."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]


def _cells(window: Window, at: tuple[Value, Value], image: Array) -> Iterator[tuple[int, Value, Value, Value]]:
    """For each cell of a window: its number, whether it lies in the image, and its row and column, or else 0."""
    for cell, offsets in enumerate(product(*map(range, window.size))):
        y, x = (at[axis] * window.stride[axis] + (offsets[axis] - window.padding[axis]) for axis in range(2))
        inside = (y >= 0) & (y < image.shape[3]) & (x >= 0) & (x < image.shape[4])
        yield cell, inside, where(inside, y, 0), where(inside, x, 0)


@compiled
def pool(x: Array, out: Array, chosen: Array, touched: Array, *, window: Window, rectified: bool) -> None:
    """Write each window's largest entry to `out`, and the number of its cell to `chosen`.

    With `rectified` a ReLU follows, and `chosen` is -1 where that is off. `touched` [1, points] is set at the points
    where the largest entry occurs twice, or the ReLU is on its switch.
    """
    for p, n, *at in indices(out.shape[1:5]):
        cells = list(_cells(window, (at[0], at[1]), x))
        for c in lanes(out.shape[5]):
            top = second = number(-math.inf, FLOAT, c.count)
            best = number(-1, WORD, c.count)
            for cell, inside, row, column in cells:
                entry = where(inside, x[0, p, n, row, column, c], -math.inf)
                # As in torch, NaN wins.
                wins = (entry > top) | entry.equals(entry).equals(0)
                second = where(wins, top, where(entry > second, entry, second))
                top, best = where(wins, entry, top), where(wins, number(cell, WORD), best)
            tied = second.equals(top)
            if rectified:
                tied = (tied & (top > 0)) | top.equals(0)
                top, best = where(top <= 0, 0, top), where(top <= 0, -1, best)
            out[0, p, n, *at, c], chosen[0, p, n, *at, c] = top, best
            with only_if(tied.any()):
                touched[0, p] = 1


@compiled
def pick(tangents: Array, chosen: Array, out: Array, *, window: Window) -> None:
    """Take from each window the entry that `pool` chose."""
    for p, k, n, *at in indices([out.shape[1], out.shape[0], *out.shape[2:5]]):
        cells = list(_cells(window, (at[0], at[1]), tangents))
        for c in lanes(out.shape[5]):
            best, picked = chosen[0, p, n, *at, c], number(0, FLOAT, c.count)
            for cell, _, row, column in cells:
                picked = where(best.equals(cell), tangents[k, p, n, row, column, c], picked)
            out[k, p, n, *at, c] = picked


@compiled
def put_back(cotangents: Array, chosen: Array, out: Array, *, window: Window) -> None:
    """The transpose of `pick`: each entry of `out` is the sum over the windows that chose it."""
    pooled, image = chosen.shape[3:5], out.shape[3:5]
    tiles = window.size == window.stride and not any(window.padding)
    tiles &= all(count * step == size for count, step, size in zip(pooled, window.stride, image, strict=True))
    for p, k, n in indices([out.shape[1], out.shape[0], out.shape[2]]):
        if not tiles:
            for y, x in indices(image):
                for c in lanes(out.shape[5]):
                    out[k, p, n, y, x, c] = 0
        for y in loop(pooled[0]):
            for x in loop(pooled[1]):
                cells = list(_cells(window, (y, x), out))
                for c in lanes(out.shape[5]):
                    best, entry = chosen[0, p, n, y, x, c], cotangents[k, p, n, y, x, c]
                    for cell, _, row, column in cells:
                        part = where(best.equals(cell), entry, 0)
                        out[k, p, n, row, column, c] = part if tiles else out[k, p, n, row, column, c] + part
