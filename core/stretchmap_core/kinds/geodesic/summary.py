"""The statistics over all pairs."""

from collections.abc import Iterable, Sequence

import numpy as np

from stretchmap_core.kinds.geodesic.spec import PairPaths, Path, PathSummary
from stretchmap_core.measure.significance import rank_correlation
from stretchmap_core.measure.summaries import summarise
from stretchmap_core.riemann.curves import LENGTH_TOLERANCE
from stretchmap_core.spec.results import Summary

# Distances that agree to this share differ by rounding alone, and tie.
_TIE = 1e-6


def summarise_paths(pairs: Sequence[PairPaths]) -> PathSummary:
    """Summarise the length ratios and speeds of all pairs. Paths that are null are left out."""
    distances = np.array([(pair.latent_distance, pair.geodesic.length) for pair in pairs if pair.geodesic]).reshape(
        -1, 2
    )
    return PathSummary(
        pairs=len(pairs),
        converged_fraction=sum(bool(pair.geodesic and pair.geodesic.converged) for pair in pairs) / len(pairs),
        length_ratio=_summary(pair.length_ratio for pair in pairs),
        spherical_length_ratio=_summary(length_ratio(pair.spherical, pair.geodesic) for pair in pairs),
        linear_speed_cv=_summary(pair.linear.speed_cv for pair in pairs if pair.linear),
        spherical_speed_cv=_summary(pair.spherical.speed_cv for pair in pairs if pair.spherical),
        rank_correlation=rank_correlation(distances[:, 0], distances[:, 1], _TIE),
    )


def length_ratio(path: Path | None, geodesic: Path | None) -> float | None:
    return path.length / geodesic.length if path and geodesic and geodesic.length else None


def _summary(values: Iterable[float | None]) -> Summary | None:
    return summarise(np.array([each for each in values if each is not None], np.float64), rounding=LENGTH_TOLERANCE)
