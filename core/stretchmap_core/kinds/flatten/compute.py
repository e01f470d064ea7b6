"""The flatten analysis: fits new coordinates, judges them on unseen points, and writes and runs the three files."""

from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stretchmap_core.kernels import batched
from stretchmap_core.kinds.flatten.coordinate_files import Port, model_of
from stretchmap_core.kinds.flatten.decoder_file import NoDecoderError, decoder_file, relative_error
from stretchmap_core.kinds.flatten.findings import flatten_findings
from stretchmap_core.kinds.flatten.plots import plot_ellipses
from stretchmap_core.kinds.flatten.spec import FlattenRequest, FlattenResult
from stretchmap_core.measure.budget import too_large
from stretchmap_core.measure.quantities import Dimensions
from stretchmap_core.measure.runtime import Output, Runtime
from stretchmap_core.measure.statistics import Sections, Statistics
from stretchmap_core.measure.summaries import about_tails
from stretchmap_core.models.onnx.runtime import open_session
from stretchmap_core.riemann.coordinates import Coordinates
from stretchmap_core.riemann.flattening import FEWEST_POINTS, MOST_INPUTS, flatten
from stretchmap_core.riemann.latents import Latents
from stretchmap_core.riemann.limits import path_work
from stretchmap_core.spec.errors import Notice, StretchmapError

_RUN_POINTS, _METRIC_POINTS = 256, 256
# A fit runs the map about as often as this many paths do.
_AS_PATHS = 16
_LARGE_ERROR = 1e-3


def compute(request: FlattenRequest, runtime: Runtime) -> Output:
    """Return the flatness before and after, with the new decoder and both coordinate maps as ONNX files."""
    latents = Latents.open(runtime, request, path_work(_AS_PATHS), fewest=FEWEST_POINTS)
    evaluator, total = latents.space.evaluator, request.iterations + 1
    _refuse_sizes(latents)
    runtime.progress(0, total)
    fit = flatten(
        evaluator, latents.points, request.iterations, request.seed, lambda done: runtime.progress(done, total)
    )
    if fit is None:
        raise StretchmapError(
            "not_differentiable",
            f"Fewer than {FEWEST_POINTS} of the points have a finite, non-zero Jacobian, so there is no metric to fit. "
            "Check that they are latents of this decoder.",
        )
    before, after = (_sections(each, latents) for each in (fit.before, fit.after))
    files = _Files(latents, fit.coordinates, latents.points[latents.some(_RUN_POINTS, request.seed)])
    result = FlattenResult(
        map=latents.loaded.describe("coupling_layers", latents.facts.depth, latents.facts.device),
        checks=latents.facts.checks,
        before=before.flatness,
        after=after.flatness,
        output_error=files.output_error,
        round_trip_error=files.round_trip_error,
        fitted=fit.fitted,
        held_out=len(fit.held_out),
        has_decoder="decoder.onnx" in files.contents,
        warnings=[*latents.notices, *files.notices],
    )
    result.warnings += [*_cautions(result), *about_tails(result)]
    result.findings = flatten_findings(result)
    runtime.progress(total, total)

    def where_held_out(values: NDArray[Any] | bool, missing: float) -> NDArray[Any]:
        spread = np.full(len(latents.points), missing)
        spread[fit.held_out.numpy()] = values
        return latents.for_all(spread, missing)

    archives = latents.archives(
        flat=latents.for_all(fit.coordinates.to_flat(latents.points)),
        held_out=where_held_out(True, False),
        flatness_loss_before=where_held_out(before.per_point["flatness_loss"], np.nan),
        flatness_loss_after=where_held_out(after.per_point["flatness_loss"], np.nan),
    )
    return Output(result, archives, partial(plot_ellipses, latents, fit.coordinates), files.contents)


def _refuse_sizes(latents: Latents) -> None:
    d, m, name = latents.space.evaluator.input_dim, latents.space.evaluator.output_dim, latents.loaded.map.first.input
    if d > MOST_INPUTS:
        raise too_large(
            f"The map's input {name!r} has {d:,} values, and {MOST_INPUTS} can be flattened. Set `input` to the latent "
            f"tensor."
        )
    if m < d:
        raise StretchmapError(
            "singular_metric",
            f"The map has {d} inputs and only {m} outputs, so no coordinates make it flat. `flatten` is for decoders: "
            "set `input` to the latent tensor.",
        )


def _sections(factors: Tensor, latents: Latents) -> Sections:
    """The statistics of an audit, from the metric's [points, d, d] factors."""
    evaluator = latents.space.evaluator
    arrays = {"singular_values": batched.svdvals(factors).numpy(), "metric_factors": factors[:_METRIC_POINTS].numpy()}
    dimensions = Dimensions(evaluator.input_dim, evaluator.output_dim, latents.loaded.request.precision)
    return Statistics(arrays, dimensions, latents.facts.depth, "rms").sections()


class _Files:
    """The ONNX files by name, with their errors in onnxruntime at the [k, d] `points`."""

    def __init__(self, latents: Latents, coordinates: Coordinates, points: Tensor) -> None:
        mapped, d = latents.loaded.map, points.shape[1]
        dtype = torch.float64 if mapped.model.float_types == {torch.float64} else torch.float32
        shape = mapped.point_shape[1:] if len(mapped.point_shape) > 1 and mapped.point_shape[0] == 1 else (d,)
        latent, flat = Port(mapped.first.input, shape), Port(f"flat_{mapped.first.input}", (d,))
        to_flat, from_flat = (
            model_of(coordinates.to_flat, latent, flat, dtype),
            model_of(coordinates.from_flat, flat, latent, dtype),
        )
        self.contents = {"to_flat.onnx": to_flat.SerializeToString(), "from_flat.onnx": from_flat.SerializeToString()}
        self.notices: list[Notice] = []

        (there,) = open_session(to_flat).run(None, {latent.name: points.to(dtype).reshape(-1, *shape).numpy()})
        (back,) = open_session(from_flat).run(None, {flat.name: there})
        self.round_trip_error = relative_error(back, points.numpy())
        values = latents.space.plain.values
        expected = values(points).numpy()
        try:
            self.contents["decoder.onnx"], self.output_error = decoder_file(latents.loaded, from_flat, there, expected)
        except NoDecoderError as reason:
            self.output_error = relative_error(values(torch.from_numpy(back).double().flatten(1)).numpy(), expected)
            message = (
                f"The decoder could not be written as ONNX ({reason}), so there is no decoder.onnx. Run from_flat.onnx "
                "and then your own decoder, which gives the same."
            )
            self.notices.append(Notice("no_decoder_file", message))


def _cautions(result: FlattenResult) -> list[Notice]:
    notices = []
    if (result.after.relative_loss or 0) > (result.before.relative_loss or 0) + 1e-3:
        message = "On unseen points the new coordinates are less flat than the old, so keep those."
        notices.append(Notice("not_flatter", f"{message} More points, or fewer `iterations`, may do better."))
    if not result.output_error <= _LARGE_ERROR:
        message = (
            f"The new decoder's outputs differ from the old one's by up to {result.output_error:.2g} of the largest."
        )
        notices.append(
            Notice("outputs_differ", f"{message} That is rounding: in half precision, or at far-flung points.")
        )
    return notices
