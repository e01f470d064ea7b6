"""Measures a training run, checkpoint by checkpoint, in the metric in which the geodesic is shortest."""

from collections.abc import Callable, Sequence
from itertools import pairwise

from stretchmap_core.kinds.linear_network_geodesic.chain import Chain
from stretchmap_core.kinds.linear_network_geodesic.factors import weight_distance
from stretchmap_core.kinds.linear_network_geodesic.geodesic import UNDEFINED, shortest_path
from stretchmap_core.kinds.linear_network_geodesic.spec import Trajectory
from stretchmap_core.spec.arrays import Floats
from stretchmap_core.spec.errors import Notice, StretchmapError


def trajectory_through(
    matrices: Sequence[Floats],
    chains: Sequence[Chain | None],
    depth: int,
    seed: int,
    shortest: float | None,
    on_step: Callable[[int], None],
) -> tuple[Trajectory, list[Notice]]:
    """The distances between neighbours among the `matrices`, beside the `shortest` between the first and the last.

    `chains` holds the layers of those that came as models.
    """
    steps: list[float | None] = []
    unsettled, notices = 0, []
    for before, after in pairwise(matrices):
        try:
            path = shortest_path(before, after, depth, seed, tries_straight=True)
            steps.append(path.length)
            unsettled += not path.converged
        except StretchmapError as error:
            if error.code not in UNDEFINED:
                raise
            steps.append(None)
        on_step(len(steps))
    known = [each for each in steps if each is not None]
    length = sum(known) if len(known) == len(steps) else None
    moves = [a and b and weight_distance(a.weights, b.weights) for a, b in pairwise(chains)]
    trajectory = Trajectory(
        length=length,
        excess=length / shortest if length is not None and shortest else None,
        steps=steps,
        measured_length=sum(known),
        weight_length=None if None in moves else sum(filter(None, moves)),
    )
    if length is None:
        message = (
            f"{len(steps) - len(known)} of the run's {len(steps)} steps touch or cross a singular matrix (the first is "
            f"step {steps.index(None)}), where the metric is not defined. So trajectory.length is null, and "
            "measured_length adds up the others. Start at a later checkpoint to get it."
        )
        notices.append(Notice("no_path", message))
    elif shortest == 0:
        notices.append(Notice("zero_length", "The run ends where it began, so trajectory.excess is null."))
    if unsettled:
        notices.append(
            Notice("not_converged", f"{unsettled} of the run's steps did not converge, and are upper bounds.")
        )
    return trajectory, notices
