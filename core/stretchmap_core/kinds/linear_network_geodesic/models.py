"""Opens an uploaded linear model, and verifies what was read from it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from stretchmap_core.kinds.linear_network_geodesic.chain import Chain, read_chain
from stretchmap_core.kinds.linear_network_geodesic.checks import verdict
from stretchmap_core.kinds.linear_network_geodesic.factors import product
from stretchmap_core.kinds.linear_network_geodesic.spec import LARGEST_DEPTH, LARGEST_SIZE
from stretchmap_core.measure.discrepancies import skipped
from stretchmap_core.measure.loading import MapWithPoints, load_map
from stretchmap_core.measure.runtime import Runtime
from stretchmap_core.measure.variants import errors_about
from stretchmap_core.models.model import ReferenceUnavailableError
from stretchmap_core.spec.arrays import Floats
from stretchmap_core.spec.errors import Notice, StretchmapError
from stretchmap_core.spec.points import Normal, NormalPoints
from stretchmap_core.spec.requests import MapRequest
from stretchmap_core.spec.results import Check

_POINTS = 3
_REMEDY = "Stretchmap misreads this model. Give its end-to-end matrix instead, and please report this."


@dataclass(frozen=True)
class OpenedModel:
    """The layers that were read from a model, with the two checks that they were read rightly."""

    chain: Chain
    jacobian: Check
    forward: Check
    notices: list[Notice]


def open_linear_model(runtime: Runtime, model: str, name: str) -> OpenedModel:
    """Read and verify the layers of the model with this id. `name` is the request's field for it, for messages."""
    with errors_about(f"In `{name}`"):
        request, points = MapRequest(model=model, precision="float64"), NormalPoints(normal=Normal(count=_POINTS))
        loaded = load_map(runtime, request, points, None)
        branch = loaded.map.first.branch
        if branch.input_dim > LARGEST_SIZE or branch.depth > LARGEST_DEPTH:
            raise StretchmapError(
                "limit_exceeded",
                f"The model has {branch.input_dim:,} inputs and depth {branch.depth:,}, and the limits are "
                f"{LARGEST_SIZE} and {LARGEST_DEPTH}. Use a smaller network.",
            )
        chain = read_chain(branch)
        jacobian, forward = _check_jacobian(loaded, chain), _check_forward(loaded, chain)
    notices = [Notice(each.code, f"In `{name}`: {each.message}") for each in loaded.map.notices.values()]
    if forward.status == "skipped":
        notices.append(Notice("check_skipped", f"In `{name}`: {forward.detail}"))
    return OpenedModel(chain, jacobian, forward, notices)


def _check_jacobian(loaded: MapWithPoints, chain: Chain) -> Check:
    matrix, errors = product(chain.weights), []
    size = _through(chain.weights, [0 * each for each in chain.biases], np.eye(len(matrix)))[1]
    for branch, _, (points,) in loaded.map.split(loaded.read(0, _POINTS)):
        for point in points:
            (jacobian,) = torch.func.jacrev(branch.function)(point)
            errors.append(np.abs(jacobian.reshape(matrix.shape).numpy() - matrix).max() / size)
    compared = "The product of the layers was compared with the model's Jacobian by autograd."
    return verdict(float(np.max(errors)), 1e-10, len(errors), compared, _REMEDY)


def _check_forward(loaded: MapWithPoints, chain: Chain) -> Check:
    errors, runtime = [], loaded.reference.runtime
    for index in range(_POINTS):
        sample = loaded.read(index, index + 1)
        try:
            expected = loaded.reference.ask(sample).expected.double().numpy()
        except ReferenceUnavailableError as error:
            return skipped(f"The layers' outputs could not be compared with those of {runtime}: {error}")
        if not np.isfinite(expected).all():
            return skipped(f"The layers' outputs could not be compared with those of {runtime}, which overflow.")
        point = next(iter(sample.values())).double().reshape(1, -1).numpy()
        output, size = _through(chain.weights, chain.biases, point)
        errors.append(np.abs(output - expected).max() / size)
    coarsest = max(torch.finfo(each).eps for each in {torch.float64, *loaded.map.model.float_types})
    tolerance = min(max(100 * coarsest, 1e-10), 0.02)
    compared = f"The layers' outputs, biases included, were compared with those of {runtime}."
    return verdict(float(np.max(errors)), tolerance, len(errors), compared, _REMEDY)


def _through(weights: Sequence[Floats], biases: Sequence[Floats], points: Floats) -> tuple[Floats, float]:
    """The outputs at `points` [n, d], and the size that their rounding error is in proportion to.

    That is the sum, over layers, of the size of a layer's result times the norm of the layers after it. Where layers
    undo each other, it is far larger than the outputs.
    """
    sizes = []
    for weight, bias in zip(weights, biases, strict=True):
        sizes.append(np.linalg.norm(weight, 2) * np.linalg.norm(points, 2) + np.linalg.norm(bias))
        points = points @ weight.T + bias
    total, after = 0.0, np.eye(points.shape[1])
    for weight, size in zip(weights[::-1], sizes[::-1], strict=True):
        total, after = total + float(size * np.linalg.norm(after, 2)), after @ weight
    return points, total or 1.0
