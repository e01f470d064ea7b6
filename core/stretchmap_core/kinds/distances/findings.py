"""What the distances say, in plain words."""

from stretchmap_core.kinds.distances.spec import DistancesResult


def distances_findings(result: DistancesResult, stays_on_data: bool) -> list[str]:
    """Return sentences on whether latent distances can be trusted, and on how exact the geodesic ones are."""
    findings = [
        f"Of a point's {result.neighbours} nearest neighbour{'s' * (result.neighbours > 1)} by the decoder's output, "
        f"{result.neighbour_overlap:.0%} are also its nearest in the latent space. The rest would be missed by "
        "clustering or a neighbour graph on the latents as they are."
    ]
    if result.rank_correlation is not None:
        findings.append(
            f"Latent distances have a rank correlation of {result.rank_correlation:.3g} with the lengths of the "
            f"shortest paths{' on the data' * stays_on_data}. At 1, they would put all pairs in the right order."
        )
    if error := result.graph_error:
        findings.append(
            f"The distances between the {result.count:,} points are estimated from a neighbour graph. Against "
            f"{error.pairs} exact paths, half are within {error.median:.1%}, and 95% within {error.p95:.1%}."
        )
    elif result.map.method == "exact":
        findings.append(f"Each distance between the {result.count} points is that of the shortest path found.")
    return findings
