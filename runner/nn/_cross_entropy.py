"""An output layer and its loss in one pass, without ever holding all the logits."""

from typing import Any

import torch
from torch import Tensor

from runner.nn._tensors import compute_dtype

# Logits computed at a time: what fits a CPU's cache, or what keeps a GPU busy.
_CPU_LOGITS = 1 << 21
_GPU_LOGITS = 1 << 27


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
    with torch.autocast(hidden.device.type, enabled=False):
        return _Chunked.apply(
            hidden, weight, bias, targets, scales, label_smoothing, dtype, torch.is_grad_enabled()
        )


class _Chunked(torch.autograd.Function):
    """The gradients are computed with the loss, while each chunk's logits are at hand."""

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
        rows, matrix, scales = hidden.to(dtype), weight.to(dtype), scales.to(exact)
        offset = None if bias is None else bias.to(dtype)
        # Smoothing sees only the mean logit, which needs no pass over the logits.
        mean_row = weight.mean(dim=0) * smoothing
        mean_bias = bias.mean() * smoothing if bias is not None and smoothing else 0.0
        weighted_rows = scales @ hidden.to(exact)
        total = -(weighted_rows @ mean_row.to(exact) + mean_bias * scales.sum())
        if with_gradients:
            to_hidden = torch.empty_like(hidden)
            to_weight = (weighted_rows * (-smoothing / classes)).to(weight).repeat(classes, 1)
            to_bias = None if bias is None else torch.full_like(bias, -smoothing / classes)
            if to_bias is not None:
                to_bias *= scales.sum()
        size = max(64, (_CPU_LOGITS if hidden.is_cpu else _GPU_LOGITS) // classes // 64 * 64)
        for start in range(0, len(rows), size):
            part = slice(start, start + size)
            scale = scales[part, None]
            logits = torch.nn.functional.linear(rows[part], matrix, offset)
            losses, errors = _losses_and_errors(logits, targets[part, None], smoothing, exact)
            total += (losses * scale).sum()
            if with_gradients:
                # The scales go on the narrow side of each product, which saves a pass.
                to_hidden[part] = (errors @ matrix - mean_row) * scale
                to_weight += errors.T @ (rows[part] * scale).to(dtype)
                if to_bias is not None:
                    to_bias += scale[:, 0].to(dtype) @ errors
        if with_gradients:
            ctx.gradients = to_hidden, to_weight, to_bias
        return total

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor | None, ...]:
        scaled = (None if each is None else each * outer for each in ctx.gradients)
        return (*scaled, None, None, None, None, None)


def _losses_and_errors(
    logits: Tensor, wanted: Tensor, smoothing: float, exact: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Each row's loss and its gradient, but for the share of both that smoothing spreads."""
    # Probabilities stay as narrow as the logits, but float16 would flush most of them to zero.
    errors = logits.softmax(dim=1, dtype=exact if logits.dtype == torch.float16 else None)
    own = logits.gather(1, wanted).to(exact)
    # The normaliser is read off the likeliest class, so one exponential serves both passes.
    greatest = logits.amax(dim=1, keepdim=True).to(exact)
    normaliser = greatest - errors.amax(dim=1, keepdim=True).to(exact).log()
    # A probability near 1 has lost its last digits, which the sum of the others still has.
    others = errors.scatter_(1, wanted, 0).sum(dim=1, keepdim=True).to(exact)
    normaliser = torch.where(others < 0.5, own - (-others).log1p(), normaliser)
    errors.scatter_(1, wanted, (smoothing - others).to(errors.dtype))
    return normaliser - (1 - smoothing) * own, errors.to(logits.dtype)
