"""The exp_map analysis: where geodesics with given starts and velocities lead."""

import math

import numpy as np
import torch

from stretchmap_core.kinds.exp_map.findings import exp_map_findings
from stretchmap_core.kinds.exp_map.plots import exp_map_plots
from stretchmap_core.kinds.exp_map.spec import ExpMapRequest, ExpMapResult, ExpPath
from stretchmap_core.measure.classifier import notices_of
from stretchmap_core.measure.point_pass import verify
from stretchmap_core.measure.runtime import Output, Runtime
from stretchmap_core.riemann.curves import uniform
from stretchmap_core.riemann.input_space import open_at
from stretchmap_core.riemann.limits import path_work, refuse_too_many
from stretchmap_core.riemann.reporting import rounded_points, warn_of_paths
from stretchmap_core.riemann.shooting import TOLERANCE, Shot, shoot
from stretchmap_core.riemann.transport import transported
from stretchmap_core.spec.errors import StretchmapError

_PATHS_AT_ONCE = 64


def compute(request: ExpMapRequest, runtime: Runtime) -> Output:
    """Follow a geodesic from each start with its velocity. A path that cannot be followed is null, with a warning."""
    count = len(request.starts)
    space = open_at(runtime, request, request.starts, path_work(count))
    runtime.progress(0, count)
    loaded, evaluator = space.loaded, space.evaluator
    refuse_too_many(runtime.limits, loaded, count, request.samples)
    starts, velocities = (
        torch.from_numpy(np.reshape(each, (count, -1))) for each in (request.starts, request.velocities)
    )
    space.refuse_unusable(starts[:, None], "start")
    d, m = evaluator.input_dim, evaluator.output_dim
    if not (regular := space.has_full_rank(starts)).any():
        cause = (
            f"the map has {d:,} inputs and only {m:,} outputs" if m < d else "some direction does not move the output"
        )
        raise StretchmapError(
            "singular_metric",
            f"The metric is singular or not finite at every start ({cause}), so a velocity does not fix a geodesic. "
            "Choose other starts, or an `input` with fewer values than the `output`.",
        )
    facts = verify(loaded, request.seed, runtime.limits.memory_bytes)

    shots: dict[int, Shot | None] = {}
    at_once = min(_PATHS_AT_ONCE, max(1, evaluator.budget.most_bytes // (6 * 8 * d * m)))
    for rows in regular.nonzero()[:, 0].split(at_once):
        shots |= zip(rows.tolist(), shoot(evaluator, starts[rows], velocities[rows]), strict=True)
        runtime.progress(int(rows[-1]) + 1, count)
    runtime.progress(count, count)

    points, paths = np.full((count, request.samples, d), np.nan), []
    vectors = np.reshape(request.transport, (count, d)) if request.transport else None
    carried, errors = np.full((count, d), np.nan), np.zeros(count)
    for row in range(count):
        shot = shots.get(row)
        residual = shot.residual if shot and math.isfinite(shot.residual) else None
        if shot and shot.converged:
            along = shot.at(uniform(1, request.samples)[0])
            points[row], own = along.numpy(), rounded_points(along)
            paths.append(ExpPath(end=own[-1], length=shot.length, points=own, converged=True, residual=residual))
            if vectors is not None:
                carried[row], errors[row] = transported(evaluator, shot, torch.from_numpy(vectors[row]))
                paths[-1].transported = carried[row].tolist() if errors[row] <= TOLERANCE else None
        else:
            paths.append(ExpPath(end=None, length=None, points=None, converged=False, residual=residual))
    notices = [
        *facts.notices,
        *notices_of(loaded),
        *loaded.notices,
        *warn_of_paths(
            "singular_metric",
            (~regular).tolist(),
            "At the start of {paths} the metric is singular or not finite, so a velocity does not fix a geodesic. "
            "Its end, length and points are null.",
        ),
        *warn_of_paths(
            "not_converged",
            [row in shots and not path.converged for row, path in enumerate(paths)],
            f"The geodesic could not be followed to within {TOLERANCE:.0%} for {{paths}}: it reaches the edge of "
            "what the map can output, a fold or a singular metric, or its errors grow too fast. Its end, length and "
            "points are null. Try a smaller velocity.",
        ),
        *warn_of_paths(
            "not_converged",
            (~(errors <= TOLERANCE)).tolist(),
            f"For {{paths}}, the carried vector did not settle to {TOLERANCE:.0%}, so `transported` is null. The "
            f"metric is nearly singular on the way. Try a smaller velocity.",
        ),
    ]
    info = loaded.describe("shooting", facts.depth, facts.device).model_copy(update={"precision": "float64"})
    result = ExpMapResult(map=info, checks=facts.checks, paths=paths, warnings=list(dict.fromkeys(notices)))
    result.findings = exp_map_findings(result)
    carried[~(errors <= TOLERANCE)] = np.nan
    archives = {"paths.npz": {"points": points} | ({} if vectors is None else {"transported": carried})}
    both = None if vectors is None else np.stack([vectors, carried], 1)
    return Output(result, archives, lambda: exp_map_plots(space, points, velocities.numpy(), both))
