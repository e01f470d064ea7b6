"""Turns the arguments of `analyze` into a request and a runtime, and runs them."""

import logging
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from stretchmap_core.kinds import running
from stretchmap_core.library.analysis import Analysis
from stretchmap_core.library.arguments import Arguments
from stretchmap_core.library.process_state import restoring
from stretchmap_core.library.remedies import reworded
from stretchmap_core.library.runtime import CallerRuntime
from stretchmap_core.measure.runtime import Output
from stretchmap_core.spec.catalog import kind_named
from stretchmap_core.spec.errors import StretchmapError
from stretchmap_core.spec.progress import Progress, how_far, time_left

_log = logging.getLogger("stretchmap.analyze")


def run(model: Any, points: Any, kind: str, options: Mapping[str, Any]) -> Analysis:
    options = dict(options)
    on_progress = options.pop("on_progress", None) or _logging(kind_named(kind).unit)
    if not callable(on_progress):
        raise StretchmapError("invalid_request", "`on_progress` is a function that takes the progress, such as print.")
    first = model[0] if isinstance(model, list | tuple) and model else model
    with restoring(), reworded(is_live=not isinstance(first, str | os.PathLike)):
        given = Arguments.of(model, points, kind, options)
        runtime = CallerRuntime(given.models, given.datasets, given.device, given.points_device, on_progress)
        output = running.run(given.request, runtime)
    names = {key: _name_of(each) for key, each in {**given.models, **given.datasets}.items()}
    return Analysis(given.request, replace(output, draw=partial(_draw, output, runtime)), restoring, names)


def _name_of(given: Any) -> str:
    """What a report calls a model or a dataset."""
    if isinstance(given, str | os.PathLike):
        return Path(given).name
    return type(given).__name__ if isinstance(given, torch.nn.Module) else "given in memory"


def _logging(unit: str) -> Callable[[Progress], None]:
    """An `on_progress` that logs the time left, as soon as it is worth saying and then at each tenth of the work."""
    logged = set()

    def log(progress: Progress) -> None:
        if time_left(progress) and (tenth := 10 * progress.done // progress.total) not in logged:
            logged.add(tenth)
            _log.info(how_far(progress, unit))

    return log


def _draw(output: Output, runtime: CallerRuntime) -> dict[str, bytes]:
    """Holding `runtime` keeps its scratch folder, from which the plots may read the points again."""
    return output.draw()
