"""What the supervisor and the child say to each other.

The child runs uploaded programs, so it answers in JSON and plain files, never pickle, and the supervisor validates
all that it reads.
"""

from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeAlias

from pydantic import BaseModel, Field, ValidationInfo, field_validator, model_validator
from pydantic_core import from_json

from stretchmap_core.spec.catalog import REQUESTS, RESULT_TYPES, AnalysisRequest, AnalysisResult
from stretchmap_core.spec.inspection import DatasetInfo, ModelInfo
from stretchmap_core.spec.limits import Limits
from stretchmap_core.spec.problem import Problem
from stretchmap_core.spec.requests import Device

# A file directly inside the job's output folder.
FileName = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]{0,99}$")]
MOST_KEPT_FILES = 32


class _Job(BaseModel):
    limits: Limits
    output: Path
    """An empty folder for the files that the child's messages name."""
    scratch: Path
    """An empty folder for anything else; removed after the job."""


class InspectModel(_Job):
    kind: Literal["model"] = "model"
    folder: Path
    """Holds the upload's files under their uploaded names, and nothing else."""


class InspectDataset(_Job):
    kind: Literal["dataset"] = "dataset"
    folder: Path


class Analyse(_Job):
    kind: Literal["analysis"] = "analysis"
    request: AnalysisRequest
    device: Device
    uploads: dict[str, Path]
    """The folder of each upload that the request names, by id."""
    kept: dict[str, Path] = {}
    """By id, a folder with the files that an upload's inspection left, if it left any."""
    shards: Path
    """Holds the shards that an earlier attempt, or an analysis of the same points and map, has finished."""
    shared: bool = False
    """Other children may work on this analysis too, so each shard must be asked for with `ShardsWanted`."""
    gpu: str | None = None
    """The one GPU that is this job's, as `CUDA_VISIBLE_DEVICES` names it."""
    gpu_failure: str | None = None
    """Why the job is being run again, on the CPU."""
    whole_request: str | None = None
    """The JSON of a request with long fields, which replaces `request` when the child reads the job. Parsing it in the
    worker would hold up the heartbeats, and an embedded service's API."""

    @model_validator(mode="after")
    def _parse_in_the_child(self, info: ValidationInfo) -> Self:
        if info.mode == "json" and self.whole_request:
            # `validate_json` would hold the numbers twice.
            self.request, self.whole_request = REQUESTS.validate_python(from_json(self.whole_request)), None
        return self


class Prove(_Job):
    """The test job: shows that a confined child gets right answers on a device, with small models of its own."""

    kind: Literal["proof"] = "proof"
    device: Device
    gpu: str | None = None


Job: TypeAlias = Annotated[InspectModel | InspectDataset | Analyse | Prove, Field(discriminator="kind")]


class Progressed(BaseModel):
    kind: Literal["progressed"] = "progressed"
    done: int
    total: int
    seconds_left: int | None = None


class Moving(BaseModel):
    """The job is still at work, though it has finished no further point. This keeps it from counting as stalled."""

    kind: Literal["moving"] = "moving"


class ShardFinished(BaseModel):
    """A shard's per-point values are complete and verified, and worth keeping whatever becomes of this job."""

    kind: Literal["shard_finished"] = "shard_finished"
    name: FileName


class ShardsWanted(BaseModel):
    """The child lacks these shards, and waits for a `Turn` in the file `reply` of its `shards` folder.

    No answer may come: when other children have the rest in hand, or another job is due, the supervisor ends this one.
    """

    kind: Literal["shards_wanted"] = "shards_wanted"
    names: list[FileName]
    reply: Annotated[str, Field(pattern=r"^turn-[0-9a-f]{32}\.json$")]


class Turn(BaseModel):
    compute: FileName | None
    """The shard to compute next. None when all that the child lacked are now in its `shards` folder."""
    elsewhere: list[FileName]
    """Those that other children have finished."""


class ModelInspected(BaseModel):
    kind: Literal["model_inspected"] = "model_inspected"
    info: ModelInfo


class DatasetInspected(BaseModel):
    kind: Literal["dataset_inspected"] = "dataset_inspected"
    info: DatasetInfo
    kept: list[FileName] = Field([], max_length=MOST_KEPT_FILES)
    """Files that spare the analyses of this dataset some work. Only a child ever reads them."""


class Analysed(BaseModel):
    kind: Literal["analysed"] = "analysed"
    result: AnalysisResult
    artifacts: list[FileName]

    @field_validator("result", mode="before")
    @classmethod
    def _of_the_requested_kind(cls, result: Any, info: ValidationInfo) -> Any:
        """The supervisor gives the job as the context, so a child cannot answer with another kind's result."""
        job = info.context
        return RESULT_TYPES[job.request.kind].model_validate(result) if isinstance(job, Analyse) else result


class Proved(BaseModel):
    kind: Literal["proved"] = "proved"
    error: float
    """The largest error of a singular value, as a share of s_1."""


class Failed(BaseModel):
    kind: Literal["failed"] = "failed"
    problem: Problem


Update: TypeAlias = Progressed | Moving | ShardFinished | ShardsWanted
Outcome: TypeAlias = ModelInspected | DatasetInspected | Analysed | Proved | Failed
# A child sends any number of updates, then one outcome.
Message: TypeAlias = Annotated[Update | Outcome, Field(discriminator="kind")]


class Card(BaseModel):
    name: str
    memory_bytes: int


class Survey(BaseModel):
    """What torch finds on a machine."""

    cuda: str | None = None
    """The version of CUDA, or of ROCm, that this build of torch is for. None for a CPU build."""
    cards: list[Card] = []
    failure: str | None = None
    """Why torch can use no GPU, in its own words."""
