"""A map's whole input space, for the analyses that must evaluate the map between and beyond the request's points."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stretchmap_core.graph.branch import Branch
from stretchmap_core.graph.cost import Cost
from stretchmap_core.graph.program import descendants, example
from stretchmap_core.kernels import batched
from stretchmap_core.kernels.devices import MemoryBudget
from stretchmap_core.maps.cut import POINT, MissingInputsError
from stretchmap_core.maps.metric import in_metric, refuse_outside_range
from stretchmap_core.measure.loading import MapWithPoints, load_map
from stretchmap_core.measure.runtime import Runtime
from stretchmap_core.riemann.evaluator import MapEvaluator, Split, holding
from stretchmap_core.riemann.rulers import ruler_for
from stretchmap_core.spec.arrays import Floats
from stretchmap_core.spec.errors import Notice, StretchmapError
from stretchmap_core.spec.points import ValuePoints
from stretchmap_core.spec.requests import MapRequest

_COMPARED_POINTS = 64


@dataclass(frozen=True)
class InputSpace:
    """A loaded map, with evaluators that run it at any value of its input.

    Whatever bypasses the map's input, such as a condition or a skip connection, is held at its value for the first
    point.
    """

    loaded: MapWithPoints
    split: Split
    """Groups inputs by the branch that they take. The branches are without the metric."""
    evaluator: MapEvaluator
    """Gives outputs in the coordinates of the request's metric."""
    plain: MapEvaluator
    """Gives the model's own outputs."""

    @classmethod
    def of(cls, loaded: MapWithPoints, budget: MemoryBudget) -> "InputSpace | None":
        """Return the input space of a loaded map.

        It is None if the map branches on its own input and the points are not values of that input, since the model
        could not then be captured on a new branch.
        """
        loaded.refuse_different_lengths("A path between points")
        mapped, metric, first = loaded.map, loaded.request.metric, loaded.read(0, 1)
        branch, _, arguments = next(mapped.split(first))
        x, *rest = branch.prepare.outputs
        fed = POINT if POINT in first else mapped.selection.fed
        if descendants([x]).isdisjoint(rest):
            split = holding(branch, [each[0] for each in arguments[1:]])
        elif mapped.selection.padding is None and (fed == POINT or mapped.first.input == fed):

            def split(points: Tensor) -> Iterator[tuple[Branch, Tensor, list[Tensor]]]:
                samples = {name: value.expand(len(points), *value.shape[1:]) for name, value in first.items()}
                samples[fed] = points.to(mapped.dtype).reshape(samples[fed].shape)
                return ((taken, positions, given[1:]) for taken, positions, given in mapped.split(samples))
        else:
            return None

        def in_its_metric(points: Tensor) -> Iterator[tuple[Branch, Tensor, list[Tensor]]]:
            return ((in_metric(taken, metric), positions, held) for taken, positions, held in split(points))

        evaluator = MapEvaluator(in_its_metric, in_metric(branch, metric), mapped.device, budget, ruler_for(metric))
        plain = MapEvaluator(split, branch, mapped.device, budget)
        # A metric's coordinates are smooth, though they are written with switches.
        evaluator.has_creases = plain.has_creases
        return cls(loaded, split, evaluator, plain)

    @property
    def output_shape(self) -> tuple[int, ...]:
        """That of what `decoded` gives, before it is flattened."""
        shape = tuple(example(self.loaded.map.first.branch.function.outputs[0]).shape)
        return shape[:-1] if self.loaded.map.selection.spread else shape

    def decoded(self, points: Floats) -> Floats:
        """[..., d] -> [..., k]: the model's outputs, without the gaussian metric's spread. NaN stays NaN."""
        found = np.full((*points.shape[:-1], self.plain.output_dim), np.nan)
        if (finite := np.isfinite(points).all(-1)).any():
            found[finite] = self.plain.values(torch.from_numpy(points[finite])).numpy()
        return found[..., ::2] if self.loaded.map.selection.spread else found

    def refuse_unusable(self, points: Tensor, what: str) -> None:
        """Raise unless the map has a finite value, in the metric's range, at each of the [paths, k, d] points."""
        if len(lost := (~self.is_usable(points, what)).nonzero()):
            raise StretchmapError(
                "not_differentiable",
                f"The map's output is NaN or infinite at the {what} of path {int(lost[0])}. Choose points at which the "
                "model is defined.",
            )

    def is_usable(self, points: Tensor, what: str) -> Tensor:
        """[paths]: whether the map is finite at all of a path's [paths, k, d] points. Any other fault raises."""
        mapped, d = self.loaded.map, self.evaluator.input_dim
        if "quantized" in mapped.notices:
            raise StretchmapError(
                "not_differentiable",
                "The model is quantized, so the image of a path is a staircase, whose length says nothing of the "
                "network. Upload the floating-point model that it was made from.",
            )
        if points.shape[-1] != d:
            raise StretchmapError(
                "shape_mismatch",
                f"Each of the {what} has {points.shape[-1]:,} values, and the map's input {mapped.first.input!r} has "
                f"{d:,}. They are values of `input` itself: set `input` to the tensor that they belong to.",
            )
        finite = []
        for chunk in points.split(
            self.evaluator.budget.tile(points.shape[1] * Cost.of(mapped.first.branch).point_bytes)
        ):
            rows = chunk.reshape(-1, d)
            for branch, positions, held in self.split(rows):
                shape = example(branch.function.inputs[0]).shape
                x = rows[positions.cpu()].reshape(len(positions), *shape).to(mapped.device, mapped.dtype)
                refuse_outside_range(branch, [x, *held], self.loaded.request.metric)
            finite.append(self.evaluator.values(chunk).isfinite().flatten(1).all(1))
        return torch.cat(finite)

    def has_full_rank(self, points: Tensor) -> Tensor:
        """Tell for each of the [points, d] whether the metric G is regular, by the noise floor of the precision."""
        evaluator = self.evaluator
        d, m = evaluator.input_dim, evaluator.output_dim
        if m < d:
            return torch.zeros(len(points), dtype=torch.bool)
        floor, found = m * torch.finfo(evaluator.dtype).eps, []
        for chunk in points.split(evaluator.budget.tile(24 * m * d)):
            values = batched.svdvals(evaluator.jacobians(chunk, wide=True).nan_to_num(0, 0, 0))
            found.append((values[:, -1] > floor * values[:, 0]).cpu())
        return torch.cat(found)


