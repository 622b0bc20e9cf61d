"""Operations that torch has for one example, for each example of a batch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from runner.nn._tensors import compute_dtype


def broadcast_index(values: Tensor, indices: Tensor, dim: int = 1) -> Tensor:
    """Index axis `dim` of `values` separately for each position of the axes before it.

    Those axes are shared with `indices`, and broadcast. The rest of `indices` takes the place of
    `dim`: values [batch, time, size] and indices [batch, n] give [batch, n, size].
    """
    dim = _axis(dim, values)
    if indices.dim() < dim or indices.dtype not in (torch.int32, torch.int64):
        raise ValueError(
            f"indices along axis {dim} must be int32 or int64 with at least {dim} dimensions, "
            f"not {indices.dtype} of shape {list(indices.shape)}"
        )
    shared = [
        torch.arange(size, device=values.device).view(size, *[1] * (indices.dim() - axis - 1))
        for axis, size in enumerate(values.shape[:dim])
    ]
    return values[(*shared, indices)]


def batched_tensordot(
    a: Tensor, b: Tensor, dims: int | tuple[Sequence[int], Sequence[int]] = 2
) -> Tensor:
    """`torch.tensordot` of `a[i]` and `b[i]`, for each `i`.

    `dims` is how many of the last axes of `a` meet the first of `b` after the batch, or the axes
    of each that meet. They are numbered in the whole tensors, so the batch is 0.
    """
    if isinstance(dims, int):
        if not 0 <= dims < min(a.dim(), b.dim()):
            raise ValueError(f"cannot sum over {dims} axes of {list(a.shape)} and {list(b.shape)}")
        dims = range(a.dim() - dims, a.dim()), range(1, dims + 1)
    left, right = [_axis(each, a) for each in dims[0]], [_axis(each, b) for each in dims[1]]
    if 0 in left + right:
        raise ValueError("axis 0 is the batch, and cannot be summed over")
    if a.is_floating_point() and b.is_floating_point():  # Autocast overlooks `tensordot`.
        a, b = a.to(compute_dtype(a)), b.to(compute_dtype(b))
    within = [axis - 1 for axis in left], [axis - 1 for axis in right]
    return torch.vmap(lambda one, other: torch.tensordot(one, other, within))(a, b)


def _axis(dim: int, tensor: Tensor) -> int:
    if not -tensor.dim() <= dim < tensor.dim():
        raise ValueError(f"a tensor of shape {list(tensor.shape)} has no axis {dim}")
    return dim % tensor.dim()
