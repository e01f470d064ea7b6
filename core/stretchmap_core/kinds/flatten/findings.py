"""What a flattening says, in plain words."""

from stretchmap_core.kinds.flatten.spec import FlattenResult


def flatten_findings(result: FlattenResult) -> list[str]:
    """Return sentences on how much flatter the decoder has become, and on how to use the files."""
    before, after = result.before.relative_loss or 0, result.after.relative_loss or 0
    findings = [
        f"In the new coordinates the relative flattening loss is {after:.3g}, where it was {before:.3g}, on "
        f"{result.held_out:,} points that the fit did not see. At 0, straight lines would be shortest paths."
    ]
    if after < before:
        findings.append(
            f"The remaining {after / before:.1%} of the loss is curvature, which no coordinates can remove, or detail "
            "that the fit did not reach. Far from the points, the new coordinates are no flatter than the old."
        )
    decoding = "decoder.onnx decodes them" if result.has_decoder else "from_flat.onnx takes them back to your decoder"
    findings.append(
        f"to_flat.onnx turns latents into the new coordinates, and {decoding}. The outputs are the same as before, to "
        f"{result.output_error:.1g} of the largest."
    )
    return findings
