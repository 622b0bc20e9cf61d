"""An output layer and its loss in one pass, without ever holding all the logits."""

from typing import Any

import torch
from torch import Tensor

from runner.nn._cpu import matrix_product
from runner.nn._tensors import compute_dtype

# How many logits are computed at a time: as many as fit a CPU's cache, or keep a GPU busy.
_CPU_LOGITS = 1 << 21
_GPU_LOGITS = 1 << 27
# A language model's frozen layer fits no cache, so it is read for many rows at once.
_FEWEST_ROWS, _FEWEST_ROWS_IF_FROZEN = 64, 256
# How many products are summed in reduced precision before the sum moves to float32. The rounding
# error grows with the square root of this, and is 0.5% in bfloat16.
_NARROW_TERMS = 8


def projected_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    scales: Tensor,
    label_smoothing: float = 0.0,
) -> Tensor:
    """The sum of `scales` times the cross-entropies of `linear(hidden, weight, bias)`.

    Args:
        hidden: [rows, size].
        weight: [classes, size].
        bias: [classes], or None.
        targets: [rows] of class numbers.
        scales: [rows]; 0 leaves a row out. No gradient flows to them.
        label_smoothing: The share of each target that is spread over all classes.
    """
    dtype = compute_dtype(hidden)
    with torch.autocast("cpu" if hidden.is_meta else hidden.device.type, enabled=False):
        return _ChunkedCrossEntropy.apply(
            hidden, weight, bias, targets, scales, label_smoothing, dtype, torch.is_grad_enabled()
        )


class _ChunkedCrossEntropy(torch.autograd.Function):
    """Computes the gradients in `forward`, while each chunk's logits exist. `to_x` is that of x."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        scales: Tensor,
        smoothing: float,
        dtype: torch.dtype,
        with_gradients: bool,
    ) -> Tensor:
        exact = torch.promote_types(dtype, torch.float32)
        classes = len(weight)
        rows, matrix, scales = hidden.to(dtype), weight.to(dtype), scales.to(exact)[:, None]
        offset = None if bias is None else bias.to(dtype)
        # Scale the rows, not the much larger logits, which saves a pass over the logits.
        scaled_rows = rows * scales
        # The smoothing term needs only the mean logit, which the mean row of weights gives.
        row_sum = scaled_rows.sum(dim=0)
        mean_row = weight.mean(dim=0, dtype=exact) if smoothing else torch.zeros_like(row_sum)
        total = -smoothing * (row_sum @ mean_row)
        if bias is not None and smoothing:
            total -= smoothing * bias.mean() * scales.sum()
        to_hidden, to_weight = torch.empty_like(rows), _ProductSum(row_sum * -smoothing / classes)
        to_bias = _ProductSum(scales.sum() * -smoothing / classes)
        is_frozen = not weight.requires_grad
        fewest = _FEWEST_ROWS_IF_FROZEN if is_frozen else _FEWEST_ROWS
        size = max(fewest, (_CPU_LOGITS if hidden.is_cpu else _GPU_LOGITS) // classes // 64 * 64)
        for start in range(0, len(rows), size):
            part = slice(start, start + size)
            if is_frozen and offset is None:
                logits = matrix_product(rows[part], matrix.T)
            else:
                logits = torch.nn.functional.linear(rows[part], matrix, offset)
            losses, errors = _losses_and_errors(logits, targets[part, None], smoothing, exact)
            total += (losses * scales[part]).sum()
            if with_gradients:
                if is_frozen:
                    to_hidden[part] = matrix_product(errors, matrix)
                else:
                    torch.mm(errors, matrix, out=to_hidden[part])
                    to_weight.add(errors.T, scaled_rows[part].to(dtype))
                if bias is not None:
                    to_bias.add(errors.T, scales[part].to(dtype))
        if with_gradients:
            ctx.gradients = (
                to_hidden.to(exact).sub_(mean_row, alpha=smoothing).mul_(scales),
                None if is_frozen else to_weight.total().expand_as(weight),
                None if bias is None else to_bias.total().expand(classes, 1)[:, 0],
            )
        return total

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("projected_cross_entropy has no second derivative")
        scaled = (None if each is None else each * outer for each in ctx.gradients)
        return (*scaled, None, None, None, None, None)


class _ProductSum:
    """A sum of matrix products, converted to float32 only every few terms to save time."""

    def __init__(self, start: Tensor) -> None:
        self._wide = start
        self._narrow: Tensor | None = None
        self._terms = 0

    def add(self, left: Tensor, right: Tensor) -> None:
        self._narrow = left @ right if self._narrow is None else self._narrow.addmm_(left, right)
        self._terms += 1
        if self._terms % _NARROW_TERMS == 0:
            self.total()

    def total(self) -> Tensor:
        if self._narrow is not None:
            self._wide, self._narrow = self._narrow.to(self._wide).add_(self._wide), None
        return self._wide


def _losses_and_errors(
    logits: Tensor, wanted: Tensor, smoothing: float, exact: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Each row's loss and its gradient by the logits. The caller adds smoothing's uniform part."""
    # Probabilities keep the logits' type, except float16, which would round most of them to zero.
    errors = logits.softmax(dim=1, dtype=exact if logits.dtype == torch.float16 else None)
    # Use indexing: on a CPU, `scatter` would convert the whole tensor to float32.
    places = torch.arange(len(logits), device=logits.device)[:, None], wanted
    own = logits[places].to(exact)
    # The log of the softmax's denominator is the greatest logit minus the log of its probability,
    # so no second exponential is needed.
    greatest = logits.amax(dim=1, keepdim=True).to(exact)
    normaliser = greatest - errors.amax(dim=1, keepdim=True).to(exact).log()
    # A probability near 1 has lost its last digits, so compute it from the sum of the others.
    errors[places] = errors.new_zeros(())
    others = errors.sum(dim=1, keepdim=True).to(exact)
    normaliser = torch.where(others < 0.5, own - (-others).log1p(), normaliser)
    errors[places] = (smoothing - others).to(errors.dtype)
    return normaliser - (1 - smoothing) * own, errors.to(logits.dtype)
