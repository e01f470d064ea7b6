"""The flattening loss for users' own training loops (FlatVI). It needs torch, and no running service."""

from collections.abc import Callable, Mapping
from typing import Any, cast

import torch
from pydantic import ValidationError
from torch import Tensor

from stretchmap_core.outputs import fisher
from stretchmap_core.spec.errors import StretchmapError
from stretchmap_core.spec.metric import Metric
from stretchmap_core.training.jacobians import differentiable_columns

__all__ = ["flattening_loss"]


def flattening_loss(
    decoder: Callable[[Tensor], Tensor],
    z: Tensor,
    metric: str | Mapping[str, Any] | Metric = "euclidean",
    alpha: float | Tensor | None = None,
    *,
    logits: bool = False,
    relative: bool = False,
) -> Tensor:
    """The mean of ‖G(z) - α I‖²_F over a batch, with G = JᵀWJ: an audit's `flatness.loss`, with a gradient.

    `decoder` maps [batch, ...] latents to [batch, ...] means, each sample on its own (so not through batch
    normalisation in training mode). Gradients reach its parameters, `z`, `alpha` and a `dispersion` tensor.

    `metric` is a name, or a request's `metric`, whose `dispersion` may be a tensor. `alpha` is a number or a tensor
    to learn; by default it is the best one for the batch, α* = E[tr G] / d.

    With `logits`, the decoder returns what comes before its final sigmoid (`bernoulli`), softmax over the last axis
    (`categorical`) or exp (`poisson`, `negative_binomial`). That stays exact where a mean would round to 0 or 1.
    With `relative`, the loss is divided by d α², like `flatness.relative_loss`, so shrinking the output gains nothing.
    """
    family, dispersion = _parsed(metric)
    if z.ndim < 2 or not z.numel() or not z.is_floating_point():
        raise StretchmapError(
            "shape_mismatch", f"`z` must be floats of shape [batch, ...], not {z.dtype} {list(z.shape)}."
        )
    if logits and family is None:
        raise StretchmapError("invalid_request", "`logits` goes with a Fisher metric. Leave it out for euclidean.")
    wants_gradient = torch.is_grad_enabled()
    if torch.is_inference_mode_enabled():
        raise StretchmapError("not_differentiable", "inference_mode hides the Jacobian. Use torch.no_grad() instead.")

    def embed(latents: Tensor) -> Tensor:
        outputs = decoder(latents.reshape(z.shape))
        if outputs.shape[:1] != z.shape[:1]:
            raise StretchmapError("shape_mismatch", f"The decoder made {list(outputs.shape)} of {len(z)} latents.")
        return (_in_coordinates(outputs, family, dispersion, logits) if family else outputs).reshape(len(z), -1)

    columns = differentiable_columns(embed, z.flatten(1))
    metrics, d = columns @ columns.mT, columns.shape[1]
    scale = metrics.diagonal(dim1=1, dim2=2).mean() if alpha is None else alpha
    gaps = metrics - scale * torch.eye(d, dtype=metrics.dtype, device=metrics.device)
    loss = (gaps / scale).square().sum((1, 2)).mean() / d if relative else gaps.square().sum((1, 2)).mean()
    return loss if wants_gradient else loss.detach()


def _parsed(
    metric: str | Mapping[str, Any] | Metric,
) -> tuple[fisher.Family | None, float | list[float] | Tensor | None]:
    fields: dict[str, Any] = {"type": metric} if isinstance(metric, str) else dict(metric)
    learnt = fields["dispersion"] if isinstance(fields.get("dispersion"), Tensor) else None
    try:
        parsed = Metric.model_validate(
            fields if learnt is None else fields | {"dispersion": float(learnt.detach().min())}
        )
    except ValidationError as error:
        fault = error.errors()[0]
        where = ".".join(["metric", *map(str, fault["loc"][:1])])
        raise StretchmapError("invalid_request", f"{where}: {fault['msg'].removeprefix('Value error, ')}.") from None
    if parsed.type == "gaussian":
        raise StretchmapError("invalid_request", "metric: this loss takes a decoder's means alone, so not gaussian.")
    return None if parsed.type == "euclidean" else parsed.type, parsed.dispersion if learnt is None else learnt


def _in_coordinates(
    outputs: Tensor, family: fisher.Family, dispersion: float | list[float] | Tensor | None, logits: bool
) -> Tensor:
    root = fisher.root_of_dispersion(dispersion, outputs.shape[1:])
    root = root.to(outputs) if isinstance(root, Tensor) else root
    if not logits:
        remedy = "Have the decoder return its means or, better, what comes before them, with logits=True."
        fisher.refuse_other_than_means(family, outputs.detach().reshape(len(outputs), -1), remedy)
        return cast(Tensor, fisher.from_means(fisher.compute, family, outputs, root))
    if family == "bernoulli":
        return cast(Tensor, fisher.from_logits(fisher.compute, outputs))
    logs = outputs.log_softmax(-1) if family == "categorical" else outputs
    return cast(Tensor, fisher.from_log_means(fisher.compute, family, logs, root))
