"""Holds one number against one rule's limits, and says in words how it fared."""

import math
from collections.abc import Iterator

from stretchmap.judging.metrics import Reading
from stretchmap.schemas.verdicts import CHANGE_LIMITS, Rule, RuleOutcome
from stretchmap_core.report.rounding import digits_apart


def sampling_error(stderr: float, other: float) -> float:
    """How far two estimates with these standard errors lie apart by chance, about 19 times in 20."""
    return 2 * math.hypot(stderr, other)


def outcome(rule: Rule, new: Reading, old: Reading) -> RuleOutcome:
    """`old` is the baseline's reading, with a null value if there is none."""
    difference = change = within_error = None
    if new.value is not None and old.value is not None:
        difference = new.value - old.value
        change = (
            difference / abs(old.value) if old.value else math.copysign(math.inf, difference) if difference else 0.0
        )
        if new.stderr is not None and old.stderr is not None and not (new.heavy_tail or old.heavy_tail):
            within_error = abs(difference) <= sampling_error(new.stderr, old.stderr)

    if new.value is None:
        passed, message = False, "The result has no value here, and a missing value never passes."
    else:
        limits, digits = list(_value_limits(rule, new.value)), digits_apart([new.value, old.value])
        if old.value is not None and difference is not None and change is not None:
            limits += _change_limits(rule, old.value, difference, change, digits)
        elif rule.limits_change:
            limits.append((False, "cannot be compared, since the baseline has no value here"))
        passed = all(holds for holds, _ in limits)
        shown = _apart(new.value, rule.min, rule.max, least=digits)
        message = f"{shown} {', and '.join(words for holds, words in limits if holds == passed)}."
        if rule.limits_change and difference and within_error is not None:
            message += f" The change is {'within' if within_error else 'more than'} sampling error."
    return RuleOutcome(
        **rule.model_dump(),
        passed=passed,
        value=new.value,
        stderr=new.stderr,
        baseline_value=old.value,
        change=_finite(change),
        difference=_finite(difference),
        within_sampling_error=within_error,
        message=message,
    )


def _value_limits(rule: Rule, value: float) -> Iterator[tuple[bool, str]]:
    if rule.min is not None:
        holds = value >= rule.min
        yield holds, f"is {'at least' if holds else 'below the minimum of'} {rule.min:.15g}"
    if rule.max is not None:
        holds = value <= rule.max
        yield holds, f"is {'at most' if holds else 'above the maximum of'} {rule.max:.15g}"


def _change_limits(rule: Rule, old: float, difference: float, change: float, digits: int) -> Iterator[tuple[bool, str]]:
    for name in CHANGE_LIMITS:
        if (limit := getattr(rule, name)) is None:
            continue
        is_relative, side = "_abs_" not in name, name.rpartition("_")[2]
        amount, scale, unit = (change, 100, "%") if is_relative else (difference, 1, "")
        is_free = (side == "increase" and difference < 0) or (side == "decrease" and difference > 0)
        holds, moved = is_free or abs(amount) <= limit, "fell" if difference < 0 else "rose"
        if is_free:
            yield holds, f"{moved} from {old:.{digits}g}, and only its {side} is limited"
        elif is_relative and difference and not old:
            yield holds, f"{moved} from a baseline of 0, which no `{name}` allows (use `max_abs_{side}`)"
        else:
            how = f"{moved} by {_apart(abs(scale * amount), scale * limit)}{unit}" if difference else "is unchanged"
            yield (
                holds,
                f"{how} from {old:.{digits}g}, {'within' if holds else 'beyond'} the {scale * limit:.15g}{unit} "
                f"allowed",
            )


def _apart(value: float, *limits: float | None, least: int = 4) -> str:
    """With as many digits as it takes to show on which side of each limit the value lies."""

    def sides(number: float) -> list[tuple[bool, bool]]:
        return [(number < limit, number > limit) for limit in limits if limit is not None]

    texts = (f"{value:.{digits}g}" for digits in range(least, 17))
    return next((text for text in texts if sides(float(text)) == sides(value)), repr(value))


def _finite(number: float | None) -> float | None:
    return number if number is not None and math.isfinite(number) else None
