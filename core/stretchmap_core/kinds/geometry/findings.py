"""What a geometry result says, in plain words."""

from stretchmap_core.kinds.geometry.spec import Alignment, Curvature, FieldResult, GeometryResult, NullBaseline
from stretchmap_core.measure.summaries import comparable_averages
from stretchmap_core.spec.results import Summary


def geometry_findings(result: GeometryResult) -> list[str]:
    """Return the sentences that open the report: a few on the map, then some on each optional section."""
    spectrum, ftle, flatness, findings = result.spectrum, result.ftle, result.flatness, []
    if stretch := spectrum.sigma_max:
        where = f" at the median point, and {_times(stretch.max)} at the most sensitive one" * (stretch.count > 1)
        findings.append(
            f"In its most sensitive direction, a small change of the input comes out {_times(stretch.p50)} as "
            f"large{where}."
        )
    if (exponent := ftle.exponent) and (value := exponent.typical) is not None:
        verb = "expands" if value > 1e-6 else "contracts" if value < -1e-6 else "neither expands nor contracts"
        varies = f", and varies by {exponent.std:.2g} from point to point" * (exponent.count > 1)
        findings.append(
            f"{'At the median point' if exponent.heavy_tail else 'On average'} the map {verb} "
            f"{'that' if findings else 'its most sensitive'} direction. Its exponent (FTLE), the logarithm of the "
            f"stretch per {'step' if result.map.steps else 'layer'}, is {value:.3g}{varies}.{_tail(exponent)}"
        )
    if ratio := spectrum.anisotropy:
        findings.append(
            f"That direction is stretched {ratio.typical:.3g} times as much as the bulk of the others"
            f"{' at the median point' * ratio.heavy_tail} (the anisotropy). At 1, no direction would be favoured."
            f"{_tail(ratio)}"
        )
    if flatness.relative_loss is not None:
        floor = flatness.relative_loss_floor
        loss = f"{flatness.relative_loss:.4g}"
        if (median := flatness.heavy_tails.get("relative_loss")) is not None:
            loss = f"{median:.4g} at the median point, and {loss} overall, which a few points dominate"
        findings.append(
            f"The relative flattening loss is {loss}. It is 0 when a map keeps all distances up to one scale"
            + (f"; with fewer outputs than inputs, the least possible is {floor:.4g}." if floor else ".")
        )
    for point in (result.token_directions or [])[:1]:
        top = sorted(zip(point.shares, point.tokens, strict=True), reverse=True)[:3]
        findings.append(
            f"At the most sensitive point, row {point.index}, the most stretched direction lies on "
            f"{', '.join(f'{token!r} ({share:.0%})' for share, token in top)}."
        )
    if ftle.lyapunov_spectrum:
        findings.append(_about_orbits(ftle.lyapunov_spectrum, result.map.steps or 1))
    if result.curvature:
        findings += _about_curvature(result.curvature)
    if result.field:
        findings += _about_field(result.field)
    if result.null_baseline:
        findings += _about_baseline(result.null_baseline)
    if result.alignment:
        findings += _about_alignment(result.alignment)
    return findings


def _times(factor: float | None) -> str:
    return f"{factor:,.0f} times" if factor and 999.5 <= factor < 1e6 else f"{factor:.3g} times"


def _tail(summary: Summary) -> str:
    """The sentence that follows a median which stands in for the mean."""
    return f" A few points dominate the mean, {summary.mean:.3g}." if summary.heavy_tail and summary.mean else ""


def _about_orbits(spectrum: list[float | None], steps: int) -> str:
    known = [each for each in spectrum if each is not None]
    listed = ", ".join("null" if each is None else f"{each:.4g}" for each in spectrum[:6])
    listed += ", ..." * (len(spectrum) > 6)
    parting = f"Nearby orbits part in {sum(each > 0 for each in known)} of {len(spectrum)} directions."
    volume = f" Their sum, {sum(known):.4g}, is the logarithm of the change of volume per step."
    return f"Over {steps:,} steps the Lyapunov exponents are {listed}.{volume * (known == spectrum)} {parting}"


def _about_curvature(curvature: Curvature) -> list[str]:
    findings = []
    if scalar := curvature.scalar:
        findings.append(
            f"The scalar curvature is {scalar.p50:.3g} at the median point, and runs from {scalar.min:.3g} to "
            f"{scalar.max:.3g}. Above 0 the space bends like a sphere, and below 0 like a saddle. No change of "
            "coordinates removes that."
        )
    if (share := curvature.loss_share) is not None:
        findings.append(
            f"At most {share:.1%} of the flattening loss is due to curvature. The other {1 - share:.1%} is due to the "
            "coordinates, and `flatten` removes it without retraining."
        )
    return findings


def _about_field(field: FieldResult) -> list[str]:
    findings = []
    if field.plane:
        findings.append(
            f"The slice holds {field.plane.explained_variance:.0%} of the data's variance. Its points lie on a plane, "
            "and need not look like data."
        )
    if field.ridges and field.valleys:
        ridges = f"{field.ridges.cells:,} cells lie on ridges of the exponent"
        if field.ridges.mean_exponent is not None:
            ridges += (
                f" (mean {field.ridges.mean_exponent:.3g}), where the map pulls neighbouring inputs furthest apart,"
            )
        findings.append(f"{ridges} and {field.valleys.cells:,} in valleys.")
    return findings


def _about_baseline(baseline: NullBaseline) -> list[str]:
    verdict = {
        "structured": "is structured: it stretches more unevenly than they do",
        "indistinguishable": "is indistinguishable from them",
        "flatter": "is flatter: it stretches more evenly than they do",
        None: "cannot be judged",
    }[baseline.verdict]
    opening = f"Against {baseline.draws} copies with each layer's weights shuffled, the network {verdict}."
    return [f"{opening} {baseline.evidence}", baseline.caveat]


def _about_alignment(alignment: Alignment) -> list[str]:
    findings = []
    which, values = comparable_averages((each.label, each.exponent) for each in alignment.classes)
    if len(values) > 1:
        (lowest, low), *_, (highest, high) = sorted(values, key=lambda each: each[1])
        findings.append(f"By class, the {which} exponent runs from {low:.3g} ({lowest!r}) to {high:.3g} ({highest!r}).")
    if alignment.margin_correlation is not None:
        findings.append(
            f"The rank correlation of the exponent with the output margin is {alignment.margin_correlation:.2f}. It is "
            "negative when the map stretches most where the model is least sure."
        )
    if alignment.error_auroc is not None:
        findings.append(
            f"The model is right on {alignment.accuracy:.1%} of the points. An error has a larger exponent than a "
            f"correct point {alignment.error_auroc:.0%} of the time (the AUROC); 50% would be no signal."
        )
    if alignment.radius:
        findings.append(
            f"To first order, a change of size {alignment.radius.p50:.3g} (L2) alters the class of the median point. "
            "`robustness` searches for such changes."
        )
    if alignment.ridge_boundary_share is not None:
        findings.append(
            f"{alignment.ridge_boundary_share:.0%} of the ridge cells lie near the decision boundary, against "
            f"{alignment.ridge_boundary_chance:.0%} of all cells."
        )
    if indices := [str(each.index) for each in alignment.most_sensitive[:5]]:
        findings.append(f"The most sensitive rows of the dataset are {', '.join(indices)}.")
    return findings
