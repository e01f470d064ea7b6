"""What the mean says, in plain words."""

from stretchmap_core.kinds.frechet_mean.spec import FrechetMeanResult
from stretchmap_core.riemann.reporting import as_place


def mean_findings(result: FrechetMeanResult) -> list[str]:
    """Return sentences on where the mean lies, and on how far the ordinary average is from it."""
    spread = result.variance**0.5
    findings = [
        f"The mean of the {result.count:,} points lies at {as_place(result.mean)}. Along shortest paths they are "
        f"{spread:.3g} from it, as a root mean square."
    ]
    if result.latent_mean_distance is not None and spread:
        findings.append(
            f"The ordinary average of the latents lies {result.latent_mean_distance:.3g} away, which is "
            f"{result.latent_mean_distance / spread:.0%} of that spread. In a flat space the two would be the same."
        )
    return [*findings, "It is the best place near where the search began. A strongly curved space can have another."]
