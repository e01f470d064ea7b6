"""`diff`: how a model differs from a baseline on the same points, and which layers cause that."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from stretchmap_core.kernels.methods import Method
from stretchmap_core.kinds.diff.comparison import Samples, about_zeros, compared, samples_of, worst_points
from stretchmap_core.kinds.diff.effects import EffectPass
from stretchmap_core.kinds.diff.findings import diff_findings
from stretchmap_core.kinds.diff.jacobians import JacobianPass, method_of, verified
from stretchmap_core.kinds.diff.pair import Pair, load_pair
from stretchmap_core.kinds.diff.plots import plots_of
from stretchmap_core.kinds.diff.ranking import Ranking, ranked
from stretchmap_core.kinds.diff.spec import DiffGroup, DiffRequest, DiffResult
from stretchmap_core.measure.budget import Load, least_seconds, refuse_what_cannot_fit, too_large
from stretchmap_core.measure.classifier import Classifier
from stretchmap_core.measure.discrepancies import ROUNDING_IN_EPS
from stretchmap_core.measure.groups import Groups
from stretchmap_core.measure.labels import Classified, classified
from stretchmap_core.measure.point_table import PointTable
from stretchmap_core.measure.point_views import point_views
from stretchmap_core.measure.runtime import Output, Runtime
from stretchmap_core.measure.shards import ShardRunner, plan_shards
from stretchmap_core.measure.statistics import about_points
from stretchmap_core.measure.summaries import about_tails
from stretchmap_core.spec.errors import Notice, StretchmapError
from stretchmap_core.spec.results import SampleCounts

# Three float64 values for each point and layer, twice while shards are joined.
_BYTES_PER_EFFECT = 48


def compute(request: DiffRequest, runtime: Runtime) -> Output:
    """Compare the outputs and follow each layer's error, then compare the Jacobians and the decisions."""
    pair = load_pair(runtime, request)
    method, effects = method_of(request, pair), EffectPass(pair, runtime.limits.memory_bytes)
    table, why_unpaired = _measured(request, runtime, pair, method, effects)
    predicted, baseline = _decisions(pair, table.arrays["classes"])
    samples, rounding = samples_of(table.arrays, predicted, baseline.truth), _rounding(pair)
    overall = compared(samples, rounding)
    _refuse_nothing_to_compare(samples, overall.samples)

    analysed = ~np.isnan(samples["output_distance"])
    arrays = {name: each[analysed] for name, each in table.arrays.items()}
    # An output near zero has the rounding error of a usual one.
    is_same = bool((arrays["distance"] <= rounding * np.maximum(arrays["size"], arrays["size"].mean())).all())
    if is_same or why_unpaired:
        ranking = Ranking.refused("the outputs differ by no more than rounding" if is_same else why_unpaired)
    else:
        ranking = ranked(arrays, effects.layers, pair, rounding)
    facts, name = table.facts, "none" if request.skip_jacobians else method.name
    result = DiffResult(
        **dict(overall),
        map=pair.model.loaded.describe(name, facts.depth, facts.device),
        baseline_map=pair.baseline.loaded.describe(name, pair.baseline.loaded.map.first.branch.depth, facts.device),
        layers=ranking.layers,
        explained=ranking.explained,
        worst_points=worst_points(samples, pair.baseline.loaded.archives.get("rows.npz", {})),
        checks=facts.checks,
        warnings=[
            *(_as_served(each, pair) for each in facts.notices),
            *pair.notices,
            *baseline.notices,
            *about_points(overall.samples.model_copy(update={"zero_jacobian": 0})),
            *about_zeros(samples),
            *(_about_estimates(request, arrays) if name == "top_k" else ()),
            *ranking.notices,
            *about_tails(overall),
        ],
    )
    result.findings = diff_findings(result, is_same, "quantized" in pair.model.loaded.map.notices, ranking.upstream)
    if groups := pair.baseline.loaded.groups:
        _add_groups(result, groups, samples, rounding)
    archives = {"samples.npz": samples, **pair.baseline.loaded.archives}
    if ranking.layers:
        archives["layers.npz"] = {"effects": np.where(analysed[:, None], table.arrays["effects"], np.nan)}
    return Output(
        result, archives, lambda: plots_of(result, samples), point_views(pair.baseline.loaded, result.worst_points)
    )


