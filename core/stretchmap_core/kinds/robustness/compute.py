"""`robustness`: shards of searches, then one merge that writes the report."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stretchmap_core.graph.cost import Cost
from stretchmap_core.graph.program import example
from stretchmap_core.inputs.table import FeatureRows
from stretchmap_core.kinds.robustness.confirmation import confirmed
from stretchmap_core.kinds.robustness.findings import (
    about_points,
    about_scales,
    about_the_map,
    about_units,
    robustness_findings,
)
from stretchmap_core.kinds.robustness.plots import plots
from stretchmap_core.kinds.robustness.search import usual_passes
from stretchmap_core.kinds.robustness.search_pass import MOST_FRAGILE, SearchPass, most_fragile
from stretchmap_core.kinds.robustness.spec import (
    FragilePoint,
    RobustnessChecks,
    RobustnessGroup,
    RobustnessRequest,
    RobustnessResult,
)
from stretchmap_core.kinds.robustness.statistics import Outcomes
from stretchmap_core.measure import ragged
from stretchmap_core.measure.budget import least_seconds, too_large
from stretchmap_core.measure.classifier import Classifier
from stretchmap_core.measure.labels import Classified, class_names, classified
from stretchmap_core.measure.loading import MapWithPoints, load_map
from stretchmap_core.measure.point_views import point_views
from stretchmap_core.measure.runtime import Output, Runtime
from stretchmap_core.measure.shards import ShardRunner, plan_shards
from stretchmap_core.measure.summaries import about_tails
from stretchmap_core.models.layouts import show
from stretchmap_core.spec.errors import Notice, StretchmapError
from stretchmap_core.spec.limits import Limits

_SHARDS = "search"


def compute(request: RobustnessRequest, runtime: Runtime) -> Output:
    """Search near every point for the smallest change that alters its class."""

    def work(loaded: MapWithPoints) -> float:
        return loaded.count * Cost.of(loaded.map.first.branch).flops * usual_passes(request.effort)

    loaded = load_map(runtime, request, request.points, work, request.labels, request.groups)
    # Now, since the search's own inputs may add warnings to the map.
    notices = about_the_map(loaded.map.notices)
    classifier = Classifier(loaded, loaded.map)
    _refuse_other_than_a_vector(loaded, classifier)
    search = SearchPass(loaded, classifier, request, runtime.limits.memory_bytes)
    runner, spans = ShardRunner(runtime, loaded.count), plan_shards(loaded.count, search.flops)
    _refuse_what_cannot_fit(runtime.limits, loaded, search, runner.lacks(_SHARDS, spans), spans)
    judged = _judged(loaded, classifier)
    table = runner.run(_SHARDS, spans, search)

    outcomes, facts = Outcomes.of(table.arrays, judged.truth), table.facts
    overall = outcomes.fragility(request.radii)
    if overall.radius.estimate is None and overall.radius.found is None:
        raise StretchmapError(
            "not_differentiable",
            "At no point are the logits finite with a gradient other than zero, and no change of class was found. "
            "Look for NaN in the points, and check `preprocess`: on inputs of another scale a network often saturates.",
        )
    twins = _twins(loaded, search, table.arrays, outcomes)
    found = overall.samples.analysed - overall.samples.not_found
    notices += [*facts.notices, *loaded.notices, *judged.notices, *search.first_order.notices, *about_points(overall)]
    around, named = search.neighbourhoods, class_names(classifier, judged)
    if around.feed and len(around.feed.rows.shape) == 1:
        notices += about_scales(search.bounds.in_units(loaded.sample()[around.feed.name].numpy()))
    result = RobustnessResult(
        **dict(overall),
        map=loaded.describe("search", facts.depth, facts.device),
        checks=RobustnessChecks(**dict(facts.checks), confirmed=confirmed(loaded.reference.runtime, found, notices)),
        norm=request.norm,
        bounds=search.bounds.range,
        units=around.units,
        most_fragile=[_described(at, loaded, judged, named, outcomes) for at in twins["indices"][:MOST_FRAGILE]],
        warnings=notices,
    )
    result.findings = robustness_findings(result, outcomes, about_units(result, loaded, around))
    if groups := loaded.groups:
        each = ((value, outcomes.only(rows).fragility(request.radii)) for value, rows in groups)
        result.groups = [RobustnessGroup(value=value, **dict(own)) for value, own in each]
        result.warnings += groups.notices()
        result.findings += groups.findings("found radius", outcomes.found)
        if (wrong := outcomes.misclassified) is not None:
            result.findings += groups.findings("accuracy", 1 - wrong, is_share=True)
    result.warnings += about_tails(result)
    archives = {"samples.npz": outcomes.arrays(), "perturbed.npz": twins, **loaded.archives}
    shown = {name: search.bounds.in_units(twins[name][:MOST_FRAGILE]) for name in ("original", "perturbed")}
    rows = around.source
    names = rows.headings if isinstance(rows, FeatureRows) and twins["original"].ndim == 2 else None
    return Output(
        result, archives, partial(plots, result, outcomes, shown, names), point_views(loaded, result.most_fragile)
    )


def _refuse_other_than_a_vector(loaded: MapWithPoints, classifier: Classifier) -> None:
    if not classifier.is_vector:
        first = loaded.map.first
        raise StretchmapError(
            "not_a_classifier",
            f"The output {first.output!r} has the shape {show(example(first.branch.function.outputs[0]).shape)}, so it "
            "is not one vector of class scores. Set `output` to the tensor that is, or `pool` to choose among tokens.",
        )


def _judged(loaded: MapWithPoints, classifier: Classifier) -> Classified:
    """Match the labels with the classes, and refuse an output that is no classifier's."""
    name = loaded.map.first.output
    if loaded.labels is not None:
        judged = classified(loaded, classifier)
        if judged.decisions is None:
            remedy = "`robustness` needs a classifier. If the model is one, correct `labels` or leave them out."
            raise StretchmapError("not_a_classifier", f"{judged.why_not} {remedy}")
        return judged
    if objection := classifier.objection():
        raise StretchmapError(
            "not_a_classifier",
            f"{objection} `robustness` needs a classifier; `geometry` measures how sensitive any other model is. If "
            'these are the logits of classes after all, give `labels` or set "output": "@logits".',
        )
    if classifier.is_certain or classifier.gives_shares:
        return Classified()
    reading = "whether it is positive" if loaded.map.first.branch.output_dim == 1 else "its largest entry"
    message = (
        f"The class is read from the output {name!r} as {reading}, but nothing shows that the model is a classifier. "
        'For a regressor or an embedder the radii mean nothing. Give `labels`, or confirm with "output": "@logits".'
    )
    return Classified(notices=[Notice("assumed_classifier", message)])


