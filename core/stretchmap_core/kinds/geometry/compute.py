"""The geometry analysis: shards of per-point spectra, then one merge that writes the report."""

from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from stretchmap_core.graph import weights
from stretchmap_core.graph.branch import Branch
from stretchmap_core.kernels.directions import Directed
from stretchmap_core.kernels.kernel import Kernel
from stretchmap_core.kinds.geometry import curvature, groups, iteration, matrices
from stretchmap_core.kinds.geometry.alignment import Aligned, align
from stretchmap_core.kinds.geometry.comparison_plots import plot_alignment, plot_null_baseline
from stretchmap_core.kinds.geometry.direction_plots import plot_directions
from stretchmap_core.kinds.geometry.field_plots import plot_field
from stretchmap_core.kinds.geometry.fields import direction_axes, field_of, with_ridge_share
from stretchmap_core.kinds.geometry.findings import geometry_findings
from stretchmap_core.kinds.geometry.landscapes import landscape_plots
from stretchmap_core.kinds.geometry.null_baseline import Signature, null_baseline
from stretchmap_core.kinds.geometry.plots import plot_exponents, plot_lyapunov_spectrum, plot_spectrum
from stretchmap_core.kinds.geometry.shuffling import shuffled
from stretchmap_core.kinds.geometry.spec import GeometryRequest, GeometryResult, SensitivePoint
from stretchmap_core.kinds.geometry.tokens import token_directions
from stretchmap_core.measure.budget import Load, method_for, refuse_what_cannot_fit, spans_for, spectra_work
from stretchmap_core.measure.classifier import Classifier
from stretchmap_core.measure.collector import metric_subsample, most_sensitive
from stretchmap_core.measure.loading import MapWithPoints, load_map
from stretchmap_core.measure.point_pass import PointPass
from stretchmap_core.measure.point_table import PointTable, TableFacts
from stretchmap_core.measure.point_views import point_views
from stretchmap_core.measure.quantities import Dimensions
from stretchmap_core.measure.runtime import Output, Runtime
from stretchmap_core.measure.shards import ShardRunner
from stretchmap_core.measure.statistics import Statistics
from stretchmap_core.measure.summaries import about_tails, heavy_columns
from stretchmap_core.measure.variants import errors_about
from stretchmap_core.spec.errors import Notice
from stretchmap_core.spec.point_views import MOST_VIEWS


def compute(request: GeometryRequest, runtime: Runtime) -> Output:
    """Measure the map at all points, and add the sections that `null_draws`, `labels` and a grid or slice ask for."""
    if request.keeps_whole_matrices:
        request = request.model_copy(update={"method": "exact"})
    work = spectra_work(request, (request.steps or 1) * (1 + request.null_draws))
    loaded = load_map(runtime, request, request.points, work, request.labels, request.groups)
    passes = _Passes(runtime, request, loaded)
    report = _Report(request, loaded, passes)
    if request.null_draws:
        report.add_null_baseline()
    aligned = report.add_alignment(runtime.limits.memory_bytes)
    report.add_field(aligned)
    if request.curvature:
        report.add_curvature(runtime.limits.memory_bytes)
    result = report.finished()
    drawings = report.drawings
    drawings.append(partial(landscape_plots, loaded, result))
    files = point_views(loaded.data or loaded, result.alignment.most_sensitive) if result.alignment else report.views()
    return Output(
        result, report.archives, lambda: {name: png for draw in drawings for name, png in draw().items()}, files
    )


