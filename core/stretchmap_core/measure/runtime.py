"""All that an analysis may ask of the process that it runs in, and what it hands back."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from numpy.typing import NDArray

from stretchmap_core.inputs.dataset import Dataset
from stretchmap_core.measure.forecast import Forecast
from stretchmap_core.measure.point_table import PointTable
from stretchmap_core.models.model import Model
from stretchmap_core.spec.errors import Notice
from stretchmap_core.spec.limits import Limits
from stretchmap_core.spec.results import BaseResult


@dataclass(frozen=True)
class Output:
    """What a kind's `compute` returns."""

    result: BaseResult
    arrays: Mapping[str, Mapping[str, NDArray[Any]]]
    """The arrays of each `.npz` artifact, by its file name."""
    draw: Callable[[], dict[str, bytes]] = dict
    """Gives each PNG plot by its file name. It is called only when the plots are wanted, since they are slow."""
    files: Mapping[str, bytes] = field(default_factory=dict)
    """The content of any other artifact, by its file name."""


class Runtime(ABC):
    """Gives an analysis its models, datasets and device. A worker's child has one, and so has `analyze`.

    By default, no shard is kept and nobody else works on the analysis.
    """

    limits: Limits
    notices: Sequence[Notice] = ()
    """Warnings about how this analysis is being run, for its result."""

    @cached_property
    def forecast(self) -> Forecast:
        """How long the work will take. `device` and `progress` keep it informed."""
        return Forecast()

    @abstractmethod
    def model(self, key: str) -> Model:
        """The model that a request names by this id, newly opened."""

    @abstractmethod
    def dataset(self, key: str) -> Dataset:
        """The dataset that a request names by this id, newly opened."""

    @abstractmethod
    def device(self, flops: float) -> torch.device:
        """Where to do about this much work, which is all of the analysis's."""

    @abstractmethod
    def progress(self, done: int, total: int) -> None:
        """Hear how many of the points or paths are finished."""

    def has_shard(self, name: str) -> bool:
        """Whether an earlier run has left this shard."""
        return False

    def load_shard(self, name: str) -> PointTable:
        raise KeyError(name)

    def keep_shard(self, name: str, shard: PointTable) -> None:  # noqa: B027 - keeping is optional
        """Take a finished and verified shard, so that it need not be computed again."""

    def next_shard(self, lacking: Sequence[str]) -> tuple[str | None, Sequence[str]]:
        """Which of these shards to compute now, or None when all can be loaded; and those that others have finished."""
        return lacking[0], ()
