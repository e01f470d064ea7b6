import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from stretchmap_core.kernels.devices import MemoryBudget
from stretchmap_core.riemann.curves import great_circles, measure, polylines, uniform
from stretchmap_core.riemann.geodesics import shortest_paths
from stretchmap_core.riemann.neighbours import NeighbourGraph, distances_to_nearest
from stretchmap_core.riemann.planes import View, metric_field
from stretchmap_core.riemann.relaxation import relax
from stretchmap_core.riemann.tridiagonal import solve_tridiagonal
from tests.core.riemann.models import doubles, evaluator_of, log_polar, network, sphere

seeds = given(st.integers(0, 2**31))
quickly = settings(max_examples=6, deadline=None, derandomize=True, database=None)


def normal(seed, *shape):
    return torch.randn(*shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("n", [1, 3, 15])
def test_cyclic_reduction_solves_the_dense_system(n):
    upper, right = normal(0, 2, n - 1, 3, 3), normal(1, 2, n, 3, 1)
    diagonal = (root := normal(2, 2, n, 3, 3)) @ root.mT + 8 * torch.eye(3)
    x = solve_tridiagonal(diagonal, upper, right)
    product = diagonal @ x
    product[:, :-1] += upper @ x[:, 1:]
    product[:, 1:] += upper.mT @ x[:, :-1]
    torch.testing.assert_close(product, right)


@pytest.mark.parametrize(
    "layer",
    [nn.LayerNorm(8), nn.GroupNorm(2, 8), nn.RMSNorm(8), nn.GELU(), nn.SiLU(), nn.Softplus(), nn.Softmax(1), nn.ReLU()],
    ids=lambda layer: type(layer).__name__,
)
def test_derivatives_agree_with_float64_differences(layer):
    evaluator = evaluator_of(network(3, 8, layer, 5), 3)
    x, v, step = normal(0, 4, 3), normal(1, 4, 3), 1e-4
    below, at, above = (evaluator.values(x + side * step * v) for side in (-1, 0, 1))
    first = (evaluator.jacobians(x, wide=True) @ v[..., None])[..., 0]
    torch.testing.assert_close(first, (above - below) / (2 * step), rtol=1e-5, atol=1e-6)
    torch.testing.assert_close(
        evaluator.second_derivatives(x, v), (above - 2 * at + below) / step**2, rtol=1e-4, atol=1e-5
    )


def test_chunks_do_not_change_a_step():
    decoder, nodes = network(2, 8, nn.Tanh(), 4), polylines(normal(0, 3, 2, 2))(torch.arange(3), uniform(3, 9))
    whole, chunked = (evaluator_of(decoder, 2, budget) for budget in (None, MemoryBudget(4000, 4000)))
    torch.testing.assert_close(whole.chords_twice(nodes), chunked.chords_twice(nodes))
    moved = [relax(each, nodes, doubles([0.1] * 3), 0, 1).nodes for each in (whole, chunked)]
    assert not torch.allclose(moved[0], nodes, atol=1e-3)
    torch.testing.assert_close(*moved, rtol=0, atol=1e-5)


@quickly
@seeds
def test_a_geodesic_lies_between_the_chord_and_the_line_in_either_direction(seed):
    evaluator = evaluator_of(network(3, 12, nn.Tanh(), 10, seed=seed), 3)
    ends = torch.cat([pair := normal(seed, 1, 2, 3), pair.flip(1)])
    straight = measure(evaluator, polylines(ends), torch.arange(2))
    there, back = shortest_paths(evaluator, ends, straight)
    assert there.converged
    assert evaluator.chords(pair).item() <= there.measured.length <= straight[0].length
    assert there.measured.length == pytest.approx(back.measured.length, rel=1e-3)
    assert torch.equal(there.points(5)[[0, -1]], pair[0])


@quickly
@seeds
def test_a_great_circle_turns_and_grows_evenly(seed):
    ends = normal(seed, 1, 2, 4)
    points = great_circles(ends)[0](torch.arange(1), uniform(1, 6))[0]
    norms = points.norm(dim=1)
    torch.testing.assert_close(norms, torch.linspace(*ends[0].norm(dim=1), 6, dtype=torch.float64))
    turns = torch.cosine_similarity(points[:-1], points[1:]).acos()
    torch.testing.assert_close(turns, torch.cosine_similarity(ends[:, 0], ends[:, 1]).acos().expand(5) / 5)


def test_great_circles_of_parallel_opposite_and_zero_vectors():
    ends = doubles([[[1, 2], [3, 6]], [[1, 2], [-3, -6]], [[0, 0], [1, 2]]])
    circles, exists = great_circles(ends)
    assert exists.tolist() == [True, False, False]
    torch.testing.assert_close(circles(torch.arange(1), uniform(1, 3))[0, 1], doubles([2, 4]))


def test_a_length_is_refined_until_it_sees_the_wiggles():
    helix = evaluator_of(lambda z: torch.cat([(200 * z).cos(), (200 * z).sin(), z], 1), 1)
    (found,) = measure(helix, polylines(doubles([[[0], [1]]])), torch.arange(1))
    assert found.length == pytest.approx(math.hypot(200, 1), rel=1e-6)


def test_distances_to_the_nearest_point_survive_a_large_offset():
    reference, points = normal(0, 50, 3) + 1e8, normal(1, 7, 3) + 1e8
    expected = (points[:, None] - reference).norm(dim=2).amin(1)
    torch.testing.assert_close(distances_to_nearest(points, reference), expected)
    assert not distances_to_nearest(reference, reference).any()


def test_a_route_crosses_between_clusters_that_share_no_neighbours():
    points = torch.cat([0.1 * normal(0, 20, 2) - 1, 0.1 * normal(1, 20, 2) + 1])
    ends = doubles([[[-1, -1], [1, 1]]])
    (route,) = NeighbourGraph(evaluator_of(sphere, 2), points).routes(ends)
    assert torch.equal(route[[0, -1]], ends[0])
    assert not distances_to_nearest(route[1:-1], points).any()


def test_a_route_follows_a_thin_arc_of_tiny_repeated_points():
    angles = torch.linspace(0, 5, 12, dtype=torch.float64)
    arc = 1e-10 * torch.stack([angles.cos(), angles.sin()], 1)
    # Each point's nearest neighbours are its own copies, so only the spanning tree leads on.
    (route,) = NeighbourGraph(evaluator_of(lambda x: 2 * x, 2), arc.repeat(10, 1)).routes(arc[None, [0, -1]])
    assert torch.equal(route.unique_consecutive(dim=0), arc)


def test_there_is_no_route_across_a_place_where_the_map_is_not_finite():
    graph = NeighbourGraph(evaluator_of(lambda x: (x * x - 1).sqrt(), 2), doubles([[-2, 2], [2, 2]]))
    assert graph.routes(doubles([[[-2, 2], [2, 2]]])) == [None]
    assert NeighbourGraph(evaluator_of(sphere, 2), doubles([[0, 0]])).routes(doubles([[[-1, 0], [1, 0]]]))[0].shape == (
        3,
        2,
    )


def test_the_field_of_a_conformal_map():
    field = metric_field(evaluator_of(log_polar, 2), View.whole("z"), np.array([[-1.0, 0], [1, 5]]), 7)
    stretch = np.exp(2 * field.across)[None].repeat(7, 0)
    np.testing.assert_allclose(field.log_volume(), np.log(stretch), atol=1e-5)
    np.testing.assert_allclose(field.flattening_loss(3.0), 2 * (stretch - 3) ** 2, rtol=1e-4)
