"""Rank statistics, and the p-value of Student's t.

The ranks are computed here because `scipy.stats` takes a second to import, and cannot treat values that differ by
rounding alone as tied.
"""

import math

import numpy as np
import scipy
from numpy.typing import NDArray

from stretchmap_core.spec.arrays import Floats


def ranks(values: Floats, tie: float = 0.0) -> Floats:
    """Rank the values from 1. Those that are equal, or within the share `tie` of the next, get their mean rank."""
    distinct, groups = np.unique(values, return_inverse=True)
    groups = np.concatenate([[0], np.diff(distinct) > tie * np.abs(distinct[1:])]).cumsum()[groups]
    counts = np.bincount(groups)
    shared: Floats = (np.cumsum(counts) - (counts - 1) / 2)[groups]
    return shared


def rank_correlation(first: Floats, second: Floats, tie: float = 0.0) -> float | None:
    """Return Spearman's correlation, or None for under 3 values or a constant array. `tie` is as for `ranks`."""
    a, b = (ranks(each, tie) - (len(each) + 1) / 2 for each in (first, second))
    size = math.sqrt((a @ a) * (b @ b))
    return float(np.clip(a @ b / size, -1, 1)) if size and len(a) >= 3 else None


def auroc(scores: Floats, positive: NDArray[np.bool_]) -> float | None:
    """Return the chance that a positive scores above a negative, with ties counted half. It is None without both."""
    count = int(positive.sum())
    pairs = count * (len(scores) - count)
    return float(ranks(scores)[positive].sum() - count * (count + 1) / 2) / pairs if pairs else None


def student_tails(t: float, freedom: int) -> float:
    """Return the two-sided p-value P(|T| >= |t|) of Student's T with that many degrees of freedom."""
    return float(2 * scipy.special.stdtr(freedom, -abs(t)))


def rank_sum_test(ranked: Floats, inside: NDArray[np.bool_]) -> float:
    """Return the two-sided p-value of Mann and Whitney's test of the points `inside` against the rest.

    `ranked` comes from `ranks`. Ties are not corrected for, which errs on the side of a larger p-value.
    """
    count, size = len(ranked), int(inside.sum())
    spread = math.sqrt(size * (count - size) * (count + 1) / 12)
    return math.erfc(abs(ranked[inside].sum() - size * (count + 1) / 2) / spread / math.sqrt(2))


def share_test(ones: Floats, inside: NDArray[np.bool_]) -> float:
    """Return twice the one-sided p-value of Fisher's exact test of the share of ones `inside` against the rest."""
    count, size, total, seen = len(ones), int(inside.sum()), int(ones.sum()), int(ones[inside].sum())
    hits = np.arange(max(0, size + total - count), min(size, total) + 1)
    cells = np.array([hits, size - hits, total - hits, count - size - total + hits])
    chances = scipy.special.softmax(-scipy.special.gammaln(cells + 1).sum(0))
    return min(1.0, 2 * float(min(chances[hits <= seen].sum(), chances[hits >= seen].sum())))
