"""A `diff` in plain words, with what to do next."""

import math
from collections.abc import Iterator

import scipy

from stretchmap_core.inputs.wording import quoted
from stretchmap_core.kinds.diff.spec import AccuracyDifference, DiffResult, LayerShare
from stretchmap_core.spec.results import Summary

_MOST_NAMED = 5
# The layers that are named cause this much of the difference.
_ENOUGH = 0.8
# A change of the largest stretch under this is not worth a sentence.
_SMALL_LOG_RATIO = 0.01


def diff_findings(result: DiffResult, is_same: bool, is_quantized: bool, upstream: float) -> list[str]:
    """`is_same` says that the outputs differ only by rounding. `upstream` is the part that arises before the map."""
    findings = [*_outputs(result, is_same)]
    if result.accuracy and not is_same:
        findings.append(_accuracy(result.accuracy))
    findings += _jacobians(result, is_same)
    if result.layers:
        findings += _layers(result.layers, is_quantized)
    if upstream >= 0.05:
        findings.append(
            f"Besides the layers, {upstream:.0%} of the difference arises before the map, as in an embedding."
        )
    return findings


def _outputs(result: DiffResult, is_same: bool) -> Iterator[str]:
    output = result.output
    if output.newly_non_finite:
        yield (
            f"The model gives NaN or infinity at {output.newly_non_finite:,} points where the baseline does not. All "
            "else leaves them out. Look for an overflow, starting from `newly_non_finite` in samples.npz."
        )
    if is_same:
        yield "The outputs are the same on the analysed points, up to rounding."
    elif (error := output.relative_error) and result.worst_points:
        worst = result.worst_points[0]
        yield (
            f"The outputs differ by {_typical(error)} of their size, and by {_percent(worst.output_error)} at the "
            f"worst point, {quoted(worst.id) if worst.id else f'row {worst.index}'}."
        )
    if output.agreement == 1 and not is_same:
        most = _percent(1 - 0.05 ** (1 / result.samples.analysed))
        yield f"Both choose the same class at every point. With 95% confidence it changes at under {most} of such data."
    elif output.agreement is not None and output.agreement < 1:
        further = "" if result.accuracy else " Give `labels` to see which of the two is right there."
        yield f"The class changes at {_percent(1 - output.agreement)} of the points.{further}"


def _accuracy(accuracy: AccuracyDifference) -> str:
    both = f"The accuracy is {accuracy.model:.2%}, against the baseline's {accuracy.baseline:.2%}"
    if not (changed := accuracy.lost + accuracy.gained):
        return f"{both}, with the same points right."
    # McNemar's exact test: were the two equally good, each such point would go either way by the toss of a coin.
    chance = 2 * scipy.special.bdtr(min(accuracy.lost, accuracy.gained), changed, 0.5)
    verdict = "Chance could explain that" if chance > 0.05 else "That is more than chance"
    return f"{both}: the model loses {accuracy.lost:,} of the points and gains {accuracy.gained:,}. {verdict}."


def _jacobians(result: DiffResult, is_same: bool) -> Iterator[str]:
    error = result.jacobian and result.jacobian.relative_error
    if error and not (is_same and (error.typical or 0) < 1e-3):
        yield f"The Jacobians, which say how the outputs follow a nudge of the input, differ by {_typical(error)}."
    ratio = result.stretch and result.stretch.log_ratio
    if ratio and ratio.typical and abs(ratio.typical) > max(_SMALL_LOG_RATIO, 2 * (ratio.stderr or 0)):
        further = " `robustness` shows whether its decisions flip more easily."
        is_fragile = ratio.typical > 0.1 and result.output.agreement is not None
        yield (
            f"The model is {'more' if ratio.typical > 0 else 'less'} sensitive: its largest stretch is typically "
            f"{math.exp(min(ratio.typical, 700)):.3g} times the baseline's.{further * is_fragile}"
        )


def _layers(layers: list[LayerShare], is_quantized: bool) -> Iterator[str]:
    named: list[LayerShare] = []
    for layer in sorted(layers, key=lambda each: -each.share)[: min(_MOST_NAMED, max(1, len(layers) // 2))]:
        if sum(each.share for each in named) < _ENOUGH:
            named.append(layer)
    listed = ", ".join(f"{each.tensor!r} ({each.share:.0%})" for each in named)
    if (total := sum(each.share for each in named)) < 0.5:
        yield f"The difference is spread over many of the {len(layers)} layers. It is largest in {listed}."
    else:
        cause = "causes" if len(named) == 1 else "cause"
        yield f"Of the {len(layers)} layers, {len(named)} {cause} {total:.0%} of the difference: {listed}."
    these = "that layer" if len(named) == 1 else "those layers"
    if not is_quantized:
        yield f"To bring the model nearer to the baseline, restore or freeze {these} first."
    elif nodes := [each.node for each in named if each.node]:
        yield f"If that is too much, keep {these} in float: quantise again with nodes_to_exclude={nodes}."
    else:
        yield f"If that is too much, keep {these} in float, or quantise with a scale for each channel."


def _typical(summary: Summary) -> str:
    return f"{'a median' if summary.heavy_tail else 'a mean'} {_percent(summary.typical or 0)}"


def _percent(share: float) -> str:
    return f"{100 * share:.3g}%" if share < 1 else f"{share:,.0%}"
