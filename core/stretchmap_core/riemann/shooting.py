"""The exponential map: geodesics from a start and a velocity.

On a smooth map the geodesic equation x'' = -J⁺ f''(x', x') is integrated. Second derivatives cannot see a ReLU's
kink, at which a geodesic must refract; the speed ‖J x'‖ then drifts, which gives it away. Such a path is followed
again by carrying its velocity from one tangent space to the next, which needs first derivatives only.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from stretchmap_core.kernels import batched
from stretchmap_core.riemann.curves import Curves, measure
from stretchmap_core.riemann.evaluator import MapEvaluator

TOLERANCE = 1e-2
_SMOOTH_DRIFT = 1e-3
_AIM = 3e-3
_STEP_ERRORS = (1e-5, 3e-7, 1e-8, 3e-10)
_MOST_TRIES = 600
# Steps are also refused again and again where the second derivative jumps, as ELU's does.
_SPARE_REFUSALS = 12
_CARRYING_STEPS = (128, 256, 512, 1024, 2048)

# Dormand and Prince's pair of orders 5 and 4. The last stage is taken at the new state.
_STAGES = (
    (1 / 5,),
    (3 / 40, 9 / 40),
    (44 / 45, -56 / 15, 32 / 9),
    (19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729),
    (9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656),
    (35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84),
)
_ERROR = (71 / 57600, 0, -71 / 16695, 71 / 1920, -17253 / 339200, 22 / 525, -1 / 40)


@dataclass(frozen=True)
class Shot:
    """One geodesic, as it was followed from its start. `residual` estimates its relative error."""

    times: Tensor
    """[n], rising from 0 to 1."""
    states: Tensor
    """[n, 2, d]: the position and the velocity at each time."""
    length: float
    residual: float

    @property
    def converged(self) -> bool:
        return self.residual <= TOLERANCE

    def at(self, times: Tensor) -> Tensor:
        """Return the [k, d] positions at k times, interpolated by Hermite's cubics."""
        before = (torch.searchsorted(self.times, times.contiguous()) - 1).clamp(0, len(self.times) - 2)
        span = self.times.diff()[before, None]
        t = (times - self.times[before])[:, None] / span
        (x, v), (y, w) = self.states[before].unbind(1), self.states[before + 1].unbind(1)
        return x.lerp(y, t * t * (3 - 2 * t)) + span * t * (1 - t) * ((1 - t) * v - t * w)


_Method = Callable[[MapEvaluator, Tensor], list[Shot | None]]


def shoot(evaluator: MapEvaluator, starts: Tensor, velocities: Tensor) -> list[Shot | None]:
    """Follow the geodesics with these [paths, d] starts and velocities to time 1. A path that is lost gives None.

    The Jacobian must have full column rank at each start.
    """
    states = torch.stack([starts, velocities], 1)
    try:
        shots = _refine(evaluator, states, [partial(_integrate, step_error=each) for each in _STEP_ERRORS])
    except RuntimeError:
        # A few operators have no second derivative. Any other fault will be met again below.
        shots = [None] * len(starts)
    if rough := [path for path, shot in enumerate(shots) if shot is None]:
        carried = _refine(evaluator, states[rough], [partial(_carry, steps=each) for each in _CARRYING_STEPS])
        for path, shot in zip(rough, carried, strict=True):
            shots[path] = shot
    return shots


def _refine(evaluator: MapEvaluator, states: Tensor, methods: Sequence[_Method]) -> list[Shot | None]:
    """Follow each path by ever finer methods until two agree. Small steps alone prove nothing, since errors grow."""
    found: list[Shot | None] = [None] * len(states)
    coarser = dict(enumerate(methods[0](evaluator, states)))
    for method in methods[1:]:
        if not (left := {path: shot for path, shot in coarser.items() if shot is not None}):
            break
        coarser = {}
        for (path, coarse), fine in zip(left.items(), method(evaluator, states[list(left)]), strict=True):
            if fine is not None:
                residual = max(fine.residual, _miss_between(evaluator, fine, coarse))
                found[path] = replace(fine, residual=residual)
                coarser[path] = fine if residual > _AIM else None
    return _confirmed(evaluator, found)


def _integrate(evaluator: MapEvaluator, states: Tensor, step_error: float) -> list[Shot | None]:
    """Integrate the geodesic equation, with a step size for each path. It gives None where the map is not smooth."""
    states, (slopes, jacobians) = states.clone(), _slopes(evaluator, states)
    speeds = _sizes(jacobians, states)[:, 1]
    times, spans, drifts = torch.zeros_like(speeds), torch.full_like(speeds, 0.125), torch.zeros_like(speeds)
    refusals = torch.zeros_like(speeds)
    tracks = [[(0.0, state.clone())] for state in states]
    for _ in range(_MOST_TRIES):
        # A step this small no longer moves the clock.
        if not len(paths := ((times < 1) & (spans > 1e-15 * times)).nonzero()[:, 0]):
            break
        span, stages = spans[paths].minimum(1 - times[paths]), [slopes[paths]]
        for weights in _STAGES:
            reached = states[paths] + span[:, None, None] * _combined(weights, stages)
            slope, jacobians = _slopes(evaluator, reached)
            stages.append(slope)
        miss, speed = span[:, None, None] * _combined(_ERROR, stages), speeds[paths, None]
        # In the input space as well as in the image, since the end is reported there.
        plain = _ratio(miss.norm(dim=2), reached[:, 1].norm(dim=1, keepdim=True))
        error = (plain.maximum(_ratio(_sizes(jacobians, miss), speed)).amax(1) / step_error).nan_to_num(torch.inf)
        spans[paths] = span * (0.9 * error**-0.2).clamp(0.2, 5)
        drift = _ratio((_sizes(jacobians, reached)[:, 1:] - speed).abs(), speed)[:, 0]
        good = error <= 1
        refusals[paths] += torch.where(good, -1 / 3, 1)
        paths, span = paths[good], span[good]
        times[paths] = (times[paths] + span).where(span < 1 - times[paths], 1)
        states[paths], slopes[paths], drifts[paths] = reached[good], slope[good], drifts[paths].maximum(drift[good])
        for path in paths.tolist():
            tracks[path].append((float(times[path]), states[path].clone()))
        spans[(drifts > _SMOOTH_DRIFT) | (refusals > _SPARE_REFUSALS)] = 0
    return [
        Shot(speeds.new_tensor([at for at, _ in track]), torch.stack([each for _, each in track]), speed, drift)
        if track[-1][0] == 1 and drift <= _SMOOTH_DRIFT
        else None
        for track, speed, drift in zip(tracks, speeds.tolist(), drifts.tolist(), strict=True)
    ]


