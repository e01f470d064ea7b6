"""The methods that run an analysis: each uploads, submits and waits."""

# Naming Succeeded[...] builds a schema. All of them at import would slow every command down.
from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Unpack

from numpy.typing import ArrayLike
from pydantic import ValidationError

from stretchmap.client.answers import Result, Succeeded
from stretchmap.client.exporting import modules_as_files
from stretchmap.client.files import Data, ModelSource
from stretchmap.client.options import (
    AuditOptions,
    DepthProfileOptions,
    DiffOptions,
    DistancesOptions,
    ExpMapOptions,
    FlattenOptions,
    FrechetMeanOptions,
    GainSweepOptions,
    GeodesicOptions,
    LinearNetworkGeodesicOptions,
    RobustnessOptions,
)
from stretchmap.client.outcomes import raise_unless_succeeded
from stretchmap.client.routes import Routes
from stretchmap.client.running import check, finish, start
from stretchmap_core.kinds.depth_profile.spec import DepthProfileResult
from stretchmap_core.kinds.diff.spec import DiffResult
from stretchmap_core.kinds.distances.spec import DistancesResult
from stretchmap_core.kinds.exp_map.spec import ExpMapResult
from stretchmap_core.kinds.flatten.spec import FlattenResult
from stretchmap_core.kinds.frechet_mean.spec import FrechetMeanResult
from stretchmap_core.kinds.gain_sweep.spec import GainSweepResult
from stretchmap_core.kinds.geodesic.spec import GeodesicResult
from stretchmap_core.kinds.geometry.spec import GeometryResult
from stretchmap_core.kinds.linear_network_geodesic.spec import LinearNetworkGeodesicResult
from stretchmap_core.kinds.robustness.spec import RobustnessResult
from stretchmap_core.kinds.training_profile.spec import TrainingProfileResult
from stretchmap_core.spec.catalog import DEFAULT_KIND, kind_named
from stretchmap_core.spec.drafts import Draft


