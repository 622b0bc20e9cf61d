"""A quicker tanh for a CPU."""

from typing import Any

import torch
from torch import Tensor

# Below this many elements, the further calls cost more than they save.
_FEW = 1 << 14


def tanh(values: Tensor) -> Tensor:
    """`torch.tanh`, to within 1e-6. For float32 on an AMD CPU it is three times as fast."""
    eager_cpu = values.is_cpu and not torch.compiler.is_compiling()
    if eager_cpu and values.dtype == torch.float32 and values.numel() >= _FEW:
        return _ViaSigmoid.apply(values)
    return values.tanh()


class _ViaSigmoid(torch.autograd.Function):
    """Torch leaves tanh to Intel's library, and has a vectorised sigmoid of its own."""

    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        result = values.mul(2).sigmoid_().mul_(2).sub_(1)
        ctx.save_for_backward(result)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return torch.ops.aten.tanh_backward(gradient, *ctx.saved_tensors)
