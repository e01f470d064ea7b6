"""Disk space for what cannot be read in place: unpacked archives and parsed tables."""

import tempfile
import zipfile
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from stretchmap_core.inputs.rows import Array, FileRows
from stretchmap_core.inputs.wording import invalid
from stretchmap_core.models.archive import unpack
from stretchmap_core.spec.errors import StretchmapError


class Scratch:
    """A folder, and the number of bytes that one dataset may expand to in it."""

    def __init__(self, folder: Path, limit: int, kept: Path | None = None, may_keep: bool = False) -> None:
        """`kept` is a folder with tables that were parsed before. With `may_keep`, new ones are added to it."""
        self._folder, self._limit, self._used = folder, limit, 0
        self.kept, self.may_keep = kept, may_keep

    def new_folder(self) -> Path:
        self._folder.mkdir(parents=True, exist_ok=True)
        return Path(tempfile.mkdtemp(dir=self._folder))

    def check_room(self, size: int) -> None:
        if self._used + size > self._limit:
            raise StretchmapError(
                "limit_exceeded",
                f"The dataset unpacks to {self._used + size:,} bytes or more, and the limit is {self._limit:,}. "
                "Upload a sample of it, or raise STRETCHMAP_MAX_UNPACKED_SIZE.",
            )

    def claim(self, size: int) -> None:
        self.check_room(size)
        self._used += size

    def unpack(self, archive: Path) -> dict[str, Path]:
        """The archive's files, by their names in it."""
        folder = self.new_folder()
        try:
            paths = unpack(archive, folder, self._limit - self._used)
        except zipfile.BadZipFile as error:
            raise invalid(f"The zip or .npz archive cannot be unpacked: {error}.") from error
        self.claim(sum(path.stat().st_size for path in paths))
        return {path.relative_to(folder).as_posix(): path for path in paths}


class Spill:
    """An array that grows on disk, a batch of rows at a time."""

    def __init__(self, scratch: Scratch, shape: tuple[int, ...], dtype: DTypeLike = np.float64) -> None:
        self._scratch, self._dtype = scratch, np.dtype(dtype)
        self._path = scratch.new_folder() / "rows"
        self.shape = shape
        self.count = 0

    def append(self, batch: Array) -> None:
        stored = np.ascontiguousarray(batch, self._dtype)
        self._scratch.claim(stored.nbytes)
        with self._path.open("ab") as file:
            file.write(stored.data)
        self.count += len(stored)

    def rows(self) -> FileRows:
        return FileRows(self._path, 0, self._dtype, (self.count, *self.shape))
