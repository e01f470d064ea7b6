"""Writes numbers for people, with no fewer digits than it takes to tell different ones apart."""

from collections.abc import Iterable
from typing import Any

_ALL_DIGITS = 17


def rounded(value: float, digits: int = 4) -> str:
    # Rounded twice, so that 1200 is not written 1.2e+03.
    return f"{float(f'{value:.{digits}g}'):.{max(digits, 6)}g}"


def digits_apart(values: Iterable[Any], least: int = 4) -> int:
    """The fewest digits at which no two different floats among the values look the same."""
    distinct = {each for each in values if isinstance(each, float)}
    enough = (
        count for count in range(least, _ALL_DIGITS) if len({rounded(x, count) for x in distinct}) == len(distinct)
    )
    return next(enough, _ALL_DIGITS)