def _measured(
    request: DiffRequest, runtime: Runtime, pair: Pair, method: Method, effects: EffectPass
) -> tuple[PointTable, str]:
    """Run the passes. Return all their arrays, and why the layers could not be paired, if they could not."""
    limits, count, maps = runtime.limits, pair.count, [side.loaded.map for side in pair.sides]
    spectra = 0 if request.skip_jacobians else sum(method.flops(each.first.branch) for each in maps)
    device = runtime.device(count * (effects.flops + spectra))
    for each in maps:
        each.move_to(device)
    jacobians = JacobianPass(pair, method, request.probes, limits.memory_bytes)
    runner, spans = ShardRunner(runtime, count * (2 if spectra else 1)), plan_shards(count, effects.flops)
    label, loaded = f"jacobians-{method.name}", pair.baseline.loaded

    seconds = least_seconds(limits, loaded, loaded.share_of_work * effects.flops * runner.lacks("effects", spans))
    most = min(limits.memory_bytes // 2 // (_BYTES_PER_EFFECT * (len(effects.layers) + 8)), count)
    if (most := most if seconds <= limits.seconds else int(most * limits.seconds / 5 / seconds)) < count:
        raise too_large(
            f"Following {len(effects.layers):,} layers at {count:,} points needs more memory or time than a job may "
            f"use. Use at most {most:,} points ({loaded.count_option})."
        )
    if spectra:
        lacking = runner.lacks(label, jacobians.spans)
        loads = [Load(each.first.branch, method, lacking) for each in maps]
        refuse_what_cannot_fit(limits, loaded, loads, "`skip_jacobians`")

    # This pass comes first, since it refuses points at which the two maps have other sizes.
    found = runner.run("effects", spans, effects)
    if spectra:
        table = runner.run(label, jacobians.spans, jacobians)
    else:
        first = int(np.isfinite(found.arrays["distance"]).argmax())
        table = PointTable(verified(pair, first, limits.memory_bytes), {})
    runner.finish()
    return replace(table, arrays=found.arrays | table.arrays), "".join(each.message for each in found.facts.notices)


def _decisions(pair: Pair, largest: NDArray[Any]) -> tuple[list[NDArray[np.int64]], Classified]:
    """Each model's classes, if they classify, and what the baseline showed. It settles that: the model may be broken.

    `largest` is [points, 2], with the place of the largest entry in each map's served output.
    """
    baseline = classified(pair.baseline.loaded)
    if baseline.classifier is None or baseline.decisions is None:
        return [], baseline
    model = Classifier.of(pair.model.loaded)
    if model is None or model.classes != baseline.classifier.classes:
        message = "The two do not end in scores of the same classes, so agreement and accuracy are null."
        return [], Classified(notices=[Notice("classes_differ", message)])
    predicted = [model.decisions().predicted, baseline.decisions.predicted]
    for at, (side, classifier) in enumerate(zip(pair.sides, [model, baseline.classifier], strict=True)):
        if side.asks_runtime and classifier.map is side.loaded.map and classifier.map.first.branch.output_dim > 1:
            predicted[at] = np.where(predicted[at] < 0, -1, largest[:, at]).astype(np.int64)
    return predicted, baseline


def _add_groups(result: DiffResult, groups: Groups, samples: Samples, rounding: float) -> None:
    result.groups = [
        DiffGroup(value=value, **dict(compared({name: each[rows] for name, each in samples.items()}, rounding)))
        for value, rows in groups
    ]
    result.warnings += groups.notices()
    result.findings += groups.findings("output error", samples["output_error"], rounding)
    if (result.output.agreement or 1) < 1:
        result.findings += groups.findings("agreement", 1 - samples["changed"], is_share=True)


def _rounding(pair: Pair) -> float:
    """The relative difference that arithmetic can explain. Exporters fold weights in float32, whatever we use."""
    maps = [side.loaded.map for side in pair.sides]
    is_double = all({each.dtype, *each.model.float_types} == {torch.float64} for each in maps)
    return ROUNDING_IN_EPS * torch.finfo(torch.float64 if is_double else torch.float32).eps


def _refuse_nothing_to_compare(samples: Samples, counts: SampleCounts) -> None:
    if not counts.analysed:
        raise StretchmapError(
            "not_differentiable",
            f"No point has a finite output and Jacobian in both models. At {samples['newly_non_finite'].sum():,} of "
            f"the {counts.requested:,} points it is only the model's output that holds NaN or infinity. Check its "
            "weights, and that the points are scaled as in training.",
        )
    if "baseline_sigma_max" in samples and not (samples["baseline_sigma_max"] > 0).any():
        raise StretchmapError(
            "not_differentiable",
            "The baseline's Jacobian is zero at every point (dead or saturated units, rounding, argmax). Check that "
            "the points are scaled as in training, choose an earlier `output`, or set `skip_jacobians`.",
        )


def _as_served(notice: Notice, pair: Pair) -> Notice:
    """Reword the warnings that a model's rounding is left out, since here it is part of the outputs."""
    sides = [side for side in pair.sides if notice.code in side.loaded.map.notices]
    if notice.code == "quantized":
        message = (
            f"{sides[0].name if len(sides) == 1 else 'Each model'} is quantized. The outputs and the layers' errors "
            "include its rounding. Its true derivative is zero almost everywhere, so its Jacobian passes straight "
            "through the rounding."
        )
        return Notice(notice.code, message)
    if notice.code != "half_precision" or not all(side.asks_runtime for side in sides):
        return notice
    whose = " and ".join(f"{side.name.lower()}'s from {side.loaded.reference.runtime}" for side in sides)
    message = (
        f"To include the rounding of half precision, outputs were taken on the CPU: {whose}. A GPU may round more "
        "often. The Jacobians and the layers' effects have only the rounding of the weights."
    )
    return Notice(notice.code, message)


def _about_estimates(request: DiffRequest, arrays: Samples) -> Iterator[Notice]:
    yield Notice(
        "estimated",
        f"The method top_k compares the Jacobians along {request.probes} output directions at each point. With more "
        "outputs than that, their relative error and cosine are estimates, with the probes' noise in their errors.",
    )
    if missed := int((~arrays["converged"].astype(bool)).sum()):
        yield Notice(
            "not_converged",
            f"At {missed:,} points a largest stretch did not reach the tolerance, and may be a little too small. "
            "Raise `tolerance`, or use the method exact.",
        )