class _Passes:
    """Every pass over points that the request needs: the map itself, its shuffled copies, and a field's data."""

    def __init__(self, runtime: Runtime, request: GeometryRequest, loaded: MapWithPoints):
        self._request, self._loaded, self._memory = request, loaded, runtime.limits.memory_bytes
        self._branch = branch = loaded.map.first.branch
        self.method, self._point_pass = method_for(request, branch, loaded.count), PointPass
        if request.steps:
            loaded.refuse_different_lengths("`steps`")
            iteration.refuse_what_cannot_be_iterated(branch)
            self.method, self._point_pass = iteration.Iteration(steps=request.steps), iteration.OrbitPass
        self.matrix_shapes = matrices.shapes_of(request.matrices or (), branch, self.method)
        matrices.refuse_too_many(self.matrix_shapes, loaded, runtime.limits)
        if request.curvature:
            curvature.refuse_what_has_none(loaded)
        if request.null_draws:
            weights.refuse_fixed_weights(branch)
        planned = {"map": loaded, **{f"null{draw}": loaded for draw in range(request.null_draws)}}
        if loaded.data is not None and loaded.data.labels is not None:
            planned["data"] = loaded.data
        self._spans = {name: spans_for(own, self.method) for name, own in planned.items()}
        self._runner = ShardRunner(runtime, sum(own.count for own in planned.values()))
        least = (request.steps or 0) * iteration.LEAST_SECONDS_PER_STEP
        loads = [
            Load(branch, self.method, self._runner.lacks(self._label(name), spans), name == "map", least)
            for name, spans in self._spans.items()
        ]
        options = [f"`{name}`" for name in ("steps", "null_draws") if getattr(request, name)]
        refuse_what_cannot_fit(runtime.limits, loaded, loads, f"fewer {' or '.join(options)}" if options else "")
        self.facts: list[TableFacts] = []
        self.subsample = metric_subsample(loaded.count, branch, request.seed)
        self.group_subsamples = (
            groups.metric_subsamples(loaded.groups, branch, request.seed) if loaded.groups else self.subsample
        )

    def of_map(self) -> PointTable:
        loaded = self._loaded
        subsample = np.union1d(self.subsample, self.group_subsamples)
        axes = direction_axes(loaded)

        def extend(kernel: Kernel) -> Kernel:
            kernel = kernel if axes is None else Directed(kernel, axes)
            return matrices.KeepingMatrices(kernel, self.matrix_shapes, self._branch) if self.matrix_shapes else kernel

        return self._run("map", self._point_pass(loaded, self.method, self._memory, subsample, extend=extend))

    def of_shuffle(self, draw: int) -> PointTable:
        def vary(branch: Branch) -> Branch:
            return shuffled(branch, self._request.seed, draw, self._sample.get(branch, ()))

        with errors_about(f"In shuffle {draw + 1} of `null_draws`"):
            return self._run(f"null{draw}", self._point_pass(self._loaded, self.method, self._memory, vary=vary))

    @cached_property
    def _sample(self) -> dict[Branch, list[Tensor]]:
        # Biases that were fitted to each length would make another network of each.
        parts = () if self._loaded.map.selection.padding else self._loaded.map.split(self._loaded.sample())
        return {branch: arguments for branch, _, arguments in parts}

    def of_data(self, data: MapWithPoints) -> PointTable:
        with errors_about("On the dataset's rows"):
            return self._run("data", self._point_pass(data, self.method, self._memory))

    @property
    def depth(self) -> int:
        """L, unless the request overrides it."""
        return self._request.steps or self.facts[0].depth

    def statistics(self, table: PointTable) -> Statistics:
        request, branch = self._request, self._branch
        dimensions = Dimensions(branch.input_dim, branch.output_dim, request.precision)
        return Statistics(table.arrays, dimensions, request.depth or self.depth, request.bulk, request.steps)

    def _run(self, name: str, point_pass: PointPass) -> PointTable:
        table = self._runner.run(self._label(name), self._spans[name], point_pass)
        self.facts.append(table.facts)
        return table

    def _label(self, name: str) -> str:
        return self.method.name if name == "map" else f"{name}-{self.method.name}"


