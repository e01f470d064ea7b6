"""Writes per-point values into an AnnData, where scanpy looks for them. It needs nothing of anndata itself."""

from typing import Any

import numpy as np
import scipy

from stretchmap_core.library.flat import Archive
from stretchmap_core.spec.errors import StretchmapError


def write_to_anndata(adata: Any, key: str, samples: Archive, distances: Archive | None) -> None:
    """`samples` go to `obs`, or to `obsm` if they have columns. `distances` go to `obsp`, and their graph to `uns`."""
    if (count := len(next(iter(samples.values())))) != adata.n_obs:
        raise StretchmapError(
            "shape_mismatch",
            f"The analysis has {count:,} points, and the AnnData {adata.n_obs:,} rows. Give the one that was analysed, "
            "cut to the same rows.",
        )
    for name, values in samples.items():
        (adata.obs if values.ndim == 1 else adata.obsm)[f"{key}_{name}"] = values
    if distances is None:
        return
    if "matrix" in distances:
        adata.obsp[f"{key}_matrix"] = distances["matrix"]
    neighbours, lengths = distances["neighbours"], distances["neighbour_distances"]
    rows, ranks = np.nonzero(neighbours >= 0)
    edges, lengths = (rows, neighbours[rows, ranks]), lengths[rows, ranks]
    # A Gaussian whose width is the mean distance of each end's neighbours, so that dense and thin regions weigh alike.
    widths = np.bincount(rows, lengths, count) / np.maximum(np.bincount(rows, minlength=count), 1)
    weights = np.exp(-(lengths**2) / np.maximum(widths[edges[0]] * widths[edges[1]], np.finfo(float).tiny))
    one_way = scipy.sparse.csr_matrix((weights, edges), (count, count))
    names = {"distances_key": f"{key}_distances", "connectivities_key": f"{key}_connectivities"}
    adata.obsp[names["distances_key"]] = scipy.sparse.csr_matrix((lengths, edges), (count, count))
    adata.obsp[names["connectivities_key"]] = one_way.maximum(one_way.T)
    # scanpy counts each point as one of its own neighbours.
    adata.uns[key] = names | {
        "params": {"n_neighbors": neighbours.shape[1] + 1, "method": "gauss", "metric": "geodesic"}
    }
