"""Pictures of the metric over a two-dimensional input space."""

import traceback

import numpy as np

from stretchmap_core.kernels.devices import MemoryBudget
from stretchmap_core.kinds.geometry.spec import GeometryResult
from stretchmap_core.measure.loading import MapWithPoints
from stretchmap_core.riemann.input_space import InputSpace, inputs_of
from stretchmap_core.riemann.plane_plots import plot_flattening_loss, plot_metric_ellipses
from stretchmap_core.riemann.planes import View, box_around, field_on
from stretchmap_core.spec.arrays import Floats
from stretchmap_core.spec.errors import Notice
from stretchmap_core.spec.points import GridPoints

_BLOCKS, _BLOCK_POINTS = 8, 250
_MEMORY_BYTES = 1 << 29


def landscape_plots(loaded: MapWithPoints, result: GeometryResult) -> dict[str, bytes]:
    """Draw the metric if the map's input has two values. If the drawing fails, `result` gets a warning."""
    if result.map.input_dim != 2 or result.map.steps or loaded.map.selection.padding:
        return {}
    try:
        return _plots(loaded, result)
    except Exception as error:
        # The grid goes where the points do not, and the model may fail there. The result stands without pictures.
        traceback.print_exception(error)
        message = f"The metric could not be drawn between the points ({type(error).__name__}). No number is affected."
        result.warnings.append(Notice("plot_skipped", message))
        return {}


def _plots(loaded: MapWithPoints, result: GeometryResult) -> dict[str, bytes]:
    space = InputSpace.of(loaded, MemoryBudget.on(loaded.map.device, _MEMORY_BYTES))
    if space is None:
        return {}
    points = _some_points(loaded)
    # A grid's points fill its box, and would only hide the picture.
    is_grid = isinstance(getattr(loaded.request, "points", None), GridPoints)
    view = View.whole(result.map.input)
    field = field_on(space, view, box_around(points, 0 if is_grid else 0.03))
    if field is None:
        return {}
    shown = points[:0] if is_grid else points
    note = "other inputs as at the first point" if len(loaded.map.first.branch.function.inputs) > 1 else ""
    plots = {"metric_ellipses.png": plot_metric_ellipses(field, shown, view, note)}
    if result.flatness.alpha:
        plots["flattening_loss.png"] = plot_flattening_loss(field, result.flatness.alpha, shown, view, note)
    return plots


def _some_points(loaded: MapWithPoints) -> Floats:
    """Runs of points spread over all of them, the first and the last included."""
    if loaded.count <= _BLOCKS * _BLOCK_POINTS:
        points = inputs_of(loaded, 0, loaded.count).numpy()
    else:
        starts = np.linspace(0, loaded.count - _BLOCK_POINTS, _BLOCKS).astype(int).tolist()
        points = np.concatenate([inputs_of(loaded, start, start + _BLOCK_POINTS).numpy() for start in starts])
    kept: Floats = points[np.isfinite(points).all(1)]
    return kept