class _Report:
    """The result with its plots and arrays, to which the optional sections are added."""

    def __init__(self, request: GeometryRequest, loaded: MapWithPoints, passes: _Passes) -> None:
        self._request, self._loaded, self._passes = request, loaded, passes
        table = passes.of_map()
        if request.steps:
            iteration.refuse_if_all_escape(table.arrays)
        statistics = passes.statistics(_with_metrics(table, passes.subsample))
        sections = statistics.sections()
        # The relative error of s_1.
        self._noise = max(statistics.rounding, request.tolerance if passes.method.top_k else 0)
        self._signature = Signature.of(statistics) if request.null_draws else None
        self._per_point, self._directions = sections.per_point, table.arrays.get("direction")
        self._result = result = GeometryResult(
            map=loaded.describe(passes.method.name, passes.depth, table.facts.device),
            samples=sections.samples,
            spectrum=sections.spectrum,
            ftle=sections.ftle,
            flatness=sections.flatness,
            estimation=sections.estimation,
            checks=table.facts.checks,
            warnings=[*loaded.notices, *sections.notices],
        )
        result.map.steps, self._horizon = request.steps, request.steps or result.map.depth
        self.drawings: list[Callable[[], dict[str, bytes]]] = []
        directions = most_sensitive(table.arrays)
        result.token_directions = token_directions(loaded, directions)
        self.archives: dict[str, Mapping[str, NDArray[Any]]] = {
            "samples.npz": self._per_point,
            "directions.npz": directions,
            **loaded.archives,
        }
        if names := list(passes.matrix_shapes):
            self.archives["matrices.npz"], notices = matrices.archive(names, table.arrays, statistics.log_stretch)
            result.warnings += notices
        if request.steps:
            result.ftle, self._per_point["lyapunov_spectrum"], notices = iteration.with_lyapunov_spectrum(
                result.ftle, table.arrays, request.precision
            )
            result.warnings += notices
            exponents = self._per_point["lyapunov_spectrum"]
            result.ftle.heavy_tails |= heavy_columns("lyapunov_spectrum", exponents, self._noise)
            self.drawings.append(
                lambda: {"lyapunov_spectrum.png": plot_lyapunov_spectrum(self._per_point["lyapunov_spectrum"], result)}
            )
        else:
            self.drawings.append(lambda: {"spectrum.png": plot_spectrum(self._per_point["singular_values"], result)})
        self.drawings.append(
            lambda: {"ftle.png": plot_exponents(self._per_point["ftle"], result), **plot_directions(directions)}
        )
        if loaded.groups:
            own = _with_metrics(table, passes.group_subsamples)
            result.groups, notices = groups.by_group(loaded.groups, own, passes.statistics)
            result.warnings += notices
            self.drawings.append(partial(groups.plot, result.groups))

    def add_null_baseline(self) -> None:
        passes, result = self._passes, self._result
        assert self._signature is not None
        draws = [Signature.of(passes.statistics(passes.of_shuffle(draw))) for draw in range(self._request.null_draws)]
        result.null_baseline, notices = null_baseline(self._signature, draws, self._noise)
        result.warnings += [*weights.cautions(self._loaded.map.first.branch, "shuffled"), *notices]
        self.drawings.append(partial(plot_null_baseline, result.null_baseline))

    def add_alignment(self, memory_bytes: int) -> Aligned | None:
        data, exponents = self._loaded.data or self._loaded, self._per_point["ftle"]
        if data.labels is None:
            return None
        if data is not self._loaded:
            statistics = self._passes.statistics(self._passes.of_data(data))
            exponents = statistics.log_stretch / self._horizon
            if lost := int(np.isnan(exponents).sum()):
                message = f"{lost:,} of the dataset's {data.count:,} rows have no λ, and are left out of alignment."
                self._result.warnings.append(Notice("data_left_out", message))
        aligned = align(exponents, data, self._noise / self._horizon, memory_bytes)
        self._result.alignment, self.archives["alignment.npz"] = aligned.alignment, aligned.arrays
        self._result.warnings += aligned.notices
        self.drawings.append(lambda: plot_alignment(aligned.alignment, aligned.arrays))
        return aligned

    def add_field(self, aligned: Aligned | None) -> None:
        loaded, result, request = self._loaded, self._result, self._request
        if (lattice := loaded.lattice) is None:
            return
        classifier, decisions = Classifier.of(loaded), None
        if classifier and (classifier.is_certain or (aligned and aligned.is_classifier)):
            decisions = classifier.decisions()
            result.warnings += [each for each in classifier.notices if each not in result.warnings]
        noise = self._noise / self._horizon
        field = field_of(lattice, self._per_point, self._directions, decisions, request.ridge_quantile, noise)
        result.field, self.archives["field.npz"] = field.result, field.arrays
        result.warnings += field.notices
        if result.alignment:
            result.alignment, notices = with_ridge_share(result.alignment, field.arrays)
            result.warnings += notices
        if len(lattice.axes) == 2:
            classes = (aligned.classes.names, aligned.classes.members[lattice.data_rows]) if aligned else None
            # `preprocess` may stretch a grid's axes, and would turn the directions on the page.
            is_true_to_scale = request.preprocess is None or lattice.plane is not None
            self.drawings.insert(0, lambda: {"field.png": plot_field(result, field.arrays, classes, is_true_to_scale)})

    def add_curvature(self, memory_bytes: int) -> None:
        found = curvature.curvature_of(self._loaded, self._result, memory_bytes)
        self._result.curvature, self._per_point["curvature"] = found.section, found.values
        self._result.warnings += found.notices
        self.drawings.append(found.draw)

    def views(self) -> dict[str, bytes]:
        """Of the points with the largest exponents, where no labels have listed them."""
        exponents = self._per_point["ftle"]
        top = np.argpartition(-exponents, min(MOST_VIEWS, len(exponents)) - 1)[:MOST_VIEWS]
        rows = sorted(top[~np.isnan(exponents[top])].tolist(), key=lambda row: (-exponents[row], row))
        unknown = {"label": None, "margin": None, "misclassified": None}
        return point_views(self._loaded, [SensitivePoint(index=row, ftle=exponents[row], **unknown) for row in rows])

    def finished(self) -> GeometryResult:
        result, facts = self._result, TableFacts.joined(self._passes.facts)
        result.checks, result.warnings = facts.checks, [*facts.notices, *result.warnings, *about_tails(result)]
        result.findings = geometry_findings(result)
        if self._loaded.groups:
            noise = self._noise / self._horizon
            result.findings += self._loaded.groups.findings("exponent", self._per_point["ftle"], noise)
        return result


def _with_metrics(table: PointTable, subsample: NDArray[np.int64]) -> PointTable:
    """The table with the metrics of these points only. The whole and the groups each have their own draw."""
    indices = table.arrays.get("metric_indices")
    if indices is None or (kept := np.isin(indices, subsample)).all():
        return table
    own = {name: table.arrays[name][kept] for name in ("metric_indices", "metric_factors")}
    return PointTable(table.facts, table.arrays | own)
