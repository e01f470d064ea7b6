"""The metric's ellipses before and after flattening."""

from dataclasses import replace

import numpy as np
from torch import Tensor

from stretchmap_core.riemann.coordinates import Coordinates
from stretchmap_core.riemann.evaluator import MapEvaluator
from stretchmap_core.riemann.flattening import metric_factors
from stretchmap_core.riemann.latents import Latents
from stretchmap_core.riemann.plane_plots import plot_metric_ellipses
from stretchmap_core.riemann.planes import View, box_around, field_on

_SHOWN_POINTS = 2000


class _InCoordinates(MapEvaluator):
    """Has the map's metric as it is in the new coordinates."""

    def __init__(self, plain: MapEvaluator, coordinates: Coordinates) -> None:
        vars(self).update(vars(plain))
        self._plain, self._coordinates = plain, coordinates

    def jacobians(self, x: Tensor, wide: bool = False) -> Tensor:
        latents = self._coordinates.from_flat(x)
        return self._coordinates.factors(latents, metric_factors(self._plain, latents))


def plot_ellipses(latents: Latents, coordinates: Coordinates) -> dict[str, bytes]:
    """Draw both pictures among the points, with equal ranges of colour. A single latent has none."""
    space, name, points = latents.space, latents.loaded.map.first.input, latents.points[latents.some(_SHOWN_POINTS, 0)]
    flat = replace(space, evaluator=_InCoordinates(space.evaluator, coordinates))
    sides = {"before": (space, points, name), "after": (flat, coordinates.to_flat(points), f"flat_{name}")}
    plots, span = {}, 0.0
    for when, (own, places, label) in sides.items() if points.shape[1] > 1 else ():
        view = View.widest(places.numpy(), label)
        shown = view.project(places.numpy())
        if field := field_on(own, view, box_around(shown, 0.03)):
            field = field.near(shown)
            volumes = field.log_volume()
            plots[f"{when}.png"] = plot_metric_ellipses(field, shown, view, f"{when} flattening", span)
            span = float(np.ptp(volumes[np.isfinite(volumes)])) if np.isfinite(volumes).any() else 0.0
    return plots
