"""What every kernel gives, so that passes, checks and reports are written once for all of them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

from stretchmap_core.kernels.spectra import gram_of, singular_values


class Linearisation(Protocol):
    """What a kernel knows of the Jacobian at one point. It is float64, on the CPU, and keeps no batch alive."""

    def evidence(self, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """Some cotangents U [k, m] and U J [k, d] as this kernel has it, for another method to check."""

    def directions(self, count: int) -> Tensor:
        """[at most count, d]: the unit input directions that are stretched most."""

    def singular_vectors(self) -> tuple[Tensor, Tensor]:
        """The pairs that were found, as rows: the left ones [k, m] and the right ones [k, d], the largest first."""


@dataclass(frozen=True)
class Spectra:
    """What a kernel finds for a batch of points. `at(row)` gives more of one point's Jacobian, on demand."""

    outputs: Tensor
    """[points, m]"""
    values: Tensor
    """[points, k] float64, descending; NaN where the Jacobian is not finite."""
    at: Callable[[int], Linearisation]
    extras: Mapping[str, Tensor] = field(default_factory=dict)
    """More to store, with one row for each point."""
    cores: Tensor | None = None
    """[points, m', d'], if the kernel formed them: autograd's Jacobians are `Factored(cores, left, right)`."""
    left: Tensor | None = None
    right: Tensor | None = None
    touched: Tensor | None = None
    """[points]: whether an operator lies exactly on its switch, where autograd is arbitrary. None means nowhere."""
    offsets: Tensor | None = None
    """[points, *x] float64: how far from each point its Jacobian was taken. That is 0 unless it was repaired."""
    gram: Tensor | None = None
    """The `gram_of` the cores, if it was formed."""

    def jacobians(self, rows: Tensor) -> Tensor:
        """The whole Jacobians of these rows, [rows, m, d] in float64 on the CPU. It needs `cores`."""
        assert self.cores is not None
        cores = self.cores[rows.to(self.cores.device)].to("cpu", torch.float64)
        jacobians = Factored(cores, self.left, self.right).whole()
        if (repaired := self.extras.get("repaired")) is not None:
            # The cores are still autograd's at these points.
            for position in repaired.cpu()[rows].nonzero().flatten().tolist():
                limit = self.at(int(rows[position]))
                assert isinstance(limit, Factored)
                jacobians[position] = limit.whole()
        return jacobians


class Kernel(Protocol):
    """One way to compute the Jacobians' spectra of a branch, a batch of points at a time."""

    tile: int
    """The most points to pass in one call."""
    thread_safe: bool

    def __call__(self, arguments: list[Tensor], indices: Tensor) -> Spectra:
        """`arguments` are those of the branch's function, batched. Randomness follows the points' `indices`."""


@dataclass(frozen=True)
class Factored:
    """One point's Jacobian, as left @ core @ right. The outer factors are orthonormal, or None for the identity."""

    core: Tensor
    left: Tensor | None = None
    right: Tensor | None = None

    def evidence(self, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        outputs = len(self.core if self.left is None else self.left)
        cotangents = torch.randn(2, outputs, generator=generator, dtype=torch.float64)
        at_core = cotangents if self.left is None else cotangents @ self.left
        return cotangents, self._in_input_space(at_core @ self.core)

    def directions(self, count: int) -> Tensor:
        return self._in_input_space(torch.linalg.svd(self.core, full_matrices=False).Vh[:count])

    def singular_vectors(self) -> tuple[Tensor, Tensor]:
        left, _, right = torch.linalg.svd(self.core, full_matrices=False)
        return (left if self.left is None else self.left @ left).mT, self._in_input_space(right)

    def whole(self) -> Tensor:
        """J itself, [m, d]. A batch of cores gives a batch."""
        return self._in_input_space(self.core if self.left is None else self.left @ self.core)

    def metric_factor(self) -> Tensor:
        """A square R with RᵀR = JᵀJ, found without squaring."""
        rows = self._in_input_space(self.core)
        factor: Tensor = torch.linalg.qr(rows, mode="r").R
        return torch.nn.functional.pad(factor, (0, 0, 0, rows.shape[1] - len(factor)))

    def _in_input_space(self, rows: Tensor) -> Tensor:
        return rows if self.right is None else rows @ self.right


def exact_spectra(
    outputs: Tensor,
    cores: Tensor,
    rank: int,
    left: Tensor | None = None,
    right: Tensor | None = None,
    touched: Tensor | None = None,
    compiles: bool = False,
) -> Spectra:
    """Decompose the [points, m', d'] cores of Jacobians left @ core @ right, and pad with zeros to `rank` values."""
    gram = gram_of(cores, compiles)
    values = singular_values(cores, gram)
    if values.shape[1] < rank:
        values = torch.cat([values, 0 * values[:, :1].expand(-1, rank - values.shape[1])], 1)

    def at(row: int) -> Factored:
        return Factored(cores[row].to("cpu", torch.float64, copy=True), left, right)

    return Spectra(outputs, values, at, cores=cores, left=left, right=right, touched=touched, gram=gram)
