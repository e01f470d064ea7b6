"""Opens a request's points as places in the map's input space, for the analyses that work among them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stretchmap_core.kernels.devices import MemoryBudget
from stretchmap_core.measure.classifier import notices_of
from stretchmap_core.measure.loading import MapWithPoints, load_map
from stretchmap_core.measure.point_pass import verify
from stretchmap_core.measure.point_table import TableFacts
from stretchmap_core.measure.runtime import Runtime
from stretchmap_core.riemann.input_space import InputSpace, about_held_tensors, inputs_of, open_at
from stretchmap_core.riemann.limits import refuse_too_many, refuse_too_many_references
from stretchmap_core.spec.errors import Notice, StretchmapError
from stretchmap_core.spec.latents import LatentsRequest
from stretchmap_core.spec.points import PointsSpec
from stretchmap_core.spec.requests import MapRequest


def open_among(
    runtime: Runtime,
    request: MapRequest,
    points: PointsSpec,
    labels: str | int | None,
    work: Callable[[MapWithPoints], float],
) -> tuple[InputSpace, MapWithPoints, Tensor]:
    """Return the input space, the map with its points, and those as [n, d] values of its input."""
    loaded = load_map(runtime, request, points, work, labels)
    refuse_too_many(runtime.limits, loaded, 1, 1)
    refuse_too_many_references(runtime.limits, loaded)
    places = inputs_of(loaded, 0, loaded.count)
    if not len(finite := places[places.isfinite().all(1)]):
        raise StretchmapError("invalid_dataset", "Every reference point holds NaN or infinity. Give finite `points`.")
    budget = MemoryBudget.on(loaded.map.device, runtime.limits.memory_bytes)
    return InputSpace.of(loaded, budget) or open_at(runtime, request, finite[:1].tolist(), work), loaded, places


@dataclass(frozen=True)
class Latents:
    """A verified map, and those of the request's points at which it has a finite value."""

    space: InputSpace
    loaded: MapWithPoints
    points: Tensor
    """[n, d]"""
    rows: Tensor
    """[n]: their positions among all the points."""
    facts: TableFacts
    notices: list[Notice]

    @classmethod
    def open(
        cls, runtime: Runtime, request: LatentsRequest, work: Callable[[MapWithPoints], float], fewest: int
    ) -> "Latents":
        """Raises `invalid_dataset` for fewer than `fewest` usable points."""
        space, loaded, places = open_among(runtime, request, request.points, request.labels, work)
        rows = places.isfinite().all(1).nonzero()[:, 0]
        rows = rows[space.is_usable(places[rows, None], "points")]
        if len(rows) < fewest:
            raise StretchmapError(
                "invalid_dataset",
                f"This analysis needs {fewest} or more points with a finite output, and has {len(rows)}. Give more.",
            )
        facts = verify(loaded, request.seed, runtime.limits.memory_bytes)
        notices = [*facts.notices, *notices_of(space.loaded), *loaded.notices, *about_held_tensors(space, loaded)]
        if lost := loaded.count - len(rows):
            message = f"{lost:,} of {loaded.count:,} points are left out: their input or output holds NaN or infinity."
            notices.append(Notice("non_finite", f"{message} Their rows in the arrays are NaN."))
        return cls(space, loaded, places[rows], rows, facts, list(dict.fromkeys(notices)))

    def for_all(self, values: Tensor | NDArray[Any], missing: float = np.nan) -> NDArray[Any]:
        """Values for the usable points, as an array with a row for each of the request's points."""
        own = np.asarray(values)
        if len(own) == self.loaded.count:
            return own
        spread = np.full((self.loaded.count, *own.shape[1:]), missing, own.dtype)
        spread[self.rows.numpy()] = own
        return spread

    def archives(self, **samples: NDArray[Any]) -> dict[str, Mapping[str, NDArray[Any]]]:
        """samples.npz with these arrays, and the dataset's ids and labels beside it."""
        return {"samples.npz": samples, **self.loaded.archives}

    def some(self, count: int, seed: int) -> Tensor:
        """The positions of at most `count` of the usable points, in order."""
        return torch.randperm(len(self.points), generator=torch.Generator().manual_seed(seed))[:count].sort().values