def open_at(
    runtime: Runtime, request: MapRequest, values: list[Any], work: Callable[[MapWithPoints], float]
) -> InputSpace:
    """Load the request's map with `values` of its input as the points, and return its input space.

    `work` estimates the flops, which choose the device.
    """
    points = ValuePoints(values=values, at="map_input")
    try:
        loaded = load_map(runtime, request.model_copy(update={"preprocess": None}), points, work)
    except MissingInputsError as error:
        raise StretchmapError(
            error.code,
            f"{error.cause}. A geodesic holds those at their values for the first of its `points`: give a dataset "
            "(.npz, say) with an array for each input. Otherwise, or if the model also branches on its values, export "
            "it with those inputs fixed.",
        ) from error
    space = InputSpace.of(loaded, MemoryBudget.on(loaded.map.device, runtime.limits.memory_bytes))
    assert space is not None
    given = torch.from_numpy(np.reshape(values, (len(values), -1)))
    read = inputs_of(loaded, 0, len(values))
    if read.shape != given.shape or not torch.equal(read, given.to(loaded.map.dtype).double()):
        raise StretchmapError(
            "shape_mismatch",
            f"Points of shape {list(np.shape(values)[1:])} are not values of {loaded.map.first.input!r}, whose "
            f"shape is {list(loaded.map.point_shape)}. Give them in that order, flat or nested.",
        )
    return space


def inputs_of(loaded: MapWithPoints, start: int, stop: int) -> Tensor:
    """Return the values of the map's input at the points `start:stop`, as [points, d] in float64."""
    loaded.refuse_different_lengths("A path between points")
    mapped, branch = loaded.map, loaded.map.first.branch
    found = torch.empty(stop - start, branch.input_dim, dtype=torch.float64)
    size = MemoryBudget.on(torch.device("cpu"), 1 << 30).tile(Cost.of(branch).feed_bytes)
    for at in range(start, stop, size):
        for _, positions, arguments in mapped.split(loaded.read(at, min(at + size, stop))):
            found[positions.cpu() + at - start] = arguments[0].reshape(len(positions), -1).to("cpu", torch.float64)
    return found


def about_held_tensors(space: InputSpace, loaded: MapWithPoints) -> list[Notice]:
    """Warn if holding the other tensors at the first point's values changes the output at some of the points."""
    rows = np.unique(np.linspace(0, loaded.count - 1, _COMPARED_POINTS).astype(int)).tolist()
    branch = loaded.map.first.branch
    if len(branch.prepare.outputs) == 1:
        return []
    own = torch.stack([loaded.map.evaluate(loaded.read(row, row + 1)) for row in rows]).double()
    held = space.plain.values(torch.cat([inputs_of(loaded, row, row + 1) for row in rows]))
    if not ((own - held).abs() > 1e-3 * own.nan_to_num(0, 0, 0).abs().max()).any():
        return []
    message = (
        f"The output depends on more than {loaded.map.first.input!r} (a condition, or a skip connection). All paths "
        "hold that at its value for the first of the points, so they describe the map of that point alone. For another "
        "condition, put a point that has it first."
    )
    return [Notice("held_at_first_point", message)]
