"""Puts paths into a result: their points as short JSON, and warnings that name the paths concerned."""

import math
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from stretchmap_core.inputs.wording import first_few
from stretchmap_core.spec.errors import Notice

_MOST_SHOWN = 8


def warn_of_paths(code: str, affected: Sequence[bool], message: str) -> list[Notice]:
    """Return a warning if any path is `affected`. `message` has `{paths}` where their numbers are to go."""
    if not (rows := np.flatnonzero(affected).tolist()):
        return []
    listed = first_few([str(row) for row in rows])
    return [Notice(code, message.format(paths=f"path{'s' * (len(rows) > 1)} {listed}"))]


def as_place(point: Sequence[float]) -> str:
    """A point for a sentence: (1.2, -0.5)."""
    return f"({', '.join(f'{each:.4g}' for each in point[:_MOST_SHOWN])}{', …' * (len(point) > _MOST_SHOWN)})"


def rounded_points(points: Tensor) -> list[list[float]]:
    """Return [n, d] points as lists. The inner ones keep eight digits of the path's extent, which halves the JSON."""
    rows: list[list[float]] = points.tolist()
    if not (extent := float((points - points[0]).abs().max())):
        return rows
    decimals = 7 - math.floor(math.log10(extent))
    return [rows[0], *([round(value, decimals) for value in row] for row in rows[1:-1]), rows[-1]]
