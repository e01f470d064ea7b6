"""Singular values of batches of matrices."""

import torch
from torch import Tensor

from stretchmap_core.kernels import batched
from stretchmap_core.kernels.compiled import products

# The float64 copy of this many entries stays in a processor's cache.
_CACHED_ENTRIES = 1 << 16
# The compiled loop is written out for each pair of rows.
_MOST_COMPILED_ROWS = 16


def singular_values(matrices: Tensor, gram: Tensor | None = None) -> Tensor:
    """[points, m, d] -> [points, min(m, d)] in float64, descending. A matrix that is not finite gives NaN.

    float32 matrices go through a float64 Gram matrix, which is several times faster than an SVD. Squaring costs half
    the digits, so s_i is good to 1.5e-8 s_1: still under float32's own noise floor. float64 matrices get an SVD.
    `gram` is their `gram_of`, if that is known.
    """
    wide = matrices if matrices.shape[1] <= matrices.shape[2] else matrices.mT
    if matrices.dtype == torch.float64:
        finite = wide.isfinite().all(2).all(1)
        values = batched.svdvals(wide.where(finite[:, None, None], 0).mT)
    else:
        gram = _gram(wide) if gram is None else gram
        finite = gram.diagonal(dim1=1, dim2=2).sum(1).isfinite()
        values = _eigenvalues(gram.where(finite[:, None, None], 0)).clamp_min(0).sqrt()
    return values.where(finite[:, None], torch.nan)


def gram_of(matrices: Tensor, compiles: bool) -> Tensor | None:
    """JᵀJ, or JJᵀ if that is smaller, in float64. It is None for float64 matrices, whose digits squaring would lose.

    With `compiles`, the job is long enough to pay for a compiled loop.
    """
    wide = matrices if matrices.shape[1] < matrices.shape[2] else matrices.mT
    if matrices.dtype == torch.float64:
        return None
    if not compiles or wide.shape[1] > _MOST_COMPILED_ROWS:
        return _gram(wide)
    gram = torch.empty(len(wide), wide.shape[1], wide.shape[1], dtype=torch.float64)
    products.gram(wide if wide.stride(2) == 1 else wide.contiguous(), gram, count=wide.shape[1])
    return gram


def _gram(wide: Tensor) -> Tensor:
    """W Wᵀ in float64, of float32 matrices."""
    if wide.shape[1] == 2 and (gram := _gram_of_pairs(*wide.unbind(1))) is not None:
        return gram
    step = max(1, _CACHED_ENTRIES // wide[0].numel()) if wide.is_cpu else len(wide)
    return torch.cat([piece @ piece.mT for piece in map(Tensor.double, wide.split(step))])


def _gram_of_pairs(first: Tensor, second: Tensor) -> Tensor | None:
    """No float64 copy: a Gram-Schmidt step keeps the digits of s_2. None if a square leaves float32's range."""
    length = torch.linalg.vector_norm(first, dim=1)
    along = torch.linalg.vecdot(first, second) / length.square()
    across = torch.linalg.vector_norm(torch.addcmul(second, along[:, None], first, value=-1), dim=1)
    if not (length.min() > 1e-10 and (length + across).max() < 1e18):
        return None
    a, along, across = length.double().square(), along.double(), across.double()
    b = along * a
    return torch.stack([a, b, b, along * b + across.square()], 1).view(-1, 2, 2)


def _eigenvalues(gram: Tensor) -> Tensor:
    """Descending."""
    if gram.shape[1] == 1:
        return gram[:, 0]
    if gram.shape[1] == 2:
        a, b, _, c = gram.flatten(1).unbind(1)
        middle, radius = (a + c) / 2, (((a - c) / 2).square() + b.square()).sqrt()
        return torch.stack([middle + radius, middle - radius], 1)
    return batched.eigvalsh(gram).flip(-1)