class Client(Routes):
    """A connection to a Stretchmap service. Close it, or use it in a `with` block.

    Whatever the service refuses raises StretchmapError with the service's code; `unavailable` means that it could
    not be reached. `timeout` is the silence, in seconds, after which a single request is given up. A request that
    finds the service away or busy is tried again for `retry_for` seconds.

    The methods for the kinds of analysis return the succeeded analysis, or raise its error. A model is the path of a
    file or an `nn.Module`, which is exported as in `upload_model`.
    """

    def analyze(
        self, model: Any = None, data: Data | None = None, kind: str = DEFAULT_KIND, **options: Any
    ) -> Succeeded[Any]:
        """An analysis of any kind. `options` are the fields of the kind's request, and those of `RunOptions`.

        `model` is the first model that the kind takes, or its list of them. Any others are given by their names.
        """
        answer: Any = Succeeded.__class_getitem__(kind_named(kind).result)
        return self._run(answer, kind, Draft.of(kind, model, data, options).options, data)

    def audit(
        self, model: ModelSource, data: Data | None = None, **options: Unpack[AuditOptions]
    ) -> Succeeded[GeometryResult]:
        """How a model stretches its inputs. Without `data` or `points`, 1,000 normal points are used."""
        return self._run(Succeeded[GeometryResult], "geometry", {"model": model, **options}, data)

    def depth_profile(
        self, model: ModelSource, data: Data | None = None, **options: Unpack[DepthProfileOptions]
    ) -> Succeeded[DepthProfileResult]:
        """The audit of the map up to each weight layer."""
        return self._run(Succeeded[DepthProfileResult], "depth_profile", {"model": model, **options}, data)

    def gain_sweep(
        self, model: ModelSource, data: Data | None = None, **options: Unpack[GainSweepOptions]
    ) -> Succeeded[GainSweepResult]:
        """The audit with the weights scaled by each of `gains`."""
        return self._run(Succeeded[GainSweepResult], "gain_sweep", {"model": model, **options}, data)

    def diff(
        self, model: ModelSource, baseline: ModelSource, data: Data | None = None, **options: Unpack[DiffOptions]
    ) -> Succeeded[DiffResult]:
        """How `model` differs from `baseline` on the same points, and which layers cause that."""
        return self._run(Succeeded[DiffResult], "diff", {"model": model, "baseline": baseline, **options}, data)

    def robustness(
        self, model: ModelSource, data: Data | None = None, **options: Unpack[RobustnessOptions]
    ) -> Succeeded[RobustnessResult]:
        """How small a change of each point alters a classifier's decision."""
        return self._run(Succeeded[RobustnessResult], "robustness", {"model": model, **options}, data)

    def training_profile(
        self, checkpoints: Sequence[ModelSource], data: Data | None = None, **options: Unpack[DepthProfileOptions]
    ) -> Succeeded[TrainingProfileResult]:
        """The audit of each checkpoint, and whether training was rich or lazy. The first is the untrained network."""
        fields = {"checkpoints": checkpoints, **options}
        return self._run(Succeeded[TrainingProfileResult], "training_profile", fields, data)

    def geodesic(
        self, model: ModelSource, data: Data | None = None, **options: Unpack[GeodesicOptions]
    ) -> Succeeded[GeodesicResult]:
        """Straight lines against shortest paths, between `pairs` or between pairs drawn from `data`."""
        return self._run(Succeeded[GeodesicResult], "geodesic", {"model": model, **options}, data)

    def distances(
        self, model: ModelSource, data: Data | None = None, **options: Unpack[DistancesOptions]
    ) -> Succeeded[DistancesResult]:
        """The length of the shortest path between every two of the latent points in `data`."""
        return self._run(Succeeded[DistancesResult], "distances", {"model": model, **options}, data)

    def frechet_mean(
        self, model: ModelSource, data: Data | None = None, **options: Unpack[FrechetMeanOptions]
    ) -> Succeeded[FrechetMeanResult]:
        """The place from which the latent points in `data` are least far, along shortest paths."""
        return self._run(Succeeded[FrechetMeanResult], "frechet_mean", {"model": model, **options}, data)

    def flatten(
        self, model: ModelSource, data: Data | None = None, **options: Unpack[FlattenOptions]
    ) -> Succeeded[FlattenResult]:
        """The decoder in coordinates that are nearly flat among the latent points in `data`. Its artifacts hold it."""
        return self._run(Succeeded[FlattenResult], "flatten", {"model": model, **options}, data)

    def exp_map(
        self, model: ModelSource, starts: ArrayLike, velocities: ArrayLike, **options: Unpack[ExpMapOptions]
    ) -> Succeeded[ExpMapResult]:
        """Where the geodesic from each start, with its velocity, is after one unit of time."""
        fields = {"model": model, "starts": starts, "velocities": velocities, **options}
        return self._run(Succeeded[ExpMapResult], "exp_map", fields)

    def linear_network_geodesic(
        self,
        start: ModelSource | ArrayLike,
        end: ModelSource | ArrayLike,
        **options: Unpack[LinearNetworkGeodesicOptions],
    ) -> Succeeded[LinearNetworkGeodesicResult]:
        """The shortest path between two deep linear networks, each a model or a square matrix."""
        fields = {"start": start, "end": end, **options}
        return self._run(Succeeded[LinearNetworkGeodesicResult], "linear_network_geodesic", fields)

    def _run(
        self, answer: type[Succeeded[Result]], kind: str, options: Mapping[str, Any], data: Data | None = None
    ) -> Succeeded[Result]:
        fields = dict(options)
        timeout, on_progress, on_upload = (fields.pop(name, None) for name in ("timeout", "on_progress", "on_upload"))
        example = fields.pop("example", None)
        with modules_as_files(Draft(kind, fields, data), example) as draft:
            check(draft)
            submitted = start(self, draft, on_upload)
        analysis = finish(self, submitted, timeout, on_progress)
        raise_unless_succeeded(analysis)
        try:
            return answer.model_validate(analysis.document)
        except ValidationError as error:
            raise self._connection.unreadable(f"the analysis {analysis.id}") from error