def _refuse_what_cannot_fit(
    limits: Limits, loaded: MapWithPoints, search: SearchPass, lacking: int, spans: list[range]
) -> None:
    option, memory = loaded.count_option, limits.memory_bytes
    if (needed := search.neighbourhoods.bytes_per_point) > memory:
        raise too_large(
            f"One point needs about {needed / 1e9:.3g} GB, and a job may use {memory / 1e9:.3g} GB. Use smaller inputs."
        )
    # Each shard keeps the changed inputs of its own most fragile points until all are joined.
    if (kept := sum(min(len(span), search.kept) for span in spans) * search.twin_bytes) > memory // 4:
        raise too_large(
            f"The changed inputs of {loaded.count:,} points need about {kept / 1e9:.3g} GB, over a quarter of what a "
            f"job may use. Use at most {loaded.count * (memory // 4) // kept:,} points ({option})."
        )
    if (seconds := least_seconds(limits, loaded, search.flops * lacking)) > limits.seconds:
        # Real speeds are several times lower than that bound.
        raise too_large(
            f"This search needs at least {seconds:,.0f} s, and a job may take {limits.seconds:,.0f} s. Use about "
            f"{max(1, int(lacking * limits.seconds / 5 / seconds)):,} points ({option}), or a lower `effort`."
        )


def _twins(
    loaded: MapWithPoints, search: SearchPass, arrays: Mapping[str, NDArray[Any]], outcomes: Outcomes
) -> dict[str, NDArray[Any]]:
    """The content of perturbed.npz: the most fragile inputs and their changed twins, as the model takes them."""
    kept, feed = arrays["twin_indices"], search.neighbourhoods.feed
    indices = most_fragile(kept, outcomes.found[kept], search.kept)
    by_index = np.argsort(kept)
    shape = feed.rows.shape if feed else tuple(example(loaded.map.first.branch.function.inputs[0]).shape)
    shape = shape[1:] if not feed and len(shape) > 1 and shape[0] == 1 else shape
    places = by_index[np.searchsorted(kept, indices, sorter=by_index)]
    perturbed = ragged.widened(arrays["twin_inputs"][places], [math.prod(shape)])
    original = np.full_like(perturbed, np.nan)
    for into, index in zip(original, indices.tolist(), strict=True):
        own = feed.read(index, index + 1) if feed else next(loaded.map.split(loaded.read(index, index + 1)))[2][0]
        into[: own.numel()] = own.flatten().cpu().numpy()
    dtype = feed.read(0, 1).numpy().dtype if feed else perturbed.dtype
    inputs = {"original": original, "perturbed": perturbed}
    values = {"radius": outcomes.found, "predicted": outcomes.predicted, "changed_to": outcomes.changed_to}
    ids = loaded.archives.get("rows.npz", {}).get("id")
    return {
        "indices": indices,
        **({} if ids is None else {"id": ids[indices]}),
        **{name: each.reshape(-1, *shape).astype(dtype, copy=False) for name, each in inputs.items()},
        **{name: each[indices] for name, each in values.items()},
    }


def _described(
    index: int, loaded: MapWithPoints, judged: Classified, names: Mapping[int, str], outcomes: Outcomes
) -> FragilePoint:
    ids, classes = loaded.archives.get("rows.npz", {}).get("id"), judged.classes
    return FragilePoint(
        index=index,
        id=None if ids is None else str(ids[index]),
        radius=outcomes.found[index],
        predicted=outcomes.predicted[index],
        changed_to=outcomes.changed_to[index],
        predicted_name=names.get(outcomes.predicted[index]),
        changed_to_name=names.get(outcomes.changed_to[index]),
        label=classes.names[classes.members[index]] if classes and classes.members[index] >= 0 else None,
    )
