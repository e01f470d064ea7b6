"""Computes shards: reads points a block at a time, finds their spectra tile by tile, and verifies a few."""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stretchmap_core.graph.branch import Branch
from stretchmap_core.graph.cost import Cost
from stretchmap_core.graph.failures import cause_of, is_beyond_torch, is_out_of_memory, is_refused_value
from stretchmap_core.graph.sharing import SharedConstants
from stretchmap_core.kernels.devices import MemoryBudget
from stretchmap_core.kernels.kernel import Kernel, Spectra
from stretchmap_core.kernels.methods import Method
from stretchmap_core.kernels.one_pass import SpectraAtLayers
from stretchmap_core.kernels.top_k.kernel import TopKOptions
from stretchmap_core.maps.kept_cuts import bytes_of
from stretchmap_core.maps.map import failed_on_points
from stretchmap_core.maps.metric import in_metric, refuse_outside_range
from stretchmap_core.measure.checks import Verifier
from stretchmap_core.measure.classifier import notices_of
from stretchmap_core.measure.collector import SENSITIVE_POINTS, Collector
from stretchmap_core.measure.loading import MapWithPoints
from stretchmap_core.measure.point_table import PointTable, TableFacts
from stretchmap_core.measure.tiles import Tiles
from stretchmap_core.spec.errors import StretchmapError

_KEPT_PLANS = 32
_KEPT_PLAN_BYTES = 64 << 20
_MOST_BLOCK_POINTS = 1 << 16
_SMALLEST_BUDGET = 1 << 16
# A few seconds of a GPU, which is as long as the CPU takes to verify a large model.
_GPU_BATCH_FLOPS = 1e14
_MOST_GPU_BATCH_POINTS = 1 << 22
# On a GPU, the checked points come from this first share of a batch, and are verified while the rest is computed.
_CHECKED_SHARE = 8
_SECONDS_BETWEEN_REPORTS = 0.1
NO_POINTS = np.empty(0, np.int64)


@dataclass(frozen=True)
class KernelPlan:
    """The kernel for the points on one branch of the model, and the maps that its results are checked against."""

    kernel: Kernel
    branches: Sequence[Branch]
    """The maps whose Jacobians the kernel finds. There is one, unless it gives `SpectraAtLayers`."""
    means: Branch | None = None
    """The map whose outputs must lie in the metric's range."""


