"""Writes an analysis's artifacts."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from numpy.typing import NDArray

from stretchmap_core.report.html import Report, embedded, render_report
from stretchmap_core.spec.requests import BaseRequest
from stretchmap_core.spec.results import BaseResult
from stretchmap_core.spec.version import ENGINE_VERSION, VERSION

_VERSIONS = (
    f"Stretchmap {VERSION}, engine {ENGINE_VERSION}, torch {torch.__version__}, numpy {np.__version__}, "
    f"onnx {onnx.__version__}"
)


def write_artifacts(
    folder: Path,
    request: BaseRequest,
    result: BaseResult,
    plots: Mapping[str, bytes],
    archives: Mapping[str, Mapping[str, NDArray[Any]]],
    files: Mapping[str, bytes],
    title: str = "",
) -> list[str]:
    """Write the plots, archives, other `files` and `report.html` with `title` in it, and return their names."""
    for name, arrays in archives.items():
        # Uncompressed, so that the service can read one page of an array by byte ranges.
        np.savez(folder / name, allow_pickle=False, **arrays)
    for name, content in {**plots, **files}.items():
        (folder / name).write_bytes(content)
    report = Report(request, result, {name: embedded(picture) for name, picture in plots.items()}, _VERSIONS, title)
    texts = {"report.html": render_report(report)}
    if report.request_text.is_cut:
        texts["request.json"] = report.request_text.whole
    for name, text in texts.items():
        (folder / name).write_text(text, encoding="utf-8")
    return [*texts, *plots, *archives, *files]
