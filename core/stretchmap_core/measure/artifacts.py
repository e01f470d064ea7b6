"""Writes an analysis's artifacts."""

from collections.abc import Mapping
from datetime import datetime
from pathlib import Path

import numpy as np
import onnx
import torch

from stretchmap_core.measure.runtime import Output
from stretchmap_core.report.html import Report, embedded, render_report
from stretchmap_core.spec.point_views import VIEWS_FILE, read_views
from stretchmap_core.spec.requests import BaseRequest
from stretchmap_core.spec.version import ENGINE_VERSION, VERSION

_VERSIONS = (
    f"Stretchmap {VERSION}, engine {ENGINE_VERSION}, torch {torch.__version__}, numpy {np.__version__}, "
    f"onnx {onnx.__version__}"
)


def write_artifacts(
    folder: Path, request: BaseRequest, made: Output, names: Mapping[str, str], date: datetime
) -> list[str]:
    """Write the plots, the .npz archives, the other files and `report.html`, and return their names.

    `names` has what the report calls each model and dataset, by id.
    """
    for name, arrays in made.arrays.items():
        # Uncompressed, so that the service can read one page of an array by byte ranges.
        np.savez(folder / name, allow_pickle=False, **arrays)
    plots = made.draw()
    for name, content in {**plots, **made.files}.items():
        (folder / name).write_bytes(content)
    links = {name: embedded(picture) for name, picture in plots.items()}
    report = Report(request, made.result, links, _VERSIONS, names, date, read_views(made.files.get(VIEWS_FILE)))
    texts = {"report.html": render_report(report)}
    if report.request_text.is_cut:
        texts["request.json"] = report.request_text.whole
    for name, text in texts.items():
        (folder / name).write_text(text, encoding="utf-8")
    return [*texts, *plots, *made.arrays, *made.files]
