"""Shows on standard error how far a command has come."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich import filesize
from rich import progress as bars

from stretchmap.cli.display.terminal import console
from stretchmap_core.spec.progress import Progress, how_far, time_left

_LINES_PER_LOG = 10
_WORTH_SHOWING_BYTES = 1 << 20


class Display:
    """A bar on a terminal. A log cannot be redrawn, so it gets a line for each stage and each tenth of the work."""

    def __init__(self, bar: bars.Progress, unit: str) -> None:
        self._bar, self._unit = bar, unit
        self._task = bar.add_task("", total=None, amount="")
        self._logged, self._has_said_how_long = (0, 0), False

    def stage(self, description: str) -> None:
        self._bar.update(self._task, description=description)
        self._bar.reset(self._task, start=True, amount="")
        self._logged, self._has_said_how_long = (0, 0), False
        self._log(f"{description}...")

    def uploaded(self, progress: Progress) -> None:
        if progress.total >= _WORTH_SHOWING_BYTES:
            self._show(progress, f"{filesize.decimal(progress.done)} of {filesize.decimal(progress.total)} uploaded")

    def advance(self, progress: Progress) -> None:
        if time_left(progress) and not self._has_said_how_long:
            # At once, and not only at the next tenth.
            self._has_said_how_long, self._logged = True, (0, 0)
        self._show(progress, how_far(progress, self._unit))

    def _show(self, progress: Progress, amount: str) -> None:
        if not progress.total:
            return
        self._bar.update(self._task, completed=progress.done, total=progress.total, amount=amount)
        tenths = _LINES_PER_LOG * progress.done // progress.total
        if (tenths, progress.total) != self._logged:
            self._logged = tenths, progress.total
            self._log(amount)

    def _log(self, line: str) -> None:
        if self._bar.disable:
            self._bar.console.print(line)


@contextmanager
def progress_display(unit: str = "points") -> Iterator[Display]:
    """`unit` is what an analysis's progress counts."""
    errors = console(stderr=True)
    bar = bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.TextColumn("{task.fields[amount]}", markup=False),
        bars.TimeElapsedColumn(),
        console=errors,
        transient=True,
        redirect_stdout=False,
        disable=not errors.is_interactive,
    )
    with bar:
        yield Display(bar, unit)
