"""`depth_profile`: the geometry from the map's input to each weight layer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stretchmap_core.graph.branch import Branch
from stretchmap_core.graph.cost import Cost
from stretchmap_core.graph.layer_outputs import layer_outputs, up_to
from stretchmap_core.kernels.methods import Method
from stretchmap_core.kernels.one_pass import OnePass
from stretchmap_core.kinds.depth_profile.findings import depth_findings
from stretchmap_core.kinds.depth_profile.plots import plot_depth_profile
from stretchmap_core.kinds.depth_profile.spec import DepthProfileRequest, DepthProfileResult, Layer
from stretchmap_core.measure.budget import Load, method_for, refuse_what_cannot_fit, spectra_work
from stretchmap_core.measure.collector import metric_subsample
from stretchmap_core.measure.loading import MapWithPoints, load_map
from stretchmap_core.measure.point_pass import KernelPlan, PointPass
from stretchmap_core.measure.point_table import TableFacts
from stretchmap_core.measure.quantities import Dimensions
from stretchmap_core.measure.runtime import Output, Runtime
from stretchmap_core.measure.shards import ShardRunner, plan_shards
from stretchmap_core.measure.statistics import Statistics
from stretchmap_core.measure.variants import Variant, merged_notices, side_by_side
from stretchmap_core.spec.errors import Notice, StretchmapError

# The most that one point's tangents may take in a joint pass. It is fixed, so that every machine plans the same passes.
_MOST_JOINT_BYTES = 128 << 20


@dataclass(frozen=True)
class _Pass:
    """One pass over the points, which gives the spectra at one or several layers."""

    positions: list[int]
    """Which of the layers it measures."""
    method: Method
    spans: list[range]

    @property
    def label(self) -> str:
        return f"layers{self.positions[0]}to{self.positions[-1]}-{self.method.name}"


class _LayerPass(PointPass):
    """Computes a `_Pass`, on each branch that the points take."""

    def __init__(self, loaded: MapWithPoints, maps: Sequence[Branch], own: _Pass, memory_bytes: int) -> None:
        """`maps` holds the map up to each layer, on the branch that the first point takes."""
        self._maps, self._positions = maps, own.positions
        widest = max((maps[position] for position in own.positions), key=lambda each: each.output_dim)
        subsample = metric_subsample(loaded.count, widest, loaded.request.seed)
        super().__init__(loaded, own.method, memory_bytes, subsample)
        self._is_variant = own.positions[-1] < len(maps) - 1

    def _plan(self, branch: Branch) -> KernelPlan:
        ends = layer_outputs(branch)
        maps = [up_to(branch, end) for end in ends]
        # A point of another length has the same layers in other sizes.
        sized = branch.length == self._maps[0].length
        ours, first = ([(each.depth, each.output_dim * sized) for each in own] for own in (maps, self._maps))
        if ours != first:
            raise StretchmapError(
                "unsupported_analysis",
                "The points take branches of the model that have different layers, so they have no common profile. "
                "Choose an `output` before the branches part, or `points` that all take one branch.",
            )
        chosen, device = [maps[position] for position in self._positions], self._loaded.map.device
        if len(chosen) > 1:
            joint = up_to(branch, *(ends[position] for position in self._positions))
            return KernelPlan(OnePass(joint, chosen, self._budget, device, self._loaded.points_on(branch)), chosen)
        if self._is_variant:
            return KernelPlan(self._method.kernel(chosen[0], self._budget, device), chosen)
        return super()._plan(branch)


def compute(request: DepthProfileRequest, runtime: Runtime) -> Output:
    """Measure the map from its input to each weight layer, and return one result with a section for each layer."""
    loaded = load_map(runtime, request, request.points, spectra_work(request, passes=2), request.labels)
    branch = loaded.map.first.branch
    ends = layer_outputs(branch)
    maps = [up_to(branch, end) for end in ends]
    passes = _passes(request, loaded, maps)
    runner = ShardRunner(runtime, loaded.count * len(passes))
    loads = [
        Load(maps[position], own.method, runner.lacks(own.label, own.spans))
        for own in passes
        for position in own.positions
    ]
    refuse_what_cannot_fit(runtime.limits, loaded, loads)

    found: dict[int, Variant] = {}
    facts = []
    depths = [*(each.depth for each in maps[:-1]), request.depth or branch.depth]
    for own in passes:
        table = runner.run(own.label, own.spans, _LayerPass(loaded, maps, own, runtime.limits.memory_bytes))
        facts.append(table.facts)
        for position, arrays in zip(own.positions, _apart(table.arrays, len(own.positions)), strict=True):
            dimensions = Dimensions(branch.input_dim, maps[position].output_dim, request.precision)
            # A map that dies on the way still has a profile, unless it dies at the very start.
            variant = Variant.of(Statistics(arrays, dimensions, depths[position], request.bulk), required=position == 0)
            variant.per_point.setdefault("singular_values", arrays["singular_values"])
            found[position] = variant if position == len(maps) - 1 else variant.without_spectra()

    ordered, joined = [found[position] for position in range(len(maps))], TableFacts.joined(facts[::-1])
    names = [*(next(iter(end.meta.get("names", ())), None) for end in ends[:-1]), loaded.map.first.output]
    methods = "+".join(sorted({own.method.name for own in passes}))
    result = DepthProfileResult(
        map=loaded.describe(methods, branch.depth, joined.device),
        layers=[
            Layer(tensor=name, depth=depth, output_dim=own.output_dim, **dict(variant.stage))
            for name, depth, own, variant in zip(names, depths, maps, ordered, strict=True)
        ],
        checks=joined.checks,
        warnings=[
            *joined.notices,
            *loaded.notices,
            *_about_options(request, len(maps)),
            *merged_notices("layer", {str(number): each.notices for number, each in enumerate(ordered, 1)}),
        ],
    )
    result.findings = depth_findings(result)
    archives = {
        "samples.npz": ordered[-1].per_point,
        "layers.npz": {"depth": np.array(depths), **side_by_side(ordered)},
        **loaded.archives,
    }
    return Output(result, archives, lambda: {"depth_profile.png": plot_depth_profile(result)})


def _passes(request: DepthProfileRequest, loaded: MapWithPoints, maps: Sequence[Branch]) -> list[_Pass]:
    """Group the layers into passes.

    One pass of d tangents serves all exact layers, where that is cheaper than a pass of min(d, m) for each.
    """
    methods = [method_for(request, each, loaded.count) for each in maps]
    joint = [position for position, method in enumerate(methods) if method.top_k is None]
    if request.metric.type != "euclidean" and len(maps) - 1 in joint:
        joint.pop()
    if len(joint) > 1:
        branch = loaded.map.first.branch
        ends = layer_outputs(branch)
        together = up_to(branch, *(ends[position] for position in joint))
        apart = sum(Cost.of(maps[position]).flops * (1 + maps[position].rank) for position in joint)
        is_dearer = Cost.of(together).flops * (1 + branch.input_dim) > apart
        if is_dearer or OnePass.bytes_per_point(together) > _MOST_JOINT_BYTES:
            joint = []
    groups = [*filter(None, [joint]), *([position] for position in range(len(maps)) if position not in joint)]
    return [
        _Pass(group, method, plan_shards(loaded.count, max(method.flops(maps[each]) for each in group)))
        for group in sorted(groups, key=max)
        for method in [methods[group[0]]]
    ]


def _apart(arrays: dict[str, NDArray[Any]], count: int) -> list[dict[str, NDArray[Any]]]:
    """Sort the arrays of a pass by layer. Those of all but the last are named with its position, as in `0.name`."""
    each: list[dict[str, NDArray[Any]]] = [{} for _ in range(count)]
    for key, array in arrays.items():
        prefix, _, name = key.rpartition(".")
        each[int(prefix or -1)][name] = array
    return each


def _about_options(request: DepthProfileRequest, layers: int) -> list[Notice]:
    notices = []
    if layers > 1 and request.metric.type != "euclidean":
        message = (
            f"The {request.metric.type} metric takes the map's output as its mean, so it applies to the last layer. "
            "The earlier ones are measured in the Euclidean metric."
        )
        notices.append(Notice("metric_on_last_layer", message))
    if layers > 1 and request.depth is not None:
        message = "`depth` overrides the depth of the last layer. The earlier ones keep the depth that was counted."
        notices.append(Notice("depth_on_last_layer", message))
    return notices
