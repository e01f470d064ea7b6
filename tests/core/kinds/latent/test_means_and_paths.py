import warnings

import numpy as np
import pytest
import torch

from stretchmap import StretchmapError, analyze
from tests.core.kinds.latent.spaces import BY_LOG_VAR, BY_STD, NORMAL, PLANE, SPHERE, arch, on_sphere, patch, warned
from tests.core.riemann.models import Formula, log_polar, sphere


@pytest.fixture
def geomstats(monkeypatch):
    # Its newest release still imports this name, which numpy has dropped.
    monkeypatch.setattr(np, "trapz", np.trapezoid, raising=False)
    with warnings.catch_warnings(action="ignore"):
        from geomstats.geometry.hypersphere import Hypersphere
        from geomstats.information_geometry.normal import UnivariateNormalDistributions
        from geomstats.learning.frechet_mean import FrechetMean

    return Hypersphere(2), UnivariateNormalDistributions(), FrechetMean


def pushed(point, vector):
    """A vector of the latent space, as one of the sphere's."""
    return torch.func.jvp(sphere, *((torch.tensor([each], dtype=torch.float64),) for each in (point, vector)))[1][0]


def test_the_mean_on_a_sphere_is_that_of_geomstats(geomstats):
    (space, _, mean_of), points = geomstats, patch(40)
    estimator = mean_of(space)
    estimator.optimizer.epsilon = 1e-12
    expected = estimator.fit(on_sphere(points)).estimate_
    analysis = analyze(SPHERE, points, "frechet_mean")
    np.testing.assert_allclose(on_sphere(analysis.result.mean)[0], expected, atol=2e-3)
    distances = space.metric.dist(expected, on_sphere(points))
    np.testing.assert_allclose(analysis.samples["distance"], distances, atol=2e-3)
    assert analysis.result.variance == pytest.approx(np.mean(distances**2), rel=1e-3)
    assert analysis.result.converged
    assert analysis.plots().keys() == {"mean.png"}


def test_a_mean_outside_the_data_is_warned_of():
    angles = np.linspace(0, 2 * np.pi, 24, endpoint=False)
    ring = np.stack([np.cos(angles), np.sin(angles)], 1)
    assert "leaves_data" in warned(analyze(PLANE, ring, "frechet_mean"))
    assert "leaves_data" not in warned(analyze(PLANE, [*ring, *(ring / 5)], "frechet_mean"))


def test_the_mean_in_bent_coordinates_of_a_plane_is_the_average_of_the_outputs():
    points = patch(20) - 1
    result = analyze(Formula(log_polar), points, "frechet_mean").result
    outputs = log_polar(torch.tensor([result.mean, *points.tolist()]))
    np.testing.assert_allclose(outputs[0], outputs[1:].mean(0), atol=2e-3)
    assert result.latent_mean_distance > 0.05


def test_one_point_is_its_own_mean():
    result = analyze(SPHERE, [[1.0, 0.5]], "frechet_mean").result
    assert (result.mean, result.variance, result.converged) == (pytest.approx([1, 0.5]), 0, True)


def test_the_mean_on_the_data_lies_on_the_arch_and_not_under_it():
    result = analyze(PLANE, arch(80), "frechet_mean", stay_on_data=True).result
    assert result.mean == pytest.approx([0, 1], abs=0.12)
    assert result.latent_mean[1] == pytest.approx(2 / np.pi, abs=0.02)


def test_transport_on_a_sphere_is_that_of_geomstats(geomstats):
    starts, (velocities, vectors) = patch(3).tolist(), np.random.default_rng(1).normal(0, 0.4, (2, 3, 2)).tolist()
    analysis = analyze(SPHERE, kind="exp_map", starts=starts, velocities=velocities, transport=vectors)
    for path, start, velocity, vector in zip(analysis.result.paths, starts, velocities, vectors, strict=True):
        expected = geomstats[0].metric.parallel_transport(
            pushed(start, vector).numpy(), on_sphere(start)[0], direction=pushed(start, velocity).numpy()
        )
        np.testing.assert_allclose(pushed(path.end, path.transported), expected, atol=5e-4)
    assert f"ends at ({analysis.result.paths[0].end[0]:.4g}," in " ".join(analysis.result.findings)
    assert analysis.plots().keys() == {"paths.png"}


