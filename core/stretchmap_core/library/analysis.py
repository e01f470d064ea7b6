"""What `stretchmap.analyze` returns: the service's result, and the forms in which a researcher needs it."""

import os
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stretchmap_core.library import display
from stretchmap_core.library.annotated_data import write_to_anndata
from stretchmap_core.library.flat import Archive, flat_numbers, table_columns
from stretchmap_core.measure.artifacts import write_artifacts
from stretchmap_core.measure.runtime import Output
from stretchmap_core.report.point_files import table_file
from stretchmap_core.spec.errors import StretchmapError
from stretchmap_core.spec.point_tables import table_format
from stretchmap_core.spec.requests import BaseRequest

if TYPE_CHECKING:
    import pandas


class Analysis:
    """A finished analysis of any kind. It describes the model as it was at the call, however that has changed since."""

    def __init__(
        self,
        request: BaseRequest,
        output: Output,
        restoring: Callable[[], AbstractContextManager[object]],
        names: Mapping[str, str],
    ) -> None:
        """`restoring()` sets the process up for drawing, and puts it back afterwards. `names` are the files', by id."""
        self.request = request
        """The request that the arguments stand for, with made-up ids for the model and the data."""
        self.result: Any = output.result
        """What the service answers to the same request, such as a `GeometryResult`."""
        self.arrays = {name.removesuffix(".npz"): dict(arrays) for name, arrays in output.arrays.items()}
        """The content of each `.npz` artifact, by its name without the suffix."""
        self.files = dict(output.files)
        """The content of any other artifact, by its file name, such as `flatten`'s decoder.onnx."""
        self._plots: display.Plots | Callable[[], dict[str, bytes]] = output.draw
        self._restoring, self._names, self._date = restoring, names, datetime.now(UTC)

    @property
    def samples(self) -> Archive:
        """The values at each point, as arrays with one row for each, in order. NaN marks a missing value."""
        return self._archive("samples")

    @property
    def matrices(self) -> Archive:
        """The Jacobians, pullback metrics or singular vectors that geometry's option `matrices` asked for."""
        return self._archive("matrices", ' To keep them, analyse the geometry with matrices=["jacobians"], say.')

    def to_dataframe(self, name: str | None = None) -> "pandas.DataFrame":
        """The entry `name` of `arrays` as a table. The default is the first: a row for each point, or for each path."""
        try:
            import pandas
        except ImportError as error:
            raise ImportError("to_dataframe needs pandas: pip install pandas. `arrays` has the same values.") from error
        name = name or next(iter(self.arrays), "samples")
        self._archive(name)
        return pandas.DataFrame(table_columns(name, self.arrays, self.result))

    def to_anndata(self, adata: Any, key: str = "stretchmap") -> None:
        """Write the values at each point into an AnnData whose rows are the points, under names that start with `key`.

        After `distances`, `scanpy.tl.leiden(adata, neighbors_key=key)` clusters by them. See docs/latent.md.
        """
        write_to_anndata(adata, key, self.samples, self.arrays.get("distances"))

    def metrics(self, prefix: str = "", separator: str = ".") -> dict[str, float]:
        """The result's numbers, for TensorBoard, MLflow or Weights & Biases, under the names that policies use.

        Every value is a finite float, so a null is left out. `prefix` is put before each name, and `separator` in place
        of its dots.
        """
        numbers = flat_numbers(self.result.model_dump())
        checks = getattr(self.result, "checks", ())
        numbers["checks.skipped"] = sum(
            bool(check and check.applies and check.status != "passed") for _, check in checks
        )
        return {prefix + name.replace(".", separator): float(value) for name, value in numbers.items()}

    def plots(self) -> display.Plots:
        """Each plot as PNG bytes, by its file name. They are drawn at the first call, and a notebook shows them."""
        if callable(self._plots):
            # This also lets go of the model's copy, which only the drawing needed.
            with self._restoring():
                self._plots = display.Plots({name: display.Png(png) for name, png in self._plots().items()})
        return self._plots

    def save(self, folder: str | os.PathLike[str]) -> list[Path]:
        """Write the service's artifacts into `folder` and return them: report.html, the plots, arrays and files.

        The folder is created if need be, and files of the same names are replaced.
        """
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        archives = {f"{name}.npz": arrays for name, arrays in self.arrays.items()}
        output = Output(self.result, archives, lambda: dict(self.plots()), self.files)
        return [folder / name for name in write_artifacts(folder, self.request, output, self._names, self._date)]

    def save_samples(self, path: str | os.PathLike[str]) -> Path:
        """Write the per-point table that the service offers, as a `.csv` or `.parquet` file."""
        pieces = table_file([self.arrays.get("rows", {}) | self.samples], table_format(path))
        with Path(path).open("wb") as file:
            file.writelines(pieces)
        return Path(path)

    def __repr__(self) -> str:
        return display.as_text(self.request, self.result)

    def _repr_html_(self) -> str:
        return display.as_html(self.request, self.result)

    def _archive(self, name: str, remedy: str = "") -> Archive:
        if name not in self.arrays:
            known = ", ".join(map(repr, self.arrays)) or "nothing"
            raise StretchmapError("not_found", f"This analysis has no {name!r}. Its `arrays` has {known}.{remedy}")
        return self.arrays[name]
