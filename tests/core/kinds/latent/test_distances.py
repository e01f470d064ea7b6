import anndata
import numpy as np
import pytest
import scipy
import torch

from stretchmap import StretchmapError, analyze
from stretchmap_core.kinds.distances import compute
from tests.core.kinds.latent.spaces import PLANE, SPHERE, arch, arcs, patch, warned
from tests.core.riemann.models import Formula


def test_few_points_have_the_arcs_of_the_sphere():
    points = patch(7)
    analysis = analyze(SPHERE, points, "distances")
    result, pairs = analysis.result, np.triu_indices(7, 1)
    np.testing.assert_allclose(result.matrix, arcs(points), atol=2e-4)
    expected = scipy.stats.spearmanr(scipy.spatial.distance.pdist(points), arcs(points)[pairs]).statistic
    assert result.rank_correlation == pytest.approx(expected)
    assert (result.map.method, result.graph_error, result.warnings) == ("exact", None, [])
    assert analysis.plots().keys() == {"distances.png", "neighbours.png"}


@pytest.fixture(scope="module")
def many():
    points = patch(300)
    return points, analyze(SPHERE, points, "distances", neighbours=10)


def test_many_points_are_estimated_as_well_as_reported(many):
    points, analysis = many
    matrix, pairs = analysis.arrays["distances"]["matrix"], np.triu_indices(300, 1)
    errors = np.abs(matrix[pairs] / arcs(points)[pairs] - 1)
    assert np.median(errors) < 0.003
    assert analysis.result.graph_error.median == pytest.approx(np.median(errors), abs=1e-3)
    assert np.array_equal(matrix, matrix.T)
    assert analysis.result.matrix is None


def test_the_overlap_is_that_of_the_true_neighbours(many):
    points, analysis = many
    true, latent = (each.argsort(1)[:, 1:11] for each in (arcs(points), scipy.spatial.distance.cdist(points, points)))
    expected = np.mean([len(set(a) & set(b)) / 10 for a, b in zip(true, latent, strict=True)])
    assert analysis.result.neighbour_overlap == pytest.approx(expected, abs=0.003)
    assert expected < 0.97


def test_an_anndata_gets_the_matrix_the_graph_and_the_columns(many):
    points, analysis = many
    analysis.to_anndata(cells := anndata.AnnData(points.astype("f4")), "geo")
    graph = cells.obsp[cells.uns["geo"]["distances_key"]].tocoo()
    np.testing.assert_allclose(graph.data, arcs(points)[graph.row, graph.col], rtol=1e-2)
    assert graph.nnz == 300 * 10
    assert cells.obsp["geo_matrix"].shape == cells.obsp["geo_connectivities"].shape == (300, 300)
    assert cells.obs["geo_neighbour_overlap"].mean() == pytest.approx(analysis.result.neighbour_overlap)
    with pytest.raises(StretchmapError, match="300 points, and the AnnData 5 rows"):
        analysis.to_anndata(cells[:5].copy())


def test_past_the_largest_matrix_there_is_the_graph_alone(monkeypatch):
    monkeypatch.setattr(compute, "_MOST_IN_MATRIX", 40)
    analysis = analyze(PLANE, patch(50), "distances")
    assert analysis.arrays["distances"].keys() == {"neighbours", "neighbour_distances"}
    assert warned(analysis).keys() == {"no_matrix"}
    assert analysis.result.rank_correlation == pytest.approx(1, abs=1e-3)


def test_clusters_far_apart_are_joined():
    points = np.concatenate([patch(40), patch(40, 1) + 30])
    matrix = analyze(PLANE, points, "distances").arrays["distances"]["matrix"]
    np.testing.assert_allclose(matrix, scipy.spatial.distance.cdist(points, points), rtol=0.04, atol=1e-6)


def test_points_without_an_output_keep_their_rows_and_twins_are_no_distance_apart():
    points = np.array([[1.0, 0], [np.nan, 0], [4, 0], [-1, 0], [1, 0]])
    analysis = analyze(Formula(lambda z: torch.cat([z[:, :1].sqrt(), z[:, 1:]], 1)), points, "distances")
    assert analysis.result.matrix[0] == [0, None, pytest.approx(1), None, 0]
    assert "2 of 5 points" in warned(analysis)["non_finite"]


def test_distances_on_the_data_go_around_an_arch():
    matrix = analyze(PLANE, arch(150), "distances", stay_on_data=True).arrays["distances"]["matrix"]
    assert matrix[0, -1] == pytest.approx(np.pi, rel=0.08)


@pytest.mark.parametrize(
    ("count", "options", "code"), [(1, {}, "invalid_dataset"), (65, {"method": "exact"}, "limit_exceeded")]
)
def test_too_few_or_too_many_points_are_refused(count, options, code):
    with pytest.raises(StretchmapError) as raised:
        analyze(SPHERE, patch(count), "distances", **options)
    assert raised.value.code == code
