"""The energies of additive attention."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from runner.nn._tensors import compute_dtype

# With fewer elements inside the tanh, the further calls cost more than they save.
_FEW = 1 << 16


def additive_energies(keys: Tensor, queries: Tensor, weight: Tensor) -> Tensor:
    """`weight` · tanh(key + query) for each pair, as [batch, queries, positions].

    Args:
        keys: [batch, positions, size].
        queries: [batch, queries, size].
        weight: [1, size].
    """
    eager_cpu = keys.is_cpu and not torch.compiler.is_compiling()
    if not eager_cpu or keys.numel() * queries.shape[1] < _FEW:
        return nn.functional.linear((keys[:, None] + queries[:, :, None]).tanh_(), weight)[..., 0]
    dtype = compute_dtype(keys)
    return _ViaSigmoid.apply(keys.to(dtype), queries.to(dtype), weight.to(dtype))


class _ViaSigmoid(torch.autograd.Function):
    """tanh(x) = 2 sigmoid(2x) - 1 is quicker, and its factors can go on the small tensors."""

    @staticmethod
    def forward(ctx: Any, keys: Tensor, queries: Tensor, weight: Tensor) -> Tensor:
        hidden = torch.add(2 * queries[:, :, None], keys[:, None], alpha=2).sigmoid_()
        ctx.save_for_backward(hidden, weight)
        return nn.functional.linear(hidden, 2 * weight, -weight.sum(dim=1))[..., 0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        hidden, weight = ctx.saved_tensors
        to_weight = 2 * (gradient.reshape(1, -1) @ hidden.flatten(0, 2)) - gradient.sum()
        inner = torch.ops.aten.sigmoid_backward(4 * gradient[..., None], hidden)
        to_queries = inner.sum(dim=2).mul_(weight)
        to_keys = (inner[:, 0] if inner.shape[1] == 1 else inner.sum(dim=1)).mul_(weight)
        return to_keys, to_queries, to_weight
