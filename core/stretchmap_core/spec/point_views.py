"""The artifact that lets a report show the inputs of the points that it lists."""

from typing import Annotated

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

VIEWS_FILE = "sensitive_points.json"
MOST_VIEWS, MOST_VALUES = 10, 64


class PointView(BaseModel):
    """One point as a person can look at it: as a picture, as its tokens, or as its first values by name."""

    index: int
    facts: dict[str, bool | int | float | str]
    """What the result says of it, under the report's labels."""
    picture: str | None = Field(None, pattern=r"^data:image/png;base64,[A-Za-z0-9+/=]+$")
    text: str | None = None
    values: list[tuple[str, float | None]] = Field([], max_length=MOST_VALUES)
    size: int
    """How many values it has in all."""


VIEWS: TypeAdapter[list[PointView]] = TypeAdapter(Annotated[list[PointView], Field(max_length=MOST_VIEWS)])


def read_views(content: bytes | None) -> list[PointView]:
    """None are shown if there is no such artifact, or if the job that wrote it, which is not trusted, spoiled it."""
    try:
        return VIEWS.validate_json(content or b"[]")
    except ValidationError:
        return []
