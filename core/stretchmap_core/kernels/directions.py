"""The input direction that is stretched most, at every point of a batch."""

from dataclasses import replace

import torch
from torch import Tensor

from stretchmap_core.kernels import batched
from stretchmap_core.kernels.kernel import Kernel, Spectra


class Directed:
    """Adds the extra `direction` [points, axes]: the top right singular vector along each of some axes.

    Its sign means nothing. It is NaN where s_1 is not apart from s_2, since then no direction is the top one.
    """

    def __init__(self, kernel: Kernel, axes: Tensor) -> None:
        """`axes` [axes, d] is orthonormal, in float64."""
        self._kernel, self._axes = kernel, axes
        self.tile, self.thread_safe = kernel.tile, kernel.thread_safe

    def __call__(self, arguments: list[Tensor], indices: Tensor) -> Spectra:
        found = self._kernel(arguments, indices)
        values = found.values.cpu()
        if found.cores is None:
            along, lacking = values.new_empty(len(values), len(self._axes)), torch.arange(len(values))
        else:
            axes = self._axes if found.right is None else self._axes @ found.right.T
            along = top_directions(found.cores, found.gram).cpu() @ axes.T
            # The cores are autograd's.
            lacking = found.extras.get("repaired", torch.empty(0)).nonzero().flatten()
        for row in lacking.tolist():
            along[row] = self._axes @ found.at(row).directions(1)[0] if values[row, 0] > 0 else torch.nan
        if values.shape[1] > 1:
            tied = values[:, 1] > values[:, 0] * (1 - 16 * torch.finfo(arguments[0].dtype).eps)
            along.masked_fill_(tied[:, None], torch.nan)
        return replace(found, extras={**found.extras, "direction": along.float()})


def top_directions(matrices: Tensor, gram: Tensor | None = None) -> Tensor:
    """[points, m, d] -> [points, d] in float64; NaN for a zero or non-finite matrix. `gram` is as in Spectra."""
    if gram is not None and matrices.shape[2] == 2 <= matrices.shape[1]:
        a, b, _, c = gram.flatten(1).unbind(1)
        # tan 2θ = 2 G_01 / (G_00 - G_11). The quotient is 1, or NaN where it should be.
        angle = torch.atan2(2 * b, a - c) / 2 * ((a + c) / (a + c))
        return torch.stack([angle.cos(), angle.sin()], 1)
    scaled = matrices.double() / matrices.abs().amax((1, 2), keepdim=True)
    usable = scaled.sum((1, 2)).isfinite()
    scaled = scaled.where(usable[:, None, None], 0)
    if scaled.shape[1] < scaled.shape[2]:
        top = (batched.top_eigenvectors(scaled @ scaled.mT)[:, None] @ scaled)[:, 0]
    else:
        top = batched.top_eigenvectors(scaled.mT @ scaled)
    unit: Tensor = (top / top.norm(dim=1, keepdim=True)).where(usable[:, None], torch.nan)
    return unit