class PointPass:
    """One pass over points: called with a span of them, it returns their verified `PointTable`.

    If the kernel gives spectra at several layers, the arrays of the earlier ones get the prefixes `0.`, `1.` and so on.
    When memory runs out, the pass goes on with smaller tiles.
    """

    def __init__(
        self,
        loaded: MapWithPoints,
        method: Method,
        memory_bytes: int,
        subsample: NDArray[np.int64] = NO_POINTS,
        *,
        vary: Callable[[Branch], Branch] | None = None,
        extend: Callable[[Kernel], Kernel] = lambda kernel: kernel,
    ) -> None:
        """`subsample` holds the indices of the points whose metric is kept.

        `vary` makes a variant of the map, to be measured in its place. `extend` wraps the kernel, to add arrays.
        """
        self._loaded, self._method, self._subsample, self._vary = loaded, method, subsample, vary
        self._extend = extend
        self._budget = MemoryBudget.on(loaded.map.device, memory_bytes)
        self._plans: dict[Branch, KernelPlan] = {}
        self._is_variant = vary is not None
        self._shared = SharedConstants()

    @property
    def points_at_once(self) -> int:
        """How many points are worth one call. A shard is too little work for a GPU, which gets several at a time."""
        mapped = self._loaded.map
        if mapped.device.type == "cpu":
            return 1
        return min(int(_GPU_BATCH_FLOPS // self._method.flops(mapped.first.branch)), _MOST_GPU_BATCH_POINTS)

    def __call__(self, span: range, progress: Callable[[int], None]) -> PointTable:
        loaded = self._loaded
        generator = torch.Generator().manual_seed(loaded.request.seed ^ span.start)
        collectors: list[Collector] = []
        early: list[Verifier] = []
        checked = span if loaded.map.device.type == "cpu" else span[: max(2, len(span) // _CHECKED_SHARE)]
        depth, reported = 1, time.monotonic()
        with Tiles() as tiles, ThreadPoolExecutor(1) as beside:
            start = span.start
            while start < span.stop:
                if start == checked.stop and not early:
                    early = [self._verifier(collector, span).begun(beside) for collector in collectors]
                end = checked.stop if start < checked.stop else span.stop
                stop, done = min(start + self._block_size(tiles.threads), end), start - span.start
                try:
                    for plain, plan, arguments, indices, last in self._block(tiles, start, stop):
                        collectors = collectors or self._collectors(span, checked, len(plan.branches), generator)
                        found = [*last.earlier, last] if isinstance(last, SpectraAtLayers) else [last]
                        for collector, branch, spectra in zip(collectors, plan.branches, found, strict=True):
                            collector.take(branch, branch is plain, arguments, indices, spectra)
                        depth, done = max(depth, plan.branches[-1].depth), done + len(indices)
                        if time.monotonic() - reported > _SECONDS_BETWEEN_REPORTS:
                            progress(done)
                            reported = time.monotonic()
                    start = stop
                except (RuntimeError, MemoryError) as error:
                    if not is_out_of_memory(error) or self._budget.best_bytes < _SMALLEST_BUDGET:
                        raise
                    self._budget, self._plans = self._budget.halved(), {}
                    # CUDA's libraries allocate for themselves, and cannot use what torch keeps in reserve.
                    torch.cuda.empty_cache()
        arrays: dict[str, NDArray[Any]] = {}
        facts = []
        for position, collector in enumerate(collectors):
            is_last = collector is collectors[-1]
            verifiers = [*early[position : position + 1], self._verifier(collector, span)]
            for verifier in [each for each in verifiers if each.has_points] or verifiers[:1]:
                checks = verifier.checks() if is_last and not self._is_variant else verifier.derivative_checks()
                notices = [*notices_of(loaded), *verifier.notices]
                facts.append(TableFacts(depth=depth, device=loaded.map.device.type, checks=checks, notices=notices))
            arrays |= {name if is_last else f"{position}.{name}": each for name, each in collector.arrays().items()}
        return PointTable(TableFacts.joined(facts[::-1]), arrays)

    def _plan(self, branch: Branch) -> KernelPlan:
        """Choose the kernel for a branch of the model, or for its variant."""
        measured = in_metric(branch, self._loaded.request.metric)
        kernel = self._method.kernel(measured, self._budget, self._loaded.map.device, self._loaded.points_on(branch))
        return KernelPlan(kernel, [measured], branch)

    def _verifier(self, collector: Collector, span: range) -> Verifier:
        """Return a verifier of the points that were set aside for checking since the last call."""
        # A generator of its own, since it may run in another thread.
        generator = torch.Generator().manual_seed((self._loaded.request.seed ^ span.start) + 1)
        return Verifier(self._loaded, collector.new_checked_points(), generator)

    def _collectors(self, span: range, checked: range, count: int, generator: torch.Generator) -> list[Collector]:
        wanted = [*[0] * (count - 1), 0 if self._is_variant else SENSITIVE_POINTS]
        return [Collector(span, checked, self._subsample, generator, sensitive) for sensitive in wanted]

    def _block_size(self, threads: int) -> int:
        fitting = self._budget.tile(Cost.of(self._loaded.map.first.branch).feed_bytes)
        return max(threads, min(fitting, _MOST_BLOCK_POINTS))

    def _block(
        self, tiles: Tiles, start: int, stop: int
    ) -> Iterator[tuple[Branch, KernelPlan, list[Tensor], Tensor, Spectra]]:
        loaded = self._loaded
        for plain, positions, arguments in loaded.map.split(loaded.read(start, stop)):
            indices, plan = positions.cpu() + start, self._plan_for(plain)
            if plan.means is not None:
                refuse_outside_range(plan.means, arguments, loaded.request.metric)
            kernel = self._extend(plan.kernel)
            try:
                for rows, spectra in tiles.solve(kernel, arguments, indices):
                    yield plain, plan, [each[rows] for each in arguments], indices[rows], spectra
            except (RuntimeError, IndexError) as error:
                if is_refused_value(error):
                    raise failed_on_points(cause_of(error)) from error
                if not is_beyond_torch(error):
                    raise
                raise StretchmapError(
                    "unsupported_operator",
                    f"torch cannot differentiate this map with method {self._method.name}: {cause_of(error)}. Try the "
                    "other `method`, leave that operator out with `input` and `output`, or export in another format.",
                ) from error

    def _plan_for(self, plain: Branch) -> KernelPlan:
        if plain in self._plans:
            return self._plans[plain]
        measured = self._vary(plain) if self._vary else plain
        most = _KEPT_PLANS
        if plain.length is not None:
            # A plan may hold a copy of the weights, and there may be hundreds of lengths.
            most = max(1, _KEPT_PLAN_BYTES // bytes_of(plain))
            measured = measured.to(self._loaded.map.device, measured.dtype, self._shared) if self._vary else measured
        plan = self._plan(measured)
        if len(self._plans) < most:
            self._plans[plain] = plan
        return plan


def verify(loaded: MapWithPoints, seed: int, memory_bytes: int) -> TableFacts:
    """Check the map on its first and last few points, for an analysis that computes no spectra of its own."""
    few, count = 4, loaded.count
    method = Method.cheapest(loaded.map.first.branch, 2 * few, TopKOptions(1, probes=0, tolerance=1e-2, seed=seed))
    point_pass = PointPass(loaded, method, memory_bytes)
    spans = [range(count)] if count <= 2 * few else [range(few), range(count - few, count)]
    return PointTable.joined([point_pass(span, lambda _: None) for span in spans]).facts
