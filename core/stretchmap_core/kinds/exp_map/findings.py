"""What the followed geodesics say, in plain words."""

from stretchmap_core.kinds.exp_map.spec import ExpMapResult
from stretchmap_core.riemann.reporting import as_place

_MOST_NAMED = 3


def exp_map_findings(result: ExpMapResult) -> list[str]:
    """Return sentences on how many geodesics were followed, how far they go and how exact they are."""
    lengths = [path.length for path in result.paths if path.length is not None]
    findings = [f"{len(lengths)} of {len(result.paths)} geodesics were followed to their end."]
    if lengths:
        span = f"{min(lengths):.4g} to {max(lengths):.4g}" if len(lengths) > 1 else f"{lengths[0]:.4g}"
        worst = max(path.residual or 0 for path in result.paths if path.converged)
        findings.append(
            f"The output travels a distance of {span}. The estimated relative error is at most {worst:.1g}."
        )
    ended = [(row, path.end) for row, path in enumerate(result.paths) if path.end]
    findings += [f"Path {row} ends at {as_place(end)}." for row, end in ended[:_MOST_NAMED]]
    return findings
