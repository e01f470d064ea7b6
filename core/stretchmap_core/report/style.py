"""What all plots share: colours, axes, and the way to PNG bytes."""

import io
import math

from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from stretchmap_core.spec.results import MapResult

BLUE, ORANGE, GREY = "#1f5fa8", "#c8551b", "#6b7280"


def exponent_label(result: MapResult) -> str:
    return f"FTLE λ = ln(s₁) / {result.map.steps or result.map.depth}"


def logarithmic(axis: Axis, low: float, high: float) -> None:
    """Ticks for a logarithmic axis over this range."""
    decades = math.log10(high) - math.log10(low)
    axis.set_major_locator(MaxNLocator(5) if decades < 0.7 else LogLocator(subs=(1, 2, 5) if decades < 2.5 else (1,)))
    # Plain numbers: typesetting powers of ten takes longer than all the rest of a small job.
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axis.set_minor_locator(NullLocator())


def as_text(label: str, longest: int = 18) -> str:
    """A user's label, with nothing that matplotlib would read as mathematics or leave out of a legend."""
    shown = "".join(each if each.isprintable() else " " for each in label)
    shown = shown if len(shown) <= longest else f"{shown[: longest - 1]}…"
    return " " * shown.startswith("_") + shown.replace("$", r"\$")


def new_axes(title: str, x_label: str, y_label: str) -> Axes:
    # Fixed margins, since automatic layout draws everything twice.
    return labelled(Figure(figsize=(5.8, 3.8), dpi=144).add_axes((0.14, 0.145, 0.83, 0.765)), title, x_label, y_label)


def new_panels(*labels: tuple[str, str, str]) -> list[Axes]:
    """Side by side, each with a title and the labels of its two axes."""
    figure, count = Figure(figsize=(3.9 * len(labels), 3.5), dpi=130), len(labels)
    return [
        labelled(figure.add_axes(((index + 0.2) / count, 0.15, 0.76 / count, 0.74)), *own)
        for index, own in enumerate(labels)
    ]


def labelled(axes: Axes, title: str, x_label: str, y_label: str) -> Axes:
    axes.set_title(title, loc="left", fontsize=11, y=1.01)
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def png(axes: Axes) -> bytes:
    buffer = io.BytesIO()
    figure = axes.get_figure(root=True)
    assert figure is not None
    figure.savefig(buffer, format="png", metadata={"Software": None}, pil_kwargs={"compress_level": 3})
    return buffer.getvalue()
