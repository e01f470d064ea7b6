"""The common activations, with value and slope from one exponential. Slopes keep their digits where they saturate."""

import math
from collections.abc import Callable, Sequence

from stretchmap_core.kernels.compiled.compiler import compiled
from stretchmap_core.kernels.compiled.language import FLOAT, WORD, Array, Value, lanes, loop, only_if, where

Activation = Callable[[Value], tuple[Value, Value]]

# Below this, exp is no normal float32.
_LEAST_EXPONENT = -87.3
# ln 2 in two parts, the first so short that its multiples are exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH
# erfc(x) exp(x²) as a polynomial in 1 / (1 + p x), good to 1.5e-7: Abramowitz and Stegun, formula 7.1.26.
_ERFC_P, _ERFC = 0.3275911, (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The highest power comes first."""
    total = x * coefficients[0] + coefficients[1]
    for each in coefficients[2:]:
        total = total * x + each
    return total


def _exponential(x: Value) -> tuple[Value, Value]:
    """exp x and exp x - 1, both to their last digits, for x <= 0."""
    is_lost = x < _LEAST_EXPONENT
    x = where(is_lost, _LEAST_EXPONENT, x)
    # Adding 1.5 · 2²³ rounds to a whole number, and leaves that in the lowest bits.
    shifted = x * (1 / math.log(2)) + 3.0 * 2**22
    twos = shifted - 3.0 * 2**22
    rest = x - twos * _LN2_HIGH - twos * _LN2_LOW
    series = _polynomial(rest, [1 / math.factorial(power) for power in range(7, 0, -1)]) * rest
    scale = where(is_lost, 0, ((shifted.bits_as(WORD) + 127) << 23).bits_as(FLOAT))
    return series * scale + scale, series * scale + (scale - 1)


def tanh(x: Value) -> tuple[Value, Value]:
    e, less_one = _exponential(abs(x) * -2)
    share = 1 / (1 + e)
    return where(x > 0, -less_one, less_one) * share, 4 * e * share * share


def sigmoid(x: Value) -> tuple[Value, Value]:
    e = _exponential(-abs(x))[0]
    share = 1 / (1 + e)
    return where(x > 0, 1, e) * share, e * share * share


def silu(x: Value) -> tuple[Value, Value]:
    gate, slope = sigmoid(x)
    return x * gate, gate + x * slope


def gelu(x: Value) -> tuple[Value, Value]:
    e = _exponential(x * x * -0.5)[0]
    tail = _polynomial(1 / (1 + abs(x) * (_ERFC_P / math.sqrt(2))), _ERFC) * e * 0.5
    below = where(x > 0, 1 - tail, tail)
    return x * below, below + x * e * (1 / math.sqrt(2 * math.pi))


def relu(x: Value) -> tuple[Value, Value]:
    return where(x <= 0, 0, x), where(x <= 0, 0, 1)


@compiled
def activate(x: Array, values: Array, slopes: Array, touched: Array, *, function: Activation) -> None:
    """Fill `values` and `slopes`, which are laid out like `x` [1, points, ...].

    For a ReLU, `touched` [1, points] is set at the points where an entry is exactly 0.
    """
    x, values, slopes = x.flat(), values.flat(), slopes.flat()
    for p in loop(x.shape[1]):
        for j in lanes(x.shape[2]):
            values[0, p, j], slopes[0, p, j] = function(entries := x[0, p, j])
            if function is relu:
                with only_if(entries.equals(0).any()):
                    touched[0, p] = 1
