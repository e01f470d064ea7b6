"""Solves batches of symmetric positive-definite block-tridiagonal systems, which SciPy can do only one at a time."""

import torch
from torch import Tensor


def solve_tridiagonal(diagonal: Tensor, upper: Tensor, right: Tensor) -> Tensor:
    """x with upper[k-1]ᵀ x[k-1] + diagonal[k] x[k] + upper[k] x[k+1] = right[k], for a batch of systems.

    Shapes: [batch, n, d, d], [batch, n - 1, d, d] and [batch, n, d, k], with n + 1 a power of two. Cyclic reduction
    removes every other unknown at once, so there are log n rounds of batched work, not n. A singular system gives
    values that are not finite.
    """
    if diagonal.shape[1] == 1:
        alone: Tensor = torch.linalg.solve_ex(diagonal, right)[0]
        return alone
    d = diagonal.shape[-1]
    # Each kept (odd) unknown is tied to the removed ones before and after it.
    before, after, none = upper[:, 0::2].mT, upper[:, 1::2], torch.zeros_like(upper[:, :1])
    sides = torch.cat([torch.cat([none, after.mT], 1), torch.cat([before.mT, none], 1), right[:, 0::2]], -1)
    removed = torch.linalg.solve_ex(diagonal[:, 0::2], sides)[0]
    from_before, from_after = before @ removed[:, :-1], after @ removed[:, 1:]
    kept = solve_tridiagonal(
        diagonal[:, 1::2] - from_before[..., d : 2 * d] - from_after[..., :d],
        -from_after[:, :-1, :, d : 2 * d],
        right[:, 1::2] - from_before[..., 2 * d :] - from_after[..., 2 * d :],
    )
    padded = torch.nn.functional.pad(kept, (0, 0, 0, 0, 1, 1))
    found = torch.empty_like(right)
    found[:, 1::2] = kept
    found[:, 0::2] = removed[..., 2 * d :] - removed[..., :d] @ padded[:, :-1] - removed[..., d : 2 * d] @ padded[:, 1:]
    return found