def test_transport_needs_one_vector_for_each_start():
    with pytest.raises(StretchmapError, match="`transport` is 2 x 2"):
        analyze(SPHERE, kind="exp_map", starts=[[1, 0]], velocities=[[1, 0]], transport=[[1, 0], [0, 1]])


@pytest.mark.parametrize("options", [BY_STD, BY_LOG_VAR])
def test_the_gaussian_metric_gives_the_fisher_rao_distance(geomstats, options):
    pairs = np.random.default_rng(0).uniform(-1, 1, (3, 2, 2))
    paths = analyze(NORMAL, kind="geodesic", pairs=pairs, **options).result.paths
    normals = np.stack([pairs[..., 0], np.exp(pairs[..., 1])], -1)
    expected = geomstats[1].metric.dist(normals[:, 0], normals[:, 1])
    np.testing.assert_allclose([each.geodesic.length for each in paths], expected, rtol=5e-4)
    shots = {"starts": pairs[:, 0], "velocities": [each.geodesic.log_map for each in paths]}
    ends = analyze(NORMAL, kind="exp_map", **shots, transport=shots["velocities"], **options).result.paths
    np.testing.assert_allclose([each.end for each in ends], pairs[:, 1], atol=3e-3)
    # A geodesic carries its own velocity, which at the end is minus the log map of the way back.
    back = analyze(NORMAL, kind="geodesic", pairs=pairs[:, ::-1].copy(), **options).result.paths
    np.testing.assert_allclose(
        [each.transported for each in ends], -np.array([each.geodesic.log_map for each in back]), atol=1e-2
    )


def test_the_gaussian_metric_in_an_audit_has_its_closed_form():
    points = patch(5)
    found = analyze(NORMAL, points, matrices=["pullback_metrics"], **BY_STD).matrices["pullback_metrics"]
    np.testing.assert_allclose(found, [np.diag([np.exp(-2 * each), 2]) for each in points[:, 1]], atol=1e-5)


def test_a_log_variance_that_is_named_as_a_standard_deviation_is_refused():
    with pytest.raises(StretchmapError, match="name it as `log_var`"):
        analyze(NORMAL, patch(20), output="output[0]", metric={"type": "gaussian", "std": "output[2]"})


@pytest.mark.parametrize("scale", [1e-3, 1, 1e3])
def test_a_path_on_the_data_follows_an_arch_at_any_scale(scale):
    ends = scale * np.array([[[-1.0, 0], [1, 0]]])
    analysis = analyze(PLANE, scale * arch(), "geodesic", pairs=ends, stay_on_data=True)
    (pair,) = analysis.result.paths
    assert pair.geodesic.length / scale == pytest.approx(np.pi, rel=0.08)
    assert pair.geodesic.off_manifold.max < 0.1 * scale < pair.linear.off_manifold.mean
    assert pair.geodesic.log_map is None
    assert "leaves_data" not in warned(analysis)


def test_a_path_that_leaves_the_data_names_the_remedy_and_is_drawn():
    analysis = analyze(PLANE, arch(), "geodesic", pairs=[[[-1.0, 0], [1, 0]]])
    assert "`stay_on_data`" in warned(analysis)["leaves_data"]
    assert analysis.plots().keys() == {"paths.png", "outputs.png", "speeds.png", "from_data.png"}


def test_among_dense_data_a_path_on_the_data_is_the_geodesic():
    options = {"pairs": [[[1.0, -0.5], [1.1, 0.5]]], "kind": "geodesic"}
    free, held = (analyze(SPHERE, patch(600), stay_on_data=on, **options).result.paths[0] for on in (False, True))
    assert held.geodesic.length == pytest.approx(free.geodesic.length, rel=1e-3)
