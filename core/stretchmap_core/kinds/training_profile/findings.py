"""What a training profile says, in plain words."""

from stretchmap_core.kinds.training_profile.spec import LAZY_FROM, RICH_UP_TO, Checkpoint, TrainingProfileResult

_NEXT = {
    "lazy": "The network works as a fixed kernel would, so a linear readout of its first features may do as well. To "
    "learn features, raise the learning rate, scale the output or the initial weights down, or unfreeze layers.",
    "intermediate": "Its features have moved a little. Train longer, or at a higher rate, to see if they go on.",
    "rich": "It has reshaped its features. To see where, run an audit with `labels` on the last checkpoint, and "
    "a depth profile for the layers.",
}
# Less than this is no progress worth the name.
_LEARNED = 0.02


def training_findings(result: TrainingProfileResult) -> list[str]:
    """Return sentences on the regime and what to do about it, on when the features moved, and on the geometry."""
    first, last = result.checkpoints[0], result.checkpoints[-1]
    if result.regime is None or last.feature_alignment is None:
        usable = max(each.index for each in result.checkpoints if each.feature_alignment is not None)
        return [
            f"The last checkpoint has no usable features, so there is no regime. End the list at checkpoint {usable}."
        ]
    opening = f"Training was {result.regime}: the last hidden layer has an alignment of {last.feature_alignment:.3f}"
    findings = [f"{opening} with the first checkpoint's (lazy from {LAZY_FROM}, rich up to {RICH_UP_TO})."]
    is_idle = first.accuracy is not None and last.accuracy is not None and last.accuracy < first.accuracy + _LEARNED
    if result.regime == "lazy" and any(each.code == "repeated_checkpoint" for each in result.warnings):
        findings.insert(0, "Some checkpoints are the same network. Put that right before you believe the regime.")
    elif result.regime == "lazy" and is_idle:
        findings.append(
            "But the accuracy has hardly risen, so it may just not have trained yet. Add later checkpoints."
        )
    else:
        findings.append(_NEXT[result.regime])
    if first.accuracy is not None and last.accuracy is not None:
        findings.append(f"The accuracy went from {first.accuracy:.1%} to {last.accuracy:.1%}.")
    if result.regime != "lazy" and len(result.checkpoints) > 2:
        halfway = (1 + last.feature_alignment) / 2
        moved = next(
            each for each in result.checkpoints if (own := each.feature_alignment) is not None and own <= halfway
        )
        findings.append(f"The features were halfway there between checkpoints {moved.index - 1} and {moved.index}.")
    return [*findings, *_about_kernel(last), *_about_geometry(first, last)]


def _about_kernel(last: Checkpoint) -> list[str]:
    if last.kernel_alignment is None or last.feature_alignment is None:
        return []
    meaning = ""
    if last.feature_alignment >= LAZY_FROM and last.kernel_alignment <= RICH_UP_TO:
        meaning = " It has moved though the features have not, so the network is not linear in its weights."
    return [f"The tangent kernel has an alignment of {last.kernel_alignment:.3f} with the first.{meaning}"]


def _about_geometry(first: Checkpoint, last: Checkpoint) -> list[str]:
    if not (first.ftle and first.ftle.exponent and last.ftle and last.ftle.exponent):
        return []
    means = [each.exponent.mean for each in (first.ftle, last.ftle) if each.exponent]
    spreads = [each.log_stretch_variance for each in (first.ftle, last.ftle)]
    if None in (*means, *spreads):
        return []
    return [
        f"The mean exponent (FTLE) went from {means[0]:.3g} to {means[1]:.3g}, and the log-stretch variance, which "
        f"grows as stretch gathers in ridges, from {spreads[0]:.3g} to {spreads[1]:.3g}."
    ]
