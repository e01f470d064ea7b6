"""Many small matrix products, read and written in place whatever their layout.

Libraries spend longer on setting up such a product, and on copying attention's heads apart, than on its arithmetic.
"""

from stretchmap_core.kernels.compiled.compiler import compiled
from stretchmap_core.kernels.compiled.language import (
    DOUBLE,
    FLOAT,
    TARGET,
    Array,
    Lanes,
    Total,
    Variable,
    groups,
    indices,
    lanes,
    loop,
    number,
)

_MOST_ROWS = 8


@compiled
def multiply(left: Array, right: Array, out: Array) -> None:
    """out = left @ right over the last two axes. Along the last, `right` and `out` must have no gaps."""
    for p, k, *batch in indices([out.shape[1], out.shape[0], *out.shape[2:-2]]):
        _product(*(each.at(k, p, *batch) for each in (left, right, out)))


@compiled
def multiply_rows(rows: Array, matrix: Array, bias: Array, out: Array) -> None:
    """out [1, count, m] = rows [1, count, n] @ matrix [1, 1, n, m] + bias [1, 1, m], for any number of rows."""
    _product(rows.at(0), matrix.at(0, 0), out.at(0), bias.at(0, 0))


def _product(left: Array, right: Array, out: Array, bias: Array | None = None) -> None:
    target, (height, columns) = TARGET.get(), out.shape
    # A block of sums stays in the registers, beside one row of `right` and one entry of `left`.
    across = min(-(-columns // target.width), target.registers // 8)
    down = min((target.registers - across - 1) // across, _MOST_ROWS)
    for first, size in groups(columns, across * target.width):
        parts = [Lanes(first + at, min(target.width, size - at)) for at in range(0, size, target.width)]
        for top, count in groups(height, down):
            starts = [number(0, FLOAT, part.count) if bias is None else bias[part,] for part in parts]
            sums = {(row, at): Variable(start) for row in range(count) for at, start in enumerate(starts)}
            for j in loop(left.shape[1]):
                vectors, factors = [right[j, part] for part in parts], [left[top + row, j] for row in range(count)]
                for (row, at), total in sums.items():
                    total.value += factors[row] * vectors[at]
            for (row, at), total in sums.items():
                out[top + row, parts[at]] = total.value


@compiled
def gram(rows: Array, out: Array, *, count: int) -> None:
    """The float64 products [points, count, count] of each point's `rows` [points, count, n] with each other."""
    target, length = TARGET.get(), rows.shape[2]
    width, side = target.width // 2, 4 if target.registers > 16 else 3
    for p in loop(rows.shape[0]):
        for top in range(0, count, side):
            for left in range(0, top + 1, side):
                down, across = (range(start, min(start + side, count)) for start in (top, left))
                sums = {(i, j): Total(length, width, DOUBLE) for i in down for j in across if j <= i}
                for part in lanes(length, width):
                    wide = {i: rows[p, i, part].to(DOUBLE) for i in {*down, *across}}
                    for (i, j), total in sums.items():
                        total.add(wide[i] * wide[j])
                for (i, j), total in sums.items():
                    out[p, i, j] = out[p, j, i] = total.value