def _slopes(evaluator: MapEvaluator, states: Tensor) -> tuple[Tensor, Tensor]:
    """The time derivative of [paths, 2, d] states, and the Jacobians there."""
    x, v = states.unbind(1)
    jacobians = evaluator.jacobians(x, wide=True)
    basis, factor = batched.qr(jacobians)
    bend = basis.mT @ evaluator.second_derivatives(x, v)[..., None]
    return torch.stack([v, -torch.linalg.solve_triangular(factor, bend, upper=True)[..., 0].cpu()], 1), jacobians


def _carry(evaluator: MapEvaluator, states: Tensor, steps: int) -> list[Shot | None]:
    """Follow geodesics by the midpoint rule, with first derivatives only.

    The image's velocity is turned by the smallest rotation between successive tangent spaces.
    """
    x, v = states.unbind(1)
    basis, factor = batched.qr(evaluator.jacobians(x, wide=True))
    carried, track, place = factor @ v[..., None].to(factor.device), [states], x
    speeds = carried.norm(dim=(1, 2)).tolist()
    for _ in range(steps):
        before, place = (place, basis), x + v / (2 * steps)
        basis, factor = batched.qr(evaluator.jacobians(place, wide=True))
        carried = rotations(evaluator, before, (place, basis)) @ carried
        v = torch.linalg.solve_triangular(factor, carried, upper=True)[..., 0].cpu()
        x = x + v / steps
        track.append(torch.stack([x, v], 1))
    times, tracks = torch.linspace(0, 1, steps + 1, dtype=torch.float64), torch.stack(track, 1)
    return [
        Shot(times, own, speed, 0) if own.isfinite().all() else None for own, speed in zip(tracks, speeds, strict=True)
    ]


def rotations(evaluator: MapEvaluator, before: tuple[Tensor, Tensor], after: tuple[Tensor, Tensor]) -> Tensor:
    """The smallest [n, d, d] rotations between tangent spaces. Each is given by [n, d] points and [n, m, d] bases."""
    basis = before[1]
    if evaluator.ruler.is_curved:
        basis = evaluator.ruler.carried(basis, evaluator.values(before[0]), evaluator.values(after[0]))
    left, _, right = torch.linalg.svd((after[1].mT @ basis).nan_to_num(0, 0, 0))
    turns: Tensor = left @ right
    return turns


def _confirmed(evaluator: MapEvaluator, shots: Sequence[Shot | None]) -> list[Shot | None]:
    """A geodesic is as long as its speed. What the measured length misses of that goes into the residual."""
    kept = {path: shot for path, shot in enumerate(shots) if shot is not None}
    confirmed: dict[int, Shot] = {}
    measures = measure(evaluator, along(list(kept.values())), torch.arange(len(kept)))
    for (path, shot), measured in zip(kept.items(), measures, strict=True):
        if measured.length >= 0:
            miss = abs(measured.length / shot.length - 1) if shot.length else 0.0
            confirmed[path] = replace(shot, residual=max(shot.residual, miss))
    return [confirmed.get(path) for path in range(len(shots))]


def along(shots: Sequence[Shot]) -> Curves:
    """Return the shots as `Curves`, so that they can be measured."""
    return lambda chosen, times: torch.stack([shots[each].at(own) for each, own in zip(chosen, times, strict=True)])


def _miss_between(evaluator: MapEvaluator, fine: Shot, coarse: Shot) -> float:
    """How far apart the two ends are, as a share of the path's length in the input space or in the image."""
    ends = torch.stack([fine.states[-1, 0], coarse.states[-1, 0]])
    plain = _ratio(ends.diff(dim=0).norm(), fine.states[:, 0].diff(dim=0).norm(dim=1).sum())
    return float(plain.maximum(_ratio(evaluator.chords(ends[None])[0, 0], ends.new_tensor(fine.length))))


def _sizes(jacobians: Tensor, vectors: Tensor) -> Tensor:
    """[paths, k, d] -> [paths, k]: ‖J v‖."""
    sizes: Tensor = (vectors.to(jacobians.device) @ jacobians.mT).norm(dim=2).cpu()
    return sizes


def _combined(weights: Sequence[float], stages: list[Tensor]) -> Tensor:
    return torch.stack(stages, -1) @ stages[0].new_tensor(weights)


def _ratio(part: Tensor, whole: Tensor) -> Tensor:
    return (part / whole).where(part != 0, 0)
