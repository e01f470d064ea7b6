"""Leaves out work that has no bearing on a Jacobian, and would take most of a run's time."""

import contextlib
import inspect
import io
import logging
import typing
import warnings
from functools import cache, lru_cache
from unittest import mock

import torch
from torch.onnx._internal.exporter._registration import ONNXRegistry

from stretchmap_core.kinds.geometry import compute as geometry
from stretchmap_core.measure import artifacts

_TYPE_HINTS, _get_type_hints = {}, typing.get_type_hints


def _type_hints(owner, *args, **kwargs):
    if not getattr(owner, "__module__", "").startswith("torch._export.serde"):
        return _get_type_hints(owner, *args, **kwargs)
    if owner not in _TYPE_HINTS:
        _TYPE_HINTS[owner] = _get_type_hints(owner, *args, **kwargs)
    return _TYPE_HINTS[owner]


_REPLACEMENTS = [
    # The pictures and the report.
    (geometry, "plot_spectrum", lambda *_: b""),
    (geometry, "plot_exponents", lambda *_: b""),
    (geometry, "plot_directions", lambda *_: {}),
    (geometry, "landscape_plots", lambda *_: {}),
    (artifacts, "render_report", lambda _: ""),
    # torch works these out again for every file that it writes or reads.
    (ONNXRegistry, "from_torchlib", staticmethod(cache(ONNXRegistry.from_torchlib))),
    (inspect, "getsourcelines", lru_cache(1024)(inspect.getsourcelines)),
    (typing, "get_type_hints", _type_hints),
    # It prints the whole graph of a model that it cannot export.
    (torch._C, "_jit_onnx_log", lambda *_: None),
]


@contextlib.contextmanager
def quickly_and_quietly():
    with contextlib.ExitStack() as stack:
        for replacement in _REPLACEMENTS:
            stack.enter_context(mock.patch.object(*replacement))
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
        logging.disable(logging.CRITICAL)
        stack.callback(logging.disable, logging.NOTSET)
        yield
