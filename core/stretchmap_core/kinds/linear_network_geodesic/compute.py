"""The shortest path between two deep linear networks."""

from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np

from stretchmap_core.kinds.linear_network_geodesic.chain import Chain
from stretchmap_core.kinds.linear_network_geodesic.checks import PathVerifier
from stretchmap_core.kinds.linear_network_geodesic.factors import imbalance, lift, product, weight_distance
from stretchmap_core.kinds.linear_network_geodesic.findings import linear_network_findings
from stretchmap_core.kinds.linear_network_geodesic.geodesic import (
    UNDEFINED,
    Geodesic,
    Progress,
    lower_bound,
    shortest_path,
)
from stretchmap_core.kinds.linear_network_geodesic.models import OpenedModel, open_linear_model
from stretchmap_core.kinds.linear_network_geodesic.plots import linear_network_plots
from stretchmap_core.kinds.linear_network_geodesic.spec import (
    LinearModel,
    LinearModelInfo,
    LinearNetworkChecks,
    LinearNetworkGeodesicRequest,
    LinearNetworkGeodesicResult,
    WeightLine,
)
from stretchmap_core.kinds.linear_network_geodesic.trajectory import trajectory_through
from stretchmap_core.measure.discrepancies import skipped
from stretchmap_core.measure.runtime import Output, Runtime
from stretchmap_core.spec.arrays import Floats
from stretchmap_core.spec.errors import Notice, StretchmapError
from stretchmap_core.spec.results import Check

# float32 weights of a balanced network are out of balance by about 1e-7.
_BALANCED = 1e-5
# About 80 kB of JSON, and 48 MB of factors.
_NUMBERS_IN_RESULT, _NUMBERS_IN_FACTORS = 3_500, 6_000_000
_NO_PATH_CHECKS = {
    name: skipped("There is no path.", applies=False)
    for name in LinearNetworkChecks.model_fields
    if "model" not in name
}


