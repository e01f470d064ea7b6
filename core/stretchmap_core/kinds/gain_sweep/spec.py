"""What `gain_sweep` takes and gives."""

from typing import Annotated, Literal

from pydantic import Field, field_validator

from stretchmap_core.spec.kind import VARIANT_CAPTION, VARIANT_COLUMNS, Kind, Table, variant_guards, variant_overlays
from stretchmap_core.spec.markers import AnyMethod, ByDifference, Flag, Meaning, PairsBy, StatisticsOnly
from stretchmap_core.spec.requests import SpectraRequest
from stretchmap_core.spec.results import MapResult, Stage

LEAST_GAIN, MOST_GAIN = 1e-6, 1e6


class GainSweepRequest(SpectraRequest):
    """The geometry of the map with the weights of its weight layers scaled. Biases stay as they are."""

    kind: Literal["gain_sweep"] = "gain_sweep"
    """The kind of analysis."""
    gains: Annotated[list[float], StatisticsOnly(), Flag("G,...")] = Field(
        [0.25, 0.5, 1.0, 2.0, 4.0], min_length=1, max_length=32
    )
    """The factors to scale the weights by, each positive. The result keeps their order."""

    @field_validator("gains")
    @classmethod
    def _positive(cls, gains: list[float]) -> list[float]:
        for gain in gains:
            if not LEAST_GAIN <= gain <= MOST_GAIN:
                cause = "has no logarithm to shift λ by" if gain <= 0 else "is out of range"
                raise ValueError(
                    f"a gain of {gain:g} {cause}: give `gains` between {LEAST_GAIN:g} and {MOST_GAIN:g}, where 1 is "
                    "the model as it is"
                )
        return gains


class Gain(Stage):
    """The map with its weights times `gain`."""

    gain: Annotated[float, PairsBy()] = Field(examples=[2.0])
    """g."""
    shift_error: Annotated[
        float | None, Meaning("how far the network is from scaling in proportion to its weights"), AnyMethod()
    ] = Field(examples=[0.31])
    """max |λ_g - λ_1 - ln g| over the points. It is 0 for a bias-free linear or ReLU chain."""
    regime: Literal["contractive", "critical", "expansive"] | None
    """`critical` when the mean λ is within 0.01 of 0."""


class GainSweepResult(MapResult):
    """How the geometry changes with the scale of the weights."""

    gains: list[Gain]
    """In the request's order."""
    critical_gain: Annotated[float | None, AnyMethod()] = Field(examples=[0.83])
    """The gain at which the mean λ crosses 0, found by further runs; null when none was found."""
    critical_exponent: Annotated[float | None, ByDifference(), AnyMethod()] = Field(examples=[2e-5])
    """The mean λ that was measured at `critical_gain`."""


KIND = Kind(
    request=GainSweepRequest,
    result=GainSweepResult,
    question="How does the model's sensitivity change if all its weights are scaled up or down?",
    help="Audit the map with its weights scaled.",
    table=Table("gains", {"gain": "gain", **VARIANT_COLUMNS, "shift error": "shift_error", "regime": "regime"}),
    guards=variant_guards("gains"),
    unit="measurements",
    plots={
        "gain_sweep.png": (f"Each dot is the model with its weights times the gain g. {VARIANT_CAPTION}"),
    },
    overlays=variant_overlays("gains"),
)
