"""How far an analysis has come, and how long it will still take."""

from pydantic import Field

from stretchmap_core.spec.base import AnswerModel

# A shorter wait is over before anybody has read of it.
_WORTH_SAYING_SECONDS = 5


class Progress(AnswerModel):
    """How far an analysis has come."""

    done: int = Field(examples=[400])
    """Points finished; for some kinds, paths or steps."""
    total: int = Field(examples=[1000])
    """How many there are in all; 0 until that is known."""
    seconds_left: int | None = Field(None, examples=[90], exclude_if=lambda seconds: seconds is None)
    """About how long the remaining points will take. It comes once the model is loaded, and goes when all are done."""


def how_far(progress: Progress, unit: str) -> str:
    """As in "400 of 1,000 points done, about 3 min left"."""
    return ", ".join(filter(None, [f"{progress.done:,} of {progress.total:,} {unit} done", time_left(progress)]))


def time_left(progress: Progress) -> str:
    """As in "about 3 min left". It is empty if the time is unknown, or only a few seconds."""
    seconds = progress.seconds_left or 0
    if seconds < _WORTH_SAYING_SECONDS:
        return ""
    size, unit = (1, "s") if seconds < 100 else (60, "min") if seconds < 6000 else (3600, "h")
    return f"about {round(seconds / size):,} {unit} left"
