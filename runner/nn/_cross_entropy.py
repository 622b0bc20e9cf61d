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
        total = hidden.new_zeros((), dtype=exact)
        if with_gradients:
            ctx.gradients = to_hidden, to_weight, to_bias = (
                torch.empty_like(hidden),
                torch.zeros_like(weight),
                None if bias is None else torch.zeros_like(bias),
            )
        size = max(64, (_CPU_LOGITS if hidden.is_cpu else _GPU_LOGITS) // classes // 64 * 64)
        for start in range(0, len(rows), size):
            part = slice(start, start + size)
            wanted, scale = targets[part, None], scales[part, None]
            logits = torch.nn.functional.linear(rows[part], matrix, offset)
            wide = logits.to(exact)
            errors = wide.softmax(dim=1)
            # The normaliser, read off the likeliest class: one exponential serves both passes.
            losses = wide.amax(dim=1, keepdim=True) - errors.amax(dim=1, keepdim=True).log()
            losses -= (1 - smoothing) * wide.gather(1, wanted)
            if smoothing:
                losses -= smoothing * wide.mean(dim=1, keepdim=True)
            total += (losses * scale).sum()
            if with_gradients:
                if smoothing:
                    errors -= smoothing / classes
                errors.scatter_add_(1, wanted, torch.full_like(scale, smoothing - 1))
                # The scales go on the narrow side of each product, which saves a pass.
                narrow = errors.to(dtype)
                to_hidden[part] = (narrow @ matrix) * scale
                to_weight += narrow.T @ (rows[part] * scale).to(dtype)
                if to_bias is not None:
                    to_bias += scale[:, 0] @ errors
        return total

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor | None, ...]:
        scaled = (None if each is None else each * outer for each in ctx.gradients)
        return (*scaled, None, None, None, None, None)
