"""Applies a request's metric to a map."""

from collections.abc import Callable
from dataclasses import replace
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from stretchmap_core.graph.branch import Branch
from stretchmap_core.graph.program import example
from stretchmap_core.maps.map import Map, Samples
from stretchmap_core.outputs.fisher import refuse_other_than_means
from stretchmap_core.outputs.fisher_graph import in_fisher_coordinates, is_always_in_range, is_always_positive
from stretchmap_core.outputs.gaussian import in_own_coordinates
from stretchmap_core.outputs.logits import are_logits, as_probabilities, class_axis
from stretchmap_core.spec.errors import Notice, StretchmapError
from stretchmap_core.spec.metric import Metric

# Callers ask on every chunk, and tell branches apart by identity.
_made: WeakKeyDictionary[Branch, tuple[Metric, Branch]] = WeakKeyDictionary()


class _OnLogits(Metric):
    """The metric bernoulli or categorical, for a map that ends before its sigmoid or softmax."""


def metric_for(mapped: Map, metric: Metric, sample: Callable[[], Samples]) -> tuple[Metric, list[Notice]]:
    """The metric to give `in_metric` for this map, and a warning if it takes the outputs as logits.

    `sample` gives some points. Deciding once, on those, makes every shard read the outputs in the same way.
    """
    function, name = mapped.first.branch.function, mapped.first.output
    if metric.type not in ("bernoulli", "categorical") or is_always_in_range(function, metric.type):
        return metric, []
    by_size: dict[int, list[Tensor]] = {}
    for branch, _, arguments in mapped.split(sample()):
        by_size.setdefault(branch.output_dim, []).append(_outputs(branch, arguments))
    is_named_so = mapped.selection.output == "@logits"
    if not any(
        are_logits(function, metric.type, torch.cat(each), is_named_so=is_named_so) for each in by_size.values()
    ):
        return metric, []
    link = "the sigmoid"
    if metric.type == "categorical":
        link = f"the softmax, along axis {class_axis(function)} of {list(example(function.outputs[0]).shape)},"
    message = (
        f"The output {name!r} is taken to hold logits, so the {metric.type} metric applies {link} itself. If the model "
        "makes its probabilities in another way, export it with that step."
    )
    return _OnLogits(type=metric.type), [Notice("assumed_logits", message)]


def in_metric(branch: Branch, metric: Metric) -> Branch:
    """The branch in coordinates in which `metric` is Euclidean, so that its Jacobian is W^½ J."""
    if metric.type == "euclidean":
        return branch
    if branch not in _made or _made[branch][0] != metric:
        if metric.type == "gaussian":
            function = in_own_coordinates(branch.function, is_log_variance=metric.std is None)
        else:
            means = as_probabilities(branch.function, metric.type) if isinstance(metric, _OnLogits) else branch.function
            function = in_fisher_coordinates(means, metric.type, metric.dispersion)
        _made[branch] = metric, replace(branch, function=function)
    return _made[branch][1]


def refuse_outside_range(branch: Branch, arguments: list[Tensor], metric: Metric) -> None:
    """Raise if the outputs of the plain `branch` on this batch are not means of the metric's family."""
    if metric.type == "gaussian":
        if metric.std is not None and (least := float(_outputs(branch, arguments)[:, 1::2].nan_to_num(1).min())) <= 0:
            raise StretchmapError(
                "outside_metric_range",
                f"The gaussian metric takes {metric.std!r} as standard deviations, but one is {least:.6g}. If it holds "
                "the logarithms of the variances, name it as `log_var`.",
            )
        return
    if metric.type == "euclidean" or isinstance(metric, _OnLogits) or is_always_in_range(branch.function, metric.type):
        return
    outputs = _outputs(branch, arguments)
    if metric.type == "categorical" and is_always_positive(branch.function):
        # The metric is computed from the logarithms, so a probability that has rounded to 0 does no harm.
        outputs = outputs.clamp_min(torch.finfo(outputs.dtype).tiny)
    link = {"bernoulli": "sigmoid", "categorical": "softmax"}.get(metric.type, "exp or softplus")
    wider = ' Against rounding, set "precision": "float64".' if branch.dtype == torch.float32 else ""
    remedy = (
        f"Set `output` to the tensor that holds the means, export the model with its final {link}, or choose another "
        f"`metric`.{wider}"
    )
    refuse_other_than_means(metric.type, outputs, remedy)


def _outputs(branch: Branch, arguments: list[Tensor]) -> Tensor:
    outputs: Tensor = torch.vmap(branch.function)(*arguments)[0]
    return outputs.reshape(len(arguments[0]), -1)
