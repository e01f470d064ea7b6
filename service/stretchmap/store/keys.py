"""The cache keys of an analysis: each is the SHA-256 of `[purpose, engine version, kind, fields]` as canonical JSON."""

import hashlib
import json
from collections.abc import Mapping

from stretchmap_core.spec.catalog import AnalysisRequest
from stretchmap_core.spec.markers import StatisticsOnly, marked
from stretchmap_core.spec.requests import DELIVERY_FIELDS


def field_texts(request: AnalysisRequest) -> dict[str, str]:
    """The JSON of each field that identifies the request. Long ones are slow to write, so both keys can share it."""
    # Without its defaults, a request keeps its id when a release adds an optional field. Changing a default therefore
    # needs a new engine version. `kind` is named apart, since it is the default of its own schema.
    fields = request.model_dump(mode="json", exclude_defaults=True, exclude={"kind", *DELIVERY_FIELDS})
    return {
        name: json.dumps(value, sort_keys=True, separators=(",", ":"), check_circular=False)
        for name, value in fields.items()
    }


def analysis_id(request: AnalysisRequest, engine_version: int, texts: Mapping[str, str] | None = None) -> str:
    return _digest("analysis", engine_version, request.kind, texts or field_texts(request))


def work_key(request: AnalysisRequest, engine_version: int, texts: Mapping[str, str] | None = None) -> str:
    """Equal for analyses whose per-point values are equal."""
    left_out = marked(type(request), StatisticsOnly)
    kept = {name: text for name, text in (texts or field_texts(request)).items() if name not in left_out}
    return _digest("work", engine_version, request.kind, kept)


def kept_key(upload: str) -> str:
    """In place of a work key, for what the inspection of this dataset left to its analyses."""
    return _digest("kept", 0, upload, {})


def _digest(purpose: str, engine_version: int, kind: str, texts: Mapping[str, str]) -> str:
    fields = ",".join(f'"{name}":{texts[name]}' for name in sorted(texts))
    return hashlib.sha256(f'["{purpose}",{engine_version},"{kind}",{{{fields}}}]'.encode()).hexdigest()
