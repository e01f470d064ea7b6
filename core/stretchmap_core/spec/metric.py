"""How distances between a map's outputs are measured."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from stretchmap_core.spec.base import RequestModel
from stretchmap_core.spec.markers import Flag, Label, Long

# Its square root and the inverse of that must fit float32.
Dispersion = Annotated[float, Field(ge=1e-30, le=1e30)]


class Metric(RequestModel):
    """The weights W of the pullback metric G = JᵀWJ. The Fisher metrics take the map's output as the mean μ."""

    type: Annotated[
        Literal["euclidean", "bernoulli", "categorical", "poisson", "negative_binomial", "gaussian"],
        Label("metric"),
        Flag(name="metric"),
    ] = "euclidean"
    """How distances between outputs are measured: as they are (`euclidean`), or by how well two distributions of that
    family, with the outputs as their means, can be told apart."""
    dispersion: (
        Dispersion
        | Annotated[list[Dispersion], Field(min_length=1, max_length=1_000_000, fail_fast=True), Long([1])]
        | None
    ) = Field(None, examples=[2.0])
    """θ of `negative_binomial`, whose variance is μ + μ²/θ: a number, or one for each output in C order."""
    # Answers repeat the metric, and 0.1.0's schema of it refuses unknown fields.
    std: Annotated[str | None, Flag("TENSOR", name="metric_std"), Label("spread tensor")] = Field(
        None, examples=[None], exclude_if=lambda name: name is None
    )
    """For `gaussian`: the model's tensor that holds σ."""
    log_var: Annotated[str | None, Flag("TENSOR"), Label("log variance tensor")] = Field(
        None, examples=[None], exclude_if=lambda name: name is None
    )
    """For `gaussian`, in place of that: the tensor that holds ln σ²."""

    @property
    def spread(self) -> str | None:
        """The name of either."""
        return self.log_var if self.std is None else self.std

    @model_validator(mode="after")
    def _has_what_its_type_needs(self) -> Self:
        if self.type == "negative_binomial" and self.dispersion is None:
            raise ValueError("negative_binomial needs `dispersion`: a positive number, or one for each output")
        if self.type != "negative_binomial" and self.dispersion is not None:
            raise ValueError(f"only negative_binomial takes `dispersion`; leave it out for {self.type}")
        if sum(each is not None for each in (self.std, self.log_var)) != (self.type == "gaussian"):
            raise ValueError("gaussian, and no other type, takes one of `std` and `log_var`: the tensor of the spread")
        return self