def compute(request: LinearNetworkGeodesicRequest, runtime: Runtime) -> Output:
    """Find and verify the shortest path between two ends, each a matrix or a model, and measure any run beside it."""
    ends = {
        "start": request.start,
        **{f"via.{at}": end for at, end in enumerate(request.via or ())},
        "end": request.end,
    }
    models = {
        name: open_linear_model(runtime, end.model, name) for name, end in ends.items() if isinstance(end, LinearModel)
    }
    chains = {name: model.chain for name, model in models.items()}
    matrices = {name: product(chains[name].weights) if name in chains else np.array(ends[name]) for name in ends}
    start, end, depth = matrices["start"], matrices["end"], _depth(request, chains)
    _refuse_what_does_not_fit(matrices, depth, request.samples)

    steps = 0 if request.via is None else len(ends) - 1
    path, notices = _path_if_any(request, chains, start, end, depth, runtime.progress if not steps else lambda *_: None)
    checks, arrays = _NO_PATH_CHECKS, {}
    if path:
        times, own = np.linspace(0, 1, request.samples), chains.get("start")
        along = path.matrices(times)
        lifted = lift(
            path, times, np.array(own.weights) if own and own.is_square and len(own.weights) == depth else None
        )
        verifier = PathVerifier(path, along, lifted)
        checks, arrays = verifier.checks(start, end), {"times": times, "path": along, "factors": lifted.factors}
        notices += verifier.notices

    shown = np.linspace(0, 1, min(request.samples, _NUMBERS_IN_RESULT // start.size) if path else 0)
    infos = {name: _describe(chain) for name, chain in chains.items() if name in ("start", "end")}
    result = LinearNetworkGeodesicResult(
        length=path.length if path else None,
        lower_bound=path.lower_bound if path else lower_bound(start, end, depth),
        method=("closed_form" if path.is_closed_form else "numerical") if path else None,
        proven_shortest=bool(path and path.proven_shortest),
        converged=bool(path and path.converged),
        residual=path.residual if path else None,
        iterations=path.iterations if path else 0,
        closed_form_length=path.closed_form_length if path else None,
        depth=depth,
        size=len(start),
        times=shown.tolist(),
        path=path.matrices(shown).tolist() if path else [],
        start_model=infos.get("start"),
        end_model=infos.get("end"),
        weight_line=_weight_line(chains),
        checks=LinearNetworkChecks(
            **checks,
            model_jacobian=_worst([model.jacobian for model in models.values()]),
            model_forward=_worst([model.forward for model in models.values()]),
        ),
        warnings=[*notices, *_model_notices(models, infos, request.depth)],
    )
    run = None
    if steps:
        run, layers = np.array(list(matrices.values())), [chains.get(name) for name in ends]
        result.trajectory, notices = trajectory_through(
            list(run), layers, depth, request.seed, result.length, lambda done: runtime.progress(done, steps)
        )
        result.warnings += notices
    result.findings = linear_network_findings(result)
    archives = ({"factors.npz": arrays} if path else {}) | (
        {} if run is None else {"trajectory.npz": {"matrices": run}}
    )
    return Output(result, archives, partial(linear_network_plots, path, run))


def _path_if_any(
    request: LinearNetworkGeodesicRequest,
    chains: Mapping[str, Chain],
    start: Floats,
    end: Floats,
    depth: int,
    progress: Progress,
) -> tuple[Geodesic | None, list[Notice]]:
    try:
        path = shortest_path(start, end, depth, request.seed, progress)
    except StretchmapError as error:
        # Programs rely on these errors for every request that 0.1.0 took.
        if error.code not in UNDEFINED or (request.via is None and all(each.is_square for each in chains.values())):
            raise
        return None, [Notice(error.code, f"{error.detail} What needs the path is null.")]
    return path, list(_path_notices(path))


def _depth(request: LinearNetworkGeodesicRequest, chains: Mapping[str, Chain]) -> int:
    if request.depth:
        return request.depth
    (first, depth), *others = ((name, len(chain.weights)) for name, chain in chains.items())
    for name, own in others:
        if own != depth:
            raise StretchmapError(
                "invalid_request",
                f"`{first}` has {depth} layers and `{name}` has {own}. Set `depth` to choose the metric.",
            )
    return depth


def _refuse_what_does_not_fit(matrices: Mapping[str, Floats], depth: int, samples: int) -> None:
    start = matrices["start"]
    for name, other in matrices.items():
        if other.shape != start.shape:
            sizes = f"`start` is {len(start)} x {len(start)} and `{name}` is {len(other)} x {len(other)}"
            raise StretchmapError("shape_mismatch", f"{sizes}. Give ends of the same size.")
    if samples * depth * start.size > _NUMBERS_IN_FACTORS:
        raise StretchmapError(
            "limit_exceeded",
            f"The factors would hold {samples * depth * start.size:,} numbers, and the limit is "
            f"{_NUMBERS_IN_FACTORS:,}. Set `samples` to at most {_NUMBERS_IN_FACTORS // (depth * start.size)}.",
        )


def _worst(checks: list[Check]) -> Check:
    """The models' checks as one, which has passed only if all have."""
    if not checks:
        return skipped("No end is an uploaded model.", applies=False)
    worst = max(checks, key=lambda check: np.inf if check.error is None else check.error)
    return worst if worst.error is None else worst.model_copy(update={"points": sum(each.points for each in checks)})


def _describe(chain: Chain) -> LinearModelInfo:
    gap = imbalance(chain.weights)
    return LinearModelInfo(
        depth=len(chain.weights),
        imbalance=gap,
        balanced=gap <= _BALANCED,
        has_bias=any(each.any() for each in chain.biases),
    )


def _weight_line(chains: Mapping[str, Chain]) -> WeightLine | None:
    if "start" not in chains or "end" not in chains:
        return None
    first, last = chains["start"].weights, chains["end"].weights
    if (length := weight_distance(first, last)) is None:
        return None
    gap = max(
        imbalance([(1 - t) * a + t * b for a, b in zip(first, last, strict=True)]) for t in np.linspace(0, 1, 101)
    )
    return WeightLine(length=length, max_imbalance=gap, stays_balanced=gap <= _BALANCED)


def _path_notices(path: Geodesic) -> Iterator[Notice]:
    if not path.converged:
        yield Notice(
            "not_converged",
            f"The solver stopped at a residual of {path.residual:.2g}, so the path is not quite a geodesic, and its "
            "length is only an upper bound on the distance. Another `seed` may do better.",
        )
    if not path.proven_shortest:
        yield Notice(
            "shortest_found",
            "This is the shortest path that a search from several starts found, not a proven shortest. The distance "
            f"lies between {path.lower_bound:.6g} and {path.length:.6g}. Another `seed` searches from other starts.",
        )
    if path.rounding > 1e-6 * path.length:
        yield Notice(
            "rounding_sensitive",
            f"Rounding in float64 can move the length, {path.length:.6g}, by about {path.rounding:.1g}: the ends are "
            "nearly singular or nearly the same. Do not rely on finer digits.",
        )


def _model_notices(
    models: Mapping[str, OpenedModel], infos: Mapping[str, LinearModelInfo], depth: int | None
) -> Iterator[Notice]:
    # A run's checkpoints would all say the same.
    yield from {each.code: each for name, own in models.items() if name not in infos for each in own.notices}.values()
    for name, info in infos.items():
        yield from models[name].notices
        if info.has_bias:
            yield Notice(
                "biases_ignored",
                f"`{name}` has biases. They shift its output and leave its end-to-end matrix as it is, so the length "
                "and the factors leave them out.",
            )
        if not info.balanced:
            yield Notice(
                "unbalanced_model",
                f"`{name}` is not balanced (imbalance {info.imbalance:.2g}). The path joins balanced networks with "
                "the same end-to-end matrices, so its factors do not pass through this model's own weights.",
            )
        if depth is None and info.depth == 1:
            yield Notice(
                "single_layer",
                f"`{name}` has one layer, so the metric is Euclidean. A network that multiplies its weights together "
                "before it applies them also looks like this: then set `depth`.",
            )
        if depth not in (None, info.depth):
            yield Notice(
                "depth_overridden",
                f"`{name}` has depth {info.depth}, but the metric and the factors are those of depth {depth}.",
            )
