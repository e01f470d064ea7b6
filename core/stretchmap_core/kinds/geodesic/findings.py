"""What the shortest paths say, in plain words."""

from statistics import fmean

from stretchmap_core.kinds.geodesic.spec import GeodesicResult


def geodesic_findings(result: GeodesicResult, stays_on_data: bool) -> list[str]:
    """Return sentences on how much longer and less even the straight lines are than the shortest paths."""
    summary, pairs, findings = result.summary, result.paths, []
    if (ratio := summary.length_ratio) and ratio.typical is not None and stays_on_data:
        findings.append(
            f"The straight line is {ratio.typical:.3g} times as long as the shortest path found that keeps to the "
            "data. It can be the shorter one, by cutting through places that no data has shaped."
        )
    elif ratio and ratio.typical is not None and ratio.max is not None:
        worst = max(range(len(pairs)), key=lambda row: pairs[row].length_ratio or 0)
        which = "for the median pair" if ratio.heavy_tail else "on average"
        spread = f" {which}, and {ratio.max - 1:.1%} at most (path {worst})" if ratio.count > 1 else ""
        findings.append(f"The straight line is {ratio.typical - 1:.1%} longer than the shortest path found{spread}.")
    if (speed := summary.linear_speed_cv) and speed.typical is not None:
        findings.append(
            f"Along {'the median' if speed.heavy_tail else 'a'} straight line, the output's speed varies by "
            f"{speed.typical:.0%} of its mean (the speed CV). At 0, equal steps of the input would be equal "
            "steps of the output."
        )
    if (curved := summary.spherical_length_ratio) and curved.typical is not None:
        findings.append(
            f"The great-circle line (SLERP) is {curved.typical:.3g} times as long as the shortest path found"
            f"{' for the median pair' * curved.heavy_tail}."
        )
    if summary.rank_correlation is not None:
        findings.append(
            f"Distances in the input space have a rank correlation of {summary.rank_correlation:.3g} with the lengths "
            "of the shortest paths. At 1, they would put the pairs in the right order."
        )
    strays = [
        (pair.linear.off_manifold.mean, pair.geodesic.off_manifold.mean)
        for pair in pairs
        if pair.linear and pair.linear.off_manifold and pair.geodesic and pair.geodesic.off_manifold
    ]
    if strays:
        linear, geodesic = map(fmean, zip(*strays, strict=True))
        findings.append(
            f"Straight lines run {linear:.3g} from the nearest reference point on average; geodesics, {geodesic:.3g}."
        )
    converged = round(summary.converged_fraction * summary.pairs)
    findings.append(
        f"{converged} of {summary.pairs} geodesics converged. Each is the shortest path found, not a proven shortest."
    )
    return findings
